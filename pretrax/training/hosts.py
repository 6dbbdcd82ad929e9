"""The processes of one run, and what they must agree on. One process is the simplest case."""

import contextlib
import importlib.util
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from orbax.checkpoint import multihost as orbax_multihost

from pretrax.data.entries import digest_of
from pretrax.errors import PretraxError
from pretrax.terminal import console

HEARTBEAT_SECONDS = 15
"""The others end this long after a process has died, unless its connections close first."""
BARRIER_TIMEOUT_SECONDS = 3600
"""How long a live process may lag behind the others, for example while it compiles."""

_reduction_ids = itertools.count()


def connect(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Joins the other processes: those that are named, or else those of Slurm or of a TPU pod."""
    if jax.distributed.is_initialized() or processes == 1:
        return
    if (coordinator, processes, process_id) != (None, None, None):
        if not (coordinator and ":" in coordinator and process_id in range(processes or 0)):
            raise PretraxError(
                "Give all of --coordinator HOST:PORT, --processes N, and a --process-id from 0 to "
                "N - 1."
            )
        # By default it would listen on every interface, even for a run on loopback.
        local = coordinator.startswith(("127.", "localhost:"))
        _initialize(
            coordinator_address=coordinator,
            num_processes=processes,
            process_id=process_id,
            coordinator_bind_address=coordinator if local else None,
            cluster_detection_method="deactivate",
        )
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        _initialize(local_device_ids=slurm_gpus(os.environ))
    elif has_tpu():
        _connect_tpu_hosts()


def has_tpu() -> bool:
    """Return whether this host has libtpu and a TPU's device file, without starting JAX."""
    device_files = [*Path("/dev").glob("accel*"), *Path("/dev").glob("vfio/0")]
    return bool(device_files and importlib.util.find_spec("libtpu"))


def _connect_tpu_hosts() -> None:
    """Join the other hosts of a TPU pod. A single host needs no connection."""
    try:
        _initialize()
    except (ValueError, PretraxError) as error:
        # JAX found no cluster, as in a notebook, or the program has already used JAX.
        if jax.process_count() > 1:
            raise PretraxError(
                f"This TPU pod has {jax.process_count()} hosts, which are not connected. Call "
                f"jax.distributed.initialize() before any other use of JAX. The cause: {error}"
            ) from None


def _initialize(**options: Any) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM
    try:
        jax.distributed.initialize(heartbeat_timeout_seconds=HEARTBEAT_SECONDS, **options)
    except RuntimeError as error:
        raise PretraxError(
            f"Cannot join the other processes: {error} Start them all, before any other use of JAX."
        ) from None
    console.quiet = not is_leader()


def slurm_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """This task's share of the GPUs that it sees. JAX would give each task only one."""
    if not (visible := environment.get("CUDA_VISIBLE_DEVICES")):
        return None
    seen = visible.count(",") + 1
    if seen < int(environment.get("SLURM_GPUS_ON_NODE", seen)):  # Slurm has dealt them out
        return list(range(seen))
    tasks = int(environment["SLURM_STEP_NUM_TASKS"]) // int(environment["SLURM_STEP_NUM_NODES"])
    share = max(1, seen // tasks)
    return [(int(environment["SLURM_LOCALID"]) * share + i) % seen for i in range(share)]


def are_several() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


def is_leader() -> bool:
    """The leader alone logs, and writes all but the checkpoints."""
    return not are_several() or jax.process_index() == 0


def wait_for_all(purpose: str) -> None:
    if are_several():
        multihost_utils.sync_global_devices(purpose)


def from_leader(make: Callable[[], Any]) -> Any:
    """What the leader's call returns, by way of JSON."""
    if not are_several():
        return make()
    data = np.frombuffer(json.dumps(make() if is_leader() else None).encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    received = multihost_utils.broadcast_one_to_all(np.resize(data, size))
    return json.loads(np.asarray(received, np.uint8).tobytes())


def require_same(what: str, value: object, remedy: str) -> None:
    if are_several():
        digests = multihost_utils.process_allgather(
            np.frombuffer(digest_of(value).encode(), np.uint8)
        )
        if (digests != digests[0]).any():
            raise PretraxError(f"The processes of this run differ in {what}. {remedy}")


def reduce_any(flags: Sequence[bool]) -> list[bool]:
    """Return, for each of `flags`, whether it is true in any process. All processes must call it.

    It uses JAX's coordination service instead of a collective, so it neither waits for the step
    that the devices are running nor reads from them.
    """
    if not are_several():
        return list(flags)
    client = orbax_multihost.get_jax_distributed_client()
    directory = f"pretrax/reduce_any/{next(_reduction_ids)}"
    for index, flag in enumerate(flags):
        if flag:
            client.key_value_set(f"{directory}/{index}-{jax.process_index()}", str(index))
    client.wait_at_barrier("pretrax_reduce_any", BARRIER_TIMEOUT_SECONDS * 1000)
    true_indices = {int(value) for _, value in client.key_value_dir_get(directory)}
    return [index in true_indices for index in range(len(flags))]


@contextlib.contextmanager
def explaining_losses() -> Iterator[None]:
    """Words the error that a collective gives when a process at its other end has gone."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not (
            are_several() and any(name in str(error) for name in ("Gloo", "NCCL", "UNAVAILABLE"))
        ):
            raise
        raise PretraxError(
            f"Another process of this run has ended ({str(error).splitlines()[0][:200]}). "
            "Start them all again to resume."
        ) from None
