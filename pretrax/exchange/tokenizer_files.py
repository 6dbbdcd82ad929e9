"""Reads and writes the tokenizer files of a Transformers model directory."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from pretrax.data.framing import get_opening
from pretrax.data.tokenizer import for_prompts, load_tokenizer, unknown_id
from pretrax.data.tokenizer_directory import (
    CONFIG_FILE,
    GENERATION_FILE,
    TEMPLATE_FILE,
    TOKENIZER_FILE,
)
from pretrax.data.tokenizer_metadata import get_metadata
from pretrax.errors import PretraxError
from pretrax.exchange.family import Head
from pretrax.files import write_json, write_text
from pretrax.objectives import Objective
from pretrax.objectives.encoder_decoder import EncoderDecoder


def read_tokenizer(folder: Path, size: int) -> Tokenizer:
    """With `size` ids: rows of the model that no token reaches get unused special tokens."""
    tokenizer = load_tokenizer(folder)
    tokenizer.add_special_tokens(
        [f"<|unused {i}|>" for i in range(tokenizer.get_vocab_size(), size)]
    )
    if (ids := max(tokenizer.get_vocab().values()) + 1) != size:
        raise PretraxError(
            f"The tokenizer in {folder} has {ids:,} ids, counting one to end a document, and the "
            f"model has {size:,}. Check that they belong together."
        )
    return tokenizer


def write_tokenizer(
    directory: Path, tokenizer: Tokenizer, objective: Objective, head: Head | None
) -> None:
    """Write the tokenizer's files, with its chat template and generation config if it has them."""
    metadata = get_metadata(tokenizer)
    model = objective.model
    write_text(directory / TOKENIZER_FILE, for_prompts(tokenizer).to_str())
    segmented = not objective.causal and (model.segment_types > 1 or model.relative_segments)
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": model.max_positions or objective.length,
        "model_input_names": ["input_ids", *["token_type_ids"] * segmented, "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **metadata.options,
        "padding_side": _choose_padding_side(tokenizer, objective, head),
    }
    for role, token in _get_role_tokens(tokenizer, objective).items():
        config[f"{role}_token"] = token
    if metadata.extra_special_tokens:
        config["additional_special_tokens"] = metadata.extra_special_tokens
    templates = metadata.chat_templates
    if templates.keys() == {"default"}:
        write_text(directory / TEMPLATE_FILE, templates["default"])
    elif templates:
        config["chat_template"] = [{"name": k, "template": v} for k, v in templates.items()]
    write_json(directory / CONFIG_FILE, config)
    if generation_config := _get_generation_config(tokenizer, objective):
        write_json(directory / GENERATION_FILE, generation_config)


def get_config_token_ids(tokenizer: Tokenizer, objective: Objective) -> dict[str, Any]:
    """Return `bos_token_id` and `eos_token_id` for the config.json of an export."""
    vocabulary = objective.vocabulary
    if not objective.causal:
        return {"bos_token_id": vocabulary.cls, "eos_token_id": vocabulary.eos}
    bos_token = _get_role_tokens(tokenizer, objective).get("bos")
    bos = vocabulary.eos if bos_token is None else tokenizer.token_to_id(bos_token)
    ids = {"bos_token_id": bos, "eos_token_id": vocabulary.eos}
    return ids | get_metadata(tokenizer).model_token_ids


def _get_role_tokens(tokenizer: Tokenizer, objective: Objective) -> dict[str, str]:
    """Return the declared roles, and those that the run has filled by name or with a stand-in."""
    declared = get_metadata(tokenizer).roles
    vocabulary = objective.vocabulary
    ids = {role: getattr(vocabulary, role) for role in ("pad", "mask", "eos")}
    ids["unk"] = unknown_id(tokenizer)
    if not (declared and objective.causal):
        ids |= {"cls": vocabulary.cls, "sep": vocabulary.sep}
    if objective.causal and not declared:
        ids["bos"] = (get_opening(tokenizer) or [vocabulary.eos])[0]
    tokens = {role: str(tokenizer.id_to_token(i)) for role, i in ids.items() if i is not None}
    return tokens | declared


def _choose_padding_side(tokenizer: Tokenizer, objective: Objective, head: Head | None) -> str:
    """Return the side that a head's pooling needs or, for a causal LM, the source's."""
    if head and head.framing == "last":
        return "left"
    if objective.task == "causal":
        return get_metadata(tokenizer).options.get("padding_side") or "right"
    return "right"


def _get_generation_config(tokenizer: Tokenizer, objective: Objective) -> dict[str, Any]:
    """Return the source's generation config with the ids that it omits, or an empty one."""
    config = get_metadata(tokenizer).generation_config
    eos = {"eos_token_id": objective.vocabulary.eos}
    if config and isinstance(objective, EncoderDecoder):
        return eos | config | {"decoder_start_token_id": objective.start}
    if config and objective.task == "causal":
        return eos | config
    return {}
