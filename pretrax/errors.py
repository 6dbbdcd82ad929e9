"""The errors that users are meant to see."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class PretraxError(Exception):
    """A fault that the user can mend. Its message gives the cause and the remedy."""


class Diverged(PretraxError):
    """Training gave numbers that are not finite. The same run would give them again."""


class UntrustedCode(PretraxError):
    """A run directory has code that this user has neither trained with nor allowed."""


class Stopped(PretraxError):
    """A signal ended the run, which can go on."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to a misspelt word, or else all of them."""
    choices = list(choices)
    endings = [choice for choice in choices if choice.endswith(f".{word}")]
    if near := endings or difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(choices)}."


@contextlib.contextmanager
def about(subject: str) -> Iterator[None]:
    """Says what an error inside concerns."""
    try:
        yield
    except PretraxError as error:
        raise PretraxError(f"{subject}: {error}") from None
