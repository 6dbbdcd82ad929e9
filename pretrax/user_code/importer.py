"""Imports a user's config or objective from a snapshot of its files.

Each snapshot is a package of its own. So two runs can use two versions of one local module in one
process, and the bytes that a run stores are the bytes that it executed.
"""

import builtins
import contextlib
import hashlib
import importlib
import importlib.abc
import sys
import traceback
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import PurePosixPath
from types import ModuleType
from typing import Any

from pretrax.errors import PretraxError
from pretrax.user_code.snapshot import RESERVED_MODULES, Snapshot, SourceFile, read_snapshot


class SnapshotImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, package: str, snapshot: Snapshot) -> None:
        self.package = package
        self.snapshot = snapshot
        self.modules: dict[str, SourceFile] = {}
        for file in snapshot.files:
            if file.name.endswith(".py") and not file.name.startswith("../"):
                self.modules[self.get_module_name(file)] = file

    def get_module_name(self, file: SourceFile) -> str:
        path = PurePosixPath(file.name.removesuffix(".py").removesuffix("/__init__"))
        return ".".join([self.package, *path.parts])

    def is_package(self, name: str) -> bool:
        if name in self.modules and self.modules[name].name.endswith("/__init__.py"):
            return True
        return any(module_name.startswith(f"{name}.") for module_name in self.modules)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self.modules or self.is_package(name):
            return ModuleSpec(name, self, is_package=self.is_package(name))
        return None

    def exec_module(self, module: ModuleType) -> None:
        file = self.modules.get(module.__name__)
        if file is None:  # a directory without __init__.py
            return
        module.__file__ = str(file.path)
        if file.name.endswith("/__init__.py"):
            module.__path__ = [str(file.path.parent)]
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self.import_name}
        with faults_of(module):
            exec(compile(file.content, file.path, "exec"), vars(module))

    def import_name(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """Execute an import statement of the snapshot, whose own modules take precedence."""
        first_component = name.partition(".")[0]
        top_level_name = f"{self.package}.{first_component}"
        if level or first_component in RESERVED_MODULES or not self.find_spec(top_level_name):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.package}.{name}", fromlist=fromlist)
        return module if fromlist else sys.modules[top_level_name]


_importers: dict[str, SnapshotImporter] = {}


def import_file(path: str, include_data: bool = True) -> ModuleType:
    """Import `path` once for each version of it and of its dependencies."""
    snapshot = read_snapshot(path, include_data)
    module = _import_snapshot(snapshot)
    # The module may have extended sys.path, which reveals more of its dependencies.
    complete_snapshot = read_snapshot(path, include_data)
    return module if complete_snapshot == snapshot else _import_snapshot(complete_snapshot)


def is_user_defined(value_class: type) -> bool:
    return value_class.__module__.partition(".")[0] in _importers


def is_same_class(first: type, second: type) -> bool:
    """Return whether two classes are one, or are copies of a user's class."""
    are_copies = is_user_defined(first) and is_user_defined(second)
    return first is second or (are_copies and first.__qualname__ == second.__qualname__)


def get_snapshot(user_class: type) -> Snapshot:
    """Return the files that were executed to define `user_class`."""
    return _importers[user_class.__module__.partition(".")[0]].snapshot


def _import_snapshot(snapshot: Snapshot) -> ModuleType:
    identity = hashlib.sha256(bytes(snapshot.entry.path) + snapshot.digest.encode())
    package = f"pretrax_user_{identity.hexdigest()[:12]}"
    if package not in _importers:
        _importers[package] = SnapshotImporter(package, snapshot)
        sys.meta_path.insert(0, _importers[package])
    return importlib.import_module(_importers[package].get_module_name(snapshot.entry))


@contextlib.contextmanager
def faults_of(module: ModuleType) -> Iterator[None]:
    """Names the line of a user's file at which an error inside arose."""
    try:
        yield
    except PretraxError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == module.__file__]
        raise PretraxError(
            f"{module.__file__}{''.join(lines[-1:])}: {type(error).__name__}: {error}. "
            "Mend that file."
        ) from error
