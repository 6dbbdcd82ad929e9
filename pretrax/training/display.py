"""A run's progress on the terminal."""

import contextlib
import datetime
from collections.abc import Iterator

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from pretrax.terminal import console
from pretrax.training.logs import Record


class Display:
    """A progress bar on a terminal; elsewhere, a plain line for each logged step."""

    def __init__(self, start: int, steps: int) -> None:
        self.steps = steps
        status = TextColumn("{task.description}", markup=False)
        self.bar = Progress(BarColumn(20), MofNCompleteColumn(), status, console=console)
        self.task = self.bar.add_task("compiling", completed=start, total=steps)
        self.has_record = False

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        with self.bar if console.is_terminal else contextlib.nullcontext():
            yield

    def set_completed(self, step: int) -> None:
        """Move the bar to `step`. The loss and the speed stay those of the last record."""
        self.bar.update(self.task, completed=step)
        if not self.has_record:
            self.bar.update(self.task, description="training")

    def update(self, record: Record, seconds_per_step: float, logged: bool) -> None:
        step, status = record["step"], f"loss {record['loss']:.4f}"
        if speed := record["tokens_per_second"]:
            left = datetime.timedelta(seconds=round((self.steps - step) * seconds_per_step))
            status += f"  {speed:,.0f} tokens/s  {left} left"
        if share := record.get("utilization"):
            status += f"  {share:.0%} MFU"
        self.bar.update(self.task, description=status)
        self.has_record = True
        if logged and not console.is_terminal:
            console.print(f"step {step}/{self.steps}  {status}")
        if "valid_loss" in record:
            score = f", score {record['valid_score']:.4f}" if "valid_score" in record else ""
            console.print(
                f"step {step}/{self.steps}  validation loss {record['valid_loss']:.4f}{score}"
            )
