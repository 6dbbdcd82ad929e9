"""Changes to weights that leave the function exactly as it is, in the form that a class wants."""

import jax.numpy as jnp
import numpy as np

from pretrax.errors import PretraxError
from pretrax.exchange.options import Values
from pretrax.exchange.tensors import Arrays
from pretrax.models import ModelSettings
from pretrax.models.positions import sinusoids
from pretrax.objectives import Objective
from pretrax.objectives.tasks import Regression

EMBEDDINGS, BLOCKS = "backbone.embeddings", "backbone.encoder.blocks"
ATTENTION, OUTPUT, DECODER = f"{BLOCKS}.attention", "heads.task.output", "heads.decoder"
BFLOAT16_ROUNDING = 2**-8


class Rewrite:
    """`export` and `restore` work in place. `export` is given the settings from before."""

    def settings(self, model: ModelSettings, objective: Objective) -> ModelSettings:
        return model

    def export(self, weights: Arrays, model: ModelSettings, objective: Objective) -> None:
        pass

    def restore(self, weights: Arrays, model: ModelSettings, config: Values) -> None:
        pass

    def normalize_checkpoint(self, config: Values, tensors: Arrays) -> Values:
        """Return `config` as Transformers applies it to `tensors`, and drop redundant tensors."""
        return config


class TargetUnits(Rewrite):
    """No class scales its outputs, so a regression's units go into its last layer."""

    def export(self, weights: Arrays, model: ModelSettings, objective: Objective) -> None:
        if isinstance(objective, Regression):
            settings, kernel, bias = objective.settings, f"{OUTPUT}.kernel", f"{OUTPUT}.bias"
            weights[kernel] = weights[kernel] * settings.spread
            if bias in weights:
                weights[bias] = weights[bias] * settings.spread + settings.centre


class OppositeRotation(Rewrite):
    """Llama turns each head the other way round. Swapping the head's halves does the same."""

    def export(self, weights: Arrays, model: ModelSettings, objective: Objective) -> None:
        self.restore(weights, model, {})

    def restore(self, weights: Arrays, model: ModelSettings, config: Values) -> None:
        for name in weights:
            if name.startswith((f"{ATTENTION}.query.", f"{ATTENTION}.key.")):
                halves = weights[name].reshape(-1, 2, model.head_width // 2)
                weights[name] = halves[:, ::-1].reshape(weights[name].shape)


class UnscaledScores(Rewrite):
    """GPT-Neo does not divide its scores, and has no biases on queries, keys or values.

    A LayerNorm's output n has a mean of zero. So with its scale and bias set to 1, the next matrix
    reads n + 1, and the sums of that matrix's columns act as a bias.
    """

    def export(self, weights: Arrays, model: ModelSettings, objective: Objective) -> None:
        layers = [f"{ATTENTION}.{name}" for name in ("query", "key", "value")]
        biases = [weights.pop(f"{layer}.bias") for layer in layers]
        if any(bias.any() for bias in biases):
            scale, shift = (weights[f"{BLOCKS}.attention_norm.{k}"] for k in ("scale", "bias"))
            for layer, bias in zip(layers, biases, strict=True):
                kernel = weights[f"{layer}.kernel"]
                constant = bias[:, None] + shift[:, None] @ kernel
                kernel = scale[:, :, None] * kernel
                centred = kernel - kernel.mean(axis=1, keepdims=True)
                weights[f"{layer}.kernel"] = centred + constant / model.width
            for kind in ("scale", "bias"):
                weights[f"{BLOCKS}.attention_norm.{kind}"] = np.ones_like(scale)
        weights[f"{layers[0]}.kernel"] = weights[f"{layers[0]}.kernel"] * model.head_width**-0.5

    def restore(self, weights: Arrays, model: ModelSettings, config: Values) -> None:
        weights[f"{ATTENTION}.query.kernel"] *= model.head_width**0.5
        for name in ("query", "key", "value"):
            weights[f"{ATTENTION}.{name}.bias"] = np.zeros((model.layers, model.width), np.float32)


class PositionsAfterPadding(Rewrite):
    """RoBERTa's table starts after the padding id, so the unused rows before it must match."""

    def settings(self, model: ModelSettings, objective: Objective) -> ModelSettings:
        vocabulary = objective.vocabulary
        # The class finds padding by its id, and would misplace an EOS that shares it.
        if not model.position_offset or vocabulary.pad == vocabulary.eos:
            return model
        return model.replace(position_offset=vocabulary.pad + 1)

    def export(self, weights: Arrays, model: ModelSettings, objective: Objective) -> None:
        table, spare = weights[f"{EMBEDDINGS}.positions"], model.position_offset
        more = objective.vocabulary.pad + 1 - spare
        weights[f"{EMBEDDINGS}.positions"] = np.pad(table, ((max(0, more), 0), (0, 0)))[
            max(0, -more) :
        ]


class PositionsFromZero(Rewrite):
    def settings(self, model: ModelSettings, objective: Objective) -> ModelSettings:
        return model.replace(position_offset=0)

    def export(self, weights: Arrays, model: ModelSettings, objective: Objective) -> None:
        name = f"{EMBEDDINGS}.positions"
        weights[name] = weights[name][model.position_offset :]


class AsMarian(Rewrite):
    """Marian always has biases, which are zero where the model has none."""

    def settings(self, model: ModelSettings, objective: Objective) -> ModelSettings:
        return model.replace(attention_bias=True, feed_forward_bias=True, head_bias=True)

    def export(self, weights: Arrays, model: ModelSettings, objective: Objective) -> None:
        for name in [name for name in weights if name.endswith(".kernel")]:
            weights.setdefault(name.replace("kernel", "bias"), np.zeros_like(weights[name][:, 0]))
        weights.setdefault("heads.tokens.bias", np.zeros(objective.vocabulary.size, np.float32))

    def normalize_checkpoint(self, config: Values, tensors: Arrays) -> Values:
        """Drop stored position tables, which Transformers would use, if they are the sinusoids."""
        for name in [name for name in tensors if name.endswith(".embed_positions.weight")]:
            table = tensors.pop(name).astype(np.float32)
            expected = sinusoids(jnp.arange(len(table)), table.shape[1])
            if not np.allclose(table, expected, atol=BFLOAT16_ROUNDING):
                raise PretraxError(
                    f"The tensor {name} does not hold sinusoids, and Pretrax's Marian has no "
                    "learned positions. Import a checkpoint whose positions were not trained."
                )
        return config


class AsT5(Rewrite):
    """T5 scales neither its embeddings nor its scores, but it does scale a tied head's input."""

    def settings(self, model: ModelSettings, objective: Objective) -> ModelSettings:
        return model.replace(scale_embeddings=False)

    def export(self, weights: Arrays, model: ModelSettings, objective: Objective) -> None:
        if model.scale_embeddings:
            weights[f"{EMBEDDINGS}.tokens"] = weights[f"{EMBEDDINGS}.tokens"] * model.width**0.5
        self._scale(weights, model, -0.5, final=model.tie_head and not model.scale_embeddings)

    def restore(self, weights: Arrays, model: ModelSettings, config: Values) -> None:
        self._scale(weights, model, 0.5, final=config["scale_decoder_outputs"])

    def normalize_checkpoint(self, config: Values, tensors: Arrays) -> Values:
        """Separate the scaling of the head's input from the tying of its matrix.

        `tie_word_embeddings` gives only the default of the scaling. The head is tied unless the
        checkpoint has a matrix for it that differs from the embeddings.
        """
        scaled = config.get("scale_decoder_outputs", config.get("tie_word_embeddings") is not False)
        names = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
        embeddings = [tensors[name] for name in names if name in tensors]
        tied = True
        if embeddings and "lm_head.weight" in tensors:
            tied = np.array_equal(tensors["lm_head.weight"], embeddings[0])
        return config | {"scale_decoder_outputs": scaled, "tie_word_embeddings": tied}

    def _scale(self, weights: Arrays, model: ModelSettings, power: float, final: bool) -> None:
        for name in [name for name in weights if name.endswith(".query.kernel")]:
            weights[name] = weights[name] * model.head_width**power
        if final:
            weights[f"{DECODER}.norm.scale"] = (
                weights[f"{DECODER}.norm.scale"] * model.width**-power
            )


class AsXLNet(Rewrite):
    """Transformer-XL is XLNet with scaled embeddings, shared biases, and no segments or query."""

    def settings(self, model: ModelSettings, objective: Objective) -> ModelSettings:
        return model.replace(
            scale_embeddings=False,
            tie_head=model.tie_head and not model.scale_embeddings,
            share_relative_biases=False,
            relative_segments=True,
        )

    def export(self, weights: Arrays, model: ModelSettings, objective: Objective) -> None:
        if model.scale_embeddings:
            table = weights[f"{EMBEDDINGS}.tokens"]
            if model.tie_head and objective.task in (
                None,
                "causal",
                "masked",
                "masked_pairs",
                "permutation",
            ):
                weights["heads.tokens.matrix"] = table
            weights[f"{EMBEDDINGS}.tokens"] = table * model.table_width**0.5
        shape = (model.layers, model.heads, model.head_width)
        for name in (f"{ATTENTION}.positions.{kind}_bias" for kind in ("content", "position")):
            weights[name] = np.broadcast_to(weights[name], shape)
        absent = {
            f"{ATTENTION}.segments.bias": shape,
            f"{ATTENTION}.segments.table": (model.layers, 2, *shape[1:]),
            "heads.query": (model.width,),
        }
        for name, size in absent.items():
            weights.setdefault(name, np.zeros(size, np.float32))
