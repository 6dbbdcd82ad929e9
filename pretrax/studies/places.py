"""The shares of this machine that a sweep's workers get."""

import os
from typing import NamedTuple

import loky
import threadpoolctl

from pretrax.errors import PretraxError

SHARED_MEMORY_FRACTION = 0.8
"""The fraction of a GPU's memory that the workers on it divide equally."""


class Place(NamedTuple):
    """It runs one trial at a time."""

    environment: dict[str, str]
    cores: tuple[int, ...] = ()
    """If there are none, it may use any."""
    threads: int | None = None
    """For NumPy and scikit-learn, whose threads spin while they wait for a shared core."""

    def enter(self) -> None:
        """Before JAX starts, which looks at the environment and the cores."""
        os.environ.update(self.environment)
        if self.cores:
            os.sched_setaffinity(0, self.cores)
        if self.threads:
            threadpoolctl.threadpool_limits(self.threads)  # for the libraries loaded so far
            os.environ["OMP_NUM_THREADS"] = str(self.threads)  # and for the rest


def local_places(platform: str, devices: int, each: int, workers: int | None) -> list[Place]:
    """By default, one for every `each` GPUs; or else one for the whole machine."""
    if platform not in ("cpu", "gpu") and (workers or 1) > 1:
        raise PretraxError("One process holds all of a host's TPUs. Leave out --workers.")
    places = _on_gpus(devices, each, workers) if platform == "gpu" else _on_cores(workers or 1)
    share = max(1, loky.cpu_count() // len(places))
    return [place._replace(threads=share) for place in places] if len(places) > 1 else places


def _on_cores(workers: int) -> list[Place]:
    """Threads that share a core wait for one another, so each worker gets its own."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if workers > len(cores):
        return [Place({})] * workers
    each = len(cores) // workers  # the same for all, or a budget in seconds would be unfair
    return [Place({}, tuple(cores[index * each :][:each])) for index in range(workers)]


def _on_gpus(devices: int, each: int, workers: int | None) -> list[Place]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    ids = visible.split(",") if visible else list(map(str, range(devices)))
    groups = [",".join(ids[i : i + each]) for i in range(0, max(1, len(ids) - each + 1), each)]
    dealt = [groups[index % len(groups)] for index in range(workers or len(groups))]
    places = []
    for group in dealt:
        environment = {"CUDA_VISIBLE_DEVICES": group}
        if (worker_count := dealt.count(group)) > 1:
            environment["XLA_CLIENT_MEM_FRACTION"] = f"{SHARED_MEMORY_FRACTION / worker_count:.3f}"
            # jaxlib raises if this deprecated variable has a value too.
            environment["XLA_PYTHON_CLIENT_MEM_FRACTION"] = ""
        places.append(Place(environment))
    return places
