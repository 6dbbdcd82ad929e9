"""Each key of an imported config is read, harmless or refused. tests/parity checks the numbers."""

import json

import numpy as np
import pytest

from pretrax import PretraxError
from pretrax.exchange.checkpoint_weights import normalize_checkpoint
from pretrax.exchange.encoder_decoders import MARIAN
from pretrax.exchange.importing import read_config

LLAMA = {"model_type": "llama", "hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}


@pytest.fixture
def read_settings(tmp_path):
    def read(model_type, **entries):
        config = LLAMA if model_type == "llama" else {"model_type": model_type}
        (tmp_path / "config.json").write_text(json.dumps(config | entries))
        family, checked = read_config(tmp_path)
        return family.read(checked, None)

    return read


@pytest.mark.parametrize(
    ("model_type", "entries", "setting", "expected"),
    [
        ("modernbert", {"local_attention": 128, "sliding_window": 4}, "windows", (0, 5, 5)),
        ("t5", {"feed_forward_proj": "relu", "dense_act_fn": "silu"}, "activation", "silu"),
        ("t5", {"feed_forward_proj": "relu", "is_gated_act": True}, "gated", True),
        ("t5", {"num_heads": 6}, "head_dim", 64),
        ("gpt2", {"n_head": 12, "num_attention_heads": 6}, "heads", 6),
        (
            "gpt_neo",
            {"num_layers": 2, "attention_layers": ["local", "global"]},
            "windows",
            (256, 0),
        ),
        ("llama", {"head_dim": 16}, "head_dim", 16),
        ("llama", {"head_dim": 8}, "head_dim", None),
        ("llama", {"rope_scaling": {"rope_type": "default", "rope_theta": 7}}, "rotary_base", 7),
        ("llama", {"attention_dropout": 0.1}, "dropout_sites", ("attention",)),
    ],
)
def test_a_key_that_transformers_honours_is_read(
    read_settings, model_type, entries, setting, expected
):
    assert getattr(read_settings(model_type, **entries), setting) == expected


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("gpt2", "is_causal", False),
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "pruned_heads", {"0": [1]}),
        ("gpt2", "a_later_feature", False),
        ("bert", "is_causal", True),
        ("t5", "is_causal", False),
        ("t5", "dense_act_fn", "mish"),
        ("xlnet", "attn_type", "sideways"),
        ("marian", "decoder_vocab_size", 7),
        ("marian", "normalize_before", True),
        ("modernbert", "layer_types", ["chunked_attention"] * 22),
        ("llama", "auto_map", {"AutoModel": "modeling_mine.Mine"}),
        ("llama", "quantization_config", {"quant_method": "fp8"}),
        ("llama", "sliding_window", 4),
        ("llama", "layer_types", ["sliding_attention", "full_attention"]),
        ("llama", "rope_scaling", {"rope_type": "llama3", "factor": 8.0}),
        ("llama", "rope_parameters", {"type": "linear", "factor": 2.0}),
    ],
)
def test_a_key_that_pretrax_cannot_compute_is_refused_by_name(
    read_settings, model_type, key, value
):
    with pytest.raises(PretraxError, match=key):
        read_settings(model_type, **{key: value})


def test_a_value_of_the_wrong_type_gives_a_message(read_settings):
    with pytest.raises(PretraxError, match="wrong type"):
        read_settings("modernbert", local_attention="wide")


def test_an_adapter_beside_the_weights_is_refused(read_settings, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(PretraxError, match="PEFT adapter"):
        read_settings("gpt2")


def test_marians_stored_positions_must_be_the_sinusoids():
    angles = np.arange(600)[:, None] * np.array([1, 0.01])
    table = np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float16)
    tensors = {"model.encoder.embed_positions.weight": table}
    normalize_checkpoint(MARIAN, {}, tensors)
    assert tensors == {}
    with pytest.raises(PretraxError, match="does not hold sinusoids"):
        normalize_checkpoint(MARIAN, {}, {"model.encoder.embed_positions.weight": table * 1.1})
