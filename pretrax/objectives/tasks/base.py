"""What the tasks share: a head that gives an output at every token, and marks that pick some."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float
from pydantic import NonNegativeFloat, PositiveFloat

from pretrax.data.examples import Example, ExampleRows
from pretrax.data.framing import Frame, Framing
from pretrax.data.layouts import Layout
from pretrax.data.tasks.items import Item
from pretrax.errors import PretraxError
from pretrax.models import Context, Dense, ModelSettings, Norm, Places, Visibility
from pretrax.models.layers import ACTIVATIONS
from pretrax.objectives.base import Counts, Network, Objective, Outcome
from pretrax.objectives.tallies import Tally
from pretrax.objectives.targets import cross_entropy
from pretrax.settings import Settings

HeadForm = Literal["linear", "pooler", "gelu", "normed"]


class TaskSettings(Settings):
    head: HeadForm = "linear"
    """What comes before the output layer: nothing, BERT's pooler, ELECTRA's dense layer or
    ModernBERT's. `finetune` chooses the one that a Transformers class has."""
    family: str | None = None
    """The `model_type` to export as, if several fit. `finetune` takes the pretrained model's."""
    lm_weight: NonNegativeFloat = 0.0
    """Add this much next-token loss on the task's text. GPT-1 adds 0.5. Causal models only."""
    framing: Framing = "first"
    """Where [CLS] stands, or `causal`. `finetune` takes it from the pretrained model."""
    labels: tuple[str, ...] = ()
    """The classes or tags. `finetune` takes them from the training rows."""
    pairs: bool = False
    """Whether a row of `classification` or `regression` has two texts. Set by `finetune`."""
    unanswerable: bool = False
    """Whether `spans` may predict no answer. Set by `finetune` if a training question has none."""
    centre: float = 0.0
    """A `regression` head's output is times `spread`, plus this. Set by `finetune`."""
    spread: PositiveFloat = 1.0
    """The unit of its outputs and its loss, so that the targets' own does not matter."""
    columns: tuple[tuple[str, str], ...] = ()
    """Each role that `--column` named, and its column."""


class Encoding(NamedTuple):
    """An item as the model reads it."""

    examples: list[Example]
    truncated: bool = False
    notes: Any = None
    """What `predict` needs to read the outputs."""


class TaskHead(nnx.Module):
    def __init__(
        self, model: ModelSettings, form: HeadForm, outputs: int, bias: bool, rngs: nnx.Rngs
    ) -> None:
        self.activation = model.activation if form == "normed" else "gelu"
        deep = form in ("gelu", "normed")
        self.transform = Dense(model, model.width, model.width, rngs) if deep else None
        self.norm = Norm(model, model.width) if form == "normed" else None
        self.output = Dense(model, model.width, outputs, rngs, bias=bias, role="head")

    def hidden(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        if self.transform is not None:
            x = ACTIVATIONS[self.activation](self.transform(x))
        return x if self.norm is None else self.norm(x)


def places_of(rows: ExampleRows) -> Places:
    return Places(rows.positions, rows.documents, segments=rows.segments)


def class_losses(logits: Float[Array, "rows n classes"], labels: Array) -> Float[Array, "rows n"]:
    flat = logits.reshape(-1, logits.shape[-1])
    return cross_entropy(flat, labels.astype(jnp.int32).ravel())[0].reshape(labels.shape)


def log_softmax_over_marks(logits: Float[Array, "rows n k"], rows: ExampleRows) -> Array:
    """Each example's marks compete with one another."""
    together = rows.examples[:, :, None] == rows.examples[:, None, :]
    itself = jnp.eye(together.shape[1], dtype=bool)  # keeps what is not marked finite
    rivals = (together & rows.marks[:, None, :]) | itself
    others = jnp.where(rivals[:, None], logits.swapaxes(1, 2)[:, :, None, :], -jnp.inf)
    return logits - jax.nn.logsumexp(others, axis=-1).swapaxes(1, 2)


class TaskObjective(Objective):
    """Rows are packed examples. A subclass turns items into them, and outputs into answers."""

    settings: TaskSettings
    pooled = False
    """Whether its marks stand for whole texts."""
    competing = False
    """Whether an example's marks share a softmax. The right ones then have labels above 0."""

    @abstractmethod
    def encode_items(self, items: Sequence[Item], frame: Frame) -> list[Encoding]:
        """With labels, if the items have targets. No text may be longer than `length`."""

    @abstractmethod
    def losses(self, outputs: Float[Array, "rows n k"], rows: ExampleRows) -> Array:
        """For each token. Only those that are `counted` matter."""

    @abstractmethod
    def predict(self, item: Item, encoding: Encoding, outputs: list[np.ndarray]) -> dict[str, Any]:
        """From the outputs at each example's marks. It has at least a "prediction"."""

    @abstractmethod
    def grade(self, items: Sequence[Item], predictions: Sequence[dict[str, Any]]) -> list[Tally]:
        """The first chooses the best epoch."""

    @property
    def output_width(self) -> int:
        return 1

    @property
    def causal(self) -> bool:  # type: ignore[override]
        return self.settings.framing == "causal"

    @property
    def summary_column(self) -> int:
        return 0 if self.settings.framing == "first" else -1

    def check(self) -> None:
        if self.settings.lm_weight and not self.causal:
            raise PretraxError(
                "objective.lm_weight needs a causal model: this one would see the next token. "
                "Set it to 0."
            )
        if self.settings.head == "pooler" and not self.model.pooler:
            raise PretraxError("objective.head=pooler needs model.pooler=True. Set that too.")
        if self.settings.centre and self.causal:
            raise PretraxError("A causal model's head has no bias. Set objective.centre to 0.")
        if self.length < 8:
            raise PretraxError("A task needs a data.length of at least 8.")

    def layout(self) -> Layout:
        raise PretraxError(
            "This objective is a task, and learns from labelled rows. Use pretrax finetune, or "
            "set objective.name to a pretraining objective."
        )

    def blank(self) -> ExampleRows:
        return ExampleRows.blank(self.length)

    def heads(self, rngs: nnx.Rngs) -> dict[str, nnx.Module | nnx.Param]:
        bias = not (self.pooled and self.causal)  # as in Transformers
        head = TaskHead(self.model, self.settings.head, self.output_width, bias, rngs)
        return (super().heads(rngs) if self.settings.lm_weight else {}) | {"task": head}

    def downstream(self, network: Network) -> Network:
        return Network(network.backbone, {"task": network.heads["task"]})

    def logits(self, network: Network, states: Array, context: Context | None = None) -> Array:
        head, pooler = network.heads["task"], network.backbone.pooler
        if self.settings.head == "pooler" and pooler is not None:
            states = jnp.tanh(pooler(states))
        dropout = (context or Context.inference()).dropout
        outputs = head.output(dropout(head.hidden(states), self.model.dropout))
        return outputs * self.settings.spread + self.settings.centre

    def outputs(
        self, network: Network, states: Array, rows: ExampleRows, context: Context
    ) -> Float[Array, "rows n k"]:
        logits = self.logits(network, states, context)
        return log_softmax_over_marks(logits, rows) if self.competing else logits

    def counted(self, rows: ExampleRows) -> Bool[Array, "*rows n"]:
        """The tokens that the loss is a mean over."""
        return rows.labels > 0 if self.competing else rows.marks

    def term_weights(self) -> dict[str, float]:
        return {"lm": self.settings.lm_weight}

    def prepare(self, row: ExampleRows, key: Array) -> tuple[ExampleRows, Counts]:  # type: ignore[override]
        counts = {"task": self.counted(row).sum()}
        return row, counts | ({"lm": jnp.sum(row.positions > 0)} if self.settings.lm_weight else {})

    def loss(self, network: Network, batch: ExampleRows, carry: None, context: Context) -> Outcome:
        visibility = Visibility.among(places_of(batch), self.causal, packed=True)
        states = network.backbone(batch.tokens, visibility, context).states
        losses = self.losses(self.outputs(network, states, batch, context), batch)
        sums = {"task": jnp.sum(losses, axis=1, where=self.counted(batch))}
        if self.settings.lm_weight:
            losses = next_token_losses(network, states, batch)
            sums["lm"] = jnp.sum(losses, axis=1, where=batch.positions > 0)
        return Outcome(sums)

    def summarized(self, frame: Frame, *texts: list[int], label: float) -> tuple[Example, bool]:
        """A text or a pair, marked where it is summed up, and whether it had to be cut.

        The longer text loses its end first.
        """
        room = self.length - frame.markers(len(texts))
        first = room if len(texts) == 1 else max(room - len(texts[1]), (room + 1) // 2)
        kept = [texts[0][:first]]
        kept += [text[: room - len(kept[0])] for text in texts[1:]]
        example = frame.around(*kept)[0].marked(self.summary_column, label)
        return example, sum(map(len, texts)) > room


def next_token_losses(network: Network, states: Array, rows: ExampleRows) -> Float[Array, "rows n"]:
    """Of each token, given those before it. Meaningless at the start of a text."""
    return network.token_grades(jnp.roll(states, 1, axis=1), rows.tokens)[0]


def ids_of(items: Sequence[Item], frame: Frame) -> list[list[list[int]]]:
    """For each item, the ids of each of its texts."""
    flat = iter(frame.ids([text for item in items for text in item.texts]))
    return [[next(flat) for _ in item.texts] for item in items]
