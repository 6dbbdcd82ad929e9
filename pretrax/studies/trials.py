"""One run of a sweep, as the job that a worker process carries out.

This module imports no JAX: a worker chooses its devices first.
"""

import json
import os
import signal
import sys
import threading
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import submitit

from pretrax.allocator import tune_allocator
from pretrax.errors import Diverged, PretraxError, Stopped
from pretrax.studies.places import Place
from pretrax.user_code.trust import allow_stored_code


class Ending(NamedTuple):
    status: str
    """ "finished", "diverged" or "failed". Only a failed trial is tried again."""
    reason: str = ""


def ending_file(run: Path) -> Path:
    return run.with_name(f"{run.name}.json")


def ending_of(run: Path) -> Ending | None:
    """None if the trial has not come to an end."""
    try:
        return Ending(**json.loads(ending_file(run).read_bytes()))
    except FileNotFoundError, ValueError:  # or it is being written
        return None


@dataclass
class Trial(submitit.helpers.Checkpointable):
    title: str
    folder: Path
    values: dict[str, dict[str, Any]]
    measures: list[tuple]
    """As plain tuples."""
    fingerprints: dict[str, Any] = field(default_factory=dict)
    """Of the inputs as the sweep resolved them, by setting."""
    trust_code: bool = False
    steps: int | None = None
    """Those of the arm's stored runs, if its budget would now come to others."""
    points: int = 1
    floor: bool = False
    place: Place | None = None

    def end(self, ending: Ending | None) -> None:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        if ending:
            ending_file(self.folder).write_text(json.dumps(ending._asdict()), encoding="utf-8")
        else:
            ending_file(self.folder).unlink(missing_ok=True)

    def __call__(self, parent: int | None = None) -> None:
        """It saves and stops if the process `parent` ends."""
        if self.place:
            self.place.enter()
        if parent:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit ignores it
        # The worker of a killed sweep may still be saving.
        with filelock.FileLock(self.folder.with_name(f".{self.folder.name}.lock")):
            try:
                _prepare_process(parent)
                with allow_stored_code(self.trust_code):
                    self._train_and_score()
                self.end(Ending("finished"))
            except Stopped:
                sys.exit(128 + signal.SIGTERM)
            except Diverged as error:
                self.end(Ending("diverged", str(error).partition(". ")[0].rstrip(".") + "."))
            except Exception as error:
                traceback.print_exc()
                kind = "" if isinstance(error, PretraxError) else f"{type(error).__name__}: "
                self.end(Ending("failed", f"{kind}{error}"[:500]))

    def _check_inputs(self, actual: dict[str, Any]) -> None:
        if changed := [key for key, value in self.fingerprints.items() if actual.get(key) != value]:
            raise PretraxError(
                f"The content of {', '.join(changed)} has changed since the sweep began. Restore "
                "it and repeat the command, or start a sweep in a new directory."
            )

    def _train_and_score(self) -> None:
        from pretrax.data.corpus import COPIES_REMOVED
        from pretrax.studies.measures import Measure
        from pretrax.studies.scorecards import Scorecard
        from pretrax.studies.selection_text import TrialInputs
        from pretrax.training import diagnosis, session
        from pretrax.training.config import Config
        from pretrax.training.loop import Watch
        from pretrax.training.resuming import fingerprint_inputs
        from pretrax.training.run_folder import RunFolder

        config, folder = Config.parse(self.values), RunFolder(self.folder)

        def gather_inputs(earlier: RunFolder | None) -> TrialInputs:
            inputs = TrialInputs(config, earlier, COPIES_REMOVED in self.fingerprints)
            self._check_inputs(fingerprint_inputs(config, inputs))
            return inputs

        scorecard = Scorecard(folder, [Measure(*measure) for measure in self.measures])
        watch = Watch(self.points, scorecard.look)
        result = session.train(config, self.folder, gather_inputs, watch=watch, steps=self.steps)
        scorecard.conclude(diagnosis.select_step(result), self.floor)


def _prepare_process(parent: int | None) -> None:
    tune_allocator()
    if parent:
        threading.Thread(target=_stop_after, args=(parent,), daemon=True).start()


def _stop_after(parent: int) -> None:
    try:
        while True:
            os.kill(parent, 0)
            time.sleep(0.5)
    except ProcessLookupError:
        os.kill(os.getpid(), signal.SIGTERM)
