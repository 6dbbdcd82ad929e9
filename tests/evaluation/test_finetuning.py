import json
from itertools import chain

import numpy as np
import pytest
from scipy.special import log_softmax
from support import EOS, logged, write_rows
from toy_tasks import SUBJECTS, VERBS, write_task

import pretrax
from pretrax import PretraxError
from pretrax.data.framing import Frame
from pretrax.data.tasks.items import Item
from pretrax.evaluation.finetuning import FineTuning
from pretrax.exchange.matching import task_settings
from pretrax.training.loop import Loop
from pretrax.training.stored import StoredRun

pytestmark = pytest.mark.integration

QUICK = {"mesh.data": 1, "train.batch_size": 8, "optimizer.lr": 0.02, "model.dropout": 0.0}
FROZEN = QUICK | {"optimizer.lr": 1e-12, "train.batch_size": 96, "train.steps": 1}


def rows_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.parametrize(
    ("kind", "preset", "answer"),
    [
        ("pairs", "modernbert", "label"),
        ("regression", "modern", "score"),
        ("choice", "llama", None),
        ("tagging", "xlnet", "tags"),
        ("spans", "electra", "answer"),
        ("responses", "modern", "response"),
    ],
)
def test_each_kind_of_task_is_learned_and_predicted(run_of, tmp_path, kind, preset, answer):
    task, tuned = write_task(tmp_path / "task", kind), tmp_path / "tuned"
    if kind == "regression":  # Only one test row is new, which is too few for a correlation.
        training_rows = rows_of(task / "train.jsonl")
        write_rows(task / "test.jsonl", training_rows[:20])
    source = run_of(preset, data__length=32, model__layers=1)
    result = pretrax.finetune(source, task, tuned, QUICK | {"train.valid_every": 48}, epochs=12)
    score = result["test"][0]
    assert score["value"] > 0.9 if score["higher_is_better"] else score["value"] < 1.1

    rows = rows_of(task / "test.jsonl")
    unlabelled = [{k: v for k, v in row.items() if k != (answer or "label")} for row in rows]
    predicted = pretrax.predict(tuned, write_rows(tmp_path / "new.jsonl", unlabelled))
    expected = [row[answer] if answer else row["choices"][row["label"]] for row in rows]
    if kind == "regression":
        expected = pytest.approx(expected, abs=400)
    assert [row["prediction"] for row in predicted] == expected
    assert pretrax.evaluate(tuned, task)[0]["value"] == pytest.approx(score["value"], rel=1e-5)


def test_the_loss_is_that_of_each_text_alone_plus_the_lm_loss(run_of, tmp_path):
    task, source = write_task(tmp_path / "task", "classification"), run_of(data__length=32)
    pretrax.finetune(source, task, tmp_path / "tuned", FROZEN | {"objective.lm_weight": 0.5})
    model, rows = pretrax.load(tmp_path / "tuned"), rows_of(task / "train.jsonl")
    texts = [model.tokenizer.encode(row["text"]).ids for row in rows]
    logs = log_softmax(model.logits([ids + [0] * (32 - len(ids)) for ids in texts]), -1)
    labels = [sorted(VERBS).index(row["label"]) for row in rows]
    loss = -np.mean(logs[np.arange(96), [len(ids) - 1 for ids in texts], labels])
    lm = -pretrax.load(source).score([r["text"] for r in rows]).sum() / sum(
        len(t) - 1 for t in texts
    )
    assert logged(tmp_path / "tuned")[0]["loss"] == pytest.approx(loss + 0.5 * lm, rel=1e-5)


def test_the_best_epoch_is_kept_whatever_the_devices_or_interruptions(
    run_of, tmp_path, monkeypatch
):
    task = write_task(tmp_path / "task", "classification", rows=40)
    # What is right on dev is wrong in training, so that later epochs are not better.
    shifted = dict(zip(VERBS, VERBS[1:] + VERBS[:1], strict=True))
    write_rows(
        task / "dev.jsonl",
        [r | {"label": shifted[r["label"]]} for r in rows_of(task / "dev.jsonl")],
    )

    def tune(name, **more):
        overrides = (
            QUICK | {"model.dropout": 0.1, "train.log_every": 1, "optimizer.lr": 0.01} | more
        )
        return pretrax.finetune(
            run_of("bert", model__layers=1), task, tmp_path / name, overrides, epochs=4
        )

    result = tune("whole")
    scores = {r["step"]: r["valid_score"] for r in logged(tmp_path / "whole") if "valid_score" in r}
    assert list(scores) == [5, 10, 15, 20]
    assert (
        pretrax.load(tmp_path / "whole").step
        == result["best_step"]
        == max(scores, key=scores.get)
        < 20
    )
    assert result["dev"][0]["value"] == max(scores.values())

    publish = Loop._publish

    def interrupting(loop, record):
        publish(loop, record)
        if record["step"] == 6:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "_publish", interrupting)
        tune("broken")
    assert (
        tune("broken")["test"]
        == tune("sharded", **{"mesh.data": 2, "mesh.fsdp": 2})["test"]
        == result["test"]
    )
    whole, broken, sharded = (
        [r["loss"] for r in logged(tmp_path / n)] for n in ("whole", "broken", "sharded")
    )
    assert broken == whole == pytest.approx(sharded, rel=1e-3)

    write_rows(task / "train.jsonl", rows_of(task / "train.jsonl")[::-1])
    with pytest.raises(PretraxError, match=r"data\.train is not the text"):
        tune("whole")


def material(run, task, **overrides):
    return FineTuning(StoredRun(run), task, 2, {}, "utf-8", overrides, task_settings)


def test_an_epoch_has_every_example_once_and_truncation_is_counted(run_of, tmp_path):
    rows = [{"text": "cat " * (1 + i % 20), "score": i} for i in range(1, 51)]
    write_rows(tmp_path / "train.jsonl", rows), write_rows(tmp_path / "dev.jsonl", rows[:3])
    tuning = material(run_of("bert"), tmp_path, **{"train.batch_size": 16})
    steps = [
        batch.labels[batch.marks].tolist() for batch in tuning.batches(0, 8, range(tuning.shape[0]))
    ]
    assert list(map(len, steps)) == [16, 16, 16, 2] * 2
    assert sorted(chain(*steps[:4])) == sorted(chain(*steps[4:])) == list(range(1, 51))
    assert steps[0] != steps[4]
    too_long = sum(len(tuning.tokenizer.encode(row["text"]).ids) > 16 for row in rows)
    assert 0 < tuning.counts()["train"]["truncated"] == too_long


def test_only_responses_are_learned(run_of, tmp_path):
    chat = [
        {"role": role, "content": text}
        for role, text in zip(("user", "assistant") * 2, (*SUBJECTS,), strict=True)
    ]
    for split in ("train", "dev"):
        write_rows(tmp_path / f"{split}.jsonl", [{"messages": chat}])
    tuning = material(run_of(data__length=128), tmp_path)
    [example] = tuning.examples
    learned = tuning.tokenizer.decode(example.tokens[example.marks].tolist(), False)
    assert (example.tokens[0], learned) == (EOS, " A sailor[EOS] The engine[EOS]")


@pytest.mark.parametrize("preset", ["modern", "bert", "xlnet"])
def test_windows_cover_a_long_context_and_their_labels_decode_to_the_answer(
    run_of, tmp_path, preset
):
    tuning = material(run_of(preset), write_task(tmp_path, "spans"))
    objective, frame = tuning.objective, Frame(tuning.tokenizer)
    context = "The cat carried a lantern. " * 3 + "A sailor painted the harbour."
    for answer in ("The cat", "lantern", "harbour."):
        item = Item("", ("cat", context), ((context.rindex(answer), answer),))
        [encoding] = objective.encode_items([item], frame)
        assert len(encoding.examples) > 2 and all(len(e.tokens) <= 16 for e in encoding.examples)
        labels = [e.labels[e.marks].astype(int)[:, None] & [1, 2] for e in encoding.examples]
        found = objective.predict(item, encoding, [np.where(each, 0.0, -9.0) for each in labels])
        assert (found["prediction_start"], found["prediction"]) == item.target[0]


@pytest.mark.parametrize(
    ("preset", "kind", "overrides", "message"),
    [
        ("bert", "responses", {}, "causal run"),
        ("bert", "classification", {"objective.lm_weight": 0.5}, "needs a causal model"),
        ("bert", "classification", {"objective.labels": ("a", "b")}, "follows from"),
        ("bert", "classification", {"model.width": 32}, "another backbone"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(
    run_of, tmp_path, preset, kind, overrides, message
):
    with pytest.raises(PretraxError, match=message):
        pretrax.finetune(
            run_of(preset), write_task(tmp_path / "task", kind), tmp_path / "out", overrides
        )
    assert not (tmp_path / "out").exists()
