"""T5's span corruption (Raffel et al., 2020): sentinels stand for spans, which a decoder writes."""

from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int
from pydantic import Field

from pretrax.data.layouts import Layout, Packed, Row
from pretrax.data.vocabulary import SENTINELS
from pretrax.errors import PretraxError
from pretrax.models import Context, Places, Source, Visibility
from pretrax.objectives.base import Counts, Network, Scoring, View
from pretrax.objectives.encoder_decoder import DecoderSettings, EncoderDecoder, Forced
from pretrax.objectives.selection import choose_tokens
from pretrax.objectives.targets import Targets


class SpanSettings(DecoderSettings):
    rate: Annotated[float, Field(gt=0, le=0.9)] = 0.15
    """The noise density: the share of the text's tokens that lie in spans."""
    mean_span: Annotated[float, Field(ge=1)] = 3.0
    """The mean number of tokens in a span."""
    placement: Literal["anywhere", "paper"] = "anywhere"
    """In T5's code, a row always starts with clean text and ends with a span."""


class SpanCorruption(EncoderDecoder):
    """`data.length` is that of the encoder's input, so a row of text is a little longer."""

    settings: SpanSettings
    needs_sentinels = True

    def counts(self, tokens: int) -> tuple[int, int]:
        """The noise tokens and the spans of a text."""
        noise = max(0, min(max(round(self.settings.rate * tokens), 1), tokens - 1))
        return noise, min(max(round(noise / self.settings.mean_span), 1), noise, tokens - noise)

    @property
    def text_length(self) -> int:
        """The most tokens whose input, with its sentinels and EOS, fits."""

        def input_length(tokens: int) -> int:
            noise, spans = self.counts(tokens)
            return tokens - noise + spans + 1

        tokens = self.length - 1
        while input_length(tokens + 1) <= self.length:
            tokens += 1
        return tokens

    @property
    def target_length(self) -> int:
        return sum(self.counts(self.text_length)) + 1

    def check(self) -> None:
        if (spans := self.counts(self.text_length)[1]) > SENTINELS:
            raise PretraxError(
                f"A row would have {spans} spans, and there are {SENTINELS} sentinels. "
                "Raise objective.mean_span, or lower objective.rate or data.length."
            )
        positions = self.model.max_positions or self.length
        if self.model.positions == "learned" and self.target_length > positions:
            raise PretraxError(
                f"The targets need model.max_positions={self.target_length}. Set that."
            )

    def layout(self) -> Layout:
        return Packed(self.vocabulary, self.text_length)

    def noise_mask(self, key: Array, tokens: Int[Array, ""]) -> Bool[Array, " n"]:
        """The noise is cut into spans, and each goes into a gap of its own in the clean text."""
        columns, (cut_key, gap_key) = jnp.arange(self.text_length), jax.random.split(key)
        noise, spans = jnp.array([self.counts(n) for n in range(len(columns) + 1)])[tokens]
        clean, paper = tokens - noise, self.settings.placement == "paper"
        cuts = choose_tokens(cut_key, (columns > 0) & (columns < noise), spans - 1)
        open_gaps = (columns > 0) & (columns < clean) if paper else columns <= clean
        gaps = choose_tokens(gap_key, open_gaps, spans - paper) | (paper & (columns == clean))
        places = jnp.flatnonzero(gaps, size=len(columns))[jnp.cumsum(cuts)] + columns
        places = jnp.where(columns < noise, places, len(columns))
        return jnp.zeros(len(columns), bool).at[places].set(True, mode="drop")

    def prepare(self, row: Row, key: Array) -> tuple[Forced, Counts]:
        real = row.documents != 0
        noise = self.noise_mask(key, real.sum())
        opens = noise & ~jnp.append(False, noise[:-1])
        sentinels = jnp.array(self.vocabulary.sentinels)[jnp.cumsum(opens) - 1]
        shown = jnp.where(noise, sentinels, row.tokens)
        source = self._ended(shown, real & (opens | ~noise), self.length)
        both, kept = jnp.c_[sentinels, row.tokens].ravel(), jnp.c_[opens, noise].ravel()
        target = self._ended(both, kept, self.target_length)
        example = Forced.of(*source, *target, self.start)._replace(notes=(shown, noise))
        return example, {"tokens": example.targets.weights.sum()}

    def _ended(self, ids: Array, kept: Bool[Array, " n"], length: int) -> tuple[Array, Array]:
        """The ids that are kept, then EOS, then padding; and 1 where it is not padding."""
        columns, count = jnp.arange(length), kept.sum()
        rest = jnp.where(columns == count, self.vocabulary.eos, self.vocabulary.pad)
        ids = jnp.where(columns < count, ids[jnp.flatnonzero(kept, size=length)], rest)
        return ids, ((columns <= count) & (count > 0)).astype(jnp.int32)

    def view(self, row: Row, example: Forced) -> View:
        shown, noise = example.notes
        return View(shown, Targets(jnp.arange(len(noise)), row.tokens, noise))

    def scoring(self, network: Network) -> Scoring:
        return "pseudo_likelihood"

    def target_logits(
        self, network: Network, ids: Int[Array, "rows n"], places: Places, targets: Targets
    ) -> Float[Array, "rows slots vocabulary"]:
        """Each target becomes a span. A decoder of its own reads the start and that sentinel."""
        chosen = targets.chosen(ids.shape[1])
        earlier = jnp.cumsum(chosen, 1) - chosen
        firsts = jnp.arange(ids.shape[1]) - places.positions
        numbers = earlier - jnp.take_along_axis(earlier, firsts, 1)
        ids = jnp.where(chosen, jnp.array(self.vocabulary.sentinels)[numbers], ids)

        columns = jnp.repeat(targets.columns, 2, 1)
        slots = jnp.arange(columns.shape[1])[None]
        inputs = jnp.where(slots % 2, jnp.take_along_axis(ids, columns, 1), self.start)
        own = Places(slots % 2, jnp.broadcast_to(slots // 2 + 1, inputs.shape))
        source = Source(
            self.encode(network, ids, places).states, Visibility(places.at(columns), places)
        )
        visibility = Visibility.among(own, causal=True, packed=True)
        states = self.decode(network, inputs, visibility, source, Context.inference())
        return network.token_logits(states[:, 1::2])
