import functools
import gc
import os
import signal
import tempfile

import hypothesis
import pytest

# Before JAX starts. Subprocesses inherit these, and with them the compiled steps.
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Tiny models spend their time compiling, not running.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_gpu_autotune_level=0 "
    "--xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE"
)
gc.set_threshold(100_000)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="pretrax-tests-")
    os.environ["PRETRAX_CACHE"] = _cache.name
os.environ["XDG_STATE_HOME"] = f"{os.environ['PRETRAX_CACHE']}/state"

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Overrides for a small run on a small text."""
    from support import SMALL_RUN, write_stories

    folder = tmp_path_factory.mktemp("corpus")
    return SMALL_RUN | {
        "data.train": write_stories(folder / "train.jsonl", documents=60, seed=0),
        "data.valid": write_stories(folder / "valid.jsonl", documents=5, seed=1),
    }


@pytest.fixture(scope="session")
def run_of(tmp_path_factory, corpus):
    """From a preset and settings to a run folder with two layers of random weights."""
    from support import random_run

    @functools.cache
    def make(preset="modern", **settings):
        folder = tmp_path_factory.mktemp(preset)
        return random_run(folder, corpus | {"model.layers": 2}, preset, **settings)

    return make
