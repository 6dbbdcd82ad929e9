"""Checks that each key of an imported config.json is read, known to be harmless, or refused.

A key counts as read if one of the family's options looks it up. Every other key must be listed here
or in `Family.harmless_keys`, so a key that a later Transformers adds is refused, not ignored.
"""

from typing import Any

from pretrax.errors import PretraxError
from pretrax.exchange.family import Family
from pretrax.exchange.options import Defaults, Values

HARMLESS_KEYS = frozenset(
    {
        # Provenance.
        *("architectures", "transformers_version", "_name_or_path", "name_or_path", "_commit_hash"),
        *("_from_model_config", "finetuning_task", "unsloth_fixed", "unsloth_version"),
        # Storage and kernels. Pretrax converts the weights to float32.
        *("dtype", "torch_dtype", "use_bfloat16", "torchscript", "transformers.js_config"),
        *("attn_implementation", "_attn_implementation", "_attn_implementation_autoset"),
        *("chunk_size_feed_forward", "gradient_checkpointing", "use_cache", "output_past"),
        # What a call returns.
        *("return_dict", "output_attentions", "output_hidden_states", "tf_legacy_loss"),
        # Initial weights, which the checkpoint replaces.
        *("initializer_range", "initializer_factor", "initializer_cutoff_factor", "init_std"),
        # Task heads. A checkpoint that has one is refused for its tensors.
        *("id2label", "label2id", "num_labels", "_num_labels", "problem_type"),
        *("classifier_dropout", "classifier_dropout_prob", "summary_type", "summary_use_proj"),
        *("summary_activation", "summary_proj_to_labels", "summary_first_dropout"),
        "summary_last_dropout",
        # Pipelines, and the defaults of generate(). They select tokens, and change no logit.
        *("task_specific_params", "prefix", "tokenizer_class", "max_length", "min_length"),
        *("max_new_tokens", "do_sample", "early_stopping", "num_beams", "num_beam_groups"),
        *("temperature", "top_k", "top_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
        *("repetition_penalty", "encoder_repetition_penalty", "length_penalty"),
        *("diversity_penalty", "exponential_decay_length_penalty", "no_repeat_ngram_size"),
        *("encoder_no_repeat_ngram_size", "bad_words_ids", "suppress_tokens"),
        *("begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
        *("num_return_sequences", "output_scores", "return_dict_in_generate"),
        *("remove_invalid_values", "renormalize_logits", "cache_implementation"),
    }
)
READ_BY_THE_IMPORTER = frozenset(
    {
        *("model_type", "vocab_size", "decoder_start_token_id", "pad_token_id", "bos_token_id"),
        *("eos_token_id", "cls_token_id", "sep_token_id", "mask_token_id", "unk_token_id"),
    }
)
COMMON_DEFAULTS = Defaults(
    {
        "add_cross_attention": False,
        "cross_attention_hidden_size": None,
        "tie_encoder_decoder": False,
    }
)
REFUSED_UNLESS_EMPTY = {
    "auto_map": "the model is defined by its repository's own code, which Pretrax does not run. "
    "If the stock class computes the same function, remove the key from a copy of config.json",
    "quantization_config": "its weights are quantized. Import the unquantized checkpoint",
    "pruned_heads": "its layers have different head counts. Import the unpruned checkpoint",
    "per_layer_config": "its layers have different settings. Import a model with uniform layers",
    "transformers_weights": "its weights are in another file. Save it again with save_pretrained",
}


class _LookupRecorder(dict[str, Any]):
    """A config that records which keys `get` is called with."""

    def __init__(self, config: Values) -> None:
        super().__init__(config)
        self.read_keys: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.read_keys.add(key)
        return super().get(key, default)


def resolve_aliases(family: Family, config: Values) -> Values:
    """Return `config` under the family's own key names. As in Transformers, an alias wins."""
    resolved = dict(config)
    for alias, key in family.aliases.items():
        if alias in resolved:
            resolved[key] = resolved.pop(alias)
    return resolved


def check_keys(family: Family, config: Values) -> None:
    """Raise PretraxError if `config` has an unknown key, or a value that Pretrax cannot compute."""
    for key, cause in REFUSED_UNLESS_EMPTY.items():
        if config.get(key):
            raise PretraxError(f"Its config.json has {key}: {cause}.")
    recorder = _LookupRecorder(config)
    options = [COMMON_DEFAULTS, *family.options]
    for head in family.heads.values():
        options += head.options
    for option in options:
        try:
            option.read(recorder)
        except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise PretraxError(
                f"Its config.json has a value of the wrong type or range ({error}). "
                "Restore the file that Transformers saved."
            ) from None
    known = {*HARMLESS_KEYS, *READ_BY_THE_IMPORTER, *REFUSED_UNLESS_EMPTY, *family.harmless_keys}
    if unknown := sorted(config.keys() - recorder.read_keys - known):
        raise PretraxError(
            f"Its config.json has keys that Pretrax does not know for {family.model_type}: "
            f"{', '.join(unknown)}. If they do not change the model's output, remove them from a "
            "copy of config.json, and import that directory."
        )
