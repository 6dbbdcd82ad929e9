"""Messages for the person watching. They go to stderr, which leaves stdout for results."""

import re

from rich.console import Console

# Without markup, brackets in a user's path or text stay text.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Spells out the control characters that a terminal would obey, but for tabs and newlines."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)
