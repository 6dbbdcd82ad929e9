import ctypes
from unittest.mock import Mock

import pretrax
from pretrax import allocator


def test_only_a_process_of_pretrax_changes_malloc(run_of, monkeypatch):
    run = run_of()
    libc = Mock()
    monkeypatch.setattr(allocator, "ctypes", Mock(ctypes, CDLL=lambda _: libc))
    monkeypatch.setattr(allocator, "_is_tuning_enabled", False)
    pretrax.load(run)
    libc.mallopt.assert_not_called()

    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: ("glibc", "2.41"))
    allocator.tune_allocator()
    pretrax.load(run)
    libc.mallopt.assert_any_call(allocator.M_TRIM_THRESHOLD, -1)
