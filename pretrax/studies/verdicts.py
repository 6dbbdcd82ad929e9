"""A comparison's answers and cautions, in plain words."""

from collections.abc import Iterator, Sequence
from typing import Any

from pretrax.studies.arms import Arm
from pretrax.studies.fairness import MIN_EQUAL_STEPS, TOLERANCE, UNITS, Group, differences_between
from pretrax.training.diagnosis import is_fine_tuned

Entry = dict[str, Any]
MOST_NAMES = 6
MIN_NOTED_OVERLAP = 0.01
"""Clean held-out text shares less than this with training text, in boilerplate sentences."""


def joined(names: Sequence[str]) -> str:
    if len(names) > MOST_NAMES:
        names = [*names[: MOST_NAMES - 1], f"{len(names) - MOST_NAMES + 1} others"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def answer(yardstick: Entry, groups: Sequence[Entry]) -> list[str]:
    """A paragraph for each group that has this yardstick."""
    paragraphs = []
    for number, group in enumerate(groups, 1):
        if scores := [score for score in yardstick["scores"] if score["group"] == number]:
            where = f"In group {number} ({group['budget']}): " * (len(groups) > 1)
            paragraphs.append(where + _ranking(yardstick, scores) + _floor(yardstick, scores))
            if (tfidf := scores[0]["tfidf"]) is not None:
                paragraphs[-1] += f" TF-IDF, with no pretraining, scores {tfidf:.3f}."
    return paragraphs


def _ranking(yardstick: Entry, scores: Sequence[Entry]) -> str:
    leader, value = scores[0]["arm"], f"{scores[0]['mean']:.3f}"
    against = [d for d in yardstick["differences"] if d["ahead"] == leader]
    if not against:
        return f"{leader} scores {value}, and has no equal to be compared with."
    beaten = [d["behind"] for d in against if d["clear"]]
    untested = [d["behind"] for d in against if d["p"] is None]
    level = [d["behind"] for d in against if d["p"] is not None and not d["clear"]]
    if len(beaten) == len(against):
        others = "every other arm" if len(beaten) > 1 else beaten[0]
        return f"{leader} is best, at {value}: clearly ahead of {others}."
    if len(untested) == len(against):
        return f"{leader} has the best score, {value}, but one seed cannot tell that from luck."
    if level:
        sentences = [f"No clear difference between {leader} ({value}) and {joined(level)}."]
    else:
        sentences = [f"{leader} has the best score, {value}."]
    sentences += [f"{leader} is clearly ahead of {joined(beaten)}."] if beaten else []
    sentences += [f"With one seed, {joined(untested)} cannot be tested."] if untested else []
    return " ".join(sentences)


def _floor(yardstick: Entry, scores: Sequence[Entry]) -> str:
    sign, worst = (1, "low") if yardstick["higher_is_better"] else (-1, "high")
    stuck = [
        score["arm"]
        for score in scores
        if score[worst] is not None and sign * score[worst] <= sign * score["untrained"]
    ]
    return f" An untrained model may do as well as {joined(stuck)}." if stuck else ""


def cautions(arms: Sequence[Entry], groups: Sequence[Group]) -> Iterator[str]:
    if len(groups) > 1:
        yield (
            f"The runs differ in {joined(differences_between(groups) or ['budget'])}. They form "
            f"{len(groups)} groups of equals, and are ranked only within a group."
        )
        budgeted_names = {arm.name for g in groups for arm in g.arms if arm.settings["train.flops"]}
        yield from describe_rounding([arm for arm in arms if arm["name"] in budgeted_names])
    for number, group in enumerate(groups, 1):
        equals = [arm for arm in arms if arm["group"] == number and not arm["baseline"]]
        flops = [arm["flops"] for arm in equals if arm["flops"]]
        if (unit := group.unit()) and max(flops) > (1 + TOLERANCE) * min(flops):
            yield (
                f"The budget of {joined([arm['name'] for arm in equals])} is equal in "
                f"{UNITS[unit]}, not in FLOPs, which differ by {max(flops) / min(flops) - 1:.0%}."
            )
    if baselines := [arm["name"] for arm in arms if arm["baseline"] and arm["seeds"]]:
        yield f"As baselines, these have budgets of their own: {joined(baselines)}."
    if single := [arm["name"] for arm in arms if arm["seeds"] == 1]:
        yield (
            f"With one seed, the intervals of {joined(single)} cover the test items only, and no "
            "difference is called significant."
        )
    for end, word in ((0, "lowest"), (-1, "highest")):
        edge = [a["name"] for a in arms if a["search"] and a["rate"] == a["search"][end]["rate"]]
        if edge:
            yield (
                f"The {word} rate of the search won for {joined(edge)}, so a better one may lie "
                "beyond it. Widen sweep.rates."
            )
    yield from _describe_overfitting(arms)
    yield from _left_out(arms)


def describe_rounding(arms: Sequence[Entry]) -> Iterator[str]:
    """Yield a note on the `arms` whose FLOPs differ from another's by the rounding of steps."""

    def differ_by_rounding(first: Entry, second: Entry) -> bool:
        gap = abs(first["flops"] - second["flops"])
        max_gap = (first["flops"] / first["steps"] + second["flops"] / second["steps"]) / 2
        return TOLERANCE * min(first["flops"], second["flops"]) < gap <= max_gap

    trained = [arm for arm in arms if arm["flops"]]
    names = [
        arm["name"]
        for arm in trained
        if arm["steps"] < MIN_EQUAL_STEPS and any(differ_by_rounding(arm, each) for each in trained)
    ]
    if names:
        yield (
            f"Whole steps cannot match a budget within {TOLERANCE:.0%} for {joined(names)}. "
            f"Raise the budget until every arm has {MIN_EQUAL_STEPS} steps."
        )


def _describe_overfitting(arms: Sequence[Entry]) -> Iterator[str]:
    for arm in arms:
        runs = [run for run in arm["runs"] if run["scored_step"] not in (None, run["steps"])]
        if runs:
            steps = [f"step {run['scored_step']:,} for seed {run['seed']}" for run in runs]
            epochs = f" in {arm['epochs']:.3g} epochs" if arm["epochs"] else ""
            yield (
                f"{arm['name']} overfitted{epochs}. It is scored at the checkpoint with the best "
                f"validation, not at its last step, {runs[0]['steps']:,}: {joined(steps)}."
            )


def is_trained_on(score: Entry) -> bool:
    """Return whether enough of the scored text was training text to label the score."""
    return (score["training_overlap"] or 0) >= MIN_NOTED_OVERLAP


def describe_scored_items(yardsticks: Sequence[Entry]) -> Iterator[str]:
    """Yield notes on scored items that were trained on, or that differ between equals."""
    for yardstick in yardsticks:
        name = yardstick["name"]
        scores = {score["arm"]: score for score in yardstick["scores"]}
        overlaps = [
            f"{score['training_overlap']:.0%} for {arm}"
            for arm, score in scores.items()
            if is_trained_on(score)
        ]
        if overlaps:
            yield f"{name} is scored on text that was trained on: {joined(overlaps)}."
        if unknown := [arm for arm, score in scores.items() if score["overlap_unknown"]]:
            yield f"{name} could not be checked against all training text of {joined(unknown)}."
        # A likelihood counts tokens of one text, which each objective samples by its window.
        for pair in yardstick["differences"] if name != "likelihood" else ():
            ahead = scores[pair["ahead"]]
            behind = scores[pair["behind"]]
            if ahead["count"] != behind["count"] and ahead["coverage"] is None:
                yield (
                    f"{name} does not give every arm the same items: {ahead['arm']} has "
                    f"{ahead['count']:,}, and {behind['arm']} has {behind['count']:,}."
                )
                break


def describe_recounts(arms: Sequence[Arm]) -> Iterator[str]:
    """Yield a note on the arms that executed other FLOPs than they were charged."""
    ratios = []
    for arm in arms:
        result = arm.finished[0].result if arm.finished else {}
        if charged_flops := result.get("charged_flops"):
            ratio = result["flops"] / charged_flops
            if abs(ratio - 1) > TOLERANCE:
                ratios.append(f"{arm.name} {ratio:.0%}")
    if ratios:
        yield (
            "FLOPs are shown as executed. Of those that an earlier version charged, these "
            f"executed: {joined(ratios)}. Train them in a new directory for equal FLOPs."
        )


def describe_reused_validation(arms: Sequence[Arm]) -> Iterator[str]:
    """Yield a note on the arms whose checkpoint was chosen on text that is also reported."""
    names = []
    for arm in arms:
        for run in arm.finished:
            if run.scored_step == run.steps or is_fine_tuned(run.result):
                continue
            splits = {card["split"] for card in map(run.get_card, run.cards) if card["text"]}
            has_test_text = "test" in run.result.get("data", {})
            is_apart = has_test_text or "valid_text_fraction" in run.result
            if "dev" in splits or ("test" in splits and not is_apart):
                names.append(arm.name)
    if names:
        yield (
            f"The validation text that chose the checkpoint of "
            f"{joined(list(dict.fromkeys(names)))} is also scored, which is optimistic. "
            "Name other text with --text."
        )


def _left_out(arms: Sequence[Entry]) -> Iterator[str]:
    fates: dict[tuple[str, str], list[str]] = {}
    for arm in arms:
        for run in (run for run in arm["runs"] if run["status"] != "finished"):
            name = arm["name"] + f" (seed {run['seed']})" * bool(arm["seeds"])
            fates.setdefault((run["status"], run["reason"]), []).append(name)
    for (status, reason), names in fates.items():
        who = joined(list(dict.fromkeys(names)))
        yield f"{status.title()}, and so in no score: {who}. {reason}".strip()
