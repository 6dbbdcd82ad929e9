"""The released models, imported by name."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from peer_recipes import perplexity
from support import logged, slow, write_rows

import pretrax
from pretrax.api import checked
from pretrax.data.batches import VALIDATION_SEED, ValidationBatches
from pretrax.data.corpus import prepare
from pretrax.exchange.pretrained_files import find_folder, read_tensors
from pretrax.training import losses

SENTENCES = [
    "The harbour froze in January, so the ferries stayed where they were.",
    # Longer than ModernBERT's window.
    "A researcher who compares two objectives must give each the same budget, text and tuning. "
    "Otherwise the winner may only be the one whose learning rate happened to suit the model, and "
    "weeks of work will rest on an accident. It also helps to repeat every run with several seeds, "
    "because small models vary a great deal, and to keep the test data out of sight until all the "
    "choices have been made.",
]
RELEASED = {
    "openai-community/gpt2": "GPT2LMHeadModel",
    "google-bert/bert-base-uncased": "BertForPreTraining",
    "FacebookAI/roberta-base": "RobertaForMaskedLM",
    "albert/albert-base-v2": "AlbertForMaskedLM",
    "answerdotai/ModernBERT-base": "ModernBertForMaskedLM",
    "HuggingFaceTB/SmolLM2-135M": "LlamaForCausalLM",
}
SMALL_BERT = "google/bert_uncased_L-2_H-128_A-2"


@pytest.mark.parametrize("name", [n if "gpt2" in n else slow(n) for n in RELEASED])
def test_a_released_model_matches_and_comes_back_unchanged(tmp_path, name):
    assert pretrax.import_model(name, tmp_path / "run")["format"] == RELEASED[name]
    ours, tokenizer = pretrax.load(tmp_path / "run"), hf.AutoTokenizer.from_pretrained(name)
    theirs = getattr(hf, RELEASED[name]).from_pretrained(name, dtype=torch.float32).eval()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(SENTENCES, padding=True, padding_side="right", return_tensors="pt")
    ids, real = inputs["input_ids"].numpy(), inputs["attention_mask"].numpy() > 0
    assert [ours.tokenizer.encode(text).ids for text in SENTENCES] == tokenizer(SENTENCES)[
        "input_ids"
    ]
    with torch.no_grad():
        gap = np.abs(theirs(**inputs)[0].numpy() - ours.logits(ids, real))[real].max()
    print(f"{name}: logits differ by at most {gap:.1e}")
    assert gap < 1e-3

    pretrax.export(tmp_path / "run", tmp_path / "out")
    assert (
        hf.AutoTokenizer.from_pretrained(tmp_path / "out")(*SENTENCES)["input_ids"]
        == tokenizer(*SENTENCES)["input_ids"]
    )
    original, exported = (
        {key.removeprefix("transformer."): value for key, value in read_tensors(folder).items()}
        for folder in (find_folder(name), tmp_path / "out")
    )
    assert original.keys() == exported.keys()
    assert all(np.array_equal(exported[key], original[key].astype(np.float32)) for key in exported)
    shutil.rmtree(tmp_path)


@pytest.mark.slow
def test_continued_pretraining_starts_at_the_models_loss_and_improves_on_it(tmp_path):
    pretrax.import_model(SMALL_BERT, tmp_path / "imported")
    overrides = {"data.length": 64, "train.steps": 60, "train.valid_tokens": 6000, "mesh.data": 1}
    config = pretrax.get_config(tmp_path / "imported", overrides | {"optimizer.lr": 3e-4})
    result = pretrax.train(config, tmp_path / "continued")
    # The first step's rate is 0, so this run's first validation is of the imported weights.
    config.train.update(steps=2, valid_every=1)
    config.optimizer.warmup = 1
    pretrax.train(config, tmp_path / "unchanged")
    start = logged(tmp_path / "unchanged")[0]["valid_tokens_loss"]

    model = pretrax.load(tmp_path / "unchanged")
    valid = prepare(checked(config).data, model.tokenizer).valid
    [(rows, indices)] = ValidationBatches(valid, model.objective.layout(), 93, 6000)
    key = losses.key_for(VALIDATION_SEED, losses.VALIDATION)
    masked = losses.prepare(model.objective, rows, indices, key, None).examples
    labels = np.full(rows.tokens.shape, -100)
    ids = np.where(masked.targets.weights > 0, masked.targets.ids, -100)
    np.put_along_axis(labels, np.asarray(masked.targets.columns), ids, axis=1)
    arrays = (masked.inputs, rows.documents != 0, rows.segments, labels)
    inputs, real, segments, labels = (torch.from_numpy(np.array(a)).long() for a in arrays)
    with torch.no_grad():
        theirs = hf.BertForMaskedLM.from_pretrained(SMALL_BERT)(
            inputs, real, segments, labels=labels
        )
    print(
        f"Transformers {theirs.loss:.4f}, start {start:.4f}, end {result['valid_tokens_loss']:.4f}"
    )
    assert start == pytest.approx(theirs.loss.item(), abs=1e-3)
    assert result["valid_tokens_loss"] < start - 0.1


def test_shards_that_transformers_saved_import_as_one_file_does(tmp_path):
    hf.BertForPreTraining.from_pretrained(SMALL_BERT).save_pretrained(
        tmp_path / "shards", max_shard_size="1MB"
    )
    hf.AutoTokenizer.from_pretrained(SMALL_BERT).save_pretrained(tmp_path / "shards")
    index = json.loads((tmp_path / "shards" / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    pretrax.import_model(tmp_path / "shards", tmp_path / "a")
    pretrax.import_model(SMALL_BERT, tmp_path / "b")
    a, b = (pretrax.load(tmp_path / name) for name in "ab")
    assert all(np.array_equal(a.weights[name], b.weights[name]) for name in b.weights)
    assert a.tokenizer.encode(*SENTENCES).ids == b.tokenizer.encode(*SENTENCES).ids


def test_gpt2s_perplexity_and_greedy_text_are_those_of_transformers(tmp_path):
    pretrax.import_model("openai-community/gpt2", tmp_path / "run")
    ours = pretrax.load(tmp_path / "run")
    tokenizer = hf.AutoTokenizer.from_pretrained("openai-community/gpt2")
    theirs = hf.GPT2LMHeadModel.from_pretrained("openai-community/gpt2").eval()
    text = write_rows(tmp_path / "text.jsonl", [{"text": text} for text in SENTENCES])
    score = pretrax.evaluate(ours, "likelihood", text=text, window=32, stride=16)[0]
    assert score["value"] == pytest.approx(
        perplexity(theirs, tokenizer, SENTENCES, 32, 16), rel=1e-4
    )

    prompts = ["The harbour froze in January, so", "A researcher"]
    for prompt, written in zip(prompts, ours.generate(prompts, 16, temperature=0), strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        assert written == tokenizer.decode(
            theirs.generate(**inputs, max_new_tokens=16, do_sample=False)[0]
        )
    shutil.rmtree(tmp_path)
