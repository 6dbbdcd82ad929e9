"""Provide the file functions that TFDS takes from TensorFlow while it prepares a data set.

Its extractor, its shuffler and most text builders use TensorFlow only for `tf.io.gfile`.
"""

import glob
import importlib.util
import io
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import IO, Any
from urllib.parse import urlsplit

import numpy as np
from etils import epath
from tensorflow_datasets.core.utils import lazy_imports_utils

_MIN_OPEN_FILES = 4096
"""The shuffler keeps 1,000 files open for a split of over 1 GB."""


class _TextReader(io.TextIOWrapper):
    """Ends lines only at \\n and drops every \\r from them, as TensorFlow's GFile does."""

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return super().readline(size).replace("\r", "")


class _ResourceExhaustedError(Exception):
    """Never raised: the operating system's errors stay as they are."""


def _open_file(name: epath.PathLike, mode: str = "r") -> IO[Any]:
    if mode == "r":
        binary: Any = epath.Path(name).open("rb")
        return _TextReader(binary, encoding="utf-8", newline="\n")
    return epath.Path(name).open(mode)


def _copy_file(source: str, destination: epath.PathLike, overwrite: bool = False) -> None:
    if urlsplit(os.fspath(source)).scheme == "ftp":
        raise NotImplementedError  # TFDS then downloads it with urllib.
    epath.Path(source).copy(destination, overwrite=overwrite)


def _match_files(pattern: epath.PathLike) -> list[str]:
    return sorted(glob.glob(os.fspath(pattern)))  # noqa: PTH207 (the pattern is absolute)


def _decode_text(value: str | bytes, encoding: str = "utf-8") -> str:
    return value.decode(encoding) if isinstance(value, bytes) else value


SUBSTITUTE = SimpleNamespace(
    io=SimpleNamespace(
        gfile=SimpleNamespace(
            GFile=_open_file,
            copy=_copy_file,
            glob=_match_files,
            exists=lambda name: epath.Path(name).exists(),
            isdir=lambda name: epath.Path(name).is_dir(),
            listdir=lambda name: sorted(path.name for path in epath.Path(name).iterdir()),
            makedirs=lambda name: epath.Path(name).mkdir(parents=True, exist_ok=True),
            remove=lambda name: epath.Path(name).unlink(),
        )
    ),
    compat=SimpleNamespace(as_text=_decode_text),
    errors=SimpleNamespace(
        NotFoundError=FileNotFoundError,
        UnimplementedError=NotImplementedError,
        ResourceExhaustedError=_ResourceExhaustedError,
    ),
    # TFDS features accept NumPy's dtypes wherever they accept TensorFlow's.
    bool=np.bool_,
    int32=np.int32,
    int64=np.int64,
    float32=np.float32,
    string=np.str_,
)


@contextmanager
def substitute_tensorflow() -> Iterator[None]:
    """Make `tf` inside TFDS resolve to `SUBSTITUTE`, unless TensorFlow is installed.

    `sys.modules` is left alone, because other libraries look there for TensorFlow.
    """
    if importlib.util.find_spec("tensorflow"):
        yield
        return
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft_limit < _MIN_OPEN_FILES <= hard_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (_MIN_OPEN_FILES, hard_limit))
    # A lazy module of etils caches the imported module in this attribute.
    attributes = vars(lazy_imports_utils.tensorflow)
    attributes["_module"] = SUBSTITUTE
    try:
        yield
    finally:
        del attributes["_module"]
