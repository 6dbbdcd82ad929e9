"""What several commands make of their arguments."""

import argparse
from typing import Any

import pretrax


def loaded(args: argparse.Namespace, **options: Any) -> Any:
    return pretrax.load(args.run, best=args.best, part=args.part, **options)


def get_reading_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments that say how a task file is read."""
    options = {"columns": dict(args.column), "encoding": args.encoding}
    for name in ("format", "header", "unlabelled"):
        if (value := getattr(args, name, None)) is not None:
            options[name] = value
    return options


def with_line_breaks(typed: str) -> str:
    """A shell makes a real one hard to type."""
    return typed.replace(r"\n", "\n")
