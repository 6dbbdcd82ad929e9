"""Weights that know their role, and the two layers that everything is built from."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from pretrax.models.settings import ModelSettings
from pretrax.models.sharding import Axes, devices_along, gathered

Role = Literal["embedding", "matrix", "head", "scale", "bias"]

MATMUL_ALIGNMENT = 8
NORM_STATISTICS = "norm_statistics"

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
}


class Weight(nnx.Param):
    """A parameter. `role` chooses its optimizer group, and `axes` how it is sharded.

    A block's weights gain a leading axis of layers that `axes` does not name. It has one entry if
    the weight is `shared` by all layers.
    """

    def __init__(self, value: Array, role: Role, axes: Axes = (), shared: bool = False) -> None:
        super().__init__(value, role=role, axes=axes or (None,) * value.ndim, shared=shared)


def initial(settings: ModelSettings, shape: tuple[int, ...], rngs: nnx.Rngs) -> Array:
    if settings.init == "truncated":
        return settings.init_std * jax.random.truncated_normal(rngs.params(), -2, 2, shape)
    return settings.init_std * jax.random.normal(rngs.params(), shape)


def pad_to_multiple(x: Array, multiple: int, *axes: int) -> Array:
    """Append zeros along each of `axes`, up to a size that `multiple` divides."""
    padding = [(0, 0)] * x.ndim
    for axis in axes:
        padding[axis] = (0, -x.shape[axis] % multiple)
    if not any(after for _, after in padding):
        return x
    return jnp.pad(x, padding)


def align_for_matmul(x: Array, *axes: int) -> Array:
    """Pad `axes` of a bfloat16 operand, since tensor cores are slow on unaligned sizes."""
    if x.dtype != jnp.bfloat16:
        return x
    return pad_to_multiple(x, MATMUL_ALIGNMENT, *axes)


def multiply_matrices(left: Array, right: Array) -> Array:
    """Return `left @ right`. By default, an accelerator would round float32 operands."""
    precision = "highest" if left.dtype == jnp.float32 else None
    return jnp.matmul(left, right, precision=precision)


def multiply_to_float32(left: Array, right: Array) -> Array:
    """Return `left @ right` in float32. The backward products keep the operands' dtype."""
    if left.dtype == jnp.float32:
        return multiply_matrices(left, right)
    return _multiply_widening(left, right)


@jax.custom_vjp
def _multiply_widening(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


_multiply_widening.defvjp(
    lambda *operands: (_multiply_widening(*operands), operands),
    lambda operands, gradient: jax.vjp(multiply_matrices, *operands)[1](
        gradient.astype(operands[0].dtype)
    ),
)


def project(
    x: Float[Array, "... a"],
    kernel: Float[Array, "*experts a b"],
    axes: Axes,
    dtype: jnp.dtype,
    result: jnp.dtype | None = None,
) -> Float[Array, "... b"]:
    """A matrix product in `dtype`, on rows flattened to two axes: XLA transposes any more."""
    matmul = multiply_to_float32 if result == jnp.float32 else multiply_matrices

    def apply_kernel(rows: Array, kernel: Array) -> Array:
        aligned = align_for_matmul(gathered(kernel.astype(dtype), axes), -2, -1)
        return matmul(align_for_matmul(rows, -1), aligned)[..., : kernel.shape[-1]]

    # Under FSDP, the backward pass gathers the kernel again. Kept, it would undo the sharding.
    product = jax.checkpoint(apply_kernel) if devices_along("width") > 1 else apply_kernel
    rows = x.reshape(*kernel.shape[:-2], -1, x.shape[-1]).astype(dtype)
    return product(rows, kernel).reshape(*x.shape[:-1], -1)


class Dense(nnx.Module):
    def __init__(
        self,
        settings: ModelSettings,
        inputs: int,
        outputs: int,
        rngs: nnx.Rngs,
        *,
        bias: bool | None = None,
        role: Role = "matrix",
        axes: Axes = ("width", None),
        ends_sublayer: bool = False,
        experts: int | None = None,
    ) -> None:
        """With `experts`, it is so many layers, one for each entry of the input's first axis."""
        copies = (experts,) if experts else ()
        if experts:  # a device holds whole experts, so it does not split their hidden features
            axes = ("experts", *(axis if axis == "width" else None for axis in axes))
        gain = 1.0
        if settings.init == "fan_in" and role == "matrix":
            gain = inputs**-0.5 / settings.init_std
        if ends_sublayer:
            depth = (2 * settings.layers) ** -0.5
            gain *= {"same": 1.0, "depth": depth, "zero": 0.0}[settings.residual_init]
        biased = settings.feed_forward_bias if bias is None else bias
        self.dtype = settings.dtype
        self.result = jnp.dtype("float32") if role == "head" else self.dtype
        self.kernel = Weight(gain * initial(settings, (*copies, inputs, outputs), rngs), role, axes)
        bias_axes = (*axes[:-2], axes[-1])
        self.bias = Weight(jnp.zeros((*copies, outputs)), "bias", bias_axes) if biased else None

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        y = project(x, self.kernel[...], self.kernel.axes, self.dtype, self.result)
        if self.bias is None:
            return y
        bias = jnp.expand_dims(self.bias[...], range(self.bias.ndim - 1, y.ndim - 1))
        # Rounding after the broadcast makes the gradient a sum in float32.
        return y + jnp.broadcast_to(bias, y.shape).astype(self.result)


def apply_with_remat(function: Callable[..., Array], x: Array, *others: Any) -> Array:
    """Return `function(x, *others)`, whose backward pass keeps only its arguments in bfloat16.

    An accelerator computes elementwise values again faster than it stores and reads them.
    """
    if x.dtype == jnp.bfloat16:
        policy = jax.checkpoint_policies.save_only_these_names(NORM_STATISTICS)
        function = jax.checkpoint(function, policy=policy)
    return function(x, *others)


def rms_normalize(x: Float[Array, "... width"], epsilon: float) -> Float[Array, "... width"]:
    x = x.astype(jnp.float32)
    mean_square = checkpoint_name(jnp.mean(jnp.square(x), -1, keepdims=True), NORM_STATISTICS)
    return x * jax.lax.rsqrt(mean_square + epsilon)


def standardize_features(x: Float[Array, "... width"], epsilon: float) -> Float[Array, "... width"]:
    """Return `x` in float32, with zero mean and unit variance along its last axis."""
    y = x.astype(jnp.float32)
    if x.dtype == jnp.bfloat16:
        return _standardize_in_one_pass(y, epsilon)
    return rms_normalize(y - jnp.mean(y, -1, keepdims=True), epsilon)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _standardize_in_one_pass(x: Array, epsilon: float) -> Array:
    """Its cancellation error is below the rounding of an `x` that came from bfloat16."""
    return _standardize_forward(x, epsilon)[0]


def _standardize_forward(x: Array, epsilon: float) -> tuple[Array, tuple[Array, Array]]:
    mean = jnp.mean(x, -1, keepdims=True)
    mean_square = jnp.mean(jnp.square(x), -1, keepdims=True)
    inverse_std = jax.lax.rsqrt(jnp.maximum(mean_square - jnp.square(mean), 0) + epsilon)
    mean, inverse_std = checkpoint_name((mean, inverse_std), NORM_STATISTICS)
    output = (x - mean) * inverse_std
    return output, (output, inverse_std)


def _standardize_backward(epsilon: float, residuals: tuple, gradient: Array) -> tuple[Array]:
    output, inverse_std = residuals
    correction = jnp.sum(gradient, -1, keepdims=True)
    correction += output * jnp.sum(gradient * output, -1, keepdims=True)
    return (inverse_std * (gradient - correction / output.shape[-1]),)


_standardize_in_one_pass.defvjp(_standardize_forward, _standardize_backward)


class Norm(nnx.Module):
    """Computes in float32, and returns its input's dtype."""

    def __init__(self, settings: ModelSettings, width: int) -> None:
        self.centres, self.epsilon = settings.norm == "layer", settings.norm_epsilon
        learned = settings.norm_weights
        self.scale = Weight(jnp.ones(width), "scale") if learned != "none" else None
        self.bias = Weight(jnp.zeros(width), "bias") if learned == "scale_and_bias" else None

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        normalize_features = standardize_features if self.centres else rms_normalize

        def normalize(x: Array) -> Array:
            y = normalize_features(x, self.epsilon)
            if self.scale is not None:
                y *= self.scale[...]
            if self.bias is not None:
                y += self.bias[...]
            return y.astype(x.dtype)

        return apply_with_remat(normalize, x)
