"""The built-in corpus: the English documentation inside the running Python's standard library."""

import ast
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from pretrax.data.entries import cache_entry
from pretrax.data.spool import SPOOL_SUFFIX, texts

_LEFT_OUT = {"test", "tests", "idle_test", "encodings"}
_Documented = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


def builtin_corpus() -> Path:
    """A file with one document for each pydoc topic and for each module's docstrings."""
    library, name = Path(sysconfig.get_path("stdlib")), f"python{SPOOL_SUFFIX}"

    def build(folder: Path) -> None:
        Path(texts(_without_repeats(_documentation(library)))).replace(folder / name)

    return cache_entry("builtin", [sys.version, str(library)], build) / name


def _documentation(library: Path) -> Iterator[str]:
    for path in _modules(library):
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
        if path == library / "pydoc_data" / "topics.py":
            topics = next(node for node in ast.walk(tree) if isinstance(node, ast.Dict))
            yield from ast.literal_eval(topics).values()
        else:
            yield "\n\n".join(_docstrings(tree))


def _modules(library: Path) -> Iterator[Path]:
    for name in sorted(sys.stdlib_module_names - _LEFT_OUT):
        for path in [*library.glob(f"{name}.py"), *sorted((library / name).rglob("*.py"))]:
            if _LEFT_OUT.isdisjoint(path.relative_to(library).parts):
                yield path


def _docstrings(node: _Documented) -> Iterator[str]:
    yield ast.get_docstring(node) or ""
    for child in node.body:
        if isinstance(child, _Documented):
            yield from _docstrings(child)


def _without_repeats(documents: Iterable[str]) -> Iterator[str]:
    """Unwraps paragraphs and keeps the first of each: a repeat would leak into held-out text."""
    seen = {""}
    for document in documents:
        paragraphs = dict.fromkeys(" ".join(block.split()) for block in document.split("\n\n"))
        if fresh := [paragraph for paragraph in paragraphs if paragraph not in seen]:
            seen.update(fresh)
            yield "\n\n".join(fresh)
