"""Perplexity and fine-tuning in Transformers, written as its guides and examples have them."""

import json
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats
import torch
import transformers as hf

IGNORED = -100


@torch.inference_mode()
def perplexity(model: Any, tokenizer: Any, texts: Sequence[str], window: int, stride: int) -> float:
    """Of each text after an end-of-text token, with a window that slides."""
    nats = tokens = 0
    for text in texts:
        ids, done = torch.tensor([[tokenizer.eos_token_id, *tokenizer(text)["input_ids"]]]), 1
        while done < ids.shape[1]:
            end = min(ids.shape[1], max(window, done + stride))
            inputs = ids[:, max(0, end - window) : end]
            labels = inputs.clone()
            labels[:, : -(end - done)] = IGNORED
            nats += model(inputs, labels=labels).loss.item() * (end - done)
            tokens, done = tokens + end - done, end
    return math.exp(nats / tokens)


def _rows(task: Path, split: str) -> list[dict]:
    [file] = task.glob(f"{split}.*")
    header, *lines = every = file.read_text(encoding="utf-8").rstrip("\n").split("\n")
    if file.suffix == ".jsonl":
        return list(map(json.loads, every))
    return [dict(zip(header.split("\t"), line.split("\t"), strict=True)) for line in lines]


def _features(rows: list[dict], tokenizer: Any, labels: list[str]) -> list[dict]:
    tagging = "tags" in rows[0]
    names = [name for name in ("text", "text_a", "text_b", "tokens") if name in rows[0]]
    texts = ([row[name] for row in rows] for name in names)
    encoded = tokenizer(*texts, truncation=True, max_length=512, is_split_into_words=tagging)
    features = []
    for index, row in enumerate(rows):
        if tagging:
            words = encoded.word_ids(index)
            firsts = [
                w if w != before else None for before, w in zip([None, *words], words, strict=False)
            ]
            target: Any = [IGNORED if w is None else labels.index(row["tags"][w]) for w in firsts]
        else:
            target = labels.index(row["label"]) if labels else float(row["score"])
        features.append(
            {key: values[index] for key, values in encoded.items()} | {"labels": target}
        )
    return features


def finetune(name: str, task: Path, seed: int, rate: float, epochs: int = 3) -> float:
    """Pretrax's default recipe, as a bare loop with dynamic padding. Returns the test score."""
    hf.set_seed(seed)
    splits = {split: _rows(task, split) for split in ("train", "dev", "test")}
    tagging, tokenizer = "tags" in splits["train"][0], hf.AutoTokenizer.from_pretrained(name)
    labels = sorted({x for r in splits["train"] for x in r.get("tags", [r.get("label")]) if x})
    if not labels:
        targets = np.array([float(row["score"]) for row in splits["train"]])
        for row in (row for rows in splits.values() for row in rows):
            row["score"] = (float(row["score"]) - targets.mean()) / targets.std()
    train, dev, test = (_features(rows, tokenizer, labels) for rows in splits.values())
    kind = hf.AutoModelForTokenClassification if tagging else hf.AutoModelForSequenceClassification
    model = kind.from_pretrained(name, num_labels=len(labels) or 1)
    collate = (hf.DataCollatorForTokenClassification if tagging else hf.DataCollatorWithPadding)(
        tokenizer
    )
    groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == decays],
            "weight_decay": 0.01 * decays,
        }
        for decays in (True, False)
    ]
    optimizer, steps = torch.optim.AdamW(groups, rate, fused=True), epochs * -(-len(train) // 32)
    schedule = hf.get_linear_schedule_with_warmup(optimizer, round(0.1 * steps), steps)

    @torch.inference_mode()
    def score(rows: list[dict]) -> float:
        rows, pairs = sorted(rows, key=lambda row: len(row["input_ids"])), []
        for start in range(0, len(rows), 64):
            batch = collate(rows[start : start + 64])
            logits, kept = model.eval()(**batch).logits, batch["labels"] != IGNORED
            pairs.append(
                (batch["labels"][kept], (logits.argmax(-1) if labels else logits[:, 0])[kept])
            )
        gold, predicted = (torch.cat(each).numpy() for each in zip(*pairs, strict=True))
        return float(
            np.mean(gold == predicted) if labels else scipy.stats.spearmanr(gold, predicted)[0]
        )

    best, weights = -math.inf, {}
    for _ in range(epochs):
        random.shuffle(train)
        model.train()
        for start in range(0, len(train), 32):
            model(**collate(train[start : start + 32])).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if (now := score(dev)) > best:
            best, weights = now, {key: value.clone() for key, value in model.state_dict().items()}
    model.load_state_dict(weights)
    return score(test)
