"""Which text to read, and how to tokenize it."""

import codecs
import io
import math
import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic

from pretrax.data.spool import texts
from pretrax.errors import PretraxError
from pretrax.settings import Settings

SUBWORD_KINDS = ("bpe", "wordpiece", "unigram")
TRAINED_KINDS = (*SUBWORD_KINDS, "words")
CONTROL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[EOS]")
MAX_VOCAB_SIZE = 2**22

Names = str | tuple[str, ...]
Mixture = tuple[tuple[str, float], ...]


def _name(value: Any) -> str:
    if isinstance(value, Iterable) and not isinstance(value, str | list | tuple | Mapping):
        return texts(value)
    if isinstance(value, str | os.PathLike) and value:
        return str(value)
    raise ValueError("a source is a path, a glob, tfds:NAME or pretrax.texts(...)")


def _names(value: Any) -> Names | None:
    if isinstance(value, list | tuple) and value:
        return tuple(map(_name, value))
    return None if value is None else _name(value)


def _names_or_mixture(value: Any) -> Names | Mixture | None:
    items = list(value.items()) if isinstance(value, Mapping) else value
    if not (isinstance(items, list | tuple) and any(isinstance(i, list | tuple) for i in items)):
        return _names(value)
    for item in items:
        weight = item[1] if isinstance(item, list | tuple) and len(item) == 2 else None
        if not (isinstance(weight, int | float) and 0 < weight < math.inf):
            raise ValueError("every source of a mixture needs a weight above 0")
    return tuple((_name(name), float(weight)) for name, weight in items)


def _flag_or_columns(value: Any) -> Any:
    """Two names may be typed with a comma between them."""
    if isinstance(value, str) and "," in value:
        value = [name.strip() for name in value.split(",")]
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    if not is_pair and str(value).lower() not in ("true", "false"):
        raise ValueError("it should be True, False or two columns, as in en,de")
    return value


def _parse_special_tokens(value: Any) -> tuple[str, ...]:
    """Return the distinct tokens of a list or of a comma-separated string, in order."""
    if isinstance(value, str):
        value = [token.strip() for token in value.split(",") if token.strip()]
    if not isinstance(value, list | tuple):
        raise ValueError("it should be a list of tokens, or tokens separated by commas")
    if not all(isinstance(token, str) and token.strip() for token in value):
        raise ValueError("each token should be a string that is not blank")
    return tuple(dict.fromkeys(value))


def _text_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError("it should name an encoding, such as utf-8, utf-16 or cp1251") from None
    return codecs.lookup(name).name


class DataSettings(Settings):
    train: Annotated[Names | Mixture | None, pydantic.BeforeValidator(_names_or_mixture)] = None
    """A file, folder, glob or tfds:NAME, a list of them, or a list of (source, weight) pairs whose
    weights are shares of rows. None is the built-in corpus."""
    valid: Annotated[Names | None, pydantic.BeforeValidator(_names)] = None
    """Text to validate on. Without it, a part of `train` is held out."""
    test: Annotated[Names | None, pydantic.BeforeValidator(_names)] = None
    """Text for reported scores. Without it or `valid`, a second part of `train` is held out."""
    held_out: Annotated[float, pydantic.Field(gt=0, le=0.3)] = 0.01
    """The share of `train` that goes to each held-out part."""
    include_split_files: bool = False
    """Read every file of a directory or glob. By default, `train` leaves out validation and test
    files, such as test.jsonl or dev/a.txt, and `valid` and `test` each take their own."""
    format: Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"] | None = None
    """The format of .txt files and of files without a known extension. None reads them as text,
    and refuses those that hold records or markup."""
    field: str = "text"
    """The key or column that holds the text: a name, outer/inner if nested, or #2 for the second
    column of a CSV or TSV file."""
    header: bool | None = None
    """Whether a table of pairs, or one whose column is given by number, starts with a header. None
    refuses a first row that could be either."""
    parallel: Annotated[bool | tuple[str, str], pydantic.BeforeValidator(_flag_or_columns)] = False
    """Read pairs of a source and a target: from two aligned files, from a table's only two columns,
    or from the two named here, as in en,de. `seq2seq` turns it on."""
    document: Literal["file", "block", "line"] = "file"
    """What a document is in a text file. Blank lines separate blocks."""
    encoding: Annotated[str, pydantic.AfterValidator(_text_encoding)] = "utf-8"
    """The encoding of text, JSONL, CSV and TSV files."""
    tokenizer: Annotated[
        str, pydantic.BeforeValidator(lambda v: str(v) if isinstance(v, os.PathLike) else v)
    ] = "bpe"
    """A kind to train (bpe, wordpiece, unigram or words), a tokenizer.json, its folder or a hub
    name."""
    vocab_size: Annotated[int, pydantic.Field(ge=16)] = 4096
    """The most ids that a trained tokenizer may have, its six control tokens included."""
    special_tokens: Annotated[tuple[str, ...], pydantic.BeforeValidator(_parse_special_tokens)] = ()
    """Special tokens to add to any tokenizer, as a list or separated by commas: [E1],[/E1]."""
    min_count: pydantic.PositiveInt = 5
    """Under the tokenizer `words`, a word that is rarer than this is unknown."""
    lowercase: bool = False
    """Whether a trained tokenizer folds case. Accents stay."""
    length: Annotated[int, pydantic.Field(ge=4)] = 128
    """Tokens in a row."""

    @pydantic.model_validator(mode="after")
    def _has_room_for_bytes(self) -> Self:
        least = 256 + len(CONTROL_TOKENS)
        if self.tokenizer in ("bpe", "unigram") and self.vocab_size < least:
            raise PretraxError(
                f"data.vocab_size={self.vocab_size} is too small for {self.tokenizer}: "
                f"the bytes and the control tokens alone take {least} ids."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _check_vocab_size_limit(self) -> Self:
        if self.vocab_size > MAX_VOCAB_SIZE:
            raise PretraxError(
                f"data.vocab_size={self.vocab_size:,} is above the limit of {MAX_VOCAB_SIZE:,} "
                "ids. Lower it: subword tokenizers usually have 30,000 to 250,000."
            )
        return self

    def mixture(self) -> list[tuple[Names | None, float]]:
        """The training sources, with weights that sum to 1."""
        pairs = [item for item in self.train or () if isinstance(item, tuple)]
        total = sum(weight for _, weight in pairs)
        return [(name, weight / total) for name, weight in pairs] or [(_names(self.train), 1.0)]
