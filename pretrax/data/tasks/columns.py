"""Which column plays which role, and so which kind of task a file holds."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

from pretrax.data.records import Record, is_field, listed
from pretrax.errors import PretraxError, suggest

Kind = Literal[
    "minimal_pairs",
    "tagging",
    "responses",
    "choice",
    "spans",
    "regression",
    "classification",
    "analogies",
    "word_similarity",
]

ROLES = {
    "text": (
        *("text", "text_a", "text1", "sentence", "sentence1", "premise", "question1"),
        *("sentence_a", "#1 string"),
    ),
    "text_b": (
        *("text_b", "text2", "text_pair", "sentence2", "hypothesis", "question2"),
        *("sentence_b", "#2 string"),
    ),
    "label": ("label", "class", "category", "gold_label", "is_duplicate", "answer_key"),
    "score": ("score", "similarity", "human (mean)", "simlex999", "relatedness_score"),
    "tokens": ("tokens", "words"),
    "tags": ("tags", "ner_tags", "pos_tags", "labels", "upos"),
    "context": ("context", "passage", "ctx"),
    "question": ("question", "question_stem"),
    "answer": ("answer", "answers"),
    "answer_start": ("answer_start",),
    "impossible": ("is_impossible",),
    "choices": ("choices", "options", "endings"),
    "prompt": ("prompt", "instruction"),
    "input": ("input",),
    "response": ("response", "completion", "output"),
    "messages": ("messages",),
    "good": ("good", "sentence_good"),
    "bad": ("bad", "sentence_bad"),
    "group": ("group", "phenomenon"),
    **{f"word{n}": (f"word{n}", f"# word {n}") for n in range(1, 5)},
}
"""The usual names of each role's column. The first that a file has wins."""

TEXTS = ("context", "prompt", "question", "text", "text_b")
"""In the order in which a model reads them."""

WORDS = ("word1", "word2", "word3", "word4")

# The first kind for which a file has one of these sets of roles is the file's.
NEEDS: dict[Kind, tuple[set[str], ...]] = {
    "minimal_pairs": ({"good", "bad"},),
    "analogies": ({*WORDS},),
    "word_similarity": ({"word1", "word2", "score"},),
    "tagging": ({"tokens", "tags"},),
    "choice": ({"choices", "label"}, {"choices", "answer"}),
    "spans": ({"context", "question", "answer"},),
    "responses": ({"prompt", "response"}, {"messages"}),
    "classification": tuple({role, "label"} for role in TEXTS),
    "regression": tuple({role, "score"} for role in TEXTS),
}
USES: dict[Kind, set[str]] = {
    "minimal_pairs": {"good", "bad", "group"},
    "analogies": {*WORDS, "group", "label"},
    "word_similarity": {"word1", "word2", "score"},
    "tagging": {"tokens", "tags"},
    "choice": {*TEXTS, "choices", "label", "answer"},
    "spans": {"context", "question", "answer", "answer_start", "impossible"},
    "responses": {"prompt", "context", "input", "response", "messages"},
    "classification": {*TEXTS, "label"},
    "regression": {*TEXTS, "score"},
}
_COLUMN_NUMBER = re.compile(r"#?([0-9]{1,4})")
_MAX_NAME_LENGTH = 100
_ONE_CHOICE = re.compile(r"(?:choice|option|ending)[ _]?(\d+|[a-z])|([a-j])", re.IGNORECASE)


class Columns:
    """`named` gives a role's column. `preferred` ones are only tried before the usual names.

    A column is given by its name (outer/inner if nested), or by its number from 1: "4" or "#4".
    """

    def __init__(self, named: Mapping[str, str] = {}, preferred: Mapping[str, str] = {}) -> None:
        self.named = named = {role: str(name) for role, name in named.items()}
        for role in self.named:
            if role not in ROLES:
                raise PretraxError(f"{role} is not a role for a column. {suggest(role, ROLES)}")
        self.given = given = {**preferred, **named}
        self.names = {
            role: [n for n in usual if not any(is_field(n, taken) for taken in given.values())]
            for role, usual in ROLES.items()
        }
        self.numbers: dict[str, str] = {}
        for role, name in given.items():
            own_names = [name]
            if match := _COLUMN_NUMBER.fullmatch(name):
                self.numbers[role] = f"#{int(match[1])}"
                own_names.append(self.numbers[role])
            self.names[role] = own_names if role in named else [*own_names, *self.names[role]]
        self._nested_names = [name for name in given.values() if "/" in name]
        self._found: dict[tuple[str, ...], dict[str, Any]] = {}

    def expected(self) -> list[str]:
        """What a header may say. "good" and "bad" are as likely to be labels."""
        return [n for names in self.names.values() for n in names if n not in ("good", "bad")]

    @cached_property
    def header_names(self) -> list[str]:
        """Every usual name, and each given name that is not a number."""
        given = [name for role, name in self.given.items() if role not in self.numbers]
        return [*Columns().expected(), *given]

    def count_names(self, cells: Sequence[str]) -> int:
        """Return how many of `cells` are names that a header is expected to have."""
        short_cells = [cell for cell in cells if len(cell) <= _MAX_NAME_LENGTH]
        return sum(any(is_field(name, cell) for name in self.header_names) for cell in short_cells)

    def has_named_numbers(self) -> bool:
        return not self.numbers.keys().isdisjoint(self.named)

    def are_names_in(self, cells: Sequence[str]) -> bool:
        """Return whether `cells` has every given column by name, as pandas' header 0,1,2 can."""
        names = self.given.values()
        if not all(any(is_field(name, cell) for cell in cells) for name in names):
            return False
        return len(names) > 1 or (bool(names) and self.count_names(cells) > 0)

    def rename_numbered(self, names: Sequence[str]) -> list[str]:
        """Return `names`, with "#N" for each that is given by number, is blank or is a repeat."""
        renamed: list[str] = []
        for number, name in enumerate(names, 1):
            if f"#{number}" in self.numbers.values() or name in renamed or not name.strip():
                renamed.append(f"#{number}")
            else:
                renamed.append(name)
        return renamed

    def _expand_nested(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return `row`, with each object that holds a given column replaced by its fields."""
        if not self._nested_names:
            return row
        fields: dict[str, Any] = {}
        for key, value in row.items():
            prefix = f"{key}/".casefold()
            names = [name for name in self._nested_names if name.casefold().startswith(prefix)]
            if names and isinstance(value, dict):
                fields |= self._expand_nested({f"{key}/{inner}": value[inner] for inner in value})
            elif names and value is None:
                fields = dict.fromkeys(names) | fields
            else:
                fields[key] = value
        return fields

    def describe(self, record: Record, kind: Kind) -> str:
        row = self._expand_nested(record[1])
        used = {role: name for role, name in self._roles(row).items() if role in USES[kind]}
        names = {role: [name] if isinstance(name, str) else name for role, name in used.items()}
        unused = [n for n in row if not any(n in each for each in names.values())]
        roles = ", ".join(f"{role} from {listed(each)}" for role, each in names.items())
        return f"Read as {kind}: {roles}." + f" Not used: {listed(unused)}." * bool(unused)

    def _roles(self, row: dict[str, Any]) -> dict[str, Any]:
        if (fields := tuple(row)) not in self._found:
            self._found[fields] = self._find(fields)
        return self._found[fields]

    def values(self, record: Record) -> dict[str, Any]:
        """A row's values by role."""
        row = self._expand_nested(record[1])
        return {
            role: row[field] if isinstance(field, str) else [row[each] for each in field]
            for role, field in self._roles(row).items()
        }

    def _find(self, fields: tuple[str, ...]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for role, names in self.names.items():
            if matches := [field for name in names for field in fields if is_field(name, field)]:
                found[role] = matches[0]
        if found.get("text") == "#1 String" and "Quality" in fields:  # GLUE's MRPC
            found.setdefault("label", "Quality")
        if "text" in self.given:  # so the other texts are the user's to name too
            found = {r: f for r, f in found.items() if r not in TEXTS[:3] or r in self.given}
        spare = [field for field in fields if field not in found.values()]
        if "choices" not in found and len(choices := _choice_columns(spare)) > 1:
            letters = [name.strip().lower() for name in choices] == list("abcd")
            answered = "answer" in found or not is_field("category", found.get("label", "category"))
            is_analogy = letters and not (answered or found.keys() & TEXTS)
            found |= dict(zip(WORDS, choices, strict=True)) if is_analogy else {"choices": choices}
        return found

    def kind(self, record: Record) -> Kind:
        roles = self.values(record).keys()
        names = listed(self._expand_nested(record[1]))
        for role in self.named.keys() - roles:
            raise PretraxError(f"{record[0]} has no column {self.named[role]!r}. It has {names}.")
        kinds = [
            kind
            for kind, sets in NEEDS.items()
            if any(each <= roles for each in sets) and self.named.keys() <= USES[kind]
        ]
        if not kinds:
            raise PretraxError(
                f"{record[0]} has the columns {names}, which make no task. Say what "
                "they hold, as in --column text=review --column label=stars, or by number if there "
                "is no header, as in --column text=2 --column label=1. For a layout such as CoNLL, "
                f"give --format. The roles are {', '.join(ROLES)}."
            )
        if kinds == ["classification", "regression"]:
            raise PretraxError(
                f"{record[0]} has both a label and a score. Say which to learn, with "
                "--column label=NAME or --column score=NAME."
            )
        return kinds[0]


def _choice_columns(fields: Iterable[str]) -> list[str]:
    """Such as choice1, choice2, or A, B, C, in that order wherever they stand."""
    numbered = {}
    for field in fields:
        if match := _ONE_CHOICE.fullmatch(field.strip()):
            numbered[field] = (match[1] or match[2]).lower().zfill(3)
    return sorted(numbered, key=numbered.__getitem__)
