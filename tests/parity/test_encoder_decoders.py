"""Marian and T5: exports, and the released t5-small."""

import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from support import card_code, random_run

import pretrax

SOURCES = ["The cat carried a lantern.", "A sailor.", "Our teacher painted every window."]
ENGLISH = [
    "The harbour froze in January, so the ferries stayed where they were.",
    "A man in an orange hat is staring at something.",
    "Thank you.",
    "Five people wearing winter jackets and helmets stand in the snow, near some snowmobiles.",
]


def compare(ours, theirs, tokenizer, texts, tokens, tolerance, searches):
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    ids, real = inputs["input_ids"], inputs["attention_mask"]
    assert tokenizer(texts)["input_ids"] == [ours.tokenizer.encode(text).ids for text in texts]
    for beams, penalty in searches:
        options = {"num_beams": beams, "max_new_tokens": tokens, "do_sample": False}
        written = theirs.generate(**inputs, **options, length_penalty=penalty)
        expected = [
            text.strip() for text in tokenizer.batch_decode(written, skip_special_tokens=True)
        ]
        assert ours.translate(texts, beams, penalty, tokens) == expected
    with torch.no_grad():
        expected = theirs(**inputs, decoder_input_ids=written).logits.numpy()
    gap = np.abs(ours.logits(ids, real, decoder_ids=written) - expected).max()
    print(f"logits differ by at most {gap:.1e}")
    assert gap < tolerance


@pytest.mark.parametrize(
    ("preset", "changes", "name"),
    [
        ("transformer", {"model.decoder_layers": 1}, "MarianMTModel"),
        ("t5", {}, "T5ForConditionalGeneration"),
        (
            "t5",
            {"model.gated": True, "model.activation": "gelu_tanh", "model.tie_head": False},
            "T5ForConditionalGeneration",
        ),
    ],
    ids=["marian", "t5", "t5 v1.1"],
)
def test_an_export_computes_and_writes_what_the_run_does(tmp_path, corpus, preset, changes, name):
    shape = {"objective.name": "span_corruption", "model.layers": 2, "data.length": 64}
    run, out = random_run(tmp_path / "run", corpus | shape | changes, preset), tmp_path / "out"
    assert pretrax.export(run, out)["format"] == name
    theirs, report = hf.AutoModelForSeq2SeqLM.from_pretrained(out, output_loading_info=True)
    assert type(theirs).__name__ == name and not any(report.values()), report
    tokenizer = hf.AutoTokenizer.from_pretrained(out)
    compare(pretrax.load(run), theirs.eval(), tokenizer, SOURCES, 20, 1e-4, [(3, 0.6)])
    exec(card_code(out), shown := {})
    assert isinstance(shown["text"], str)
    pretrax.import_model(out, tmp_path / "back")
    compare(pretrax.load(tmp_path / "back"), theirs, tokenizer, SOURCES, 20, 1e-4, [(1, 1.0)])


@pytest.mark.slow
def test_flan_t5_small_matches_and_comes_back_unchanged(tmp_path):
    """It is a T5 v1.1: gated, untied, and with heads that do not add up to its width."""
    name = "google/flan-t5-small"
    pretrax.import_model(name, tmp_path / "run")
    theirs = hf.T5ForConditionalGeneration.from_pretrained(name).eval()
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    texts = [f"translate English to German: {text}" for text in ENGLISH[:2]]
    compare(pretrax.load(tmp_path / "run"), theirs, tokenizer, texts, 20, 1e-3, [(1, 1.0)])

    pretrax.export(tmp_path / "run", tmp_path / "out")
    exported = hf.T5ForConditionalGeneration.from_pretrained(tmp_path / "out")
    assert not exported.config.scale_decoder_outputs
    torch.testing.assert_close(exported.state_dict(), theirs.state_dict(), rtol=1e-6, atol=0)
    shutil.rmtree(tmp_path)


@pytest.mark.slow
def test_t5_small_matches_and_writes_the_same_translations(tmp_path):
    name = "google-t5/t5-small"
    assert pretrax.import_model(name, tmp_path / "run")["objective"] == "span_corruption"
    ours, tokenizer = pretrax.load(tmp_path / "run"), hf.AutoTokenizer.from_pretrained(name)
    theirs = hf.T5ForConditionalGeneration.from_pretrained(name).eval()
    texts = [f"translate English to German: {text}" for text in ENGLISH]
    compare(ours, theirs, tokenizer, texts, 60, 1e-3, [(1, 1.0), (4, 1.0), (4, 2.0)])

    # Longer than the farthest bucket, on both sides.
    ids = torch.randint(3, 32_000, (1, 150), generator=torch.Generator().manual_seed(0))
    expected = theirs(ids, decoder_input_ids=ids).logits.detach().numpy()
    np.testing.assert_allclose(ours.logits(ids, decoder_ids=ids), expected, atol=1e-3)

    pretrax.export(tmp_path / "run", tmp_path / "out")
    exported = hf.T5ForConditionalGeneration.from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(exported, theirs.state_dict(), rtol=1e-6, atol=0)
    shutil.rmtree(tmp_path)
