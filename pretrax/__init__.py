"""Pretraining objectives on one Transformer."""

import importlib
from typing import TYPE_CHECKING, Any

from pretrax.errors import PretraxError

if TYPE_CHECKING:
    from pretrax.api import (
        compare,
        evaluate,
        export,
        finetune,
        get_config,
        import_model,
        load,
        plan,
        plan_sweep,
        predict,
        sweep,
        texts,
        train,
        translate,
    )

__all__ = [
    "PretraxError",
    "compare",
    "evaluate",
    "export",
    "finetune",
    "get_config",
    "import_model",
    "load",
    "plan",
    "plan_sweep",
    "predict",
    "sweep",
    "texts",
    "train",
    "translate",
]


def __getattr__(name: str) -> Any:
    """JAX takes seconds to import, and `pretrax --help` has no use for it."""
    if name in __all__:
        return getattr(importlib.import_module("pretrax.api"), name)
    raise AttributeError(f"module 'pretrax' has no attribute {name!r}")
