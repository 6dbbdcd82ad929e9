"""The first pass over a source, which counts its text and caches its content hashes."""

import json
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pretrax.data.entries import cache_entry
from pretrax.data.hashing import LINE_DTYPE, PIECE_DTYPE, HashBatch, hash_pieces, join_batches
from pretrax.data.progress import tracked
from pretrax.data.sources import Source
from pretrax.errors import PretraxError

BATCH_HASHES = 1 << 17


class Survey:
    """It reads `source` at first use, and so meets any bad input before tokenization starts."""

    def __init__(self, source: Source) -> None:
        self.source = source

    @cached_property
    def key(self) -> str:
        return self.source.key()

    @property
    def characters(self) -> int:
        return self._counts["characters"]

    @property
    def letters(self) -> int:
        return self._counts["letters"]

    @property
    def pieces(self) -> int:
        return self._counts["pieces"]

    @property
    def windows(self) -> int:
        return self._counts["windows"]

    @property
    def skipped(self) -> Counter[str]:
        return Counter(self._counts["skipped"])

    def load(self) -> Path:
        """Read the source now unless its hashes are cached, and return their directory."""
        return self._directory

    def check_unchanged(self) -> None:
        if self.source.key() != self.key:
            raise PretraxError("The text changed while it was being read. Run the command again.")

    def read_pieces(self) -> Iterator[np.ndarray]:
        """Yield the `pieces` of each `HashBatch`."""
        with (self._directory / "pieces.bin").open("rb") as file:
            for piece_count, *_ in self._counts["batches"]:
                yield np.fromfile(file, PIECE_DTYPE, piece_count)

    def read_batches(self) -> Iterator[HashBatch]:
        # Unlike a memory map, reading does not leave the pages in this process's resident memory.
        with (self._directory / "windows.bin").open("rb") as file:
            for pieces, (_, window_count, line_count) in zip(
                self.read_pieces(), self._counts["batches"], strict=True
            ):
                hashes = np.fromfile(file, "<u8", window_count)
                offsets = np.fromfile(file, "<u4", window_count)
                lines = np.fromfile(file, LINE_DTYPE, line_count)
                yield HashBatch(pieces, hashes, pieces["start"][0] + offsets, lines)

    @cached_property
    def _counts(self) -> dict[str, Any]:
        return json.loads((self._directory / "counts.json").read_bytes())

    @cached_property
    def _directory(self) -> Path:
        return cache_entry("surveys", self.key, self._write_hashes)

    def _write_hashes(self, directory: Path) -> None:
        skipped: Counter[str] = Counter()
        totals: Counter[str] = Counter()
        batch_sizes = []
        with (
            (directory / "pieces.bin").open("wb") as piece_file,
            (directory / "windows.bin").open("wb") as window_file,
        ):
            batches = hash_pieces(tracked(self.source.pieces(skipped), "Reading", None))
            for pieces, hashes, stops, lines in join_batches(batches, BATCH_HASHES):
                piece_file.write(pieces.tobytes())
                window_file.write(hashes.astype("<u8").data)
                window_file.write((stops - pieces["start"][0]).astype("<u4").data)
                window_file.write(lines.tobytes())
                batch_sizes.append([len(pieces), len(hashes), len(lines)])
                totals.update(
                    characters=int(pieces["characters"].sum()),
                    letters=int(pieces["stop"][-1] - pieces["start"][0]),
                    pieces=len(pieces),
                    windows=len(hashes),
                )
        if not batch_sizes:
            raise PretraxError(
                f"{self.source.label} holds no text. Check data.field and the files."
            )
        self.check_unchanged()
        counts = {**totals, "skipped": skipped, "batches": batch_sizes}
        (directory / "counts.json").write_text(json.dumps(counts))
