"""A user's Python file and the local files that it depends on, read without executing them."""

import ast
import hashlib
import importlib.metadata
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath

from pretrax.errors import PretraxError
from pretrax.user_code.file_references import find_file_references

MAX_DATA_FILE_BYTES = 256 * 2**20
RESERVED_MODULES = frozenset({*sys.stdlib_module_names, "pretrax", "__main__"})
"""No local file shadows these."""


@dataclass(frozen=True)
class SourceFile:
    name: str
    """The relative path that it has in a copy of the snapshot."""
    path: Path
    content: bytes = field(repr=False)


@dataclass(frozen=True)
class Snapshot:
    entry: SourceFile
    dependencies: tuple[SourceFile, ...]
    is_relocatable: bool
    """Whether a copy in another directory finds every file and module that the original does."""

    @property
    def files(self) -> tuple[SourceFile, ...]:
        return (self.entry, *self.dependencies)

    @cached_property
    def digest(self) -> str:
        """Return a hash of the files' names and bytes, which is the same in any directory."""
        hashes = [(file.name, hashlib.sha256(file.content).hexdigest()) for file in self.files]
        return hashlib.sha256(repr(hashes).encode()).hexdigest()


def read_snapshot(path: str | Path, include_data: bool = True) -> Snapshot:
    """Read `path`, and the local modules that it imports directly or indirectly.

    With `include_data`, also read the files that those modules locate through `__file__`.
    """
    entry_path = Path(path).expanduser().resolve()
    if not entry_path.is_file():
        raise PretraxError(f"There is no file {entry_path}. Check the path.")
    entry = SourceFile(entry_path.name, entry_path, entry_path.read_bytes())
    roots = [entry_path.parent, *_list_local_import_roots()]
    files = {entry.name: entry}
    pending = [entry]
    is_relocatable = True
    while pending:
        module = pending.pop()
        tree = _parse_module(module)
        found = list(_find_imported_files(module, tree, roots))
        if _imports_dynamically(tree):
            package_files = list(_find_package_files(module))
            is_relocatable &= bool(package_files)
            found += package_files
        for reference in find_file_references(tree, module.path) if include_data else ():
            if not reference.is_file() or reference.stat().st_size > MAX_DATA_FILE_BYTES:
                is_relocatable = False
                continue
            relative_path = reference.relative_to(module.path.parent, walk_up=True)
            name = os.path.normpath(PurePosixPath(module.name).parent / relative_path)
            is_relocatable &= not name.startswith("../")
            found.append((name, reference))
        for name, file_path in found:
            if name not in files:
                files[name] = SourceFile(name, file_path, file_path.read_bytes())
                if name.endswith(".py"):
                    pending.append(files[name])
    dependencies = tuple(files[name] for name in sorted(files) if name != entry.name)
    return Snapshot(entry, dependencies, is_relocatable)


def normalize_source(file: SourceFile) -> str:
    """Return a module without its comments and formatting, or the hash of a data file."""
    if file.name.endswith(".py"):
        return ast.unparse(_parse_module(file))
    return hashlib.sha256(file.content).hexdigest()


def _parse_module(file: SourceFile) -> ast.Module:
    try:
        return ast.parse(file.content, file.path)
    except SyntaxError as error:
        raise PretraxError(
            f"{file.path}: SyntaxError: {error.msg}, in line {error.lineno}. Correct that file."
        ) from None


def _list_local_import_roots() -> list[Path]:
    """Return the entries of `sys.path` that hold neither the standard library nor packages."""
    installed = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    installed_roots = [Path(directory).resolve() for directory in installed]
    roots = [Path(entry).resolve() for entry in sys.path]
    return [root for root in roots if not any(map(root.is_relative_to, installed_roots))]


def _list_imports(module: SourceFile, tree: ast.Module) -> Iterator[list[str]]:
    """Yield the components of each absolute name that `tree` may import."""
    package = list(PurePosixPath(module.name).parent.parts)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package[: len(package) - node.level + 1] if node.level else []
            parent += node.module.split(".") if node.module else []
            yield from ([*parent, alias.name] for alias in node.names)


def _find_imported_files(
    module: SourceFile, tree: ast.Module, roots: Sequence[Path]
) -> Iterator[tuple[str, Path]]:
    """Yield the name and path of each local file that an import in `tree` executes."""
    for components in _list_imports(module, tree):
        if components[0] in RESERVED_MODULES:
            continue
        prefixes = ["/".join(components[: count + 1]) for count in range(len(components))]
        names = [prefix + suffix for prefix in prefixes for suffix in ("/__init__.py", ".py")]
        for root in roots:
            found = [(name, root / name) for name in names if (root / name).is_file()]
            if found and (root == roots[0] or not _is_installed(components[0])):
                yield from found
                break


def _is_installed(name: str) -> bool:
    """Return whether `name` is a distribution. An editable one is outside site-packages."""
    return any(importlib.metadata.distributions(name=name))


def _imports_dynamically(tree: ast.Module) -> bool:
    functions = (ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call))
    return any(name.endswith(("import_module", "__import__")) for name in functions)


def _find_package_files(module: SourceFile) -> Iterator[tuple[str, Path]]:
    """Yield the name and path of every module in the package of `module`, if it is in one."""
    package = PurePosixPath(module.name).parent
    for path in module.path.parent.rglob("*.py") if package.parts else ():
        yield str(package / path.relative_to(module.path.parent)), path
