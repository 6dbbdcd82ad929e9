"""Find what a TFDS builder needs and this machine lacks, before it downloads anything."""

import ast
import importlib.util
import inspect
import operator
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import tensorflow_datasets as tfds
from etils.epy.lazy_imports_utils import LazyModule

from pretrax.data.tfds_gfile import SUBSTITUTE
from pretrax.errors import PretraxError

_PACKAGE_NAMES = {"apache_beam": "Apache Beam", "tensorflow": "TensorFlow"}
_FRAMEWORK = re.compile(r"tensorflow_datasets\.(core(?!\.dataset_builders\.)|public_api)")
"""Modules that use TensorFlow only where a set is read, unlike the code of builders."""


def check_requirements(builder: Any, dataset: str) -> None:
    """Raise if `builder` needs a package that is missing, or a manual download."""
    missing = {name for module in _list_modules(builder) for name in _find_missing(module)}
    if isinstance(builder, tfds.core.BeamBasedBuilder) and not _is_installed("apache_beam"):
        missing.add("apache_beam")
    if missing:
        packages = " and ".join(_PACKAGE_NAMES.get(name, name) for name in sorted(missing))
        raise PretraxError(
            f"The builder of tfds:{dataset} needs {packages}, so nothing was downloaded. Prepare "
            "it with `tfds build` in an environment that has that, and set TFDS_DATA_DIR to where "
            "it is."
        )
    # Only some WMT configs need a manual download, and they ask for it before any other.
    if builder.MANUAL_DOWNLOAD_INSTRUCTIONS and not builder.name.startswith("wmt"):
        directory = Path(builder.data_dir_root, "downloads", "manual")
        if not any(directory.glob("*")):
            raise PretraxError(
                f"tfds:{dataset} needs a manual download into {directory}: "
                + " ".join(builder.MANUAL_DOWNLOAD_INSTRUCTIONS.split())
            )


def _list_modules(builder: Any) -> set[ModuleType]:
    """Return the modules of the builder's classes, and the catalogue's helpers that they import."""
    modules = {sys.modules[each.__module__] for each in type(builder).__mro__}
    modules = {module for module in modules if not _FRAMEWORK.match(module.__name__)}
    imported = [value for module in modules for value in vars(module).values()]
    for value in imported:
        if inspect.ismodule(value) and value.__name__.startswith("tensorflow_datasets."):
            modules.add(value)
    return {module for module in modules if not _FRAMEWORK.match(module.__name__)}


def _find_missing(module: ModuleType) -> Iterator[str]:
    """Yield the packages that the source of `module` imports lazily and that are not installed."""
    try:
        tree = ast.parse(inspect.getsource(module))
    except OSError, TypeError:  # a built-in module, or an interactive session
        return
    for node in ast.walk(tree):
        if not isinstance(node, ast.Attribute):
            continue
        owner = ast.unparse(node.value)
        root, _, attributes = ast.unparse(node).partition(".")
        lazy_module = vars(module).get(root)
        if owner.rpartition(".")[2] == "lazy_imports":
            try:
                getattr(tfds.core.lazy_imports, node.attr, None)
            except ImportError:
                yield node.attr
        elif isinstance(lazy_module, LazyModule):
            package = lazy_module.module_name.partition(".")[0]
            if not (_is_installed(package) or _is_substituted(package, attributes)):
                yield package


def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _is_substituted(package: str, attributes: str) -> bool:
    if package != "tensorflow":
        return False
    try:
        operator.attrgetter(attributes.partition("(")[0])(SUBSTITUTE)
    except AttributeError:
        return False
    return True
