"""Each objective's score of a text, against one pass of `logits` for each token."""

import json
import random
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import log_expit, log_softmax
from support import CLS, EOS, MASK, SEP, loss_function, row_of, stack, write_rows

import pretrax
from pretrax.data.store import TokenStore
from pretrax.evaluation.label_free import passage_pairs, shuffled_pairs
from pretrax.evaluation.likelihood import stretches
from pretrax.models import Places
from pretrax.objectives import Targets
from pretrax.objectives.plm import Permuted

pytestmark = pytest.mark.integration

SHORT, LONG = "The cat painted", "A sailor carried some apples. " * 4
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "shuffled_tokens.py")


def ids_of(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False).ids


def padded_logits(model, rows):
    ids = np.array([row + [0] * (16 - len(row)) for row in rows])
    return np.asarray(model.logits(ids, ids != 0), float)


def causal_nats(model, ids, window, stride):
    """The sliding window of Transformers' guide to perplexity."""
    ids, nats, done = [EOS, *ids], 0, 1
    while done < len(ids):
        end = min(len(ids), max(window, done + stride))
        part = ids[max(0, end - window) : end]
        logs = log_softmax(padded_logits(model, [part])[0], -1)
        nats -= sum(logs[i - 1, part[i]] for i in range(len(part) - (end - done), len(part)))
        done = end
    return nats


def masked_score(model, ids):
    begins = [max(0, min(i - 7, len(ids) - 14)) for i in range(len(ids))]
    rows = [[CLS, *[*ids[:i], MASK, *ids[i + 1 :]][b : b + 14], SEP] for i, b in enumerate(begins)]
    logs = log_softmax(padded_logits(model, rows), -1)
    return sum(logs[i, 1 + i - begin, ids[i]] for i, begin in enumerate(begins))


def valid_texts(corpus):
    return [
        json.loads(line)["text"] for line in Path(corpus["data.valid"]).read_text().splitlines()
    ]


@pytest.mark.parametrize("preset", ["modern", "gpt3"])
def test_causal_scores_and_perplexity(run_of, corpus, preset):
    model, texts = pretrax.load(run_of(preset)), valid_texts(corpus)
    expected = [-causal_nats(model, ids_of(model, text), 16, 8) for text in (SHORT, LONG, "")]
    np.testing.assert_allclose(model.score([SHORT, LONG, ""]), expected, rtol=1e-5)

    perplexity, bits = pretrax.evaluate(model, "likelihood", window=10, stride=3)
    nats = sum(causal_nats(model, ids_of(model, text), 10, 3) for text in texts)
    assert perplexity["count"] == sum(len(ids_of(model, text)) for text in texts)
    assert perplexity["value"] == pytest.approx(np.exp(nats / perplexity["count"]), rel=1e-4)
    assert bits["value"] == pytest.approx(nats / np.log(2) / len("".join(texts)), rel=1e-5)
    assert perplexity["low"] < perplexity["value"] < perplexity["high"]


def test_a_memory_that_holds_each_document_gives_the_likelihood_of_one_long_pass(run_of):
    model = pretrax.load(run_of(objective__name="memory_lm", objective__eval_memory=200))
    remembered, whole = (
        pretrax.evaluate(model, "likelihood", **o)[0] for o in ({}, {"window": 200})
    )
    assert remembered["details"]["memory"]
    assert remembered["count"] == whole["count"] > 10 * model.objective.length
    assert remembered["value"] == pytest.approx(whole["value"], rel=1e-4)


@pytest.mark.parametrize("objective", ["clm", "memory_lm"])
def test_a_sample_of_a_text_is_scored_in_its_context(run_of, tmp_path, objective):
    """In a text that repeats, every token but the first few has the same context."""
    model = pretrax.load(run_of(objective__name=objective))
    text = write_rows(tmp_path / "text.jsonl", [{"text": "~" * 6400}])
    whole, sample = (
        pretrax.evaluate(model, "likelihood", text=text, tokens=n)[0] for n in (6400, 512)
    )
    assert (whole["count"], sample["count"]) == (6400, pytest.approx(512, abs=16))
    assert np.log(sample["value"]) == pytest.approx(np.log(whole["value"]), abs=0.02)


def test_masked_scores_and_pseudo_perplexity(run_of, corpus):
    model = pretrax.load(run_of("bert"))
    expected = [masked_score(model, ids_of(model, text)) for text in (SHORT, LONG)]
    np.testing.assert_allclose(model.score([SHORT, LONG]), expected, rtol=1e-5)
    score = pretrax.evaluate(model, "likelihood")[0]
    total = sum(masked_score(model, ids_of(model, text)) for text in valid_texts(corpus))
    assert score["metric"] == "pseudo_perplexity"
    assert score["value"] == pytest.approx(np.exp(-total / score["count"]), rel=1e-4)

    before, after = ids_of(model, "The"), ids_of(model, "painted")
    logs = log_softmax(padded_logits(model, [[CLS, *before, MASK, *after, MASK, SEP]])[0], -1)
    masks = model.fill_mask("The [MASK] painted [MASK]", top_k=2)
    for guesses, column in zip(masks, (1 + len(before), 2 + len(before + after)), strict=True):
        assert [guess["id"] for guess in guesses] == np.argsort(-logs[column])[:2].tolist()
        assert guesses[0]["probability"] == pytest.approx(np.exp(logs[column].max()), rel=1e-4)


def test_a_permutation_score_is_the_training_loss_with_each_token_last(run_of):
    model = pretrax.load(run_of(objective__name="plm"))
    ids = ids_of(model, SHORT)
    one = np.ones(1, np.float32)
    batch = stack(
        Permuted(
            row_of(ids),
            np.int32(np.arange(len(ids)) == i),
            Targets(np.int32([i]), np.int32([token]), one),
        )
        for i, token in enumerate(ids)
    )
    carry = model.objective.initial_carry(len(ids), False)
    outcome = loss_function(model.blueprint)(model.weights, batch, carry)
    assert model.score([SHORT, LONG])[0] == pytest.approx(
        -outcome.sums["tokens"].sum().item(), rel=1e-5
    )


def test_a_discriminator_scores_how_original_the_tokens_look(run_of):
    model = pretrax.load(run_of("electra"))
    logits = padded_logits(model, [[CLS, *(ids := ids_of(model, SHORT)), SEP]])[0, 1 : 1 + len(ids)]
    assert model.score([SHORT, LONG])[0] == pytest.approx(log_expit(-logits).sum(), rel=1e-5)
    assert pretrax.evaluate(model, "likelihood")[0]["value"] is None

    generator, network = model.objective.generator(model.blueprint.bind(model.weights))
    ids = np.array([[CLS, *ids, MASK, SEP]])
    states = generator.encode(network, ids, Places.in_order(ids.shape[1])).states
    [[best, *_]] = model.fill_mask(f"{SHORT} [MASK]")
    assert best["probability"] == pytest.approx(
        jax.nn.softmax(network.token_logits(states)[0, -2]).max().item(), rel=1e-4
    )


def test_a_users_objective_is_scored_by_its_token_head(run_of):
    model = pretrax.load(run_of(objective__name=EXAMPLE))
    logs = log_softmax(padded_logits(model, [[CLS, *(ids := ids_of(model, SHORT)), SEP]])[0], -1)
    assert model.score(SHORT) == pytest.approx(logs[1 + np.arange(len(ids)), ids].sum(), rel=1e-5)


@pytest.mark.parametrize("preset", ["modern", "xlnet"])
def test_batches_and_neighbours_change_no_score_or_vector(run_of, corpus, preset):
    texts = [text[: 5 * (i + 1)] for i, text in enumerate(valid_texts(corpus) * 3)]
    small, large = (pretrax.load(run_of(preset), batch_tokens=n) for n in (1, 4096))
    for call in ("score", "embed"):
        alone = [getattr(small, call)(text) for text in texts]
        np.testing.assert_allclose(getattr(large, call)(texts), alone, rtol=1e-5, atol=1e-5)


def test_pairs_with_random_labels_score_chance_and_equal_ones_exactly_half(run_of, tmp_path):
    rng, words = random.Random(0), ["The", "cat", "painted", "some", "apples", "every", "window"]
    orders = ([" ".join(rng.sample(words, 4)) for _ in range(2)] for _ in range(600))
    write_rows(tmp_path / "a.jsonl", [{"good": good, "bad": bad} for good, bad in orders])
    write_rows(tmp_path / "b.jsonl", [{"good": SHORT, "bad": SHORT}])
    shuffled, equal = pretrax.evaluate(run_of(), [tmp_path / "a.jsonl", tmp_path / "b.jsonl"])
    assert shuffled["low"] < shuffled["chance"] == equal["value"] == 0.5 < shuffled["high"]


def test_a_prompted_choice_is_the_likeliest_continuation(run_of, tmp_path):
    model = pretrax.load(run_of(data__length=128))
    solved = {"question": "A sailor", "choices": ["carried", "painted"], "label": "painted"}
    questions = ["The cat", "Our teacher", "The engine"]
    choices = ["carried", "painted", "questioned"]
    scores = [
        model.score([f"Q: A sailor\nA: painted\n\nQ: {q}\nA: {c}" for c in choices])
        for q in questions
    ]
    write_rows(tmp_path / "train.jsonl", [solved])
    for pick, accuracy in ((np.argmax, 1), (np.argmin, 0)):
        rows = [
            {"question": q, "choices": choices, "label": choices[pick(s)]}
            for q, s in zip(questions, scores, strict=True)
        ]
        write_rows(tmp_path / "test.jsonl", rows)
        score = pretrax.evaluate(model, tmp_path, shots=1, template="Q: {question}\nA:")[0]
        assert (score["value"], score["chance"]) == (accuracy, 1 / 3)


def counting_store(sizes):
    """Each token is its own place, plus 10."""
    edges = np.cumsum([0, *(size + 1 for size in sizes)])
    return TokenStore.from_ids(
        [[list(range(10 + e, 10 + e + n))] for e, n in zip(edges, sizes, strict=False)], EOS
    )


def test_a_shuffled_copy_keeps_its_words_and_both_ends():
    pairs = list(shuffled_pairs(counting_store(range(1, 40)), EOS))
    assert len(pairs) == 39 - 4
    for sentence, copy in pairs:
        moved = np.flatnonzero(np.array(sentence) != copy)
        assert sorted(copy) == sentence
        assert 0 < moved[0] < moved[-1] <= min(moved[0] + 2, len(copy) - 2)


@pytest.mark.parametrize("sizes", [[5000], [20] * 30 + [3], [300, 40, 900]])
def test_passages_lie_apart_and_within_their_documents(sizes):
    store = counting_store(sizes)
    starts, owners, size = passage_pairs(store, 16)
    used = store.tokens[starts[..., None] + np.arange(size)]
    assert len(set(owners)) >= 10
    assert EOS not in used and len(np.unique(used)) == used.size
    assert np.equal(*store.documents.searchsorted(starts.T, side="right")).all()

    sample = np.concatenate([each.ids[each.first :] for each in stretches(store, 320, 5)])
    assert EOS not in sample and 250 <= len(set(sample)) == len(sample) <= 350
