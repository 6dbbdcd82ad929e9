"""The options of tokenizer_config.json from which a Transformers class rebuilds its pipeline."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from pretrax.errors import PretraxError

_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
"""The argument of BertNormalizer for each key."""
_BERT_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_SENTENCEPIECE_TOKENS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_DEFAULT_ROLES = {
    "Bert": _BERT_TOKENS,
    "GPT2": dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>"),
    "Llama": _SENTENCEPIECE_TOKENS,
    "Roberta": _SENTENCEPIECE_TOKENS | {"pad": "<pad>"},
}
"""By class, the tokens of the roles that tokenizer_config.json may omit."""
_GENERIC_CLASSES = ("", "PreTrained", "TokenizersBackend")
"""These use tokenizer.json as it is, and ignore the options."""
_DEFAULT_CLASSES = {
    **dict.fromkeys(("bert", "electra", "distilbert"), "Bert"),
    **dict.fromkeys(("gpt2", "gpt_neo"), "GPT2"),
    "roberta": "Roberta",
    "albert": "Albert",
    "xlnet": "XLNet",
    "t5": "T5",
}
"""By `model_type`, for a directory that names no class."""
CLASS_KEYS = {"tokenizer_class", "add_prefix_space", "legacy", "keep_accents", *_BERT_OPTIONS}


def build_bert_tokenizer(
    vocab_file: Path, config: dict[str, Any], role_tokens: dict[str, str]
) -> Tokenizer:
    """Return what BertTokenizer builds from `vocab_file`, before any added token."""
    if (name := _get_class_name(config, {})).endswith(("Japanese", "tweet")):
        raise PretraxError(
            f"{vocab_file.parent} has tokenizer_class={name}Tokenizer, which segments words in "
            "Python. Pretrax needs a tokenizer.json, or the vocab.txt of a BertTokenizer."
        )
    tokens = {role: role_tokens.get(role, default) for role, default in _BERT_TOKENS.items()}
    try:
        tokenizer = Tokenizer(models.WordPiece.from_file(str(vocab_file), unk_token=tokens["unk"]))
    except Exception as error:  # tokenizers raises nothing narrower
        raise PretraxError(f"Cannot load {vocab_file}: {error}. Restore it.") from error
    vocab = tokenizer.get_vocab()
    ids = {role: vocab[token] for role, token in tokens.items() if token in vocab}
    for role in ("unk", "cls", "sep"):
        if role not in ids:
            raise PretraxError(
                f"{vocab_file} lacks {tokens[role]}. Set {role}_token in tokenizer_config.json."
            )
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = processors.BertProcessing(
        (tokens["sep"], ids["sep"]), (tokens["cls"], ids["cls"])
    )
    tokenizer.add_special_tokens([tokens[role] for role in ids])
    _apply_bert_options(tokenizer, config)
    return tokenizer


def apply_class_options(
    tokenizer: Tokenizer, config: dict[str, Any], model_config: dict[str, Any], directory: Path
) -> None:
    """Apply the options that `config` states, or refuse those that contradict `tokenizer`."""
    class_name = _get_class_name(config, model_config)
    if class_name in _GENERIC_CLASSES:
        return
    byte_level = _find_byte_level(tokenizer)
    if isinstance(tokenizer.normalizer, normalizers.BertNormalizer):
        _apply_bert_options(tokenizer, config)
    elif byte_level is not None:
        if class_name != "Llama" and config.get("add_prefix_space") is not None:
            byte_level.add_prefix_space = config["add_prefix_space"]
    elif class_name == "Llama":
        _apply_llama_options(tokenizer, config)
    elif class_name in ("Albert", "XLNet", "T5"):
        if class_name != "T5":
            _check_sentencepiece_options(tokenizer, config, directory)
        # Otherwise the space before a special token, such as <extra_id_0>, becomes a token.
        if isinstance(tokenizer.pre_tokenizer, pre_tokenizers.Metaspace):
            steps = [pre_tokenizers.WhitespaceSplit(), tokenizer.pre_tokenizer]
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)


def get_default_roles(
    tokenizer: Tokenizer, config: dict[str, Any], model_config: dict[str, Any]
) -> dict[str, str]:
    """Return the class's token for each role that `config` omits, if `tokenizer` has it."""
    added = tokenizer.get_added_tokens_decoder().values()
    special = {token.content for token in added if token.special}
    defaults = _DEFAULT_ROLES.get(_get_class_name(config, model_config), {})
    return {
        role: token
        for role, token in defaults.items()
        if token in special and f"{role}_token" not in config
    }


def _get_class_name(config: dict[str, Any], model_config: dict[str, Any]) -> str:
    """Return the class that AutoTokenizer selects, such as "Bert" for BertTokenizerFast."""
    name = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    if not name:
        return _DEFAULT_CLASSES.get(model_config.get("model_type", ""), "")
    return name.removesuffix("Fast").removesuffix("Tokenizer")


def _find_byte_level(tokenizer: Tokenizer) -> pre_tokenizers.ByteLevel | None:
    steps: Any = tokenizer.pre_tokenizer
    if not isinstance(steps, pre_tokenizers.Sequence):
        steps = [steps]
    return next((step for step in steps if isinstance(step, pre_tokenizers.ByteLevel)), None)


def _apply_bert_options(tokenizer: Tokenizer, config: dict[str, Any]) -> None:
    for key, attribute in _BERT_OPTIONS.items():
        if key in config:
            setattr(tokenizer.normalizer, attribute, config[key])


def _apply_llama_options(tokenizer: Tokenizer, config: dict[str, Any]) -> None:
    """Replace the normalizer that prepends a space, as LlamaTokenizer does."""
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = "never"
    if config.get("add_prefix_space") is not False:
        steps.append(decoders.Strip(" ", left=1))
        scheme = "always" if config.get("legacy") else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = decoders.Sequence(steps)


def _check_sentencepiece_options(
    tokenizer: Tokenizer, config: dict[str, Any], directory: Path
) -> None:
    normalized = "\u00c9"
    if tokenizer.normalizer is not None:
        normalized = tokenizer.normalizer.normalize_str(normalized)
    words = tokenizer.pre_tokenizer.pre_tokenize_str("a") if tokenizer.pre_tokenizer else []
    actual = {
        "do_lower_case": normalized.islower(),
        "keep_accents": not normalized.isascii(),
        "add_prefix_space": any(word.startswith("\u2581") for word, _ in words),
    }
    for key, value in actual.items():
        if config.get(key) not in (None, value):
            raise PretraxError(
                f"{directory / 'tokenizer_config.json'} sets {key}={config[key]}, which "
                "contradicts tokenizer.json. Load and save the tokenizer with Transformers."
            )
