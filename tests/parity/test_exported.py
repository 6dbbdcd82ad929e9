"""Runs trained here, exported, and loaded by stock Transformers."""

import numpy as np
import pytest
import torch
import transformers as hf
from support import assert_trees_close, card_code, scramble, train

import pretrax
from pretrax.models import Context, Places, Visibility

TEXTS = [("The cat carried a lantern.", "A sailor."), ("Our teacher", "painted")]
# For each: the preset, changes to it, and the class.
CASES = {
    "gpt1": ("gpt1", {}, "OpenAIGPTLMHeadModel"),
    "gpt2": ("gpt2", {}, "GPT2LMHeadModel"),
    "gpt3": ("gpt3", {"model.windows": (0, 3)}, "GPTNeoForCausalLM"),
    "bert": ("bert", {}, "BertForPreTraining"),
    "roberta": ("roberta", {}, "RobertaForMaskedLM"),
    "albert": ("albert", {"model.embedding_width": 8}, "AlbertForPreTraining"),
    "electra": (
        "electra",
        {"objective.embedding_sharing": "disentangled"},
        "ElectraForPreTraining",
    ),
    "xlnet": ("xlnet", {"objective.memory": 6}, "XLNetLMHeadModel"),
    "transformer_xl": ("transformer_xl", {}, "XLNetLMHeadModel"),
    "modern": ("modern", {}, "NanoChatForCausalLM"),
    "llama": ("llama", {"model.key_value_heads": 1}, "LlamaForCausalLM"),
    "modernbert": (
        "modernbert",
        {"model.windows": (0, 3), "model.rotary_base": 50},
        "ModernBertForMaskedLM",
    ),
    "modern_mlm": ("modern", {"objective.name": "mlm"}, "NanoChatModel"),
    "llama_rtd": ("llama", {"objective.name": "rtd"}, "LlamaModel"),
}


def load(folder, name):
    model, report = getattr(hf, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


@pytest.mark.parametrize("case", CASES)
def test_an_export_computes_what_the_run_does(tmp_path, corpus, case):
    preset, changes, name = CASES[case]
    run, out = tmp_path / "run", tmp_path / "out"
    train(
        run,
        corpus | {"model.layers": 2, "model.max_positions": 32, "train.steps": 3} | changes,
        preset,
    )
    scramble(run)
    assert pretrax.export(run, out)["format"] == name
    ours = pretrax.load(run)
    theirs = load(out, name)
    tokenizer = hf.AutoTokenizer.from_pretrained(out)

    for text, pair in TEXTS:
        assert tokenizer(text)["input_ids"] == ours.tokenizer.encode(text).ids
        assert tokenizer(text, pair)["input_ids"] == ours.tokenizer.encode(text, pair).ids
    inputs = tokenizer(*map(list, zip(*TEXTS, strict=True)), padding=True, return_tensors="pt")
    ids, real = inputs["input_ids"].numpy(), inputs["attention_mask"].numpy().astype(bool)
    segments = inputs.get("token_type_ids")
    assert not real.all()
    if case == "transformer_xl":
        del inputs["attention_mask"]  # the class fails on one; padding on the right needs none
    with torch.no_grad():
        output = theirs(**inputs)

    network = ours.blueprint.bind(ours.weights)
    if name.endswith(("NanoChatModel", "LlamaModel")):
        assert type(hf.AutoModel.from_pretrained(out)) is type(theirs)
        expected = ours.objective.encode(network, ids, Places.in_order(ids.shape[1], real)).states
    else:
        expected = ours.logits(ids, real, segments)
    np.testing.assert_allclose(
        output[0].numpy().reshape(expected.shape)[real], expected[real], atol=1e-4
    )
    if "sentence" in network.heads:
        places = Places.in_order(ids.shape[1], real, segments.numpy())
        states = ours.objective.encode(network, ids, places).states
        expected = network.heads["sentence"](network.backbone.pool(states))
        np.testing.assert_allclose(output[1], expected, atol=1e-4)

    exec(card_code(out), shown := {})
    expected = ours.logits(
        shown["inputs"]["input_ids"], None, shown["inputs"].get("token_type_ids")
    )
    np.testing.assert_allclose(
        shown["logits"].detach().reshape(expected.shape), expected, atol=1e-4
    )

    if ours.objective.task == "causal" and case != "transformer_xl":
        check_generation(out, ours)
    elif name.endswith("MaskedLM") or case in ("bert", "albert"):
        check_fill_mask(out, ours)
    if case == "electra":
        check_generator(run, tmp_path / "generator", ours, inputs)
    if not name.endswith(("NanoChatModel", "LlamaModel")):
        pretrax.import_model(out, tmp_path / "back")
        again = pretrax.load(tmp_path / "back").logits(ids, real, segments)
        assert_trees_close(again[real], ours.logits(ids, real, segments)[real], 1e-4)


def check_generation(out, ours):
    prompt = ours.tokenizer.encode("The cat").ids
    options = {"max_new_tokens": 1, "do_sample": False, "return_tensors": True}
    [generated] = hf.pipeline("text-generation", str(out))("The cat", **options)
    assert generated["generated_token_ids"] == [*prompt, ours.logits([prompt])[0, -1].argmax()]


def check_fill_mask(out, ours):
    [best] = hf.pipeline("fill-mask", str(out))("The [MASK] carried", top_k=1)
    vocabulary = ours.objective.vocabulary
    before, after = (
        ours.tokenizer.encode(t, add_special_tokens=False).ids for t in ("The", " carried")
    )
    ids = [vocabulary.cls, *before, vocabulary.mask, *after, vocabulary.sep]
    assert best["token"] == ours.logits([ids])[0, 1 + len(before)].argmax()


def check_generator(run, out, ours, inputs):
    pretrax.export(run, out, generator=True)
    network, ids = ours.blueprint.bind(ours.weights), inputs["input_ids"].numpy()
    real, embeddings = inputs["attention_mask"].numpy() > 0, network.backbone.embeddings
    places = Places.in_order(ids.shape[1], real, inputs["token_type_ids"].numpy())
    context = Context.inference()
    encoded = network.heads["generator"](
        embeddings(ids, places, context), Visibility.among(places), context
    )
    expected = network.heads["generator_tokens"](encoded.states, embeddings)
    actual = load(out, "ElectraForMaskedLM")(**inputs).logits.detach().numpy()
    np.testing.assert_allclose(actual[real], expected[real], atol=1e-4)
