import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
from support import random_run, write_rows, write_stories
from toy_tasks import THINGS, VERBS, write_disjoint_task

import pretrax
from pretrax import PretraxError
from pretrax.cli.main import main
from pretrax.data.tasks.items import Item
from pretrax.evaluation.features import View
from pretrax.evaluation.probes import probe
from pretrax.models import Places

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("kind", ["classification", "pairs", "regression", "similarity", "tagging"])
def test_a_probe_finds_what_the_words_give_away(run_of, tmp_path, kind):
    score = pretrax.evaluate(
        run_of(data__length=32, model__width=48), write_disjoint_task(tmp_path, kind)
    )[0]
    assert score["split"] == "test"
    assert score["value"] > 0.7 > score["chance"]


def test_a_probe_of_random_labels_scores_chance(run_of, tmp_path):
    rng = random.Random(0)
    rows = [
        {"text": " ".join(rng.choices(THINGS, k=5)), "label": rng.choice("ab")} for _ in range(1500)
    ]
    [score] = pretrax.evaluate(
        run_of(data__length=32, model__width=48), write_rows(tmp_path / "a.jsonl", rows)
    )
    assert score["low"] < 0.5 < score["high"]


def test_a_probe_prefers_a_weak_signal_to_a_view_that_is_the_same_for_every_text():
    rng, views = np.random.default_rng(0), [View(0, "first"), View(1, "mean")]
    labels, vectors = rng.integers(0, 2, 6000), np.zeros((6000, 2, 600))
    vectors[:, 1] = rng.normal(size=(6000, 600)) + 0.02 * labels[:, None]
    features = SimpleNamespace(
        views=lambda of_words: views,
        of_texts=lambda ids, some: vectors[np.ravel(ids)][:, list(map(views.index, some))],
        frame=SimpleNamespace(ids=lambda texts: [[int(text)] for text in texts]),
        objective=SimpleNamespace(mixes_layers=False),
        room=1,
    )
    items = [Item("", (str(row),), str(label)) for row, label in enumerate(labels)]
    [score] = (
        each.plain() for each in probe(features, "classification", items[:3000], items[3000:])
    )
    assert score["details"]["pooling"] == "mean"
    assert score["low"] > score["chance"]


def test_the_dev_split_leaves_the_test_file_unread(run_of, tmp_path):
    task = write_disjoint_task(tmp_path, "classification")
    (task / "test.jsonl").rename(task / "dev.jsonl")
    (task / "test.jsonl").write_text("not JSON")
    [score] = pretrax.evaluate(run_of(data__length=32, model__width=48), tmp_path, split="dev")
    assert (score["split"], score["count"]) == ("dev", 16)


def test_retrieval_finds_a_documents_own_words_and_nothing_in_noise(run_of, tmp_path):
    rng, words = random.Random(0), [*VERBS, *THINGS, "cat", "sailor"]
    topical = [{"text": " ".join(rng.choices([word, "the"], [9, 1], k=150))} for word in words]
    noise = [{"text": " ".join(rng.choices(words, k=150))} for _ in range(40)]
    found, chance = (
        pretrax.evaluate(
            run_of(), "retrieval", text=write_rows(tmp_path / f"{len(rows)}.jsonl", rows)
        )[0]
        for rows in (topical, noise)
    )
    assert found["value"] > 0.9
    assert chance["low"] < chance["chance"] == 0.1 < chance["high"]


def test_the_floor_is_measured(run_of):
    """Fresh `modern` blocks add nothing, so a masked model sees no order and every pair ties."""
    [score] = pretrax.evaluate(run_of(objective__name="mlm"), "word_order", floor=True)
    assert score["floor"] == 0.5 != score["value"]


def test_held_out_text_is_not_scored_once_the_corpus_has_changed(tmp_path, corpus):
    text = write_stories(tmp_path / "text.jsonl", 100, seed=0)
    run = random_run(
        tmp_path / "run", corpus | {"data.train": text, "data.valid": None, "data.held_out": 0.1}
    )
    test, dev = (pretrax.evaluate(run, "likelihood", split=split)[0] for split in ("test", "dev"))
    assert (test["split"], dev["split"]) == ("test", "dev") and test["value"] != dev["value"]
    write_stories(tmp_path / "text.jsonl", 100, seed=1)
    with pytest.raises(PretraxError, match="may have been trained on"):
        pretrax.evaluate(run)


def test_the_commands(run_of, tmp_path, capsys):
    def command(*words, status=0):
        assert main(list(map(str, words))) == status
        return capsys.readouterr()[status]

    run, texts, out = run_of("bert"), tmp_path / "texts.txt", tmp_path / "vectors.npy"
    scores = json.loads(command("evaluate", run, "--json"))["scores"]
    assert [s["task"] for s in scores] == ["likelihood", "likelihood", "word_order", "retrieval"]
    assert f"{scores[2]['value']:.4f}" in command("evaluate", run, "word_order")
    assert len(command("fill-mask", run, "The [MASK]", "--top-k", 3).splitlines()) == 3

    texts.write_text("The cat\n\nA sailor painted\n")
    command("embed", run, texts, out)
    model = pretrax.load(run)
    ids = np.array([model.tokenizer.encode("A sailor painted").ids])
    encoded = model.objective.encode(
        model.blueprint.bind(model.weights), ids, Places.in_order(ids.shape[1])
    )
    np.testing.assert_allclose(np.load(out)[1], encoded.states[0, 1:-1].mean(0), atol=1e-5)
    assert "--overwrite" in command("embed", run, texts, out, status=1)

    task = tmp_path / "task.csv"
    task.write_text("Review;Stars\n" + "".join(f"The cat {i};{i % 2}\n" for i in range(20)))
    tuning = ("finetune", run, task, "--workdir", tmp_path / "tuned", "--config.train.steps=2")
    assert "--column" in command(*tuning, status=1)
    assert "accuracy" in command(*tuning, "--column", "text=review", "--column", "label=stars")
    [score] = json.loads(command("evaluate", tmp_path / "tuned", task, "--json"))["scores"]
    assert (score["split"], score["count"]) == ("dev", 2)  # never the rows that it trained on
    for file in (task, texts):
        row = json.loads(command("predict", tmp_path / "tuned", file).splitlines()[0])
        assert row["prediction"] in ("0", "1")

    assert "not fine-tuned" in command("predict", run, texts, status=1)
    assert "causal run" in command("generate", run, status=1)
    assert "hidden tokens" in command("fill-mask", run_of(), "[MASK]", status=1)
    assert "Did you mean retrieval" in command("evaluate", run, "retreival", status=1)
