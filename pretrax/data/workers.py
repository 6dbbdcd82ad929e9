"""Encodes a stream of pieces on all cores, in order and in bounded memory."""

import os
import signal
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

import loky
from tokenizers import Tokenizer

from pretrax.data.encoder import Block, Encoder
from pretrax.data.pieces import Piece, cut

BATCH_CHARACTERS = 200_000
MAX_PIECE_CHARACTERS = 200_000
CHARACTERS_A_WORKER = 4_000_000
"""Less text than this does not repay starting a process."""
MOST_WORKERS = 16
"""About as many as one reading process can feed."""

Batch = dict[str, list[Piece]]
_encoder: Encoder


def encode(
    pieces: Iterable[tuple[str, Piece]], characters: int, tokenizer: Tokenizer
) -> Iterator[dict[str, Block]]:
    """For each batch of (part, piece) pairs, a block for each part."""
    workers = min(loky.cpu_count(), characters // CHARACTERS_A_WORKER, MOST_WORKERS)
    if workers < 2:
        encoder = Encoder(tokenizer.to_str())
        for batch in _batches(pieces):
            yield {part: encoder.encode(batch[part]) for part in batch}
        return
    # Processes, because finding boundaries holds the GIL for a quarter of the time. Unlike
    # multiprocessing, loky neither forks JAX's threads nor runs the user's script again.
    with loky.ProcessPoolExecutor(
        workers,
        initializer=_start_worker,
        initargs=(tokenizer.to_str(), os.getpid()),
        env={"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"},
    ) as pool:
        queue: deque[Future[dict[str, Block]]] = deque()
        for batch in _batches(pieces):
            queue.append(pool.submit(_work, batch))
            if len(queue) > 3 * workers:
                yield queue.popleft().result()
        yield from (future.result() for future in queue)


def _batches(pieces: Iterable[tuple[str, Piece]]) -> Iterator[Batch]:
    batch: Batch = defaultdict(list)
    size = 0
    for part, piece in _cut_oversized(pieces):
        batch[part].append(piece)
        size += len(piece.text)
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = defaultdict(list), 0
    yield batch


def _cut_oversized(pieces: Iterable[tuple[str, Piece]]) -> Iterator[tuple[str, Piece]]:
    """Cut a very long side of a pair, whose sentence boundaries would take quadratic time."""
    for part, piece in pieces:
        if len(piece.text) <= MAX_PIECE_CHARACTERS:
            yield part, piece
        else:
            yield from ((part, each) for each in cut([(piece.text, True)]))


def _start_worker(tokenizer_json: str, parent: int) -> None:
    global _encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()
    _encoder = Encoder(tokenizer_json)


def _exit_after(parent: int) -> None:
    """A worker whose parent was killed would otherwise wait on their pipe for ever."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _work(batch: Batch) -> dict[str, Block]:
    return {part: _encoder.encode(batch[part]) for part in batch}
