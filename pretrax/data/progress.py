"""Shows how far a long pass over the text has come."""

import time
from collections.abc import Iterable, Iterator

from rich import progress

from pretrax.data.pieces import Piece
from pretrax.terminal import console

SECONDS_BETWEEN_LINES = 15
_CHARACTERS_BETWEEN_UPDATES = 1_000_000


def tracked(pieces: Iterable[Piece], action: str, characters: int | None) -> Iterator[Piece]:
    """With a bar on a terminal, and elsewhere a line now and then."""
    columns = action, progress.BarColumn(), "{task.fields[done]}", progress.TimeRemainingColumn()
    bar = progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    )
    task = bar.add_task(action, total=characters, done="")
    done, shown, printed_at = 0, 0, time.monotonic()
    with bar:
        for piece in pieces:
            yield piece
            done += len(piece.text)
            if done - shown < _CHARACTERS_BETWEEN_UPDATES:
                continue
            shown = done
            words = f"{done / characters:.0%}" if characters else f"{done // 10**6:,}M characters"
            bar.update(task, completed=done, done=words)
            if bar.disable and time.monotonic() - printed_at >= SECONDS_BETWEEN_LINES:
                printed_at = time.monotonic()
                console.print(f"{action}: {words}")
