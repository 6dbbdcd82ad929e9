"""Reads the tokenizer of a Transformers model directory, as AutoTokenizer does."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from pretrax.data import generation_config, tokenizer_classes
from pretrax.data.generation_config import as_list
from pretrax.data.tokenizer_metadata import METADATA_FILE, TokenizerMetadata, set_metadata
from pretrax.errors import PretraxError
from pretrax.files import as_written

TOKENIZER_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
GENERATION_FILE = "generation_config.json"
TEMPLATE_FILE = "chat_template.jinja"
TEMPLATE_DIRECTORY = "additional_chat_templates"
FILE_PATTERNS = (
    *(TOKENIZER_FILE, CONFIG_FILE, GENERATION_FILE, TEMPLATE_FILE, f"{TEMPLATE_DIRECTORY}/*.jinja"),
    *("config.json", "vocab.txt", "added_tokens.json", "special_tokens_map.json"),
)
"""Every file that `read_tokenizer_directory` reads of a hub repository."""

_EXTRA_TOKEN_KEYS = ("additional_special_tokens", "extra_special_tokens")
_NAMED_TOKEN_KEYS = ("extra_special_tokens", "model_specific_special_tokens")
_OPTION_KEYS = {
    *("split_special_tokens", "padding_side", "response_template"),
    *("chat_control_tokens", "sanitize_control_tokens"),
}
_USED_KEYS = {
    *("added_tokens_decoder", "chat_template", *_EXTRA_TOKEN_KEYS, *_NAMED_TOKEN_KEYS),
    *_OPTION_KEYS,
    *tokenizer_classes.CLASS_KEYS,
}
_HARMLESS_KEYS = {
    # tokenizer.json's pipeline already holds the effect of these, and Transformers ignores them.
    *("add_bos_token", "add_eos_token", "extra_ids", "unk_id", "vocab_size", "remove_space"),
    *("do_basic_tokenize", "never_split", "sp_model_kwargs", "use_default_system_prompt"),
    # Pretrax pads and truncates by `data.length`.
    *("model_max_length", "max_len", "max_length", "stride", "model_input_names"),
    *("truncation_side", "truncation_strategy", "pad_to_multiple_of", "pad_token_type_id"),
    *("padding", "truncation"),
    # These change decoded text or offsets, and no id.
    *("clean_up_tokenization_spaces", "spaces_between_special_tokens", "errors", "trim_offsets"),
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
    # These record how the files were loaded before they were saved.
    *("name_or_path", "tokenizer_file", "special_tokens_map_file", "full_tokenizer_file"),
    *("vocab_file", "merges_file", "backend", "is_local", "local_files_only", "files_loaded"),
    *("from_slow", "use_fast", "trust_remote_code", "processor_class", "response_schema"),
    *("_commit_hash", "transformers_version", "verbose"),
    # Marian's tokenizer stores its languages, and no id depends on them.
    *("source_lang", "target_lang"),
}


def read_tokenizer_file(file: Path) -> Tokenizer:
    """Return the tokenizer in `file`, without metadata."""
    try:
        return Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise PretraxError(
            f"Cannot load the tokenizer {file}: {getattr(error, 'strerror', error)}. "
            "Give a tokenizer.json as the tokenizers library saves it."
        ) from error


def has_tokenizer_config(directory: Path) -> bool:
    """Return whether `directory` has a file that completes its tokenizer.json."""
    names = (METADATA_FILE, CONFIG_FILE, GENERATION_FILE, "special_tokens_map.json")
    return any((directory / name).exists() for name in names)


def read_tokenizer_directory(directory: Path) -> Tokenizer:
    """Return the tokenizer of a model directory or a run directory, with its metadata."""
    if (directory / METADATA_FILE).exists():
        tokenizer = read_tokenizer_file(directory / TOKENIZER_FILE)
        with as_written(directory / METADATA_FILE):
            text = (directory / METADATA_FILE).read_text(encoding="utf-8")
            set_metadata(tokenizer, TokenizerMetadata.from_json(text))
        return tokenizer
    try:
        return _read_transformers_files(directory)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise PretraxError(
            f"The tokenizer files in {directory} have an entry that Transformers does not write "
            f"({type(error).__name__}: {error}). Save them again with save_pretrained."
        ) from error


def _read_transformers_files(directory: Path) -> Tokenizer:
    config = _read_tokenizer_config(directory)
    model_config = _read_json(directory / "config.json")
    declared = _get_role_tokens(config)
    if (directory / "vocab.txt").exists() and not (directory / TOKENIZER_FILE).exists():
        names = {role: token.content for role, token in declared.items()}
        tokenizer = tokenizer_classes.build_bert_tokenizer(directory / "vocab.txt", config, names)
    else:
        tokenizer = read_tokenizer_file(directory / TOKENIZER_FILE)
        tokenizer_classes.apply_class_options(tokenizer, config, model_config, directory)

    _add_numbered_tokens(tokenizer, config, directory)
    extra_tokens = _get_extra_tokens(config)
    _mark_special(tokenizer, [*declared.values(), *extra_tokens])
    generation = _read_generation_config(directory, model_config, tokenizer)
    model_token_ids = _keep_valid_ids(model_config, tokenizer)
    roles = _infer_roles(tokenizer, model_token_ids | generation)
    roles |= tokenizer_classes.get_default_roles(tokenizer, config, model_config)
    roles |= {role: token.content for role, token in declared.items()}
    metadata = TokenizerMetadata(
        roles=roles,
        extra_special_tokens=list(dict.fromkeys(token.content for token in extra_tokens)),
        chat_templates=_read_chat_templates(directory, config),
        options={key: config[key] for key in sorted(_OPTION_KEYS & config.keys())},
        generation_config=generation,
        model_token_ids={
            key: model_token_ids[key]
            for key in ("bos_token_id", "eos_token_id")
            if key in model_token_ids
        },
    )
    set_metadata(tokenizer, metadata)
    return tokenizer


def _read_json(file: Path) -> dict[str, Any]:
    """Return the JSON object in `file`, or an empty one if there is no such file."""
    if not file.exists():
        return {}
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise PretraxError(f"{file} is not valid JSON: {error}. Restore it.") from None
    if not isinstance(content, dict):
        raise PretraxError(f"{file} does not hold a JSON object. Restore it.")
    return content


def _refuse_unknown_keys(file: Path, content: dict[str, Any], known_keys: set[str]) -> None:
    unknown = [key for key, value in content.items() if key not in known_keys and value is not None]
    if unknown:
        raise PretraxError(
            f"{file} sets {', '.join(unknown)}, which Pretrax does not support. If the model "
            "works without that, remove it from a local copy of the directory."
        )


def _read_tokenizer_config(directory: Path) -> dict[str, Any]:
    """Return tokenizer_config.json, updated with special_tokens_map.json if it predates that."""
    config: dict[str, Any] = {}
    for name in (CONFIG_FILE, "special_tokens_map.json"):
        content = _read_json(directory / name)
        role_keys = {key for key, value in content.items() if _is_role(key, value)}
        _refuse_unknown_keys(directory / name, content, _USED_KEYS | _HARMLESS_KEYS | role_keys)
        if "added_tokens_decoder" not in config:
            config |= content
    return config


def _is_role(key: str, value: Any) -> bool:
    return key.endswith("_token") and isinstance(value, str | dict)


def _parse_token(entry: str | dict[str, Any], special: bool = True) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, special=special, normalized=not special)
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return AddedToken(entry["content"], **{flag: entry[flag] for flag in flags if flag in entry})


def _get_role_tokens(config: dict[str, Any]) -> dict[str, AddedToken]:
    """Return the token of each role, in the order in which Transformers appends missing ones."""
    order = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
    entries = dict.fromkeys(f"{role}_token" for role in order) | config
    for key in _NAMED_TOKEN_KEYS:
        if isinstance(config.get(key), dict):
            entries |= config[key]
    return {
        key.removesuffix("_token"): _parse_token(value)
        for key, value in entries.items()
        if _is_role(key, value) and value
    }


def _get_extra_tokens(config: dict[str, Any]) -> list[AddedToken]:
    lists = [config[key] for key in _EXTRA_TOKEN_KEYS if isinstance(config.get(key), list)]
    return [_parse_token(entry) for entries in lists for entry in entries]


def _add_numbered_tokens(tokenizer: Tokenizer, config: dict[str, Any], directory: Path) -> None:
    """Add the tokens of `added_tokens_decoder` or of added_tokens.json, each at its id."""
    if "added_tokens_decoder" in config:
        file = directory / CONFIG_FILE
        entries = config["added_tokens_decoder"]
        tokens = {int(index): _parse_token(entry) for index, entry in entries.items()}
    else:
        file = directory / "added_tokens.json"
        present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        tokens = {
            index: _parse_token(content, special=False)
            for content, index in _read_json(file).items()
            if content not in present
        }
    tokenizer.add_tokens([tokens[index] for index in sorted(tokens)])
    for index, token in tokens.items():
        if (actual := tokenizer.token_to_id(token.content)) != index:
            raise PretraxError(
                f"{file} gives {token.content!r} the id {index}, and the vocabulary gives it "
                f"{actual}. Check that the files belong together."
            )


def _mark_special(tokenizer: Tokenizer, tokens: Iterable[AddedToken]) -> None:
    """Add `tokens` as special tokens. One that is already added keeps its other flags."""
    added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    unmarked = [added.get(token.content, token) for token in tokens]
    for token in unmarked:
        token.special = True
    tokenizer.add_special_tokens(unmarked)


def _keep_valid_ids(config: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the token id entries of `config`, without ids such as -1 that name no token."""
    entries = {}
    for key in sorted(generation_config.TOKEN_ID_KEYS & config.keys()):
        ids = [index for index in as_list(config[key]) if 0 <= index < tokenizer.get_vocab_size()]
        if ids:
            entries[key] = ids if isinstance(config[key], list) else ids[0]
    return entries


def _read_generation_config(
    directory: Path, model_config: dict[str, Any], tokenizer: Tokenizer
) -> dict[str, Any]:
    """Return generation_config.json or, as Transformers does, config.json's generation keys."""
    file = directory / GENERATION_FILE
    config = model_config
    if file.exists():
        config = _read_json(file)
        _refuse_unknown_keys(file, config, generation_config.KNOWN_KEYS)
    keys = generation_config.KNOWN_KEYS - generation_config.PROVENANCE_KEYS
    keys -= generation_config.TOKEN_ID_KEYS
    settings = {key: value for key, value in config.items() if key in keys and value is not None}
    penalty = settings.get("repetition_penalty", 1)
    if not penalty > 0:
        raise PretraxError(f"{file} sets repetition_penalty={penalty}. It must be above 0.")
    return settings | _keep_valid_ids(config, tokenizer)


def _infer_roles(tokenizer: Tokenizer, token_ids: dict[str, Any]) -> dict[str, str]:
    """Return the roles that a config's `token_ids` give to special tokens."""
    added = tokenizer.get_added_tokens_decoder()
    roles: dict[str, str] = {}
    for role in ("bos", "eos", "pad"):
        for index in as_list(token_ids.get(f"{role}_token_id")):
            if index in added and added[index].special:
                roles.setdefault(role, added[index].content)
    return roles


def _read_chat_templates(directory: Path, config: dict[str, Any]) -> dict[str, str]:
    """Return the templates by name. Jinja files take precedence over tokenizer_config.json."""
    files = {file.stem: file for file in sorted(directory.glob(f"{TEMPLATE_DIRECTORY}/*.jinja"))}
    if (directory / TEMPLATE_FILE).exists():
        files["default"] = directory / TEMPLATE_FILE
    if files:
        return {name: file.read_text(encoding="utf-8-sig") for name, file in files.items()}
    inline = config.get("chat_template") or {}
    if isinstance(inline, str):
        return {"default": inline}
    if isinstance(inline, list):
        return {entry["name"]: entry["template"] for entry in inline}
    return dict(inline)
