"""Checkpoints that Transformers saved, in each way of tying and of stating a setting."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file, save_model
from support import slow

import pretrax
from pretrax.exchange.config_keys import check_keys, resolve_aliases
from pretrax.exchange.matching import FAMILIES

SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
BERT = SIZES | {"intermediate_size": 24, "max_position_embeddings": 32, "pad_token_id": 0}
T5 = {"d_model": 16, "num_heads": 3, "d_kv": 4, "d_ff": 24, "num_layers": 1}
T5_V1_1 = T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
UNTIED = {"tie_word_embeddings": False}


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.model_type)
def test_every_key_and_alias_of_a_config_class_is_known(family):
    config = hf.AutoConfig.for_model(family.model_type)
    check_keys(family, resolve_aliases(family, json.loads(config.to_json_string(use_diff=False))))
    assert family.aliases == config.attribute_map


def store_one_name_of_each_tied_tensor(model, directory):
    save_model(model, directory / "model.safetensors", {"format": "pt"})


def add_own_output_matrix(model, directory):
    tensors = load_file(directory / "model.safetensors")
    tensors["lm_head.weight"] = torch.randn_like(tensors["shared.weight"])
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})


def update_config(**entries):
    def update(model, directory):
        config = json.loads((directory / "config.json").read_text())
        (directory / "config.json").write_text(json.dumps(config | entries))

    return update


CASES = {
    "llama with head_dim, tied under lm_head": (
        "LlamaForCausalLM",
        BERT | {"tie_word_embeddings": True, "head_dim": 12},
        store_one_name_of_each_tied_tensor,
    ),
    "untied bert": ("BertForMaskedLM", BERT | UNTIED, None),
    "t5 v1.1": ("T5ForConditionalGeneration", T5_V1_1, add_own_output_matrix),
}
SLOW_CASES = {
    "nanochat head_dim": ("NanoChatForCausalLM", BERT | {"head_dim": 12}, None),
    "tied bert under one name": ("BertForPreTraining", BERT, store_one_name_of_each_tied_tensor),
    "untied roberta": ("RobertaForMaskedLM", BERT | UNTIED, None),
    "untied albert": ("AlbertForMaskedLM", BERT | UNTIED | {"embedding_size": 8}, None),
    "untied electra": ("ElectraForMaskedLM", BERT | UNTIED | {"embedding_size": 8}, None),
    "t5 v1.1 with one matrix": ("T5ForConditionalGeneration", T5_V1_1, None),
    "t5 scaled with two matrices": ("T5ForConditionalGeneration", T5, add_own_output_matrix),
    "t5 under one name": ("T5ForConditionalGeneration", T5, store_one_name_of_each_tied_tensor),
    "t5 dense_act_fn": ("T5ForConditionalGeneration", T5_V1_1, update_config(dense_act_fn="gelu")),
    "modernbert sliding_window": ("ModernBertForMaskedLM", BERT, update_config(sliding_window=2)),
    "gpt2 alias": ("GPT2LMHeadModel", SIZES, update_config(num_attention_heads=4)),
    "gpt-neo attention_layers": (
        "GPTNeoForCausalLM",
        SIZES | {"attention_types": [[["global"], 2]], "window_size": 3},
        update_config(attention_layers=["local", "global"]),
    ),
}


@pytest.mark.parametrize("case", [*CASES, *map(slow, SLOW_CASES)])
def test_an_import_and_its_export_compute_what_transformers_does(tmp_path, run_of, case):
    class_name, entries, edit = (CASES | SLOW_CASES)[case]
    model_class = getattr(hf, class_name)
    source = tmp_path / "source"
    tokenizer_file = run_of("gpt2") / "tokenizer.json"
    size = hf.PreTrainedTokenizerFast(tokenizer_file=str(tokenizer_file)).vocab_size
    torch.manual_seed(0)
    token_ids = {"bos_token_id": 2, "eos_token_id": 5}
    model = model_class(model_class.config_class(vocab_size=size, **token_ids, **entries))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(mean=float(name.lower().endswith("norm.weight")), std=0.3)
    model.save_pretrained(source)
    shutil.copy(tokenizer_file, source)
    if edit:
        edit(model, source)

    ids = torch.randint(6, size, (2, 12))
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}

    def compute_logits(directory):
        loaded, report = model_class.from_pretrained(directory, output_loading_info=True)
        assert not any(report.values()), report
        return loaded.eval()(ids, **decoder)[0].detach().numpy()

    expected = compute_logits(source)
    pretrax.import_model(source, tmp_path / "run")
    actual = pretrax.load(tmp_path / "run").logits(ids, decoder_ids=ids if decoder else None)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    exported_name = pretrax.export(tmp_path / "run", tmp_path / "out")["format"]
    assert exported_name == class_name
    np.testing.assert_allclose(compute_logits(tmp_path / "out"), expected, atol=1e-4)
