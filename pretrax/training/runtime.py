"""Process-wide settings that make training start and run faster."""

import jax
from jax.experimental.compilation_cache import compilation_cache

from pretrax.allocator import retain_freed_memory
from pretrax.cache import cache_folder
from pretrax.training import hosts


def tune_runtime() -> None:
    if jax.default_backend() == "cpu":
        retain_freed_memory()
    _configure_compilation_cache()


def _configure_compilation_cache() -> None:
    if hosts.are_several() and jax.default_backend() == "gpu":
        # XLA divides autotuning among the processes, and only process 0 writes the cache. A process
        # with a cache hit skips its part, for which the others wait. Disabling that division
        # instead would let replicas select different kernels, and so round differently.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()  # JAX may have memoized that the cache is enabled
    elif not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
