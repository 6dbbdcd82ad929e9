"""Which stock class computes exactly what a model does.

A class matches if writing its config and reading that back returns the model's settings. So a
setting that no table knows prevents the export, and is named; it is never dropped. A user's code
must also compute what the built-in layers do.
"""

from dataclasses import dataclass, replace

from pretrax.errors import PretraxError
from pretrax.exchange import decoders, encoder_decoders, encoders
from pretrax.exchange.family import Family, Head
from pretrax.exchange.forward import Model, is_built_in
from pretrax.exchange.inspection import Differences, find_differences
from pretrax.exchange.options import Values
from pretrax.exchange.task_heads import TASK_HEADS
from pretrax.models import ModelSettings
from pretrax.models.settings import TOKEN_HEAD
from pretrax.objectives import Objective
from pretrax.objectives.base import Task
from pretrax.objectives.baselines.vectors import WordVectors
from pretrax.objectives.tasks import TaskObjective

FAMILIES = (
    decoders.NANOCHAT,
    decoders.LLAMA,
    decoders.GPT2,
    decoders.GPT1,
    decoders.GPT_NEO,
    encoders.ROBERTA,
    encoders.BERT,
    encoders.ELECTRA,
    encoders.ALBERT,
    encoders.MODERNBERT,
    encoders.XLNET,
    encoder_decoders.MARIAN,
    encoder_decoders.T5,
)
MAX_COST_FOR_NOTE = 5e9
"""Parameters times tokens. The note at the start of a run spends no more on a forward pass."""
OTHER_TRAINING_MASK = (
    "The objective's loss uses an attention mask that inference does not: pretrax.load and a "
    "bundle apply only `causal` and model.windows. State the mask with those."
)


@dataclass(frozen=True)
class Match:
    family: Family
    head: Head | None
    """None for the trunk alone."""
    model: ModelSettings
    """After the family's rewrites."""
    config: Values
    obstacles: tuple[str, ...]
    has_standard_head: bool = True
    """False if a user's objective computes its logits in its own way, or has none."""

    @property
    def name(self) -> str:
        return self.head.name if self.head else str(self.family.trunk)


def _try(objective: Objective, family: Family, head: Head | None) -> Match:
    model, vocabulary = objective.model, objective.vocabulary
    model = model.replace(max_positions=model.max_positions or objective.length)
    for rewrite in family.rewrites:
        model = rewrite.settings(model, objective)
    config = family.write(model, head) | family.directions.get(objective.causal, {})
    config |= {"vocab_size": vocabulary.size, "pad_token_id": vocabulary.pad}
    if head and head.form and isinstance(objective, TaskObjective):
        config |= _task_entries(objective)
    obstacles = []
    if objective.causal not in family.directions:
        obstacles.append(
            f"It has no {'causal' if objective.causal else 'bidirectional'} attention."
        )
    try:
        held = family.read(config, head)
    except PretraxError as error:
        obstacles.append(str(error))
        held = model.model_copy(update=family.settings)  # what is known of it all the same
    ours, theirs = (_function(m, objective, head) for m in (model, held))
    obstacles += [f"It needs model.{k}={v}." for k, v in theirs.items() if ours[k] != v]
    return Match(family, head, model, config, tuple(obstacles))


def _task_entries(objective: TaskObjective) -> Values:
    labels = (
        objective.settings.labels or {1: ("score",), 2: ("start", "end")}[objective.output_width]
    )
    entries: Values = {
        "id2label": dict(enumerate(labels)),
        "label2id": {name: i for i, name in enumerate(labels)},
    }
    if objective.task == "classification":
        entries["problem_type"] = "single_label_classification" if len(labels) > 1 else "regression"
    return entries


def _infer_task(objective: Objective, has_standard_head: bool) -> Task | None:
    """Return the objective's task or, if it states none, the one that its token head serves."""
    is_token_task = objective.task in ("causal", "masked", "masked_pairs", "permutation")
    inherited_wrongly = is_token_task and (objective.task == "causal") != objective.causal
    if objective.task is not None and not inherited_wrongly:
        return objective.task
    if has_standard_head and objective.causal:
        return "causal"
    if has_standard_head and objective.needs_mask_token:
        return "masked"
    return None


def _head_for(objective: Objective, task: Task | None, family: Family) -> Head | None:
    if task is None:
        return None
    head = TASK_HEADS.get(family.model_type, {}).get(task)
    if head is None or not isinstance(objective, TaskObjective):
        return family.heads.get(task)
    fits = head.form == objective.settings.head and head.framing in (
        None,
        objective.settings.framing,
    )
    return head if fits else None


def _function(model: ModelSettings, objective: Objective, head: Head | None) -> Values:
    """The settings that the exported class's output depends on."""
    if head is None:
        return model.trunk()
    names: tuple[str, ...] = () if objective.task == "detection" or head.form else TOKEN_HEAD
    names += ("pooler",) if objective.task == "masked_pairs" else ()
    return model.trunk() | {name: getattr(model, name) for name in names}


def find_class(
    objective: Objective,
    families: tuple[Family, ...] = FAMILIES,
    differences: Differences = Differences(),  # noqa: B008
) -> Match:
    """Return a class with the objective's head, or else a trunk, or else the nearest class.

    The nearest has obstacles. `differences` are those of a user's code from the built-in layers.
    """
    task = _infer_task(objective, not differences.head)
    if isinstance(objective, TaskObjective):
        own = objective.settings.family
        families = tuple(sorted(families, key=lambda family: family.model_type != own))
    matches = [
        _try(objective, f, head) for f in families if (head := _head_for(objective, task, f))
    ]
    if objective.task != "text_to_text":  # a decoder is too much for a file of heads
        matches += [
            _try(objective, family, None)
            for family in families
            if family.trunk and (objective.model.pooler or not family.trunk_has_pooler)
        ]
    match = min(matches, key=lambda match: len(match.obstacles))
    obstacles = list(match.obstacles)
    if differences.backbone:
        obstacles.append("The objective's backbone computes another function than the built-in.")
    if differences.head and match.head:
        obstacles.append("The objective's head computes other logits than that class.")
    if differences.training_mask:
        obstacles.append(OTHER_TRAINING_MASK)
    return replace(match, obstacles=tuple(obstacles), has_standard_head=not differences.head)


def task_settings(pretrained: Objective, task: Task, framing: str) -> Values:
    """The `objective.*` settings with which a task exports to the pretrained model's family."""
    family = find_class(pretrained).family.model_type
    head = TASK_HEADS.get(family, {}).get(task)
    form = head.form if head and head.framing in (None, framing) else "linear"
    return {"family": family, "head": form}


def export_note(objective: Objective) -> str:
    """Return the class that `objective` will export to, or what prevents that."""
    if objective.own_backbone:
        option = "--vectors" if isinstance(objective, WordVectors) else "--bundle"
        return f"This is no Transformer, so it exports with {option} only."
    if is_built_in(objective):
        return describe_match(find_class(objective))
    try:
        differences = find_differences(Model.from_objective(objective), MAX_COST_FOR_NOTE)
    except Exception as error:  # a note must not stop a run whose loss works
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        return f"The objective's export class is unknown, since its inference fails ({cause})."
    return describe_match(find_class(objective, differences=differences))


def describe_match(match: Match) -> str:
    if match.obstacles:
        return (
            f"No Transformers class computes this model, so it exports with --bundle only. "
            f"The nearest is {match.name}. {' '.join(match.obstacles)}"
        )
    return f"Exports to {match.name}{'' if match.head else ', with its heads in a file beside it'}."
