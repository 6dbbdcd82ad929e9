import itertools
import json
import random

import jax
import numpy as np
import pytest
import sacrebleu
from support import random_weights, slow, small_config, train

import pretrax
from pretrax import PretraxError
from pretrax.cli.main import main
from pretrax.data.settings import DataSettings
from pretrax.data.vocabulary import Vocabulary
from pretrax.evaluation import beam_search
from pretrax.evaluation.translation import read_sources, translation_scores
from pretrax.objectives.encoder_decoder import logits_and_states
from pretrax.training.blueprint import Blueprint

pytestmark = pytest.mark.integration

EOS, LONGEST = 2, 4
WORDS = {
    "red": "rot",
    "dog": "Hund",
    "runs": "rennt",
    "old": "alt",
    "ship": "Schiff",
    "here": "hier",
}


def toy(preset, **settings):
    config = small_config(preset, objective__name="seq2seq", **settings)
    blueprint = Blueprint(config.build_objective(Vocabulary(3, eos=EOS)))
    return blueprint, random_weights(blueprint, seed=1)


@pytest.mark.parametrize(
    ("preset", "settings"),
    [("transformer", {}), ("speedrun", {"model__experts": 2}), slow("t5", {}), slow("xlnet", {})],
)
def test_beam_search_equals_exhaustive_search(preset, settings):
    blueprint, weights = toy(preset, **settings)
    sources, texts = (
        [[0, 1, 1, EOS], [1, EOS], [0, 0, EOS]],
        np.array(list(itertools.product(range(3), repeat=LONGEST))),
    )
    forced = jax.jit(
        lambda ids, inputs: logits_and_states(
            blueprint.objective, blueprint.bind(weights), ids, ids >= 0, None, inputs
        )[0]
    )
    lengths = np.minimum(np.argmax(np.c_[texts, np.full(len(texts), EOS)] == EOS, 1) + 1, LONGEST)
    totals = []
    for source in sources:
        ids = np.tile(source + [-1] * (4 - len(source)), (len(texts), 1))
        logits = forced(ids, np.pad(texts[:, :-1], [(0, 0), (1, 0)]))
        each = np.take_along_axis(np.array(jax.nn.log_softmax(logits)), texts[..., None], 2)[..., 0]
        totals.append(each.cumsum(1)[np.arange(len(texts)), lengths - 1])
    seen = set()
    for penalty in (-3.0, 0.0, 1.0, 3.0):
        found = beam_search.Search(27, penalty, LONGEST).best(
            blueprint, blueprint.unstack(weights, True), sources
        )
        for result, scores in zip(found, totals / lengths**penalty, strict=True):
            best = scores.argmax()
            assert result.ids == texts[best, : lengths[best]].tolist()
            assert result.score == pytest.approx(scores[best], abs=1e-4)
            seen.add(len(result.ids))
    assert len(seen) > 1


def test_a_text_that_outgrows_its_cache_comes_out_the_same(monkeypatch):
    blueprint, weights = toy("transformer", model__layers=1)
    arguments = blueprint, blueprint.unstack(weights, True), [[0, EOS], [1, 1, EOS]]
    expected = [each.ids for each in beam_search.Search(2, 5.0, 8).best(*arguments)]
    monkeypatch.setattr(beam_search, "FIRST_CAPACITY", 2)
    assert [each.ids for each in beam_search.Search(2, 5.0, 8).best(*arguments)] == expected
    assert max(map(len, expected)) > 2


def test_bleu_and_chrf_are_sacrebleus():
    written = ["Ein Hund rennt über die Wiese.", "zwei Männer stehen am Herd", ""]
    references = ["Ein Hund läuft über die Wiese.", "Zwei Männer stehen am Herd.", "Ein Mann."]
    bleu, chrf = translation_scores(written, references)
    assert bleu.value == pytest.approx(sacrebleu.corpus_bleu(written, [references]).score)
    assert chrf.value == pytest.approx(sacrebleu.corpus_chrf(written, [references]).score)
    assert bleu.low < bleu.value < bleu.high


def test_a_toy_language_is_learned_translated_and_scored(tmp_path, corpus, capsys):
    rng = random.Random(0)
    sources = list(dict.fromkeys(" ".join(rng.sample(list(WORDS), 4)) for _ in range(2000)))
    pairs = [(text, " ".join(WORDS[word] for word in text.split())) for text in sources]
    (tmp_path / "train.tsv").write_text("en\tde\n" + "".join(f"{a}\t{b}\n" for a, b in pairs[20:]))
    (tmp_path / "test.csv").write_text("de,en\n" + "".join(f"{b},{a}\n" for a, b in pairs[:20]))
    text = {"data.train": str(tmp_path / "train.tsv"), "data.valid": None, "data.held_out": 0.05}
    settings = {
        "model__width": 32,
        "model__dropout": 0,
        "train__steps": 250,
        "train__log_every": 100,
    }
    train(
        run := tmp_path / "run",
        corpus | text,
        "transformer",
        data__vocab_size=320,
        train__batch_size=8,
        **settings,
    )

    (run / "result.json").unlink()  # a run that is under way knows its direction too
    result = pretrax.translate(run, tmp_path / "test.csv")
    assert result["texts"] == [target for _, target in pairs[:20]]
    assert [score["value"] for score in result["scores"]] == pytest.approx([100, 100])
    model = pretrax.load(run)
    scores = pretrax.evaluate(model, [tmp_path / "test.csv", "translation", "likelihood"])
    assert [(s["metric"], s["value"] and round(s["value"])) for s in scores] == [
        *[("bleu", 100), ("chrf", 100)] * 2,
        ("perplexity", None),
    ]

    lines, out = tmp_path / "lines.en", tmp_path / "lines.de"
    lines.write_text(f"{pairs[0][0]}\n\n{pairs[1][0]}\n")
    assert main(["translate", str(run), str(lines), "--out", str(out), "--beams=1"]) == 0
    assert out.read_text() == f"{pairs[0][1]}\n\n{pairs[1][1]}\n"
    capsys.readouterr()
    assert (
        main(["translate", str(run), str(lines), "--reference", str(out), "--beams=1", "--json"])
        == 0
    )
    assert json.loads(capsys.readouterr().out)["scores"][0]["count"] == 2
    with pytest.raises(PretraxError, match="decoder_ids"):
        model.logits([[7, 8]])


def test_span_corruption_scores_a_token_by_its_sentinel(run_of):
    model = pretrax.load(run_of("t5"))
    vocabulary, (ids,) = model.objective.vocabulary, model.frame.ids(["The cat carried"])
    sentinel, start = vocabulary.sentinels[0], vocabulary.pad
    hidden = [[*ids[:i], sentinel, *ids[i + 1 :], vocabulary.eos] for i in range(len(ids))]
    logits = model.logits(hidden, decoder_ids=[[start, sentinel]] * len(ids))[:, 1]
    expected = jax.nn.log_softmax(logits)[np.arange(len(ids)), np.array(ids)].sum().item()
    assert model.score(["A sailor", "The cat carried"])[1] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(PretraxError, match="has no decoder"):
        pretrax.load(run_of("modern")).translate("The cat")


@pytest.mark.parametrize(
    ("name", "text", "references"),
    [
        ("a.csv", "text\nYes, it is.\nA dog runs.\n", None),
        ("a.tsv", "Yes, it is.\nA dog runs.\n", None),
        ("a.csv", 'sentence_id,EN,topic\n1,"Yes, it is.",x\n2,A dog runs.,y\n', None),
        ("a.csv", 'reference,en\nJa.,"Yes, it is."\n,A dog runs.\n', ["Ja.", ""]),
        ("a.tsv", "Yes, it is.\t\nA dog runs.\tEin Hund rennt.\n", ["", "Ein Hund rennt."]),
        ("a.jsonl", '{"src": "Yes, it is."}\n{"src": "A dog runs."}\n', None),
    ],
)
def test_a_files_sources_keep_their_commas_their_column_and_their_lines(
    tmp_path, name, text, references
):
    (tmp_path / name).write_text(text)
    (tmp_path / "lines.de").write_text("Ja.\nEr rennt.\n\n")
    sources, settings = ["Yes, it is.", "A dog runs."], DataSettings(parallel=True)
    assert read_sources(tmp_path / name, None, settings, ("en", "de")) == (sources, references)
    given = read_sources(tmp_path / name, tmp_path / "lines.de", settings, ("en", "de"))
    assert given == (sources, ["Ja.", "Er rennt.", ""])
