"""The settings of the backbone."""

from typing import Annotated, Any, Literal, Self

import jax.numpy as jnp
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from pretrax.errors import PretraxError
from pretrax.models.devices import Device
from pretrax.settings import BelowOne, OneOrMore, Settings

DropoutSite = Literal["embedding", "attention", "residual", "hidden", "distances", "output"]

TOKEN_HEAD = ("tie_head", "head_transform", "head_bias", "softcap")
HOW_COMPUTED = ("scan_layers", "rematerialize", "attention", "logits_at_once")
"""These change time, memory and rounding, and nothing else."""
BEYOND_THE_TRUNK = (
    *TOKEN_HEAD,
    *("pooler", "dropout", "dropout_sites", "init", "init_std", "residual_init"),
    *("local_init", "decoder_layers", "expert_capacity", "balance_weight"),
    *("precision", *HOW_COMPUTED),
)


class ModelSettings(Settings):
    """The defaults are the `modern` backbone at the size `tiny`."""

    layers: PositiveInt = 4
    """Blocks in the stack."""
    decoder_layers: PositiveInt | None = None
    """Blocks in the decoder, under an objective that has one. None: `layers`."""
    width: PositiveInt = 128
    """Width of the residual stream."""
    heads: PositiveInt = 4
    """Attention heads. Must divide `width`, unless `head_dim` is set."""
    head_dim: PositiveInt | None = None
    """Features of each attention head. None: `width` / `heads`."""
    key_value_heads: PositiveInt | None = None
    """Grouped-query attention: this many keys and values serve the heads. None: `heads`."""
    hidden_width: PositiveInt | None = None
    """Inner width of the feed-forward. None: 4 x `width`, or about 8/3 x `width` if `gated`."""
    gated: bool = False
    """Multiply the feed-forward's activation by a second projection, as SwiGLU and GeGLU do."""
    experts: PositiveInt = 1
    """Feed-forwards in each layer, of which a router sends each token to one. 1 is dense."""
    expert_capacity: PositiveFloat = 1.25
    """In training, an expert takes at most this multiple of an even share of a row's tokens."""
    balance_weight: NonNegativeFloat = 0.01
    """Multiplies each layer's loss for an uneven use of its experts."""
    embedding_width: PositiveInt | None = None
    """Width of factorized embeddings, which are projected to `width`. None: `width`."""
    share_layers: bool = False
    """Use one block's weights in every layer, as ALBERT does."""

    norm: Literal["layer", "rms"] = "rms"
    """LayerNorm, or RMSNorm, which does not subtract the mean."""
    norm_weights: Literal["none", "scale", "scale_and_bias"] = "none"
    """What each norm learns."""
    norm_position: Literal["pre", "post"] = "pre"
    """Before each sublayer, with a final norm; or after each residual sum."""
    norm_epsilon: PositiveFloat = 1e-6
    """Added to the variance in every norm."""
    embedding_norm: bool = True
    """Normalize the summed embeddings."""
    skip_first_norm: bool = False
    """Leave out the norm before the first attention, as ModernBERT does."""
    scale_embeddings: bool = False
    """Multiply token embeddings by the square root of their width."""
    activation: Literal["relu", "relu2", "gelu", "gelu_tanh", "silu"] = "relu2"
    """`gelu` is the exact form, `gelu_tanh` the approximation, `relu2` the square of ReLU."""
    attention_bias: bool = False
    """Biases in the attention projections."""
    feed_forward_bias: bool = False
    """Biases in the feed-forward and in the other dense layers."""
    qk_norm: bool = True
    """RMS-normalize each head's queries and keys."""
    windows: Annotated[tuple[NonNegativeInt, ...], OneOrMore, Field(min_length=1)] = (0,)
    """A pattern that repeats over the layers. A token sees those less than this far; 0 is all."""
    mix_neighbours: bool = False
    """Add to attention's output a learned share of each feature of the tokens on either side."""
    value_embeddings: bool = False
    """Add a learned share of a second table of token embeddings to every layer's values."""
    bigrams: NonNegativeInt = 0
    """Rows in a second table of embeddings, indexed by a hash of a token and the one before."""

    positions: Literal["learned", "sinusoidal", "rotary", "relative", "buckets"] = "rotary"
    """Absolute positions from a table or from sinusoids, rotary embeddings, Transformer-XL's
    relative scores, or T5's bias for each bucket of distances."""
    max_positions: PositiveInt | None = None
    """Positions that a `learned` table holds. None: `data.length`."""
    position_offset: NonNegativeInt = 0
    """Unused rows at the start of a `learned` table. RoBERTa has 2."""
    rotary_base: PositiveFloat = 10_000.0
    """The base of the `rotary` wavelengths."""
    window_rotary_base: PositiveFloat | None = None
    """The same in layers that have a window. None: `rotary_base`."""
    share_relative_biases: bool = False
    """One pair of `relative` biases (u and v) for all layers."""
    segment_types: NonNegativeInt = 0
    """Rows in the table of segment embeddings. BERT has 2."""
    relative_segments: bool = False
    """XLNet's attention score for "same segment" and "another segment"."""

    tie_head: bool = False
    """Use the token embeddings as the output matrix."""
    head_transform: bool = False
    """BERT's dense layer, activation and norm before the output matrix."""
    head_bias: bool = False
    """A bias on the logits."""
    softcap: PositiveFloat | None = 15.0
    """Squash logits into this range with tanh. None: leave them."""
    pooler: bool = False
    """BERT's dense layer and tanh on the first token, for sentence tasks."""

    dropout: BelowOne = 0.0
    """The rate at every site in `dropout_sites`."""
    dropout_sites: Annotated[tuple[DropoutSite, ...], OneOrMore] = (
        "embedding",
        "attention",
        "residual",
    )
    """`hidden` is inside the feed-forward, `distances` the `relative` sinusoids."""
    init: Literal["normal", "truncated", "fan_in"] = "fan_in"
    """Normal with `init_std`; cut at two deviations; or hidden matrices at variance 1/fan-in."""
    init_std: PositiveFloat = 0.03
    """Standard deviation of the initial weights."""
    residual_init: Literal["same", "depth", "zero"] = "zero"
    """The matrices that end a sublayer: like the rest, over sqrt(2 x layers), or zero."""
    local_init: bool = True
    """With `learned`, `rotary` or `buckets` positions, start each head looking at a neighbour."""

    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of matrix products and activations; `auto` is bfloat16 on accelerators. Weights, softmax and
    losses are float32. `float32` is true float32 on every device, never TF32."""
    scan_layers: bool | None = None
    """Compile one layer and loop over it. Changes no result. None: above 12 layers in float32
    or 32 in bfloat16, or to rematerialize."""
    rematerialize: Literal["auto", "none", "cheap", "all"] = "auto"
    """What the backward pass computes again: nothing, all but the dense layers, or each whole
    layer. `auto` is the first with which a row fits the device."""
    attention: Literal["auto", "mosaic", "cudnn", "splash", "xla", "dense"] = "auto"
    """The fused kernel to use wherever it is exact; `auto` is the device's. `mosaic`, for
    Hopper GPUs, still gives cuDNN the masks that it has natively. `xla` uses no fused kernel, and
    `dense` does not even take long rows in blocks."""
    logits_at_once: PositiveInt | None = None
    """The most logits that a device holds for a loss; more are computed twice, in chunks. None:
    2^24 on a CPU. An accelerator has no limit, or 2^28 if one sequence's take over 1/16 of its
    memory."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.head_dim is None and self.width % self.heads:
            raise PretraxError(
                f"model.heads={self.heads} does not divide model.width={self.width}. "
                "Make the width a multiple of the heads, or set model.head_dim."
            )
        if self.heads % (self.key_value_heads or self.heads):
            raise PretraxError(
                f"model.key_value_heads={self.key_value_heads} does not divide "
                f"model.heads={self.heads}. Choose a divisor, or None."
            )
        if self.skip_first_norm and self.norm_position == "post":
            raise PretraxError("model.skip_first_norm needs model.norm_position=pre. Turn it off.")
        if self.positions == "rotary" and self.head_width % 2:
            raise PretraxError(
                f"Rotary positions turn pairs of features, but a head has {self.head_width}. "
                "Make model.width / model.heads even, or set an even model.head_dim."
            )
        sinusoids = {"relative": self.width, "sinusoidal": self.table_width}
        if sinusoids.get(self.positions, 0) % 2:
            raise PretraxError("These positions pair sines with cosines. Make model.width even.")
        if self.tie_head and self.table_width != self.width and not self.head_transform:
            raise PretraxError(
                f"A tied head needs model.embedding_width={self.table_width} to equal "
                f"model.width={self.width}. Set model.head_transform=True to project between them."
            )
        return self

    @property
    def head_width(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def query_width(self) -> int:
        return self.heads * self.head_width

    @property
    def value_width(self) -> int:
        return (self.key_value_heads or self.heads) * self.head_width

    @property
    def inner_width(self) -> int:
        usual = 8 * round(self.width / 3) if self.gated else 4 * self.width
        return self.hidden_width or usual

    @property
    def table_width(self) -> int:
        return self.embedding_width or self.width

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.dtype(Device.here().precision if self.precision == "auto" else self.precision)

    @property
    def fused_kernel(self) -> str:
        return Device.here().kernel if self.attention == "auto" else self.attention

    @property
    def most_logits(self) -> int:
        return self.logits_at_once or Device.here().most_logits

    @property
    def scans(self) -> bool:
        # Given unrolled layers, XLA on a CPU keeps what it was asked to compute again.
        max_unrolled = 12 if self.dtype == jnp.float32 else 32
        usually = self.layers > max_unrolled or self.rematerialize in ("cheap", "all")
        return usually if self.scan_layers is None else self.scan_layers

    def trunk(self) -> dict[str, Any]:
        """All that decides the function from ids to final states, with one spelling for each."""
        windows = tuple(self.windows[i % len(self.windows)] for i in range(self.layers))
        rotary, learned = self.positions == "rotary", self.positions == "learned"
        window_base = self.window_rotary_base or self.rotary_base
        return {name: value for name, value in self if name not in BEYOND_THE_TRUNK} | {
            "head_dim": None if self.query_width == self.width else self.head_dim,
            "key_value_heads": self.key_value_heads or self.heads,
            "hidden_width": self.inner_width,
            "embedding_width": self.table_width,
            "windows": windows if any(windows) else (0,),
            "max_positions": self.max_positions if learned else None,
            "position_offset": self.position_offset if learned else 0,
            "rotary_base": self.rotary_base if rotary else None,
            "window_rotary_base": window_base if rotary and any(windows) else None,
            "share_relative_biases": self.share_relative_biases and self.positions == "relative",
        }

    def dropout_at(self, site: DropoutSite) -> float:
        return self.dropout if site in self.dropout_sites else 0.0
