"""Where a run's figures go: metrics.jsonl and TensorBoard."""

import contextlib
import json
import mmap
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from pretrax.files import in_bucket
from pretrax.training.run_folder import RunFolder

Record = dict[str, Any]


class MetricsLog:
    """Opening it drops the lines past `step`, which a resumed run is about to write again."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self.bucket = folder if in_bucket(folder.path) else None
        if self.bucket:  # logged here, and copied there before each checkpoint
            self.staging = tempfile.TemporaryDirectory()
            folder = RunFolder(self.staging.name)
            if self.bucket.metrics_file.exists():
                folder.metrics_file.write_bytes(self.bucket.metrics_file.read_bytes())
        self.folder = folder
        self.file = folder.metrics_file.open("a+b", buffering=0)
        self.file.truncate(_end_of_step(folder.metrics_file, step))
        folder.tensorboard.mkdir(exist_ok=True)
        # SummaryWriter's thread dies on a full disk, and its queue then blocks forever.
        # The suffix keeps a restart within the same second from overwriting the last file.
        self.events = EventsWriter(str(folder.tensorboard / "events"), filename_suffix=f".{step}")
        # TensorBoard discards earlier files' events from this step on.
        restart = SessionLog(status=SessionLog.START)
        self.events.write_event(Event(wall_time=time.time(), step=step + 1, session_log=restart))

    def write(self, record: Record) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self.file.write(json.dumps(record).encode() + b"\n")
        event = Event(wall_time=time.time(), step=record["step"])
        for name, value in record.items():
            if name != "step" and value is not None:
                group = "valid" if name.startswith("valid_") else "train"
                tag = f"{group}/{name.removeprefix('valid_')}"
                event.summary.value.add(tag=tag, simple_value=value)
        self.events.write_event(event)
        self.events.flush()

    def sync(self) -> None:
        """Before a checkpoint: a run must not resume from a step whose lines are lost."""
        os.fsync(self.file.fileno())
        if self.bucket:
            for file in filter(Path.is_file, self.folder.path.rglob("*")):
                (self.bucket.path / file.relative_to(self.folder.path)).write_bytes(
                    file.read_bytes()
                )

    def close(self) -> None:
        self.file.close()
        self.events.close()


def _end_of_step(path: Path, step: int) -> int:
    """Where the whole lines up to `step` end. It reads backward, so a long run costs no more."""
    if not path.stat().st_size:
        return 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = text.rfind(b"\n") + 1
        while end:
            start = text.rfind(b"\n", 0, end - 1) + 1
            with contextlib.suppress(ValueError):  # what a power cut left of a line
                if json.loads(text[start:end])["step"] <= step:
                    break
            end = start
    return end


class NoLog(MetricsLog):
    """That of every process but the leader."""

    def __init__(self) -> None: ...

    def write(self, record: Record) -> None: ...

    def sync(self) -> None: ...

    def close(self) -> None: ...
