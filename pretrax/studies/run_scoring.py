"""Give every finished run of a comparison its scores, all computed by one method."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from pretrax.errors import Diverged, PretraxError, UntrustedCode
from pretrax.studies.arms import Arm, Run
from pretrax.studies.measures import REVISION, Measure
from pretrax.studies.scorecards import UNTRAINED, Scorecard
from pretrax.terminal import console, printable

Failures = list[tuple[Run, PretraxError]]


class Scoring(NamedTuple):
    measures: list[Measure]
    notes: list[str]


def score_arms(arms: Sequence[Arm], stored_measures: Sequence[Measure]) -> Scoring:
    """Fill the `cards` of each finished run, and return the measures that they are of.

    Stored scores of an earlier revision, or of an overfitted step, are computed again. If that
    fails and every run has all of `stored_measures`, those stand, with a note.
    """
    runs = [run for arm in arms for run in arm.finished]
    measures = [_renew_if_needed(measure, runs) for measure in stored_measures]
    failures = [failure for arm in arms for failure in _score_arm(arm, measures)]
    notes = []
    if failures and all(_has_stored_scores(arm, stored_measures) for arm in arms):
        measures = list(stored_measures)
        notes.append(f"The stored scores are shown, as scoring again failed: {failures[0][1]}")
        notes += _fall_back_to_last_steps(arms, measures)
    else:
        _mark_failures(failures)

    outdated_names = set()
    for run in (run for arm in arms for run in arm.finished):
        for measure in measures:
            cards = Scorecard(run.folder, measures, run.unsaved_cards).cards(measure)
            run.cards[measure.name] = {s: card for s, card in cards.items() if s <= run.steps}
            if run.get_card(measure.name).get("revision") != REVISION:
                outdated_names.add(measure.name)
    if outdated_names:
        notes.append(
            f"An earlier version of Pretrax computed {', '.join(sorted(outdated_names))}, by a "
            "method that has been corrected since."
        )
    return Scoring(measures, notes)


def _renew_if_needed(measure: Measure, runs: Sequence[Run]) -> Measure:
    """Return `measure` if every run has a current score on it, else with its present key."""
    for run in runs:
        card = Scorecard(run.folder, [measure]).read_card(measure, run.scored_step)
        if card is None or card.get("revision") != REVISION:
            with contextlib.suppress(PretraxError):  # Only the runs that need the task then fail.
                return measure.renewed()
            break
    return measure


def _score_arm(arm: Arm, measures: Sequence[Measure]) -> Failures:
    """Compute the missing scores. The first run that can be scored also gets the floor."""
    failures: Failures = []
    needs_floor = True
    for run in arm.finished:
        scorecard = Scorecard(run.folder, measures, run.unsaved_cards)
        if scorecard.missing(run.scored_step):
            console.print(printable(f"Scoring {run.folder.path}"))
        try:
            scorecard.conclude(run.scored_step, needs_floor)
            needs_floor = False
        except Diverged as error:
            run.status = "diverged"
            run.reason = f"It could not be scored: {error}"
        except PretraxError as error:
            failures.append((run, error))
    return failures


def _mark_failures(failures: Failures) -> None:
    for run, error in failures:
        if isinstance(error, UntrustedCode):
            raise error
        run.status = "failed"
        run.reason = f"It could not be scored: {error}"


def _has_stored_scores(arm: Arm, measures: Sequence[Measure]) -> bool:
    for run in arm.finished:
        scorecard = Scorecard(run.folder, measures)
        if scorecard.missing(run.scored_step) and scorecard.missing(run.steps):
            return False
    return not (arm.finished and Scorecard(arm.finished[0].folder, measures).missing(UNTRAINED))


def _fall_back_to_last_steps(arms: Sequence[Arm], measures: Sequence[Measure]) -> list[str]:
    """Move each run that has no scores at its best step to its last, and return notes on them."""
    notes = []
    for arm in arms:
        for run in arm.finished:
            if Scorecard(run.folder, measures).missing(run.scored_step):
                notes.append(
                    f"{arm.name} (seed {run.seed}) had its best validation at step "
                    f"{run.scored_step:,}, but has scores only at its last step, {run.steps:,}."
                )
                run.scored_step = run.steps
    return notes
