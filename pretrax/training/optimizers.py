"""AdamW, LAMB and Muon, put together from optax's parts and grouped by each weight's role."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from pretrax.training.blueprint import Weights, WeightSpec
from pretrax.training.muon import scale_by_muon
from pretrax.training.settings import OptimizerSettings

DECAYED_ROLES = ("embedding", "matrix", "head")
ADAM_UPDATE_RMS = 0.2
"""Muon's updates are scaled to this, so one rate serves both (Liu et al., 2025)."""


class Schedule(NamedTuple):
    """Traced, so runs that differ only in these values share one compiled step."""

    peak: ArrayLike
    warmup: ArrayLike
    decay_start: ArrayLike
    decay_end: ArrayLike
    floor: ArrayLike

    @classmethod
    def of(
        cls, settings: OptimizerSettings, steps: int, warmup: int, peak: float | None = None
    ) -> Self:
        """`peak` is for settings that leave the rate to the rule."""
        start = max(warmup, settings.decay_start * steps)
        peak = peak or settings.lr
        assert peak is not None
        values = (peak, warmup, start, settings.decay_end * steps, settings.floor)
        return cls._make(map(np.float32, values))

    def rate(self, shape: str, step: Array) -> Array:
        """The rate of the update that follows `step` finished ones."""
        peak, warmup, start, end, floor = map(jnp.asarray, self)
        progress = jnp.clip((step - start) / jnp.maximum(end - start, 1e-6), 0, 1)
        decayed = {
            "linear": floor + (1 - floor) * (1 - progress),
            "cosine": floor + (1 - floor) * (1 + jnp.cos(jnp.pi * progress)) / 2,
            "constant": jnp.ones_like(progress),
            "inverse_sqrt": jnp.sqrt(jnp.maximum(warmup, 1) / jnp.maximum(step, 1)),
        }[shape]
        return peak * jnp.where(step < warmup, step / jnp.maximum(warmup, 1), decayed)


def rate_by_rule(width: int, tokens_per_step: int, steps: int) -> float:
    """Tuned at the size `tiny`. The width's power keeps the spectral norm of Muon's updates."""
    rate = (
        0.013 * (128 / width) ** 0.5 * (tokens_per_step / 2048) ** 0.25 * min(1, 300 / steps) ** 0.5
    )
    return float(f"{rate:.2g}")


def warmup_steps(settings: OptimizerSettings, steps: int) -> int:
    return round(settings.warmup * steps if settings.warmup < 1 else settings.warmup)


def rule_of(settings: OptimizerSettings, spec: WeightSpec) -> str:
    return "muon" if settings.name == "muon" and spec.role == "matrix" else "adam"


def rate_shares(settings: OptimizerSettings, specs: Mapping[str, WeightSpec]) -> dict[str, Any]:
    """What each weight's rate is multiplied by. A stack has a factor for each layer."""
    layers = max((s.shape[0] for s in specs.values() if s.axes[:1] == ("layers",)), default=0)
    by_role = {"embedding": settings.embedding_rate}

    def depth(name: str, spec: WeightSpec) -> Any:
        if spec.axes[:1] == ("layers",):
            return np.arange(spec.shape[0], 0, -1).reshape(-1, *[1] * (len(spec.shape) - 1))
        below = name.startswith(("backbone.embeddings.", "backbone.encoder.projection."))
        return layers + 1 if below else 0

    return {
        name: np.float32(by_role.get(spec.role, 1.0) * settings.layer_decay ** depth(name, spec))
        for name, spec in specs.items()
    }


def build_optimizer(
    settings: OptimizerSettings,
    specs: Mapping[str, WeightSpec],
    rate: ArrayLike,
    dtype: DTypeLike = jnp.float32,
) -> optax.GradientTransformation:
    """The state does not depend on `rate`, so the step builds this afresh with a traced one.

    `dtype` is that of Muon's matrix products.
    """
    transforms = {"adam": _adam(settings), "muon": _muon(settings, specs, dtype)}
    rules = {name: rule_of(settings, spec) for name, spec in specs.items()}
    decayed = {name: spec.role in DECAYED_ROLES for name, spec in specs.items()}
    shares = rate_shares(settings, specs)
    return optax.named_chain(
        ("clip", optax.clip_by_global_norm(settings.clip) if settings.clip else optax.identity()),
        ("moments", optax.partition(transforms, rules)),
        ("decay", optax.add_decayed_weights(settings.weight_decay, decayed)),
        ("trust", _trust_ratio(specs) if settings.name == "lamb" else optax.identity()),
        ("shares", optax.stateless(lambda updates, _: jax.tree.map(jnp.multiply, updates, shares))),
        ("rate", optax.scale_by_learning_rate(rate)),
    )


def _adam(settings: OptimizerSettings) -> optax.GradientTransformation:
    adam = optax.scale_by_adam(settings.beta1, settings.beta2, settings.epsilon)
    if settings.bias_correction:
        return adam

    def init(weights: Any) -> Any:
        # After this many steps, both corrections are exactly 1.
        return adam.init(weights)._replace(count=jnp.int32(2**30))

    return optax.GradientTransformation(init, adam.update)


def _muon(
    settings: OptimizerSettings, specs: Mapping[str, WeightSpec], dtype: DTypeLike
) -> optax.GradientTransformation:
    def scaled(update: Array, _: Any) -> Array:
        side = update.shape[-1] if settings.muon_scale == "outputs" else max(update.shape[-2:])
        return update * ADAM_UPDATE_RMS * side**0.5

    return optax.chain(
        scale_by_muon(settings.momentum, specs, dtype),
        optax.stateless_with_tree_map(scaled),
    )


def _trust_ratio(specs: Mapping[str, WeightSpec]) -> optax.GradientTransformation:
    """LAMB's ratio, for each layer of a stack apart. As in ALBERT, scales and biases have none."""

    def scale(update: Array, weight: Array) -> Array:
        return optax.scale_by_trust_ratio().update(update, optax.EmptyState(), weight)[0]

    def scale_all(updates: Weights, weights: Weights) -> Weights:
        return updates | {
            name: (jax.vmap(scale) if spec.axes[:1] == ("layers",) else scale)(
                updates[name], weights[name]
            )
            for name, spec in specs.items()
            if spec.role in DECAYED_ROLES
        }

    return optax.stateless(scale_all)
