"""`pretrax import`."""

from pathlib import Path
from typing import Any

import jax
from safetensors.numpy import save_file

from pretrax.data.tokenizer import vocabulary_of
from pretrax.data.vocabulary import SENTINELS, Vocabulary
from pretrax.errors import PretraxError, about
from pretrax.exchange.checkpoint_weights import (
    convert_tensors,
    normalize_checkpoint,
    resolve_duplicate_biases,
)
from pretrax.exchange.config_keys import check_keys, resolve_aliases
from pretrax.exchange.destination import create_output_directory
from pretrax.exchange.family import Family, Head
from pretrax.exchange.matching import FAMILIES
from pretrax.exchange.options import Values
from pretrax.exchange.pretrained_files import ADAPTER_CONFIG, find_folder, read_json, read_tensors
from pretrax.exchange.tensors import Arrays
from pretrax.exchange.tokenizer_files import read_tokenizer
from pretrax.files import local_path
from pretrax.hub import get_commit, split_revision
from pretrax.objectives.base import Task
from pretrax.terminal import console
from pretrax.training.blueprint import Blueprint, weights_of
from pretrax.training.config import Config
from pretrax.training.run_folder import RunFolder
from pretrax.training.step_zero import save_step_zero

OBJECTIVES: dict[Task, Values] = {
    "causal": {"name": "clm"},
    "masked": {"name": "mlm"},
    "masked_pairs": {"name": "mlm", "sentence_task": "nsp"},
    "permutation": {"name": "plm", "pairs": True},
    "detection": {"name": "rtd"},
    "text_to_text": {"name": "seq2seq"},
}
# Gentle enough for weights that are trained already.
CONTINUING = {
    "name": "adamw",
    "lr": 1e-4,
    "beta1": 0.9,
    "beta2": 0.95,
    "warmup": 0.1,
    "decay_start": 0.0,
    "weight_decay": 0.01,
}
LONGEST_ROW = 1024


def import_model(
    source: str | Path, run: str | Path, *, revision: str | None = None
) -> dict[str, Any]:
    """Make a run directory from a hub name, or from a directory that Transformers saved.

    `revision` is a branch, tag or commit of a hub name, which may also be written NAME@REVISION.
    """
    destination = RunFolder(local_path(run))
    if not destination.is_new():
        raise PretraxError(f"{destination.path} is not empty. Name a new folder.")
    name, commit, folder = _fetch_source(source, revision)
    family, theirs = read_config(folder)
    tensors = _with_prefix(read_tensors(folder), family)
    theirs = normalize_checkpoint(family, theirs, tensors)
    task, head = _head(family, theirs, tensors)
    tokenizer = read_tokenizer(folder, theirs.get("vocab_size", 0))
    vocabulary = vocabulary_of(tokenizer)
    config = _config(family, task, head, theirs, tensors, vocabulary)
    blueprint = Blueprint(config.build_objective(vocabulary))
    duplicate_biases = resolve_duplicate_biases(head, tensors)
    if duplicate_biases and config.model.tie_head:
        copy, original = duplicate_biases
        console.print(
            f"{copy} and {original} differ. Like Transformers, this run computes with the "
            f"first. To use {original}, import a copy of the checkpoint without {copy}."
        )
    weights = _weights(family, head, theirs, tensors, blueprint)

    with create_output_directory(destination.path) as draft:
        made = RunFolder(draft)
        save_step_zero(made, config, tokenizer, weights, {}, imported_from=name, revision=commit)
        if duplicate_biases:
            save_file(duplicate_biases, made.verbatim_file)
    return {
        "format": head.name,
        "objective": config.objective_name,
        "parameters": blueprint.parameters("backbone."),
        "revision": commit,
    }


def _fetch_source(source: str | Path, revision: str | None) -> tuple[str, str | None, Path]:
    """Return the name to record for `source`, its hub commit if it has one, and its directory."""
    if Path(source).expanduser().is_dir():
        if revision:
            raise PretraxError(
                f"{source} is a local directory, with no revisions. Drop --revision."
            )
        directory = find_folder(source)
        return directory.resolve().name, None, directory
    repository, named_revision = split_revision(str(source))
    if revision and named_revision not in (None, revision):
        raise PretraxError(f"{source} names another revision than {revision}. Give only one.")
    if revision and not named_revision:
        source = f"{source}@{revision}"
    directory = find_folder(source, ["config.json", ADAPTER_CONFIG])
    read_config(directory)  # refuses an unsupported model before its weights are downloaded
    commit = get_commit(directory)
    return repository, commit, find_folder(f"{repository}@{commit}")


def read_config(directory: Path) -> tuple[Family, Values]:
    """Return the family of the config.json in `directory`, and its checked entries."""
    if (directory / ADAPTER_CONFIG).exists():  # Transformers would apply it
        raise PretraxError(
            f"This model has a PEFT adapter ({ADAPTER_CONFIG}), which Pretrax does not apply. "
            "Merge it with merge_and_unload(), save that model, and import its directory."
        )
    config = read_json(directory / "config.json")
    family = _family(config)
    config = resolve_aliases(family, config)
    with about(f"Pretrax cannot compute this {family.model_type} model exactly"):
        check_keys(family, config)
    return family, config


def _family(config: Values) -> Family:
    known = {family.model_type: family for family in FAMILIES}
    if str(config.get("model_type")) not in known:
        raise PretraxError(
            f"Pretrax cannot import the model_type {config.get('model_type')!r}. "
            f"It imports: {', '.join(known)}."
        )
    return known[config["model_type"]]


def _with_prefix(tensors: Arrays, family: Family) -> Arrays:
    """A model whose head is tied may have been saved as its trunk alone, as GPT-2 was."""
    if not family.prefix or any(name.startswith(f"{family.prefix}.") for name in tensors):
        return tensors
    head_names = {tensor.theirs for head in family.heads.values() for tensor in head.tensors}
    return {
        name if name in head_names else f"{family.prefix}.{name}": tensor
        for name, tensor in tensors.items()
    }


def _head(family: Family, config: Values, tensors: Arrays) -> tuple[Task, Head]:
    """The head that accounts for the most tensors, and among those the smallest."""
    stated = [c for c, entries in family.directions.items() if entries.items() <= config.items()]
    causal = max(stated, key=lambda direction: len(family.directions[direction]))
    heads = {task: head for task, head in family.heads.items() if (task == "causal") == causal}
    if not heads:
        raise PretraxError(
            f"With is_causal=False, this is a bidirectional {family.trunk}, for which Transformers "
            "has no head to import."
        )

    def fit(task: Task) -> tuple[int, int]:
        names = [tensor.theirs for tensor in heads[task].tensors]
        return sum(name in tensors for name in names), -len(names)

    task = max(heads, key=fit)
    return task, heads[task]


def _config(
    family: Family, task: Task, head: Head, theirs: Values, tensors: Arrays, vocabulary: Vocabulary
) -> Config:
    try:
        model = family.read(theirs, head)
    except PretraxError as error:
        raise PretraxError(f"Pretrax cannot compute this {head.name} exactly. {error}") from None
    pooler = family.trunk_has_pooler and any(".pooler." in name for name in tensors)
    objective = OBJECTIVES[task]
    if any(name.startswith("sop_") for name in tensors):
        objective = objective | {"sentence_task": "sop"}
    if task == "text_to_text":
        if theirs.get("decoder_start_token_id", vocabulary.pad) != vocabulary.pad:
            raise PretraxError(
                "Its decoder does not start from the padding token, as Pretrax's do."
            )
        if len(vocabulary.sentinels) == SENTINELS:
            objective = {"name": "span_corruption", "placement": "paper"}
    if task in ("masked", "masked_pairs", "detection") and vocabulary.mask is None:
        raise PretraxError("The tokenizer has no mask token. Check that it is the model's own.")
    groups = {
        "model": dict(
            model.replace(
                pooler=model.pooler or pooler, init="normal", init_std=0.02, residual_init="same"
            )
        ),
        "objective": objective,
        "data": {"length": min(model.max_positions or 512, LONGEST_ROW)},
        "optimizer": CONTINUING,
    }
    return Config.parse(groups)


def _weights(
    family: Family, head: Head, config: Values, tensors: Arrays, blueprint: Blueprint
) -> Arrays:
    objective = blueprint.objective
    shapes = {name: spec.shape for name, spec in blueprint.specs.items()}
    weights = convert_tensors(family, head, config, objective.model, tensors, shapes)
    if new := sorted(shapes.keys() - weights.keys()):
        used = jax.eval_shape(
            lambda w: weights_of(objective.downstream(blueprint.bind(w))), blueprint.abstract()
        )
        assert not used.keys() & new, "only a helper network may be absent from a class"
        console.print(f"{head.name} has no generator, so this run's is new and untrained.")
        weights |= _initialize_missing(blueprint, new)
    return {name: weights[name] for name in shapes}


def _initialize_missing(blueprint: Blueprint, names: list[str]) -> Arrays:
    """Return initial values for the weights in `names`. No other weight is computed."""

    def initialize_weights(key: jax.Array) -> dict[str, jax.Array]:
        weights = blueprint.initialize(key)
        return {name: weights[name] for name in names}

    return jax.device_get(jax.jit(initialize_weights)(jax.random.key(0)))
