"""A tokenizer as a run directory stores it."""

import hashlib
from pathlib import Path
from typing import NamedTuple, Self

from tokenizers import Tokenizer

from pretrax.data.tokenizer import for_corpus
from pretrax.data.tokenizer_directory import TOKENIZER_FILE
from pretrax.data.tokenizer_metadata import (
    METADATA_FILE,
    TokenizerMetadata,
    get_metadata,
    set_metadata,
)
from pretrax.files import write_text


class SerializedTokenizer(NamedTuple):
    """The contents of tokenizer.json and of the metadata file. A missing file is ""."""

    tokenizer_json: str
    metadata_json: str

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer) -> Self:
        return cls(tokenizer.to_str(), get_metadata(tokenizer).to_json())

    @classmethod
    def read_files(cls, directory: Path) -> Self:
        return cls(_read_text(directory / TOKENIZER_FILE), _read_text(directory / METADATA_FILE))

    def write_files(self, directory: Path) -> None:
        if self.metadata_json:
            write_text(directory / METADATA_FILE, self.metadata_json)
        else:
            (directory / METADATA_FILE).unlink(missing_ok=True)
        write_text(directory / TOKENIZER_FILE, self.tokenizer_json)

    def compute_sha256(self) -> str:
        """Return the fingerprint of both files. Without metadata, it is tokenizer.json's hash."""
        return hashlib.sha256((self.tokenizer_json + self.metadata_json).encode()).hexdigest()

    def to_tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self.tokenizer_json)
        set_metadata(tokenizer, TokenizerMetadata.from_json(self.metadata_json))
        return for_corpus(tokenizer)


def _read_text(file: Path) -> str:
    if not file.exists():
        return ""
    return file.read_text(encoding="utf-8")
