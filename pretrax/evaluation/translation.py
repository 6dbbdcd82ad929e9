"""Translating texts and users' files, and BLEU and chrF by sacrebleu."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pretrax.data import parallel
from pretrax.data.framing import Frame
from pretrax.data.settings import DataSettings
from pretrax.errors import PretraxError
from pretrax.evaluation.beam_search import Search
from pretrax.evaluation.scores import Score
from pretrax.objectives.tallies import Tally
from pretrax.terminal import console
from pretrax.training.blueprint import Blueprint, Weights

MOST_BEAMS, MOST_TOKENS, MOST_PENALTY = 1024, 65_536, 10


def translate(
    blueprint: Blueprint,
    weights: Weights,
    frame: Frame,
    texts: Sequence[str],
    prefix: str,
    search: Search,
) -> list[str]:
    """A blank text gives a blank one."""
    objective, eos = blueprint.objective, blueprint.objective.vocabulary.eos
    most = objective.length if objective.model.positions == "learned" else MOST_TOKENS
    if not (1 <= search.beams <= MOST_BEAMS and 1 <= search.tokens <= most):
        raise PretraxError(f"Give 1 to {MOST_BEAMS:,} beams, and 1 to {most:,} tokens.")
    if not abs(search.penalty) <= MOST_PENALTY:
        raise PretraxError(f"Give a length penalty from -{MOST_PENALTY} to {MOST_PENALTY}.")
    sources, room = [text.strip() for text in texts], objective.length - 1
    distinct = list(dict.fromkeys(filter(None, sources)))
    ids = frame.ids([prefix + source for source in distinct])
    if cut := sum(len(each) > room for each in ids):
        console.print(f"{cut:,} of {len(ids):,} texts were cut to {room} tokens.")
    found = search.best(blueprint, weights, [[*each[:room], eos] for each in ids])
    if cut := sum(each.ids[-1:] != [eos] for each in found):
        console.print(
            f"{cut:,} of {len(ids):,} outputs had not ended after {search.tokens} tokens."
        )
    decoded = frame.tokenizer.decode_batch([each.ids for each in found])
    written = dict(zip(distinct, decoded, strict=True))
    return [written.get(source, "").strip() for source in sources]


def read_sources(
    file: Path, reference: Path | None, settings: DataSettings, columns: parallel.Pair | None
) -> tuple[list[str], list[str] | None]:
    """The references are the lines of `reference`, or else the file's own."""
    for path in (file, reference):
        if path and not path.is_file():
            raise PretraxError(f"There is no file {path}. Check the path.")
    sources, references = parallel.sources_in(file, settings, columns)
    if not any(map(str.strip, sources)):
        raise PretraxError(f"{file} has no text to translate. Give a text on each line.")
    if reference:
        references = list(parallel.lines_of(reference, settings.encoding))
        if any(sources[len(references) :]) or any(references[len(sources) :]):
            raise PretraxError(
                f"{file} has {len(sources):,} texts, and {reference} has {len(references):,} "
                "lines. Give a line for each text."
            )
    return sources, references


def translation_scores(
    written: Sequence[str], references: Sequence[str], **details: Any
) -> list[Score]:
    """With sacrebleu's defaults: cased, its 13a tokenizer, and one reference."""
    from sacrebleu.metrics import BLEU, CHRF

    def score(name: str, metric: Any) -> Score:
        # Its public calls give no sums for each sentence, which the interval needs.
        sums = np.array(metric._extract_corpus_statistics(written, [references]), float)

        def reduce(total: np.ndarray) -> float:
            value = metric._compute_score_from_stats(total.astype(int).tolist()).score
            return min(value, 100.0)  # A perfect BLEU rounds to 100.00000000000004.

        tally = Tally(name, sums, len(written), 0.0, reduce)
        return Score.of(tally, signature=str(metric.get_signature()), **details)

    return [score("bleu", BLEU(force=True)), score("chrf", CHRF())]
