"""The classes that fine-tuned models export to, by family and task."""

from dataclasses import replace
from typing import Any

from pretrax.exchange.family import Head
from pretrax.exchange.options import Activation, Same
from pretrax.exchange.tensors import Tensor, dense, norm
from pretrax.objectives.base import Task

TRANSFORM, POOLER = "heads.task.transform", "backbone.pooler"
CLASSES: dict[Task, str] = {
    "classification": "SequenceClassification",
    "choice": "MultipleChoice",
    "tagging": "TokenClassification",
    "spans": "QuestionAnswering",
}


def _head(
    stem: str,
    task: Task,
    output: str,
    form: str = "linear",
    framing: str | None = None,
    before: tuple[Tensor, ...] = (),
    **changes: Any,
) -> dict[Task, Head]:
    """`output` names the last layer, and `before` holds what stands between it and the trunk."""
    tensors = (*before, *dense("heads.task.output", output))
    head = Head(f"{stem}For{CLASSES[task]}", tensors, form=form, framing=framing)
    return {task: replace(head, **changes)}


def _by_token(stem: str, tagger: str = "classifier") -> dict[Task, Head]:
    return _head(stem, "tagging", tagger) | _head(stem, "spans", "qa_outputs")


def _like_bert(stem: str) -> dict[Task, Head]:
    return (
        _by_token(stem)
        | _head(stem, "classification", "classifier", "pooler", "first")
        | _head(stem, "choice", "classifier", "pooler", "first")
    )


def _last_token(stem: str) -> dict[Task, Head]:
    return _head(stem, "classification", "score", framing="causal")


def _modernbert(task: Task) -> Head:
    return Head(
        f"ModernBertFor{CLASSES[task]}",
        tensors=(
            *dense(TRANSFORM, "head.dense"),
            *norm("heads.task.norm", "head.norm"),
            *dense("heads.task.output", "classifier"),
        ),
        options=(
            Same("feed_forward_bias", "classifier_bias", False),
            Activation("classifier_activation", "gelu"),
        ),
        form="normed",
        framing="first",
    )


_SUMMARY = "sequence_summary.summary"

TASK_HEADS: dict[str, dict[Task, Head]] = {
    "bert": _like_bert("Bert"),
    "albert": _like_bert("Albert"),
    "roberta": _like_bert("Roberta")
    | _head(
        "Roberta",
        "classification",
        "classifier.out_proj",
        "pooler",
        "first",
        dense(POOLER, "classifier.dense"),
    ),
    "electra": _by_token("Electra")
    | _head(
        "Electra",
        "classification",
        "classifier.out_proj",
        "gelu",
        "first",
        dense(TRANSFORM, "classifier.dense"),
    )
    | _head("Electra", "choice", "classifier", "gelu", "first", dense(TRANSFORM, _SUMMARY)),
    "modernbert": {task: _modernbert(task) for task in CLASSES},
    "xlnet": _head("XLNet", "tagging", "classifier")
    | _head("XLNet", "spans", "qa_outputs", name="XLNetForQuestionAnsweringSimple")
    | _head("XLNet", "classification", "logits_proj", "pooler", "last", dense(POOLER, _SUMMARY))
    | _head("XLNet", "choice", "logits_proj", "pooler", "last", dense(POOLER, _SUMMARY)),
    "openai-gpt": _last_token("OpenAIGPT"),
    "gpt2": _last_token("GPT2") | _by_token("GPT2"),
    "gpt_neo": _last_token("GPTNeo") | _by_token("GPTNeo"),
    "llama": _last_token("Llama")
    | _head("Llama", "tagging", "score")
    | _head("Llama", "spans", "qa_outputs", prefix="transformer"),
}
