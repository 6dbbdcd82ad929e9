"""One row of a task file, whose values are read as the type that their role needs."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pretrax.errors import PretraxError

_ELEMENT = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d+)(\s+(?=['"\d]))?""")
_MINUS_SIGN = "\u2212"
_FORMATTED_NUMBER = re.compile(rf"[-{_MINUS_SIGN}]?\d\.\d+[eE]\+0\d|{_MINUS_SIGN}\d+(\.\d+)?")


@dataclass(frozen=True)
class Cells:
    where: str
    values: dict[str, Any]

    def fault(self, problem: str) -> PretraxError:
        return PretraxError(f"{self.where} {problem}")

    def has(self, role: str) -> bool:
        return not is_blank(self.values.get(role))

    def required(self, role: str) -> Any:
        if role not in self.values:
            raise self.fault(f"has no {role} column. Name it with --column {role}=NAME.")
        if not self.has(role):
            raise self.fault(f"has an empty {role}. Fill it in, or remove the row.")
        return self.values[role]

    def as_text(self, value: Any, role: str) -> str:
        if isinstance(value, list | dict) or is_blank(value):
            raise self.fault(f"has {str(value)[:40]!r} in its {role}, where text should be.")
        return str(value)

    def text(self, role: str) -> str:
        return self.as_text(self.required(role), role).strip()

    def as_label(self, value: Any, role: str) -> str:
        """1, 1.0 and "1" are one label, as they are one cell to a spreadsheet."""
        text = str(value).lower() if isinstance(value, bool) else self.as_text(value, role).strip()
        return normalize_label(text)

    def number(self, role: str) -> float:
        value = self.text(role)
        with contextlib.suppress(ValueError):
            if math.isfinite(number := parse_number(value)):
                return number
        raise self.fault(f"has the {role} {value[:40]!r}, which is not a number. Mend it.")

    def items(self, role: str, spaced: bool = False) -> list:
        """A list. A table may hold it as JSON or Python or, if `spaced`, parted by spaces."""
        value = parsed(self.required(role))
        if isinstance(value, str) and spaced:
            return value.split()
        if not isinstance(value, list):
            raise self.fault(f'has no list as its {role}. Write one as in ["a", "b"].')
        return value


def parse_number(text: str) -> float:
    """Return `text` as a float. It may have a decimal comma or a Unicode minus sign."""
    return float(text.replace(",", ".").replace(_MINUS_SIGN, "-"))


def normalize_label(text: str) -> str:
    """Return `text`, as a plain integer if it is one as a spreadsheet or NumPy writes it."""
    if _FORMATTED_NUMBER.fullmatch(text):
        number = parse_number(text)
        if number.is_integer():
            return str(int(number))
    whole, point, fraction = text.partition(".")
    if point and whole.lstrip("-").isdecimal() and not fraction.strip("0"):
        return whole
    return text


def is_blank(value: Any) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or value == [] or is_nan or (isinstance(value, str) and not value.strip())


def _python_or_numpy(text: str) -> Any:
    """NumPy prints no commas, and Python would join its strings into one."""
    return ast.literal_eval(_ELEMENT.sub(lambda found: found[1] + "," * bool(found[2]), text))


def check_commas(rows: Iterable[Cells], role: str) -> None:
    """A comma is a decimal one if any number in the column shows it to be."""
    with_comma = [cells for cells in rows if "," in str(cells.values.get(role))]
    values = [str(cells.values[role]).strip() for cells in with_comma]
    if values and all(re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+", value) for value in values):
        raise with_comma[0].fault(
            f"has the {role} {values[0]}, whose comma could mark thousands or decimals. "
            "Write a point for decimals, and nothing for thousands."
        )


def parsed(value: Any) -> Any:
    """The list or dict that a cell spells out, if it does."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _python_or_numpy):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(value.strip())
    return value
