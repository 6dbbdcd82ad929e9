"""ELMo (Peters et al., 2018): a CNN spells each token, and stacks of LSTMs predict both ways."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int
from pydantic import PositiveInt

from pretrax.data.layouts import Layout, Packed, Row
from pretrax.data.vocabulary import Vocabulary
from pretrax.models import Context, Dense, Encoded, ModelSettings, Places, Visibility, Weight
from pretrax.objectives.base import Counts, Network, Objective, Outcome, Scoring
from pretrax.objectives.targets import Targets, graded, summed
from pretrax.settings import Settings

BEGIN, END, BLANK, LETTER_WIDTH = 0x800, 0x801, 0x802, 16
CLIP, LEAST_REACH = 3.0, 128


class ElmoSettings(Settings):
    letters: PositiveInt = 14
    """The most letters of a token that the CNN reads."""
    filters: tuple[PositiveInt, ...] = (32, 32, 64, 64, 64)
    """How many convolutions there are of width 1, of width 2, and so on."""


def spell(vocabulary: Vocabulary, most: int) -> Int[np.ndarray, "vocabulary most+2"]:
    """A letter is one id, and any other character its bytes. Long tokens keep both ends."""
    letters = np.full((vocabulary.size, most + 2), BLANK, np.int16)
    for row, spelling in zip(letters, vocabulary.spellings, strict=False):
        ids = [i for c in spelling for i in ([ord(c)] if ord(c) < BEGIN else c.encode())]
        del ids[most // 2 : max(0, len(ids) - (most + 1) // 2)]
        row[: len(ids) + 2] = [BEGIN, *ids, END]
    return letters


class CharacterCNN(nnx.Module):
    def __init__(self, model: ModelSettings, filters: tuple[int, ...], rngs: nnx.Rngs) -> None:
        total = sum(filters)
        self.letters = Weight(
            jax.random.normal(rngs.params(), (BLANK + 1, LETTER_WIDTH)), "embedding"
        )
        self.convolutions = nnx.List(
            [
                Dense(model, span * LETTER_WIDTH, n, rngs, bias=True)
                for span, n in enumerate(filters, 1)
            ]
        )
        self.highways = nnx.List(
            [Dense(model, total, 2 * total, rngs, bias=True) for _ in range(2)]
        )
        self.projection = Dense(model, total, model.width, rngs, bias=True)

    def __call__(self, letters: Int[Array, "... letters"]) -> Float[Array, "... width"]:
        x, pooled = self.letters[letters], []
        for span, convolve in enumerate(self.convolutions, 1):
            shifts = [x[..., shift : x.shape[-2] - span + 1 + shift, :] for shift in range(span)]
            pooled.append(convolve(jnp.concatenate(shifts, -1)).max(-2))
        x = jax.nn.relu(jnp.concatenate(pooled, -1))
        for highway in self.highways:
            change, gate = jnp.split(highway(x), 2, -1)
            x += jax.nn.sigmoid(gate - 2) * (jax.nn.relu(change) - x)
        return self.projection(x).astype(jnp.float32)


class LSTM(nnx.Module):
    """With a projection, and clipped. A cell has `model.hidden_width` features."""

    def __init__(self, model: ModelSettings, rngs: nnx.Rngs) -> None:
        width, cell = model.width, model.inner_width
        self.from_input = Dense(model, width, 4 * cell, rngs, bias=True)
        self.from_state = Dense(model, width, 4 * cell, rngs, bias=False)
        self.projection = Dense(model, cell, width, rngs, bias=False)

    def __call__(self, x: Float[Array, "n rows width"], goes_on: Bool[Array, "n rows"]) -> Array:
        def step(state: tuple[Array, Array], now: tuple[Array, Array]) -> tuple[tuple, Array]:
            output, cell = (each * now[1][:, None] for each in state)
            write, forget, read, content = jnp.split(now[0] + self.from_state(output), 4, -1)
            cell = jax.nn.sigmoid(forget + 1) * cell + jax.nn.sigmoid(write) * jnp.tanh(content)
            cell = cell.clip(-CLIP, CLIP)
            output = self.projection(jax.nn.sigmoid(read) * jnp.tanh(cell)).astype("float32")
            return (output := output.clip(-CLIP, CLIP), cell), output

        cells = jnp.zeros((x.shape[1], self.projection.kernel.shape[0]))
        return jax.lax.scan(step, (jnp.zeros(x.shape[1:]), cells), (self.from_input(x), goes_on))[1]


class BidirectionalLM(nnx.Module):
    """A state is the forward one and then the backward one. The two never meet."""

    def __init__(self, objective: Elmo, rngs: nnx.Rngs) -> None:
        model = objective.model
        self.vocabulary, self.settings = objective.vocabulary, objective.settings
        self.dropout, self.tokens = model.dropout, CharacterCNN(model, self.settings.filters, rngs)
        self.forward, self.backward = (
            nnx.List([LSTM(model, rngs) for _ in range(model.layers)]) for _ in range(2)
        )

    def __call__(
        self, ids: Int[Array, "rows n"], visibility: Visibility, context: Context
    ) -> Encoded:
        tokens = self.tokens(jnp.asarray(spell(self.vocabulary, self.settings.letters))[ids])
        documents = visibility.queries.documents
        documents = jnp.ones_like(ids) if documents is None else documents

        def read(stack: Any, way: int) -> Float[Array, "layers+1 rows n width"]:
            states, goes_on = [tokens[:, ::way]], _goes_on(documents[:, ::way])
            for layer, lstm in enumerate(stack):
                x = context.dropout(states[-1], self.dropout).swapaxes(0, 1)
                states.append(lstm(x, goes_on.T).swapaxes(0, 1) + (states[-1] if layer else 0))
            return jnp.stack(states)[:, :, ::way]

        states = jnp.concatenate([read(self.forward, 1), read(self.backward, -1)], -1)
        return Encoded(context.dropout(states[-1], self.dropout), states[:-1])


def _goes_on(documents: Int[Array, "*rows n"]) -> Bool[Array, "*rows n"]:
    """Whether each token follows one of its own text."""
    return (documents != 0) & (documents == jnp.roll(documents, 1, -1).at[..., 0].set(0))


class Elmo(Objective):
    settings: ElmoSettings
    own_backbone = True
    mixes_layers = True

    @property
    def states(self) -> tuple[int, int]:
        return self.model.layers, 2 * self.model.width

    @property
    def reach(self) -> int:
        """An LSTM has no positions to run out of."""
        return max(self.length, LEAST_REACH)

    def backbone(self, rngs: nnx.Rngs) -> Any:
        return BidirectionalLM(self, rngs)

    def heads(self, rngs: nnx.Rngs) -> dict[str, nnx.Module | nnx.Param]:
        return {
            "softmax": Dense(
                self.model, self.model.width, self.vocabulary.size, rngs, bias=True, role="head"
            )
        }

    def layout(self) -> Layout:
        return Packed(self.vocabulary, self.length)

    def prepare(self, row: Row, key: Array) -> tuple[Row, Counts]:
        row = row._replace(documents=jnp.minimum(row.documents, 1))
        return row, dict.fromkeys(("forward", "backward"), _goes_on(row.documents).sum())

    def term_weights(self) -> dict[str, float]:
        return {"forward": 0.5, "backward": 0.5}

    def _guessing(self, states: Array, documents: Array) -> dict[str, tuple[Array, Array]]:
        """For each direction and token: the state before it, or zeros, and whether it has one."""
        forward, backward = jnp.split(states, 2, -1)
        has_left, has_right = _goes_on(documents), _goes_on(documents[:, ::-1])[:, ::-1]
        return {
            "forward": (jnp.roll(forward, 1, 1) * has_left[..., None], has_left),
            "backward": (jnp.roll(backward, -1, 1) * has_right[..., None], has_right),
        }

    def loss(self, network: Network, batch: Row, carry: None, context: Context) -> Outcome:
        places = Places.in_order(batch.tokens.shape[1], batch.documents)
        states = network.backbone(batch.tokens, Visibility.among(places), context).states
        sums, metrics = {}, {}
        for way, (before, counted) in self._guessing(states, batch.documents).items():
            grades = graded(network.heads["softmax"](before), batch.tokens)
            sums[way], metrics[f"{way}_accuracy"] = summed(grades, counted)
        return Outcome(sums, metrics)

    def logits(self, network: Network, states: Array) -> Array:
        """The forward direction's, for the next token."""
        return network.heads["softmax"](states[..., : self.model.width])

    def scoring(self, network: Network) -> Scoring:
        return "plausibility"

    def token_scores(
        self, network: Network, ids: Int[Array, "rows n"], places: Places, targets: Targets
    ) -> Float[Array, "rows slots"]:
        """The mean of the two directions' log-probabilities."""
        assert places.documents is not None
        guessing = self._guessing(self.encode(network, ids, places).states, places.documents)
        logits = (network.heads["softmax"](targets.pick(before)) for before, _ in guessing.values())
        return -jnp.stack([graded(each, targets.ids)[0] for each in logits]).mean(0)
