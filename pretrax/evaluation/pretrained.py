"""What `pretrax.load` returns."""

import copy
import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from pretrax.data.chat import render_chat
from pretrax.data.framing import Frame, framed, get_opening
from pretrax.data.generation_config import as_list, check_generation_config, get_stop_ids
from pretrax.data.tokenizer import for_prompts
from pretrax.data.tokenizer_metadata import get_metadata
from pretrax.errors import PretraxError, suggest
from pretrax.evaluation.beam_search import Search
from pretrax.evaluation.decoding import Decoder
from pretrax.evaluation.denoising import Denoiser
from pretrax.evaluation.features import POOLINGS, Features, View
from pretrax.evaluation.filling import fill_masks
from pretrax.evaluation.parallelism import build_inference_mesh
from pretrax.evaluation.reader import Reader
from pretrax.evaluation.sampling import Sampling
from pretrax.evaluation.scoring import Scorer
from pretrax.evaluation.translation import translate
from pretrax.evaluation.word_counts import TokenCounts, WordCounts
from pretrax.evaluation.words import NO_WORD_VECTORS, neighbours
from pretrax.models.sharding import devices_along, shard_rows
from pretrax.objectives.baselines.counts import Counted
from pretrax.objectives.baselines.vectors import VECTORS
from pretrax.objectives.encoder_decoder import EncoderDecoder, logits_and_states
from pretrax.terminal import console
from pretrax.training import losses
from pretrax.training.blueprint import Blueprint, Weights, weights_of
from pretrax.training.stored import StoredRun, get_weight_sharding

Texts = str | Sequence[str]
"""A call that is given one text returns one result; given several, it returns one for each."""

MOST_DENSE_COUNTS = 2**30


class Pretrained:
    """Computes in float32 on the local devices, whatever the run was trained in."""

    weights: Weights

    def __init__(
        self,
        run: str | Path,
        best: bool = False,
        batch_tokens: int | None = None,
        given: tuple[Weights, int] | None = None,
        part: str | None = None,
        device_count: int | None = None,
    ) -> None:
        """`given` weights and their step take the place of a checkpoint."""
        self.stored = stored = StoredRun(run, part)
        self.config = stored.config
        self.tokenizer = for_prompts(stored.tokenizer)
        vocabulary = stored.objective.vocabulary
        self.objective = replace(
            stored.objective, model=stored.objective.model.replace(precision="float32")
        )
        self.blueprint = Blueprint(self.objective)
        self.mesh = build_inference_mesh(self.blueprint, device_count)
        weights, self.step = given or stored.weights(best, self.mesh)
        self.weights = self.blueprint.own(weights)
        self.reader = Reader(self.blueprint, self.weights, batch_tokens)
        causal = self.objective.causal
        self.frame = Frame(
            framed(self.tokenizer, vocabulary, "causal") if causal else self.tokenizer
        )

    def untrained(self) -> Self:
        """The same model with fresh weights: those that its run began with, if it began afresh."""
        key = losses.key_for(np.uint32(self.config.train.seed), losses.INITIALIZATION)
        specs = self.blueprint.specs
        shardings = {name: get_weight_sharding(spec, self.mesh) for name, spec in specs.items()}
        initialize = jax.jit(self.blueprint.initialize, out_shardings=shardings)
        return self.with_weights(initialize(key), 0)

    def with_weights(self, weights: Weights, step: int) -> Self:
        """Return a copy that shares what has been compiled, and runs where `weights` are."""
        other = copy.copy(self)
        other.weights, other.step = self.blueprint.own(weights), step
        other.reader = Reader(self.blueprint, other.weights, self.reader.batch_tokens)
        for cached in ("decoder", "_mask_filler", "_by_layer"):
            vars(other).pop(cached, None)
        return other

    def logits(
        self,
        ids: ArrayLike,
        real: ArrayLike | None = None,
        segments: ArrayLike | None = None,
        decoder_ids: ArrayLike | None = None,
    ) -> Float[Array, "rows n classes"]:
        """The main head's logits.

        `real` is false at padding, which goes on the right. `segments` is 1 in a pair's B.
        An encoder-decoder's logits follow each of its `decoder_ids`, which start with padding's id.
        """
        if (decoder_ids is None) == isinstance(self.objective, EncoderDecoder):
            raise PretraxError(
                "Give `decoder_ids` if the model is an encoder-decoder, and only then."
            )
        ids = self._checked(ids)
        written = None if decoder_ids is None else self._checked(decoder_ids)
        real = np.ones(ids.shape, bool) if real is None else np.asarray(real, bool)
        segments = np.zeros(ids.shape, int) if segments is None else np.asarray(segments, int)
        if not ids.shape == real.shape == segments.shape:
            raise PretraxError(f"`real` and `segments` must have the ids' shape, {ids.shape}.")
        if written is not None and len(written) != len(ids):
            raise PretraxError(f"Give {len(ids)} rows of `decoder_ids`, one for each of `ids`.")
        return self._compute_logits(ids, real, segments, written)

    def _compute_logits(self, ids: np.ndarray, *other_inputs: np.ndarray | None) -> Array:
        """Compute one batch, with its rows padded to a multiple of the batch's shard count."""
        row_count, length = ids.shape
        layout = self.reader.choose_layout(row_count, length)
        with layout.use_mesh():
            padding = [(0, -row_count % devices_along("rows")), (0, 0)]
            inputs = jax.tree.map(lambda x: np.pad(x, padding, mode="edge"), (ids, *other_inputs))
            return _logits(self.blueprint, row_count, layout.weights, *inputs)

    def _checked(self, ids: ArrayLike) -> np.ndarray:
        ids, size, model = np.asarray(ids), self.objective.vocabulary.size, self.objective.model
        if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
            raise PretraxError(
                f"Give integer ids of shape (rows, length), not {ids.dtype} {ids.shape}."
            )
        if ids.min() < 0 or ids.max() >= size:
            raise PretraxError(f"Ids must be from 0 to {size - 1}. Use this run's tokenizer.")
        if model.positions == "learned" and ids.shape[1] > (model.max_positions or 0):
            raise PretraxError(
                f"This model has {model.max_positions} positions. Cut the rows to that length."
            )
        return ids.astype(np.int32)

    def score(self, texts: Texts) -> Any:
        """The sum of a text's log-probabilities, as the objective defines them."""
        totals = Scorer(self.reader, self.frame).totals(self.frame.ids(_several(texts)))
        return totals.item() if isinstance(texts, str) else totals

    def embed(self, texts: Texts, layer: int = -1, pooling: str = "mean") -> np.ndarray:
        """A vector for a text. Layer 0 is the embeddings, and -1 the final states."""
        features, layers = self.features, self.objective.states[0]
        if isinstance(features, WordCounts):
            return self._dense_counts(features, texts)
        if not -layers - 1 <= layer <= layers:
            raise PretraxError(f"This model has the layers 0 to {layers}. Choose one of them.")
        if pooling not in (poolings := [p for p in POOLINGS if View(0, p) in features.views()]):
            raise PretraxError(f"This model has no pooling {pooling}. {suggest(pooling, poolings)}")
        ids = self.frame.ids(_several(texts))
        if cut := sum(len(each) > features.room for each in ids):
            console.print(f"{cut:,} of {len(ids):,} texts were cut to {features.room} tokens.")
        vectors = features.of_texts(ids, [View(layer, pooling)])[:, 0]
        return vectors[0] if isinstance(texts, str) else vectors

    def _dense_counts(self, features: WordCounts, texts: Texts) -> np.ndarray:
        rows = features.fitted(several := _several(texts))(several)
        if math.prod(rows.shape) > MOST_DENSE_COUNTS:
            most = MOST_DENSE_COUNTS // rows.shape[1]
            raise PretraxError(
                f"With a feature for each token, {most:,} texts fit an array. Give fewer at once."
            )
        return rows.toarray()[0] if isinstance(texts, str) else rows.toarray()

    @property
    def features(self) -> Features | WordCounts:
        if isinstance(self.objective, Counted) and self.objective.sparse:
            return TokenCounts(self.frame, self.objective, np.asarray(self.weights[VECTORS])[:, 0])
        return Features(self.reader, self.frame)

    def neighbours(self, words: Texts, count: int = 10) -> Any:
        """The nearest of the words that are one token, each with its cosine."""
        if not isinstance(features := self.features, Features):
            raise PretraxError(f"{NO_WORD_VECTORS} Use another run.")
        found = neighbours(features, _several(words), count)
        return found[0] if isinstance(words, str) else found

    @cached_property
    def decoder(self) -> Decoder:
        scoring = self.objective.scoring(self.blueprint.bind(self.weights))
        if scoring != "likelihood" or self.objective.task not in ("causal", None):
            raise PretraxError(
                f"The objective {self.config.objective_name} does not predict next tokens. "
                "Generate from a causal run, such as one of clm, or from diffusion. Use "
                "translate for an encoder-decoder, and --part for a part of a mixture."
            )
        return Decoder(self.blueprint, self.weights)

    def generate(
        self,
        prompt: Texts = "",
        tokens: int = 100,
        temperature: float = 0.8,
        seed: int = 0,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: Texts = (),
        at_once: int = 1,
        chat: bool = False,
    ) -> Any:
        """The prompt, and what follows it up to a `stop` or the document's end.

        Temperature 0 is greedy. A diffusion model reveals `at_once` tokens in each pass.
        With `chat`, a prompt is a user's message for the chat template, and only the reply returns.
        """
        sampling = Sampling.of(temperature, top_k, top_p, seed)
        prompts = _several(prompt)
        stop = _several(stop)
        if min(tokens, at_once) < 1 or "" in stop:
            raise PretraxError("Give at least 1 token to write, and no empty stop.")
        if chat:
            chats = [render_chat(self.tokenizer, [("user", text)], True) for text in prompts]
            texts = self.continued(self.frame.ids(chats), tokens, sampling, stop, at_once)
        else:
            opening = get_opening(self.tokenizer)
            # An empty prompt starts a document.
            start = self.frame.opening or [self.objective.vocabulary.eos]
            ids = [(opening + each) or start for each in self.frame.ids(prompts)]
            continued = self.continued(ids, tokens, sampling, stop, at_once)
            texts = [old + new for old, new in zip(prompts, continued, strict=True)]
        return texts[0] if isinstance(prompt, str) else texts

    def continued(
        self,
        prompts: list[list[int]],
        tokens: int,
        sampling: Sampling,
        stop: Sequence[str] = (),
        at_once: int = 1,
    ) -> list[str]:
        """The new text alone."""
        check_generation_config(self.tokenizer, self.objective.vocabulary.eos)
        generation_config = get_metadata(self.tokenizer).generation_config
        if (penalty := generation_config.get("repetition_penalty", 1)) != 1:
            sampling = sampling._replace(repetition_penalty=np.float32(penalty))
        stop = [*stop, *as_list(generation_config.get("stop_strings"))]
        ending = "|".join(map(re.escape, stop))
        stops = self._find_stop_tokens(stop)
        decode = self.tokenizer.decode
        if cut := sum(len(prompt) > self.objective.reach for prompt in prompts):
            console.print(
                f"{cut:,} prompts are read from their last {self.objective.reach} tokens."
            )
        writer = (
            Denoiser(self.blueprint, self.weights, at_once)
            if self.objective.any_order
            else self.decoder
        )
        texts, written = [], writer.continuations(prompts, tokens, sampling, stops)
        for old, new in zip(prompts, written, strict=True):
            whole = decode(old + new)  # a token's space can depend on the one before it
            text = whole[len(os.path.commonprefix([decode(old), whole])) :]  # noqa: RUF071
            texts.append(re.split(ending, text)[0] if stop else text)
        return texts

    def _find_stop_tokens(self, stop_strings: Sequence[str]) -> np.ndarray:
        """Return for each id whether it ends a text, or its token contains a stop string."""
        vocabulary = self.objective.vocabulary
        is_stop = np.zeros(vocabulary.size, bool)
        is_stop[get_stop_ids(self.tokenizer, vocabulary.eos)] = True
        if stop_strings:  # a stop that spans several tokens is only cut off afterwards
            pieces = self.tokenizer.decode_batch([[index] for index in range(vocabulary.size)])
            is_stop |= [any(stop in piece for stop in stop_strings) for piece in pieces]
            for index in vocabulary.special:  # these decode to nothing
                is_stop[index] |= vocabulary.spellings[index] in stop_strings
        return is_stop

    def translate(
        self,
        texts: Texts,
        beams: int = 4,
        length_penalty: float = 1.0,
        tokens: int | None = None,
        prefix: str = "",
    ) -> Any:
        """What an encoder-decoder writes for `prefix` and a text. One beam is greedy.

        A candidate's log-probability is divided by its length to the power of `length_penalty`.
        """
        if not isinstance(self.objective, EncoderDecoder):
            raise PretraxError(
                f"The objective {self.config.objective_name} has no decoder. "
                "Translate with a run of seq2seq or span_corruption."
            )
        check_generation_config(self.tokenizer, self.objective.vocabulary.eos, beam_search=True)
        search = Search(
            beams, float(length_penalty), self.objective.length if tokens is None else tokens
        )
        outputs = translate(
            self.blueprint, self._by_layer, self.frame, _several(texts), prefix, search
        )
        return outputs[0] if isinstance(texts, str) else outputs

    @cached_property
    def _by_layer(self) -> Weights:
        return self.blueprint.unstack(self.weights, always=True)

    @property
    def columns(self) -> tuple[str, str] | None:
        """Those that its training pairs came from."""
        names = self.stored.folder.read()[1].columns
        return (names[0], names[1]) if names else None

    def fill_mask(self, text: str, top_k: int = 5) -> list[list[dict[str, Any]]]:
        """For each [MASK] in the text, the likeliest tokens, with their ids and probabilities."""
        return fill_masks(self._mask_filler, self.frame, text, top_k)

    @cached_property
    def _mask_filler(self) -> Reader:
        """ELECTRA's generator stands in for it."""
        network = self.blueprint.bind(self.weights)
        objective, network = self.objective.generator(network) or (self.objective, network)
        if objective.scoring(network) != "pseudo_likelihood":
            raise PretraxError(
                f"The objective {self.config.objective_name} does not predict hidden tokens. "
                "Use a run of mlm, plm, rtd, diffusion or span_corruption."
            )
        return Reader(Blueprint(objective), weights_of(network))


def _several(texts: Texts) -> list[str]:
    several = [texts] if isinstance(texts, str) else list(texts)
    if not all(isinstance(text, str) for text in several):
        raise PretraxError("Give a text, or a list of texts.")
    return several


@partial(jax.jit, static_argnums=(0, 1))
@jax.default_matmul_precision("highest")
def _logits(blueprint: Blueprint, row_count: int, weights: Weights, *inputs: Any) -> Array:
    logits, _ = logits_and_states(blueprint.objective, blueprint.bind(weights), *shard_rows(inputs))
    return logits[:row_count]
