"""Loads tokenizers, and finds which of their tokens play which role."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers

from pretrax.data.entries import digest_of
from pretrax.data.settings import CONTROL_TOKENS, TRAINED_KINDS, DataSettings
from pretrax.data.tokenizer_directory import (
    FILE_PATTERNS,
    TOKENIZER_FILE,
    has_tokenizer_config,
    read_tokenizer_directory,
    read_tokenizer_file,
)
from pretrax.data.tokenizer_metadata import copy_tokenizer, get_metadata, set_metadata
from pretrax.data.vocabulary import SENTINELS, Vocabulary
from pretrax.errors import PretraxError
from pretrax.hub import download, get_commit, split_revision

# For a role that the metadata does not declare, the first name that a tokenizer has wins.
_ROLE_NAMES = {
    "eos": ("[EOS]", "<eos>", "<|endoftext|>", "<|end_of_text|>", "</s>"),
    "sep": ("[SEP]", "<sep>"),
    "cls": ("[CLS]", "<cls>", "<bos>", "<|begin_of_text|>", "<s>"),
    "pad": ("[PAD]", "<pad>", "<|padding|>", "<|pad|>"),
    "mask": ("[MASK]", "<mask>"),
}
_SENTINEL_NAMES = tuple(f"<extra_id_{number}>" for number in range(SENTINELS))


def load_tokenizer(name_or_path: str | Path) -> Tokenizer:
    """Load a tokenizer.json, a model or run directory, or a hub NAME[@REVISION], for a corpus."""
    path = Path(name_or_path).expanduser()
    if path.name == TOKENIZER_FILE and path.is_file() and has_tokenizer_config(path.parent):
        path = path.parent
    if path.is_dir():
        tokenizer = read_tokenizer_directory(path)
    elif path.exists() or path.suffix == ".json":
        tokenizer = read_tokenizer_file(path)
    else:
        tokenizer = _download_tokenizer(str(name_or_path))
    tokenizer = for_corpus(tokenizer)
    _record_bos_marker(tokenizer)
    return tokenizer


def _record_bos_marker(tokenizer: Tokenizer) -> None:
    """Store the post-processor's BOS in the metadata, because a run replaces the post-processor."""
    markers = tokenizer.encode("").ids
    if len(markers) == 1 and markers[0] != _get_eos(_roles(tokenizer)):
        bos_marker = tokenizer.id_to_token(markers[0])
        set_metadata(tokenizer, replace(get_metadata(tokenizer), bos_marker=bos_marker))


def _download_tokenizer(name: str) -> Tokenizer:
    otherwise = f"a file or a kind of tokenizer ({', '.join(TRAINED_KINDS)})"
    directory = download(name, FILE_PATTERNS, otherwise)
    if not any((directory / file).exists() for file in (TOKENIZER_FILE, "vocab.txt")):
        raise PretraxError(
            f"{name} has no tokenizer.json on the hub. Name another, or a local file."
        )
    tokenizer = read_tokenizer_directory(directory)
    source = f"{split_revision(name)[0]}@{get_commit(directory)}"
    set_metadata(tokenizer, replace(get_metadata(tokenizer), hub_source=source))
    return tokenizer


def for_corpus(tokenizer: Tokenizer) -> Tokenizer:
    """A copy with an end token that does not pad, truncate or find control tokens in text."""
    tokenizer = copy_tokenizer(tokenizer)
    tokenizer.encode_special_tokens = True  # as ordinary text; tokenizer.json does not keep this
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None
    if not {"eos", "sep"} & _roles(tokenizer).keys():
        usual = (name for names in _ROLE_NAMES.values() for name in names)
        tokenizer.add_special_tokens([n for n in usual if tokenizer.token_to_id(n) is not None])
    if not {"eos", "sep"} & _roles(tokenizer).keys():
        tokenizer.add_special_tokens(["[EOS]"])
    _break_up_control_tokens(tokenizer)
    return tokenizer


def for_prompts(tokenizer: Tokenizer) -> Tokenizer:
    """Return a tokenizer that keeps special tokens whole, as the run's export does.

    It is `tokenizer` itself if that needs no change.
    """
    metadata = get_metadata(tokenizer)
    splits_special_tokens = bool(metadata.options.get("split_special_tokens"))
    mask = tokenizer.get_added_tokens_decoder().get(_roles(tokenizer).get("mask", -1))
    # A masked word's token includes its space, so the mask must consume the space before it.
    needs_lstrip = mask is not None and not mask.lstrip and "mask" not in metadata.roles
    if tokenizer.encode_special_tokens == splits_special_tokens and not needs_lstrip:
        return tokenizer
    tokenizer = copy_tokenizer(tokenizer)
    tokenizer.encode_special_tokens = splits_special_tokens
    if mask is not None and needs_lstrip:
        tokenizer.add_special_tokens([AddedToken(mask.content, lstrip=True, normalized=False)])
    return tokenizer


def add_special_tokens(tokenizer: Tokenizer, tokens: Sequence[str]) -> Tokenizer:
    """Return a tokenizer in which the `tokens` of `data.special_tokens` are special tokens.

    Those that `tokenizer` lacks get new ids after its last. It is not modified.
    """
    special = _special_tokens(tokenizer)
    new_tokens = [token for token in tokens if token not in special]
    if not new_tokens:
        return tokenizer
    tokenizer = for_corpus(tokenizer)
    for token in new_tokens:
        index = tokenizer.token_to_id(token)
        if index is not None and _finds(tokenizer, f"{token} {token} a{token}", index):
            raise PretraxError(
                f"data.special_tokens has {token!r}, which is already an ordinary token "
                f"(id {index}). Remove it, or choose a spelling such as <|name|>."
            )
    # A new token such as <pad> must not take over a role that the weights have learned.
    metadata = get_metadata(tokenizer)
    roles = dict(metadata.roles)
    vocabulary = vocabulary_of(tokenizer)
    for role, names in _ROLE_NAMES.items():
        index = getattr(vocabulary, role)
        if index is not None and not set(names).isdisjoint(new_tokens):
            roles[role] = vocabulary.spellings[index]
    tokenizer.add_special_tokens(new_tokens)
    extra_tokens = [*metadata.extra_special_tokens, *new_tokens]
    set_metadata(tokenizer, replace(metadata, roles=roles, extra_special_tokens=extra_tokens))
    return tokenizer


def with_controls(tokenizer: Tokenizer, mask: bool, sentinels: bool = False) -> Tokenizer:
    """A copy that has these tokens. Those that it lacked are its last ids."""
    tokenizer = for_corpus(tokenizer)
    if mask and "mask" not in _roles(tokenizer):
        tokenizer.add_special_tokens(["[MASK]"])
    special = _special_tokens(tokenizer)
    tokenizer.add_special_tokens([n for n in _SENTINEL_NAMES if sentinels and n not in special])
    return tokenizer


def vocabulary_of(tokenizer: Tokenizer) -> Vocabulary:
    roles = _roles(tokenizer)
    eos = _get_eos(roles)
    if eos is None:
        raise PretraxError(
            "The tokenizer has no token that ends a document. Load it with load_tokenizer, "
            "which adds one."
        )
    by_name = _special_tokens(tokenizer)
    special = {*by_name.values(), unknown_id(tokenizer)}
    spelt = {index: token for token, index in tokenizer.get_vocab().items()}
    bos_marker = get_metadata(tokenizer).bos_marker
    return Vocabulary(
        size=(size := max(spelt) + 1),
        pad=roles.get("pad", eos),
        cls=roles.get("cls", eos),
        sep=roles.get("sep", eos),
        mask=roles.get("mask"),
        eos=eos,
        special=tuple(sorted(index for index in special if index is not None)),
        sentinels=tuple(by_name[name] for name in _SENTINEL_NAMES if name in by_name),
        bos=None if bos_marker is None else tokenizer.token_to_id(bos_marker),
        spellings=tuple(spelt.get(index, "") for index in range(size)),
    )


def planned_vocabulary(
    settings: DataSettings, mask: bool = False, sentinels: bool = False
) -> Vocabulary:
    """Reads no corpus. A small one may leave a trained tokenizer with fewer ids than this."""
    if settings.tokenizer not in TRAINED_KINDS:
        tokenizer = add_special_tokens(load_tokenizer(settings.tokenizer), settings.special_tokens)
        return vocabulary_of(with_controls(tokenizer, mask, sentinels))
    plain = Vocabulary(settings.vocab_size)
    names = [*settings.special_tokens, *(_SENTINEL_NAMES if sentinels else ())]
    new_names = [name for name in dict.fromkeys(names) if name not in CONTROL_TOKENS]
    ids = {name: index for index, name in enumerate(new_names, plain.size)}
    return replace(
        plain,
        size=plain.size + len(ids),
        special=(*plain.special, *ids.values()),
        sentinels=tuple(ids[name] for name in _SENTINEL_NAMES if name in ids),
    )


def unknown_id(tokenizer: Tokenizer) -> int | None:
    if isinstance(tokenizer.model, models.Unigram):
        return json.loads(tokenizer.to_str())["model"]["unk_id"]
    name = tokenizer.model.unk_token
    return None if name is None else tokenizer.token_to_id(name)


def tokenizer_digest(tokenizer: Tokenizer) -> str:
    """The same after a reload, with or without `with_controls`, and however it frames."""
    metadata = get_metadata(tokenizer)
    if tokenizer.token_to_id(_SENTINEL_NAMES[0]) is not None:
        content = json.loads(tokenizer.to_str())
        kept = [
            token for token in content["added_tokens"] if token["content"] not in _SENTINEL_NAMES
        ]
        tokenizer = Tokenizer.from_str(json.dumps(content | {"added_tokens": kept}))
        set_metadata(tokenizer, metadata)
    # A Unigram score can lose its last digit on the way through JSON.
    text = with_controls(tokenizer, mask=True).to_str()
    content = json.loads(text, parse_float=lambda x: f"{float(x):.6g}")
    # Of the roles, only the id that ends a document reaches a token store.
    eos = _get_eos(_roles(tokenizer))
    if eos != _get_eos(_find_roles_by_name(tokenizer)):
        content["eos"] = eos
    return digest_of(content | {"post_processor": None})


def _special_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    added = sorted(tokenizer.get_added_tokens_decoder().items())
    return {token.content: index for index, token in added if token.special}


def _roles(tokenizer: Tokenizer) -> dict[str, int]:
    declared = get_metadata(tokenizer).roles
    ids = {role: tokenizer.token_to_id(token) for role, token in declared.items()}
    return _find_roles_by_name(tokenizer) | {
        role: index for role, index in ids.items() if index is not None
    }


def _get_eos(roles: dict[str, int]) -> int | None:
    return roles.get("eos", roles.get("sep"))


def _find_roles_by_name(tokenizer: Tokenizer) -> dict[str, int]:
    special = _special_tokens(tokenizer)
    return {
        role: special[name]
        for role, names in _ROLE_NAMES.items()
        for name in reversed(names)
        if name in special
    }


def _break_up_control_tokens(tokenizer: Tokenizer) -> None:
    """Some models (T5's, ALBERT's) hold control tokens as pieces, and would find them in text."""
    unknown = unknown_id(tokenizer)
    found = [
        f"{re.escape(name[0])}(?={re.escape(name[1:])})"
        for name, index in _special_tokens(tokenizer).items()
        if len(name) > 1 and index != unknown and _finds(tokenizer, name, index)
    ]
    if found:
        split = pre_tokenizers.Split(Regex("|".join(found)), "merged_with_previous")
        steps = [step for step in (tokenizer.pre_tokenizer, split) if step is not None]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)


def _finds(tokenizer: Tokenizer, text: str, index: int) -> bool:
    with suppress(Exception):  # raised by one that has no token for some of the text
        return index in tokenizer.encode(text, add_special_tokens=False).ids
    return False
