"""What a row of each kind of task says: its texts and, if it is labelled, its target."""

import re
from collections.abc import Callable
from itertools import chain, repeat
from typing import Any, NamedTuple

from pretrax.data.tasks.cells import Cells, is_blank, parsed
from pretrax.data.tasks.columns import TEXTS, WORDS, Kind

Texts = tuple[str, ...]


class Item(NamedTuple):
    """
    | kind           | texts                                   | target                      |
    |----------------|-----------------------------------------|-----------------------------|
    | classification | a text or a pair                        | a label                     |
    | regression     | a text or a pair                        | a number                    |
    | tagging        | words                                   | a tag or None for each      |
    | choice         | the question, then the choices          | the right choice, from 0    |
    | spans          | the question and the context            | (start, text) of each answer|
    | responses      | prompts, and the responses between them | the last response           |
    | minimal_pairs  | the good sentence and the bad one       | its group, if any           |
    | word_similarity| two words                               | a number                    |
    | analogies      | four words: a is to b as c is to d      | its group, if any           |
    """

    where: str
    texts: Texts
    target: Any = None
    messages: tuple[tuple[str, str], ...] = ()
    """Of a chat: the role and the content of each message before the last response."""
    passage: str | None = None
    """The part of a question or a prompt that other rows may ask about too."""


def _text_or_pair(cells: Cells) -> Texts:
    roles = [role for role in TEXTS if role in cells.values] or ["text"]
    if len(roles) > 2:
        raise cells.fault(
            f"has the texts {', '.join(roles)}, and a model reads one or two. "
            "Choose with --column text=NAME and --column text_b=NAME."
        )
    return tuple(map(cells.text, roles))


def _words(cells: Cells) -> Texts:
    role = "text" if "tokens" not in cells.values and "text" in cells.values else "tokens"
    words = cells.items(role, spaced=True)
    return tuple(word if isinstance(word, str) else cells.as_text(word, role) for word in words)


def _tags(cells: Cells, words: Texts) -> tuple[str | None, ...]:
    given = cells.items("tags", spaced=True)
    tags = tuple(None if tag is None else cells.as_label(tag, "tags") for tag in given)
    if len(tags) != len(words):
        raise cells.fault(f"has {len(words)} tokens but {len(tags)} tags. Give one for each.")
    return tags


def read_choices(cells: Cells) -> list[str]:
    """Return a row's choices, from a list or from ARC's {"text": [], "label": []}."""
    value = parsed(cells.required("choices"))
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        choices = list(value["text"])
    else:
        choices = list(cells.items("choices"))
    while choices and is_blank(choices[-1]):  # rows may have fewer choices than the table
        choices.pop()
    return [cells.as_text(choice, "choices").strip() for choice in choices]


def _question_and_choices(cells: Cells) -> Texts:
    parts = [cells.text(r) for r in TEXTS if cells.has(r)]
    choices = read_choices(cells)
    if not parts or len(choices) < 2:
        raise cells.fault("needs a question (or a context, prompt or text) and two choices.")
    return "\n".join(parts), *choices


def _right_choice(cells: Cells, texts: Texts) -> Any:
    """As it is written. What it means is settled over the whole task."""
    role = "label" if "label" in cells.values else "answer"
    label = cells.as_text(cells.required(role), role).strip()
    choices = parsed(cells.values["choices"])
    keys = choices.get("label") if isinstance(choices, dict) else None
    if isinstance(keys, list) and label in keys:  # ARC has letters in some rows, and numbers.
        return chr(ord("A") + keys.index(label))
    return label


def _get_passage(cells: Cells, kind: Kind) -> str | None:
    if kind in ("choice", "responses") and cells.has("context"):
        return cells.text("context")
    if kind == "choice" and cells.has("question") and cells.has("text"):
        return cells.text("text")
    return None


def _question_and_context(cells: Cells) -> Texts:
    return cells.text("question"), cells.as_text(cells.required("context"), "context")


def _answers(cells: Cells, texts: Texts) -> tuple[tuple[int, str], ...]:
    found = []
    for answer, start in read_answers(cells):
        text = cells.as_text(answer, "answer").strip()
        quoted = re.escape(text)
        places = [match.start() for match in re.finditer(f"(?={quoted})", texts[1])]
        if not places:
            raise cells.fault(f"has the answer {text[:40]!r}, which is not in its context.")
        if isinstance(start, int | float):  # an editor may have shifted the text since
            found.append((min(places, key=lambda place: abs(place - start)), text))
        else:
            whole_words = re.search(rf"(?<!\w){quoted}(?!\w)", texts[1])
            found.append((whole_words.start() if whole_words else places[0], text))
    return tuple(found)


def read_answers(cells: Cells) -> list[tuple[Any, Any]]:
    """Return each answer's text and start, from plain cells or either of SQuAD's two forms."""

    def several(value: Any) -> list:
        return value if isinstance(value, list) else [value]

    given = cells.values["answer"]
    if not (isinstance(given, str) and given.strip() in str(cells.values.get("context"))):
        given = parsed(given)
    start = cells.number("answer_start") if cells.has("answer_start") else None
    pairs: list[tuple[Any, Any]] = []
    for answer in several(given):
        entry = answer if isinstance(answer, dict) else {"text": answer, "answer_start": start}
        if "text" not in entry:
            raise cells.fault('has an answer without a "text". Add one.')
        starts = chain(several(entry.get("answer_start")), repeat(None))
        pairs += zip(several(entry["text"]), starts, strict=False)
    return pairs


def read_messages(cells: Cells) -> list[tuple[str, str]]:
    """Return the role and the content of each message. A row that is no chat has none."""
    if "messages" not in cells.values:
        return []
    messages = []
    for message in cells.items("messages"):
        if not (isinstance(message, dict) and {"role", "content"} <= message.keys()):
            raise cells.fault('has a message that is not {"role": ..., "content": ...}.')
        role = cells.as_text(message["role"], "messages").strip().lower()
        messages.append((role, cells.as_text(message["content"], "messages")))
    return messages


def _turns(cells: Cells, messages: list[tuple[str, str]]) -> list[str]:
    """Prompts and responses in turn. A chat is written out as "User: ...\\nAssistant:"."""
    if "messages" not in cells.values:
        extras = [role for role in ("context", "input") if cells.has(role)]
        prompt = "\n".join(map(cells.text, ["prompt", *extras]))
        return [prompt, cells.text("response")] if cells.has("response") else [prompt]
    turns: list[str] = []
    lines: list[str] = []
    for role, content in messages:
        if role == "assistant":
            turns += ["\n".join([*lines, "Assistant:"]), content.strip()]
            lines = []
        else:
            lines.append(f"{role.capitalize()}: {content.strip()}")
    return [*turns, "\n".join([*lines, "Assistant:"])] if lines else turns


def _conversation(cells: Cells, labelled: bool) -> Item:
    messages = read_messages(cells)
    turns = _turns(cells, messages)
    if messages and (labelled or messages[-1][0] == "assistant"):
        responses = [index for index, (role, _) in enumerate(messages) if role == "assistant"]
        messages = messages[: max(responses, default=0)]
    if not labelled:
        return Item(cells.where, tuple(turns[: (len(turns) - 1) // 2 * 2 + 1]), None, (*messages,))
    if len(turns) < 2:
        raise cells.fault("has no response to learn from. Add one, or remove the row.")
    *texts, last = turns[: len(turns) // 2 * 2]
    return Item(cells.where, tuple(texts), last, tuple(messages), _get_passage(cells, "responses"))


def _group(cells: Cells, texts: Texts) -> str | None:
    return next((cells.text(role) for role in ("group", "label") if cells.has(role)), None)


_READERS: dict[Kind, tuple[Callable[[Cells], Texts], Callable[[Cells, Texts], Any]]] = {
    "classification": (_text_or_pair, lambda c, _: c.as_label(c.required("label"), "label")),
    "regression": (_text_or_pair, lambda cells, _: cells.number("score")),
    "tagging": (_words, _tags),
    "choice": (_question_and_choices, _right_choice),
    "spans": (_question_and_context, _answers),
    "minimal_pairs": (
        lambda cells: (cells.text("good"), cells.text("bad")),
        _group,
    ),
    "word_similarity": (lambda c: tuple(map(c.text, WORDS[:2])), lambda c, _: c.number("score")),
    "analogies": (lambda cells: tuple(map(cells.text, WORDS)), _group),
}


def item_of(cells: Cells, kind: Kind, labelled: bool) -> Item:
    if kind == "responses":
        return _conversation(cells, labelled)
    read_texts, read_target = _READERS[kind]
    texts = read_texts(cells)
    target = read_target(cells, texts) if labelled else None
    return Item(cells.where, texts, target, passage=_get_passage(cells, kind))
