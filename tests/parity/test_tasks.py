"""Fine-tuned runs, exported to Transformers' task classes."""

import numpy as np
import pytest
import torch
import transformers as hf
from support import card_code, save_random_weights, slow
from toy_tasks import write_task

import pretrax
from pretrax.evaluation.finetuning import FineTuning
from pretrax.exchange.matching import task_settings
from pretrax.training.stored import StoredRun

KINDS = {
    "pairs": "SequenceClassification",
    "choice": "MultipleChoice",
    "tagging": "TokenClassification",
    "spans": "QuestionAnswering",
}
ENCODERS = {
    "bert": "Bert",
    "roberta": "Roberta",
    "albert": "Albert",
    "electra": "Electra",
    "modernbert": "ModernBert",
    "xlnet": "XLNet",
}
CASES = [
    *(
        (preset, kind, f"{stem}For{name}")
        for preset, stem in ENCODERS.items()
        for kind, name in KINDS.items()
    ),
    *(
        (preset, kind, f"{stem}For{KINDS[kind]}")
        for preset, stem in {"gpt2": "GPT2", "gpt3": "GPTNeo", "llama": "Llama"}.items()
        for kind in ("pairs", "tagging", "spans")
    ),
    ("gpt1", "pairs", "OpenAIGPTForSequenceClassification"),
    ("bert", "similarity", "BertForSequenceClassification"),
    ("gpt2", "responses", "GPT2LMHeadModel"),
    ("modern", "pairs", "NanoChatModel"),
    ("transformer_xl", "pairs", "XLNetModel"),
]


@pytest.mark.parametrize(
    ("preset", "kind", "name"), [c if c[0] in ("bert", "gpt2") else slow(*c) for c in CASES]
)
def test_a_task_class_computes_what_the_run_does(run_of, tmp_path, preset, kind, name):
    name += "Simple" * (name == "XLNetForQuestionAnswering")
    task, run, out = write_task(tmp_path / "task", kind), tmp_path / "run", tmp_path / "out"
    source = run_of(preset, data__length=48)
    tuning = FineTuning(StoredRun(source), task, 1, {}, "utf-8", {}, task_settings)
    save_random_weights(run, tuning.config, tuning)
    assert pretrax.export(run, out)["format"] == name
    ours, tokenizer = pretrax.load(run), hf.AutoTokenizer.from_pretrained(out)
    theirs, report = getattr(hf, name).from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    exec(card_code(out), shown := {})
    if "For" not in name:
        expected = ours.logits(shown["inputs"]["input_ids"])
        np.testing.assert_allclose(shown["logits"].detach(), expected, atol=1e-4)
        return

    firsts, seconds = ["The cat"] * 2, ["carried a lantern", "painted"]
    inputs = tokenizer(firsts, seconds, padding=True, return_tensors="pt")
    with torch.no_grad():
        output = theirs.eval()(**{k: v[None] if kind == "choice" else v for k, v in inputs.items()})
    logits = torch.stack(output[:2], -1) if kind == "spans" else output[0]
    for row, pair in enumerate(zip(firsts, seconds, strict=True)):
        encoding = ours.tokenizer.encode(*pair)
        expected = ours.logits([encoding.ids], None, [encoding.type_ids])[0]
        if ours.objective.pooled:
            actual, expected = logits.reshape(2, -1)[row], expected[ours.objective.summary_column]
        else:
            actual = logits[row][inputs["attention_mask"][row] > 0]
        np.testing.assert_allclose(actual, expected, atol=1e-4)

    if kind == "pairs":
        [best] = hf.pipeline("text-classification", str(out))(
            [{"text": firsts[0], "text_pair": seconds[0]}]
        )
        (tmp_path / "new.csv").write_text(f"text_a,text_b\n{firsts[0]},{seconds[0]}")
        [row] = pretrax.predict(ours, tmp_path / "new.csv")
        assert (best["label"], best["score"]) == (
            row["prediction"],
            pytest.approx(row["probability"], abs=1e-4),
        )
