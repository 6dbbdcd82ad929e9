"""On one GPU: runs the GPU tests and a small sweep, and times each case beside torch.compile.

    python benchmarks/accelerator.py [--train GLOB] [--no-checks] [--small] [gpt2 bert ...]

Each side of each case has a process of its own. All compile at once, while the tests and the sweep
run; that takes about 16 cores and 80 GB of GPU memory. Then each is timed alone. A figure is the
mean of the steps after the warm-up, optimizer included. Pretrax reads new batches from its data
loader, and the peer repeats one batch. Neither side autotunes its matrix products, which the other
processes would disturb. `--small` proves the command on a CPU.
"""

import argparse
import concurrent.futures
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import filelock
from gpu_cases import CASES
from step_speed import Shape, create_synthetic_corpus, in_fresh_process

WARMUP_STEPS = 3
TIMED_STEPS = 20
PREPARATION_TIMEOUT_SECONDS = 390
TIMING_TIMEOUT_SECONDS = 30
SMALL_SETTINGS = {
    "model.layers": 2,
    "model.width": 96,
    "model.heads": 3,
    "data.length": 64,
    "data.vocab_size": 512,
    "train.batch_size": 2,
}
SWEEP_FLAGS = ("--config.sweep.rates=1", "--config.sweep.seeds=1")

type RunSteps = Callable[[int], float]
"""Takes the given number of steps, waits for the device, and returns the last loss."""


class Worker(NamedTuple):
    executor: concurrent.futures.ProcessPoolExecutor
    preparation: concurrent.futures.Future


_worker: dict[str, Any] = {}
"""What a worker process keeps between compiling and timing."""


def prepare_pretrax(preset: str, overrides: dict[str, Any]) -> float | None:
    """Compile the step in this process, and return its time at the device's peak FLOP/s."""
    import jax
    import numpy as np

    import pretrax
    from pretrax.api import checked
    from pretrax.terminal import console
    from pretrax.training.inputs import Inputs
    from pretrax.training.kernel_validation import validate_kernels
    from pretrax.training.optimizers import Schedule
    from pretrax.training.planning import Plan

    console.quiet = True
    vocabulary_size = pretrax.get_config(preset, overrides).data.vocab_size
    with tempfile.TemporaryDirectory() as directory:
        corpus = create_synthetic_corpus(vocabulary_size, Path(directory))
        config = checked(pretrax.get_config(preset, overrides | corpus))
        inputs = Inputs(config)
    plan = Plan(config, inputs.vocabulary)
    validate_kernels(plan.blueprint)
    stepper = plan.stepper()
    seed = np.uint32(0)
    schedule = Schedule.of(config.optimizer, steps=1000, warmup=100, peak=1e-4)
    initialize = stepper.initialize.lower(seed).compile()
    take_step = stepper.traced().lower().compile()
    batches = inputs.batches(0, WARMUP_STEPS + TIMED_STEPS, stepper.own_rows(), "")

    def run_steps(step_count: int) -> float:
        state = _worker.pop("state", None) or initialize(seed)
        for _ in range(step_count):
            state, result = take_step(state, next(batches), seed, schedule)
        _worker["state"] = jax.block_until_ready(state)
        return float(jax.device_get(result.totals).loss(plan.objective))

    _worker["run_steps"] = run_steps
    return plan.seconds_at_peak


def prepare_peer(preset: str, shape: Shape) -> None:
    """Compile the peer's step in this process, by taking it twice."""
    import peers
    import torch
    import torch._dynamo
    import torch._functorch.config

    # One process at a time may hold activations: from the end of its compilation to its last step.
    memory_lock = filelock.FileLock(Path(tempfile.gettempdir(), f"pretrax-{os.getppid()}.lock"))
    torch._functorch.config.force_non_lazy_backward_lowering = True

    @torch._dynamo.on_compile_start
    def release_lock(event: Any) -> None:
        if event.callback_trigger.name == "DYNAMO":  # not Triton's autotuning within a step
            memory_lock.release(force=True)

    @torch._dynamo.on_compile_end
    def acquire_lock(event: Any) -> None:
        if event.callback_trigger.name == "DYNAMO":
            memory_lock.acquire()

    take_step = peers.create_train_step(preset, shape, compiled=True)

    def run_steps(step_count: int) -> float:
        for _ in range(step_count):
            loss = take_step()
        return loss.item()  # the copy waits for the optimizer's kernels too

    try:
        run_steps(2)
    finally:
        torch.cuda.empty_cache()
        memory_lock.release(force=True)
    _worker["run_steps"] = run_steps


def measure_step_seconds() -> float:
    run_steps: RunSteps = _worker["run_steps"]
    run_steps(WARMUP_STEPS)
    start_time = time.perf_counter()
    loss = run_steps(TIMED_STEPS)
    if not math.isfinite(loss):
        raise ValueError(f"The loss is {loss}.")
    return (time.perf_counter() - start_time) / TIMED_STEPS


def get_device_name() -> str:
    from pretrax.models.devices import Device

    return Device.here().name


def create_shape(preset: str, overrides: dict[str, Any]) -> Shape:
    import pretrax

    config = pretrax.get_config(preset, overrides)
    return Shape(
        layers=config.model.layers,
        width=config.model.width,
        heads=config.model.heads,
        vocabulary=config.data.vocab_size,
        length=config.data.length,
        batch=config.train.batch_size,
        generator_size=config.objective.get("generator_size", 1),
        mlp_dim=config.model.hidden_width,
        dropout=config.model.dropout,
        isolate_documents=config.objective.get("isolate_documents", False),
    )


def prepare_peer_of_case(preset: str, overrides: dict[str, Any]) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    prepare_peer(preset.partition(":")[0], create_shape(preset, overrides))


def start_checks(arguments: argparse.Namespace, directory: Path) -> dict[str, subprocess.Popen]:
    """Start the GPU tests and the sweep. Each writes its output to a log in `directory`."""
    tests_path = Path(__file__).parents[1] / "tests" / "accelerator"
    sweep = ["pretrax", "sweep", "--workdir", str(directory / "sweep"), *SWEEP_FLAGS]
    if arguments.small:
        sweep += ["--config", "objectives", "--config.train.flops=1e11"]
    else:
        sweep += ["--config", "objectives:small", "--config.train.flops=1e15", "--workers", "2"]
    if arguments.train:
        sweep.append(f"--config.data.train={arguments.train}")
    worker_count = str(max(1, (os.cpu_count() or 1) // 3))
    tests = ["pytest", "-q", "-n", worker_count, "-o", "addopts=", str(tests_path)]
    environment = dict(os.environ)
    if not arguments.small:
        environment["JAX_PLATFORMS"] = "cuda,cpu"  # the tests default to the CPU
    processes = {}
    for name, command in {"tests": tests, "sweep": sweep}.items():
        with (directory / f"{name}.log").open("w") as log:
            processes[name] = subprocess.Popen(
                [sys.executable, "-m", *command],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=environment,
            )
    return processes


def time_worker(worker: Worker) -> float:
    """Return the step time of `worker`, or NaN if it is late or has failed. Its process ends."""
    try:
        worker.preparation.result(timeout=0)
        return worker.executor.submit(measure_step_seconds).result(TIMING_TIMEOUT_SECONDS)
    except Exception:
        traceback.print_exc()
        return math.nan
    finally:
        for process in worker.executor._processes.values():
            process.kill()
            process.join()


def wait_for_check(process: subprocess.Popen, timeout_seconds: float) -> bool:
    """Return whether `process` succeeds within `timeout_seconds`."""
    try:
        return process.wait(timeout_seconds) == 0
    except subprocess.TimeoutExpired:
        process.terminate()
        return False


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--train", help="the sweep's corpus, in place of the built-in one")
    parser.add_argument("--no-checks", action="store_true", help="omit the tests and the sweep")
    parser.add_argument("--small", action="store_true", help="two narrow layers")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    start_time = time.perf_counter()
    deadline = start_time + PREPARATION_TIMEOUT_SECONDS * (10 if arguments.small else 1)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    directory = Path(tempfile.mkdtemp(prefix="pretrax-accelerator-"))
    checks = {} if arguments.no_checks else start_checks(arguments, directory)

    workers: dict[str, list[Worker]] = {}
    token_counts = {}
    for name in arguments.cases:
        case = CASES[name]
        overrides = case.get_overrides() | {"train.microbatches": 1, "model.rematerialize": "none"}
        if arguments.small:
            overrides |= SMALL_SETTINGS
        for prepare in (prepare_pretrax, prepare_peer_of_case):
            executor = concurrent.futures.ProcessPoolExecutor(
                1, multiprocessing.get_context("spawn")
            )
            preparation = executor.submit(prepare, case.preset, overrides)
            workers.setdefault(name, []).append(Worker(executor, preparation))
        shape = create_shape(case.preset, overrides)
        token_counts[name] = shape.batch * shape.length
    device_name = in_fresh_process(get_device_name)

    failures = []
    for name, process in checks.items():
        if not wait_for_check(process, deadline - time.perf_counter()):
            failures.append(name)
        print((directory / f"{name}.log").read_text())
        print(f"The {name} had ended after {time.perf_counter() - start_time:.0f} s.", flush=True)
    preparations = [worker.preparation for pair in workers.values() for worker in pair]
    concurrent.futures.wait(preparations, deadline - time.perf_counter())
    print(f"Compilation had ended after {time.perf_counter() - start_time:.0f} s.\n")

    print(f"| {device_name} | Pretrax, tokens/s | MFU | Transformers, tokens/s | Ratio |")
    print("|---|--:|--:|--:|--:|", flush=True)
    for name, (own_worker, peer_worker) in workers.items():
        seconds = time_worker(own_worker)
        peer_seconds = time_worker(peer_worker)
        if math.isnan(seconds + peer_seconds):
            failures.append(name)
        mfu = "unknown"
        if not math.isnan(seconds) and (seconds_at_peak := own_worker.preparation.result()):
            mfu = f"{seconds_at_peak / seconds:.1%}"
        token_count = token_counts[name]
        cells = f"{token_count / seconds:,.0f} | {mfu} | {token_count / peer_seconds:,.0f}"
        print(f"| {name} | {cells} | {peer_seconds / seconds:.2f}x |", flush=True)
    elapsed_seconds = time.perf_counter() - start_time
    print(f"\nThe command took {elapsed_seconds:.0f} s. Its logs are in {directory}.")
    if failures:
        raise SystemExit(f"These failed: {', '.join(failures)}.")


if __name__ == "__main__":
    main()
