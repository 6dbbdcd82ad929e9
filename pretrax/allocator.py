"""glibc's malloc settings. They last for the whole process, so only Pretrax's own set them."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
M_ARENA_MAX = -8
FEW_CORES = 8

_is_tuning_enabled = False


def tune_allocator() -> None:
    """Declare that this process is Pretrax's own. Call it before any thread starts."""
    global _is_tuning_enabled
    _is_tuning_enabled = platform.libc_ver()[0] == "glibc"
    # A thread's own arena maps each block over 64 MB afresh. Many threads would queue for one.
    if _is_tuning_enabled and len(os.sched_getaffinity(0)) <= FEW_CORES:
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def retain_freed_memory() -> None:
    """Stop returning freed memory to the system, if `tune_allocator` has been called.

    On a CPU, XLA frees its scratch memory after each step, and every page would fault in again.
    """
    if _is_tuning_enabled:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
