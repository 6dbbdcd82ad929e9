"""The keys of generation_config.json, and what each means for decoding."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from pretrax.data.tokenizer_metadata import get_metadata, set_metadata
from pretrax.errors import PretraxError
from pretrax.terminal import console

TOKEN_ID_KEYS = {"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"}
APPLIED_KEYS = {"repetition_penalty", "stop_strings"}
"""`generate` applies these."""
PROVENANCE_KEYS = {"_commit_hash", "_from_model_config", "transformers_version"}
EXPORTED_KEYS = {
    # The arguments of `generate` and `translate` select the decoding method and the length.
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff", "num_beams", "length_penalty", "early_stopping"),
    *("num_beam_groups", "diversity_penalty", "penalty_alpha", "num_return_sequences"),
    *("max_length", "max_new_tokens", "max_time", "forced_eos_token_id"),
    # These change only how Transformers computes a result, or what it returns with it.
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "prefill_chunk_size"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "renormalize_logits", "remove_invalid_values", "use_mtp"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
    *("assistant_ensemble_weight", "target_lookbehind", "speculation_type"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
}
UNSUPPORTED_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "force_words_ids", "constraints", "sequence_bias")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
    "token_healing": False,
}
"""Rules that change the generated text and that Pretrax lacks, with the value that is a no-op."""
KNOWN_KEYS = {
    *TOKEN_ID_KEYS,
    *APPLIED_KEYS,
    *PROVENANCE_KEYS,
    *EXPORTED_KEYS,
    *UNSUPPORTED_DEFAULTS,
}


def as_list(value: Any) -> list[Any]:
    """Return an entry that may be null, one item or a list, as a list."""
    if value is None:
        return []
    if isinstance(value, list):
        return value
    return [value]


def get_stop_ids(tokenizer: Tokenizer, eos: int) -> list[int]:
    """Return the ids that end generation: the generation config's, or else `eos`."""
    return as_list(get_metadata(tokenizer).generation_config.get("eos_token_id")) or [eos]


def check_generation_config(tokenizer: Tokenizer, eos: int, beam_search: bool = False) -> None:
    """Raise PretraxError if Transformers would generate by a rule that Pretrax does not apply."""
    config = get_metadata(tokenizer).generation_config
    keys = _find_unsupported_keys(config, eos, beam_search)
    if keys:
        entries = ", ".join(f"{key}={config[key]}" for key in keys)
        raise PretraxError(
            f"This model's generation config sets {entries}, which Pretrax does not apply. "
            "Import a copy of the model without that, or export the run and use Transformers."
        )


def adapt_generation_config(tokenizer: Tokenizer, eos: int, beam_search: bool = False) -> None:
    """Update the metadata of `tokenizer` for a run that is trained to end its texts with `eos`.

    Unsupported rules are removed, so that the run and its export generate the same text.
    """
    metadata = get_metadata(tokenizer)
    config = _add_stop_id(metadata.generation_config, eos)
    keys = _find_unsupported_keys(config, eos, beam_search)
    if keys:
        console.print(f"This run omits the generation config's {', '.join(keys)}.")
    config = {key: value for key, value in config.items() if key not in keys}
    token_ids = _add_stop_id(metadata.model_token_ids, eos)
    set_metadata(tokenizer, replace(metadata, generation_config=config, model_token_ids=token_ids))


def _add_stop_id(config: Mapping[str, Any], eos: int) -> dict[str, Any]:
    stop_ids = as_list(config.get("eos_token_id"))
    if not stop_ids or eos in stop_ids:
        return dict(config)
    return {**config, "eos_token_id": [*stop_ids, eos]}


def _find_unsupported_keys(config: Mapping[str, Any], eos: int, beam_search: bool) -> list[str]:
    defaults = UNSUPPORTED_DEFAULTS
    if beam_search:
        defaults = defaults | {"repetition_penalty": 1, "stop_strings": [], "eos_token_id": eos}
    return [
        key
        for key, default in defaults.items()
        if as_list(config.get(key)) not in ([], as_list(default))
    ]
