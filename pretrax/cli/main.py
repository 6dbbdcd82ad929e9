"""`pretrax COMMAND`. A command's module, and JAX with it, is imported only when it runs."""

import ast
import atexit
import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from pretrax.allocator import tune_allocator
from pretrax.cli.parser import build_parser
from pretrax.errors import PretraxError
from pretrax.user_code.trust import allow_stored_code

OVERRIDE = "--config."


def split_overrides(words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Takes `--config.a.b=value` and `--config.a.b value` out of the command line."""
    rest, overrides, remaining = [], {}, iter(words)
    for word in remaining:
        if not word.startswith(OVERRIDE):
            rest.append(word)
            continue
        key, equals, text = word.removeprefix(OVERRIDE).partition("=")
        if not equals and (text := next(remaining, "--")).startswith("--"):
            raise PretraxError(f"{word} has no value. Write {word}=VALUE.")
        overrides[key] = _literal(text)
    return rest, overrides


def _literal(text: str) -> Any:
    """None, a quoted string or a collection. The rest stays text, for its setting's type to read.

    So a folder called 2024_01 keeps its name, and 1e6 can be a number of steps.
    """
    try:
        value = ast.literal_eval(text)
    except ValueError, SyntaxError:
        return text
    return text if isinstance(value, int | float | complex) else value


def _print_unraisable(event: sys.UnraisableHookArgs) -> None:
    """Omit the tracebacks of TensorStore's pending writes, which follow a failed checkpoint."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours, and a last search for cycles would take a second
        atexit.register(gc.freeze)
        sys.unraisablehook = _print_unraisable
    parser = build_parser()
    try:
        words, overrides = split_overrides(sys.argv[1:] if argv is None else argv)
        args, unknown = parser.parse_known_args(words)
        if overrides and not args.takes_settings:
            raise PretraxError(f"{args.command} reads its settings from the run. Drop --config.*.")
        if unknown:
            raise PretraxError(
                f"Unexpected arguments: {' '.join(unknown[:3])}. Write a setting as "
                "--config.GROUP.NAME=VALUE, and put a glob in quotes."
            )
        args.overrides = overrides
        if argv is None and args.command != "prepare":
            tune_allocator()
        with allow_stored_code(args.trust_code):
            importlib.import_module(f"pretrax.cli.{args.module}").run(args)
    except PretraxError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # the reader, such as head, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(f"error: {error}. Check the path, its permissions and free space.", file=sys.stderr)
        return 1
    except MemoryError:
        print("error: Out of memory. Use a smaller input, model or batch.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
