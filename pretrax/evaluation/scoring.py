"""Scoring text of any length, in whichever way the objective does it."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Array

from pretrax.data.examples import Example, ExampleRows
from pretrax.data.framing import Frame
from pretrax.errors import PretraxError
from pretrax.evaluation.reader import Reader, deduplicated
from pretrax.objectives import Network, Objective, Targets
from pretrax.objectives.tasks.base import places_of

CANNOT_SCORE = "This objective has no head that scores text."


def _token_scores(
    objective: Objective, network: Network, rows: ExampleRows, targets: Targets
) -> Array:
    return objective.token_scores(network, rows.tokens, places_of(rows), targets)


class Scorer:
    """Each token is scored once. `window` counts the markers too."""

    def __init__(
        self, reader: Reader, frame: Frame, window: int | None = None, stride: int | None = None
    ) -> None:
        objective = reader.objective
        self.reader, self.frame = reader, frame
        self.kind = objective.scoring(reader.blueprint.bind(reader.weights))
        self.window = objective.reach if window is None else window
        longest = objective.model.max_positions if objective.model.positions == "learned" else None
        if not 4 <= self.window <= (longest or self.window):
            raise PretraxError(f"Give a window of 4 to {longest or 'any number of'} tokens.")
        self.room = self.window - frame.markers()
        self.stride = self.window // 2 if stride is None else stride
        if not 1 <= self.stride <= self.room:
            raise PretraxError(f"Give a stride of 1 to {self.room}, so that no token is skipped.")

    def examples(self, ids: Sequence[int], first: int = 0) -> Iterator[Example]:
        """Those that score the tokens from `first` on."""
        if self.kind == "pseudo_likelihood":
            yield from self.hidden(ids, range(first, len(ids)))
            return
        while first < len(ids):
            stop = min(len(ids), max(self.room, first + self.stride))
            begin = max(0, stop - self.room)
            if self.kind == "likelihood" and begin:  # the token before stands in for the marker
                example, start = Example.of(ids[begin - 1 : stop]), 1
            else:
                example, start = self.frame.around(ids[begin:stop])
            yield example.marked(slice(start + first - begin, start + stop - begin))
            first = stop

    def hidden(self, ids: Sequence[int], targets: Iterable[int]) -> Iterator[Example]:
        """A copy for each target, of the window that has it nearest to its middle."""
        shown = None
        for target in targets:
            begin = max(0, min(target - self.room // 2, len(ids) - self.room))
            if begin != shown:
                shown, (example, start) = begin, self.frame.around(ids[begin : begin + self.room])
            yield example.marked(start + target - begin)

    def read(self, examples: Iterable[tuple[int, Example]]) -> tuple[np.ndarray, np.ndarray]:
        """From examples with owners: each one's sum of scores and count of them, and its owner."""
        if self.kind is None:
            raise PretraxError(f"{CANNOT_SCORE} Use a run of clm or mlm, say.")
        owners: list[int] = []

        def noting_owners() -> Iterator[Example]:
            for owner, example in examples:
                owners.append(owner)
                yield example

        outputs = self.reader.read(_token_scores, noting_owners())
        sums = {index: (scores.sum(dtype=float), len(scores)) for index, scores in outputs}
        return np.array([sums[i] for i in range(len(sums))]).reshape(-1, 2), np.array(owners, int)

    def totals(
        self, texts: Sequence[Sequence[int]], firsts: Sequence[int] | None = None
    ) -> np.ndarray:
        """Each text's score, from its `first` token on. Equal texts get exactly equal scores."""
        keys, order = deduplicated(zip(map(tuple, texts), firsts or [0] * len(texts), strict=True))
        sums, owners = self.read(
            (index, example) for index, key in enumerate(keys) for example in self.examples(*key)
        )
        return np.bincount(owners, sums[:, 0], len(keys))[order]
