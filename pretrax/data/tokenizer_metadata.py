"""What a tokenizer's source declares outside tokenizer.json, which has no field for it."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from tokenizers import Tokenizer

METADATA_FILE = "tokenizer_metadata.json"
_ATTRIBUTE = "pretrax_metadata"


@dataclass(frozen=True)
class TokenizerMetadata:
    """Empty for a tokenizer that Pretrax trained, and for a run of format 1."""

    roles: dict[str, str] = field(default_factory=dict)
    """The token of each declared role, such as {"eos": "<|im_end|>"}."""
    bos_marker: str | None = None
    """The token that the source puts before every text, if it adds no other, as Llama's does."""
    extra_special_tokens: list[str] = field(default_factory=list)
    """The declared special tokens that need no role, including `data.special_tokens`."""
    chat_templates: dict[str, str] = field(default_factory=dict)
    """Jinja sources by name. A single template is named "default"."""
    options: dict[str, Any] = field(default_factory=dict)
    """The other entries of tokenizer_config.json that an export repeats."""
    generation_config: dict[str, Any] = field(default_factory=dict)
    model_token_ids: dict[str, Any] = field(default_factory=dict)
    """`bos_token_id` and `eos_token_id` of the source's config.json."""
    hub_source: str | None = None
    """NAME@COMMIT, if `data.tokenizer` named a hub repository."""

    def to_json(self) -> str:
        """Return the content of `METADATA_FILE`, or "" if there is no metadata."""
        if self == TokenizerMetadata():
            return ""
        return json.dumps(asdict(self), indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text or "{}"))


def get_metadata(tokenizer: Tokenizer) -> TokenizerMetadata:
    return getattr(tokenizer, _ATTRIBUTE, TokenizerMetadata())


def set_metadata(tokenizer: Tokenizer, metadata: TokenizerMetadata) -> None:
    """Attach `metadata` to `tokenizer`, which cannot be subclassed.

    `to_str` omits it. Use `copy_tokenizer` and `SerializedTokenizer`, which do not.
    """
    setattr(tokenizer, _ATTRIBUTE, metadata)


def copy_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    """Return a copy of `tokenizer` with its metadata."""
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.encode_special_tokens = tokenizer.encode_special_tokens
    set_metadata(copy, get_metadata(tokenizer))
    return copy
