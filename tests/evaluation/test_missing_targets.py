"""Words without a tag and questions without an answer, from the file to the score."""

import numpy as np
import pytest
from support import write_rows

from pretrax.data.framing import Frame
from pretrax.data.tasks.items import Item
from pretrax.evaluation.finetuning import FineTuning
from pretrax.evaluation.preferences import prompts_for
from pretrax.evaluation.probes import probe
from pretrax.evaluation.word_counts import WordCounts
from pretrax.exchange.matching import task_settings
from pretrax.objectives import tallies
from pretrax.training.stored import StoredRun


def prepare_finetuning(run, directory, rows):
    for split in ("train", "dev"):
        write_rows(directory / f"{split}.jsonl", rows)
    return FineTuning(StoredRun(run), directory, 1, {}, "utf-8", {}, task_settings)


def test_untagged_word_has_no_loss_and_no_score(run_of, tmp_path):
    rows = [{"tokens": ["The", "cat", "painted"], "tags": ["B-who", -100, "O"]}]
    tuning = prepare_finetuning(run_of("bert"), tmp_path, rows)
    [batch] = tuning.batches(0, 1, [0])
    assert tuning.objective.settings.labels == ("B-who", "O")
    assert batch.labels[tuning.objective.counted(batch)].tolist() == [0, 1]
    predictions = [{"prediction": ["B-who", "B-who", "O"]}]
    f1, accuracy = tuning.objective.grade(tuning.data.splits["dev"], predictions)
    assert (f1.value(), accuracy.value(), accuracy.count) == (1, 1, 2)


def test_probe_skips_untagged_words(run_of):
    items = [Item("", ("cat", f"w{index}", "ran"), ("N", None, "V")) for index in range(20)]
    features = WordCounts(Frame(StoredRun(run_of("bert")).tokenizer), 16)
    [score] = probe(features, "tagging", items[:15], items[15:])
    assert (score.value, score.count) == (1, 10)


@pytest.mark.parametrize("preset", ["bert", "xlnet"])
def test_unanswerable_question_decodes_to_no_answer(run_of, tmp_path, preset):
    context = "The cat carried a lantern. " * 3 + "A sailor painted."
    rows = [{"question": "cat", "context": context, "answers": each} for each in (["sailor"], [])]
    tuning = prepare_finetuning(run_of(preset), tmp_path, rows)
    predictions = []
    for item, encoding in zip(tuning.data.splits["dev"], tuning.encodings["dev"], strict=True):
        labels = [e.labels[e.marks].astype(int)[:, None] & [1, 2] for e in encoding.examples]
        outputs = [np.where(each, 0.0, -9.0) for each in labels]
        predictions.append(tuning.objective.predict(item, encoding, outputs)["prediction"])
    assert predictions == ["sailor", ""]


def test_only_the_empty_answer_is_right_for_an_unanswerable_question():
    f1, exact = tallies.answers([[], [], ["red apples"], ["pears"]], ["", "pears", "apples", ""])
    assert f1.value() == pytest.approx((1 + 0 + 2 / 3 + 0) / 4)
    assert (exact.value(), exact.chance) == (0.25, 0.5)


def test_few_shot_example_is_never_a_copy_of_the_question():
    question = Item("", ("Who ran?", "Ada", "Kim"), 0)
    solved = [Item("", ("who  ran?", "Kim", "Ada"), 1)] * 9 + [Item("", ("Why?", "so", "no"), 0)]
    assert prompts_for([question], solved, 1, "{question}") == ["Why? so\n\nWho ran?"]
