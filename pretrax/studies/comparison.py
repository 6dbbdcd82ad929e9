"""From scored arms to the comparison: plain data, from which every format is written."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pretrax.studies import statistics, verdicts
from pretrax.studies.arms import Arm
from pretrax.studies.fairness import Group, cost_of, groups_of
from pretrax.studies.results import Results
from pretrax.studies.scorecards import TFIDF, UNTRAINED, Card
from pretrax.studies.statistics import Sample
from pretrax.training.resuming import MAY_CHANGE

Entry = dict[str, Any]
NOT_SHOWN = {"train.seed", *(key for key in MAY_CHANGE if not key.startswith("data."))}

OVERLAP_UNKNOWN_KEYS = ("overlap_unknown", "training_overlap_unknown")


def comparison_of(results: Results) -> Entry:
    groups = groups_of(results.arms)
    numbers = {arm.name: n for n, group in enumerate(groups, 1) for arm in group.arms}
    differing = _differing(results.arms)
    arms = [_arm(arm, numbers.get(arm.name), differing) for arm in results.arms]
    yardsticks = [y for m in results.measures for y in _yardsticks(m.name, groups)]
    tested = [d for y in yardsticks for d in y["differences"] if d["p"] is not None]
    for entry, p in zip(tested, statistics.holm([d["p"] for d in tested]), strict=True):
        entry |= {"p": p, "clear": p < statistics.LEVEL}
    described = [
        {"arms": [arm.name for arm in group.arms], "equal": group.unit(), "budget": group.budget()}
        for group in groups
    ]
    for yardstick in yardsticks:
        yardstick["answer"] = verdicts.answer(yardstick, described)
    return {
        "yardsticks": yardsticks,
        "notes": [
            *verdicts.cautions(arms, groups),
            *verdicts.describe_scored_items(yardsticks),
            *verdicts.describe_recounts(results.arms),
            *verdicts.describe_reused_validation(results.arms),
            *results.notes,
            *_remarks(results),
        ],
        "groups": described,
        "arms": arms,
        "comparisons": len(tested),
        "chosen_by": list(dict.fromkeys(m.name for s in results.sweeps for m in s.choose_by)),
        "reproduce": results.commands,
    }


def _differing(arms: Sequence[Arm]) -> list[str]:
    """An objective's own setting counts only if arms that have it disagree."""
    keys = dict.fromkeys(key for arm in arms for key in arm.settings if key not in NOT_SHOWN)
    return [k for k in keys if len({repr(a.settings[k]) for a in arms if k in a.settings}) > 1]


def _arm(arm: Arm, group: int | None, differing: Sequence[str]) -> Entry:
    counts, record = Counter(run.status for run in arm.runs), arm.record
    several = ", ".join(f"{count} {status}" for status, count in counts.items())
    search = list(zip(record.grid, record.search, strict=False)) if record else []
    rate = arm.settings["optimizer.lr"] or arm.runs[0].result.get("lr")
    return {
        "name": arm.name,
        "objective": arm.settings["objective.name"],
        "group": group,
        "baseline": arm.is_baseline,
        "status": several if len(counts) > 1 else arm.runs[0].status,
        "seeds": len(arm.finished),
        "rate": rate if any(run.steps for run in arm.runs) or not arm.finished else None,
        "search": [{"rate": each, "score": score} for each, score in search],
        "rate_at_edge": bool(search) and rate in (search[0][0], search[-1][0]),
        **cost_of(arm),
        "settings": {key: arm.settings[key] for key in differing if key in arm.settings},
        "runs": [
            {
                "folder": str(run.folder.path),
                "seed": run.seed,
                "status": run.status,
                "reason": run.reason,
                "steps": run.steps,
                "scored_step": run.scored_step if run.status == "finished" else None,
            }
            for run in arm.runs
        ],
    }


def _finals(arm: Arm, name: str) -> list[Card]:
    return [run.get_card(name) for run in arm.finished]


def _yardsticks(name: str, groups: Sequence[Group]) -> Iterator[Entry]:
    """One for each metric: a likelihood and a pseudo-likelihood are two."""
    placed = [(n, arm) for n, group in enumerate(groups, 1) for arm in group.arms]
    cards = {
        arm.name: card for _, arm in placed if (card := _finals(arm, name)[0])["value"] is not None
    }
    for metric, card in {card["metric"]: card for card in cards.values()}.items():
        sign = 1 if card["higher_is_better"] else -1
        taking_part = [(n, a) for n, a in placed if cards.get(a.name, {}).get("metric") == metric]
        samples = {arm.name: _sample(_finals(arm, name)) for _, arm in taking_part}
        scores = [_score(arm, number, name, samples[arm.name]) for number, arm in taking_part]
        scores.sort(key=lambda score: (score["group"], -sign * score["mean"]))
        yield {
            "name": name,
            "metric": metric,
            "higher_is_better": card["higher_is_better"],
            "scores": scores,
            "differences": [
                _difference(ahead, behind, samples, metric)
                for ahead, behind in itertools.combinations(scores, 2)
                if ahead["group"] == behind["group"]
            ],
        }


def _sample(cards: Sequence[Card]) -> Sample:
    values, resampled = (np.array([card[key] for card in cards]) for key in ("value", "samples"))
    return Sample(values, resampled, cards[0]["items"])


def _score(arm: Arm, group: int, name: str, sample: Sample) -> Entry:
    estimate, first = statistics.mean_of(sample), arm.finished[0]
    cards, last = first.cards[name], first.get_card(name)
    low, high = last["low"], last["high"]
    # Without any variance, as at an accuracy of 1, only the first seed's own interval has a width.
    if len(sample.values) > 1 and estimate.margin() > 0:
        low, high = estimate.interval(statistics.get_metric_bounds(last["metric"]))
    flops = first.result.get("flops")
    details = [card["details"] for card in _finals(arm, name)]
    overlaps = [each.get("training_overlap") for each in details]
    scored_flops = [
        run.result["flops"] * run.scored_step / run.steps for run in arm.finished if run.steps
    ]
    return {
        "arm": arm.name,
        "group": group,
        "mean": estimate.mean,
        "low": low,
        "high": high,
        "values": sample.values.tolist(),
        "untrained": cards[UNTRAINED]["value"],
        "tfidf": cards.get(TFIDF, {}).get("value"),
        "coverage": last["details"].get("coverage"),
        "training_overlap": max((each for each in overlaps if each is not None), default=None),
        "overlap_unknown": any(each.get(key) for each in details for key in OVERLAP_UNKNOWN_KEYS),
        "scored_flops": float(np.mean(scored_flops)) if scored_flops else None,
        **{key: last[key] for key in ("chance", "count", "split")},
        "first_seed": [
            {"flops": flops * step / first.steps, "value": card["value"]}
            for step, card in cards.items()
            if flops and step > 0
        ],
    }


def _difference(ahead: Entry, behind: Entry, samples: dict[str, Sample], metric: str) -> Entry:
    pair = samples[ahead["arm"]], samples[behind["arm"]]
    estimate, testable = statistics.difference(*pair), statistics.testable(*pair)
    bounds = statistics.get_difference_bounds(metric)
    low, high = estimate.interval(bounds) if testable else (None, None)
    return {
        "ahead": ahead["arm"],
        "behind": behind["arm"],
        "difference": estimate.mean,
        "low": low,
        "high": high,
        "p": estimate.p_value() if testable else None,
        "clear": False,
    }


def _remarks(results: Results) -> Iterator[str]:
    """Where a yardstick does not apply to an arm, or does not ask every arm the same."""
    for measure in results.measures:
        reasons: dict[str, list[str]] = {}
        details = {
            a.name: _finals(a, measure.name)[0]["details"] for a in results.arms if a.finished
        }
        for name, each in details.items():
            if reason := each.get("reason"):
                reasons.setdefault(reason, []).append(name)
        partial = [
            f"{n} on {d['coverage']:.0%}" for n, d in details.items() if d.get("coverage", 1) < 1
        ]
        if partial:
            yield f"{measure.name} scores the rows that an arm knows: {verdicts.joined(partial)}."
        sizes = [each["passage_tokens"] for each in details.values() if "passage_tokens" in each]
        if sizes and max(sizes) > 1.25 * min(sizes):
            yield (
                f"{measure.name} gives the arms passages of {min(sizes)} to {max(sizes)} tokens, "
                "which favours those that read more. Give each a data.length above 65."
            )
        for reason, names in reasons.items():
            yield f"{measure.name} does not apply to {verdicts.joined(names)}. {reason}"
