"""Baselines as runs, and the yardsticks of single words."""

import json
import random

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.feature_extraction.text import TfidfVectorizer
from support import slow, train, write_rows

import pretrax
from pretrax import PretraxError
from pretrax.cli.main import main
from pretrax.training.stored import StoredRun

pytestmark = pytest.mark.integration

TOPICS = [
    ["cat", "dog", "mouse", "fox"],
    ["ship", "boat", "sail", "harbour"],
    ["oak", "elm", "pine", "ash"],
]
WORDS = [word for topic in TOPICS for word in topic]


@pytest.fixture(scope="module")
def topics(tmp_path_factory):
    """Each document keeps to one topic."""
    folder, rng = tmp_path_factory.mktemp("topics"), random.Random(0)
    texts = [" ".join(rng.choices(TOPICS[i % 3], k=30)) for i in range(330)]
    rows = [{"text": text, "label": i % 3} for i, text in enumerate(texts)]
    files = {"train": rows[:300], "valid": rows[300:]}
    settings = {
        f"data.{part}": str(write_rows(folder / f"{part}.jsonl", files[part])) for part in files
    }
    return settings | {"data.length": 64, "model.width": 4, "train.batch_size": 4, "mesh.data": 1}


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("skipgram", {"objective__subsampling": None}),
        slow("cbow", {"objective__subsampling": None}),
        ("glove", {"train__epochs": 100, "train__batch_size": 1}),
        *((f"counts:{method}", {"model__width": 3}) for method in ("ppmi", "lsa")),
        ("counts:cooccurrence", {"model__width": 12}),
        ("counts:lda", {"model__width": 6}),
    ],
)
def test_a_words_neighbours_are_those_of_its_topic(tmp_path, topics, preset, settings):
    train(tmp_path, topics, preset, **settings)
    model = pretrax.load(tmp_path)
    if preset == "glove":  # words that never meet have no entry, so only the fit is certain
        assert json.loads((tmp_path / "result.json").read_text())["valid_loss"] < 0.01
        return
    for topic, found in zip(TOPICS, model.neighbours(["Cat", "ship", "oak"], 3), strict=True):
        assert {each["word"] for each in found} == set(topic[1:])
    scores = pretrax.evaluate(model)
    assert [score["value"] is None for score in scores] == [True, True, False]


def test_word_tasks_score_the_exported_vectors_and_report_coverage(tmp_path, topics, capsys):
    train(run := tmp_path / "run", topics, "counts:ppmi", model__width=8)
    assert main(["export", str(run), str(tmp_path / "vectors.txt"), "--vectors"]) == 0
    header, *lines = (tmp_path / "vectors.txt").read_text().splitlines()
    vectors = {word: np.array(values, float) for word, *values in map(str.split, lines)}
    assert header == "12 8" and vectors.keys() == set(WORDS)

    rng = random.Random(0)
    pairs = [(*rng.sample(WORDS, 2), rng.random()) for _ in range(20)]
    table = "".join(
        f"{a.title()};{b};{score}\n" for a, b, score in [*pairs, *[("cat", "zebra", 1)] * 5]
    )
    (tmp_path / "similar.csv").write_text(f"Word 1;Word 2;Human (mean)\n{table}")
    asked = [rng.sample(WORDS, 3) for _ in range(8)]
    answers = [
        max(
            set(WORDS) - {a, b, c},
            key=lambda d: vectors[d] @ (vectors[b] - vectors[a] + vectors[c]),
        )
        for a, b, c in asked
    ]
    rows = [
        [*three, d if i % 4 else three[0], "made up"]
        for i, (three, d) in enumerate(zip(asked, answers, strict=True))
    ]
    (tmp_path / "analogies.tsv").write_text(
        "\n".join(map("\t".join, [[*"abcd", "category"], *rows]))
    )
    similarity, _, analogies = pretrax.evaluate(
        run, [tmp_path / "similar.csv", tmp_path / "analogies.tsv"]
    )
    cosines = [round(vectors[a] @ vectors[b], 6) for a, b, _ in pairs]
    assert similarity["value"] == pytest.approx(
        spearmanr(cosines, [p[2] for p in pairs])[0], abs=0.02
    )
    assert (similarity["count"], similarity["details"]["coverage"]) == (20, 0.8)
    assert analogies["details"]["groups"] == {"made up": 0.75}

    assert main(["neighbours", str(run), "zebra"]) == 1
    assert "does not know the word 'zebra'" in capsys.readouterr().err
    with pytest.raises(PretraxError, match="--vectors only"):
        pretrax.export(run, tmp_path / "out")

    settings = {
        "model__width": 16,
        "model__layers": 1,
        "model__heads": 2,
        "train__steps": 1,
        "optimizer__lr": 1e-12,
    }
    train(
        tmp_path / "lm",
        topics,
        data__vocab_size=400,
        train__vectors=tmp_path.as_posix() + "/vectors.txt",
        **settings,
    )
    started = StoredRun(tmp_path / "lm")
    ids = [started.tokenizer.encode(f" {word}").ids[0] for word in WORDS]
    table = np.array(started.weights()[0]["backbone.embeddings.tokens"])[ids, -8:]
    given = np.array([vectors[word] for word in WORDS])
    assert np.corrcoef((table - table[0]).ravel(), (given - given[0]).ravel())[0, 1] > 0.9999


def test_tfidf_is_scikit_learns_and_takes_any_classifier(tmp_path, topics):
    train(tmp_path, topics, "counts")
    model = pretrax.load(tmp_path)
    with open(topics["data.train"]) as file:  # noqa: PTH123
        theirs = TfidfVectorizer().fit(json.loads(line)["text"] for line in file)
    texts, columns = (
        ["Cat cat ship zebra", "oak"],
        list(map(model.tokenizer.token_to_id, sorted(WORDS))),
    )
    np.testing.assert_allclose(
        model.embed(texts)[:, columns], theirs.transform(texts).toarray(), atol=1e-6
    )
    for classifier in ("logistic", "naive_bayes", "tree"):
        assert (
            pretrax.evaluate(model, topics["data.train"], classifier=classifier)[0]["value"] > 0.95
        )
    with pytest.raises(PretraxError, match="no two words are alike"):
        model.neighbours("cat")
    with pytest.raises(PretraxError, match="used frozen"):
        pretrax.finetune(tmp_path, topics["data.train"], tmp_path / "tuned")


def test_elmos_probe_learns_a_mix_of_its_layers(tmp_path, topics):
    small = {
        "objective__filters": (8, 8),
        "model__hidden_width": 8,
        "data__length": 16,
        "model__layers": 1,
    }
    result = train(
        tmp_path,
        topics,
        "elmo",
        train__steps=150,
        model__width=16,
        data__tokenizer="words",
        **small,
    )
    assert max(result["valid_forward_loss"], result["valid_backward_loss"]) < np.log(12) - 0.3
    [score] = pretrax.evaluate(tmp_path, topics["data.train"])
    assert score["value"] > 0.95 and sum(score["details"]["mix"]) == pytest.approx(1, abs=0.01)
    assert pretrax.load(tmp_path).embed("cat dog").shape == (32,)
