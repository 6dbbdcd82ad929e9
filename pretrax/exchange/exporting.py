"""`pretrax export`."""

import gc
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import load_file, save_file

from pretrax.errors import PretraxError
from pretrax.exchange import cards, encoders, verification
from pretrax.exchange.bundle import write_bundle
from pretrax.exchange.destination import (
    check_destination,
    create_output_directory,
    write_manifest,
)
from pretrax.exchange.forward import Model, is_built_in, move_to_device
from pretrax.exchange.inspection import Differences, find_differences, trains_with_another_mask
from pretrax.exchange.matching import (
    FAMILIES,
    OTHER_TRAINING_MASK,
    Match,
    describe_match,
    export_note,
    find_class,
)
from pretrax.exchange.options import Values
from pretrax.exchange.rewrites import TargetUnits
from pretrax.exchange.tensors import Arrays, applicable, take_theirs
from pretrax.exchange.tokenizer_files import get_config_token_ids, write_tokenizer
from pretrax.exchange.word_vectors import check_vectors_destination, write_vectors
from pretrax.files import local_path, write_json
from pretrax.objectives import Objective
from pretrax.objectives.baselines.vectors import WordVectors
from pretrax.objectives.encoder_decoder import EncoderDecoder
from pretrax.terminal import console
from pretrax.training.blueprint import Weights, weights_of
from pretrax.training.stored import StoredRun


def export(
    run: str | Path,
    out: str | Path,
    *,
    bundle: bool = False,
    vectors: bool = False,
    generator: bool = False,
    best: bool = False,
    part: str | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Write a directory that stock Transformers loads, or with `bundle` one that needs only JAX.

    It appears only if its files, read back, compute what the run does. With `vectors`, write a
    file of token vectors in word2vec's text format.
    """
    stored = StoredRun(run, part, trust_code)
    destination = local_path(out)
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        model = _select_model(stored, generator)
        if vectors:
            check_vectors_destination(destination, overwrite)
            weights, step = _load_weights(stored, generator, best)
            write_vectors(destination, model.objective, _take_downstream(model, weights), overwrite)
            return {"format": "word2vec's text", "step": step}

        check_destination(destination, overwrite)
        objective = model.objective
        if isinstance(objective, WordVectors) or (objective.own_backbone and not bundle):
            raise PretraxError(export_note(objective))
        match = None if bundle else _choose_class(stored, model, generator)
        weights, step = _load_weights(stored, generator, best)
        with create_output_directory(destination) as draft:
            if match:
                usage = _export_stock(draft, stored, model, weights, match)
            else:
                usage = _export_bundle(draft, stored, model, weights, generator)
            write_tokenizer(draft, stored.tokenizer, objective, match.head if match else None)
            card = cards.model_card(stored, step, usage, generator)
            (draft / "README.md").write_text(card, encoding="utf-8")
            for path in draft.glob("*.safetensors"):  # the library ignores the umask
                shutil.copymode(draft / "README.md", path)
            write_manifest(draft)
            check_destination(destination, overwrite)  # files may have been added meanwhile
    return {"format": match.name if match else "a portable bundle", "step": step}


def _select_model(stored: StoredRun, generator: bool) -> Model:
    model = Model.from_objective(stored.objective)
    if not generator:
        return model
    generator_model = model.find_generator()
    if generator_model is None:
        name = Path(stored.config.objective_name).name
        raise PretraxError(f"{name} has no generator. Drop --generator.")
    return generator_model


def _choose_class(stored: StoredRun, model: Model, generator: bool) -> Match:
    """Return the Transformers class that computes `model`. Raises PretraxError if none does."""
    differences = Differences()
    if not is_built_in(stored.objective):
        differences = find_differences(model)
    families = (encoders.ELECTRA, *FAMILIES) if generator else FAMILIES
    match = find_class(model.objective, families, differences)
    if match.obstacles:
        raise PretraxError(describe_match(match))
    return match


def _load_weights(stored: StoredRun, generator: bool, best: bool) -> tuple[Weights, int]:
    """Return the weights and their step. Nothing else refers to them, so dropping one frees it."""
    weights, step = stored.weights(best)
    weights = stored.blueprint.own(weights)
    if generator:
        chosen = stored.objective.generator(stored.blueprint.bind(weights))
        assert chosen is not None
        weights = weights_of(chosen[1])
    return move_to_device(weights), step


def _release_weights(weights: Weights) -> None:
    weights.clear()
    gc.collect()  # a network that was bound to them holds them in reference cycles


def _take_downstream(model: Model, weights: Weights) -> Arrays:
    """Return the weights that are used after pretraining, and empty `weights`."""
    downstream = model.get_downstream_weights(weights)
    _release_weights(weights)
    return {name: np.asarray(weight) for name, weight in downstream.items()}


def _export_stock(
    directory: Path, stored: StoredRun, model: Model, weights: Weights, match: Match
) -> str:
    """Write and verify the config and the tensors. Return the model card's usage section."""
    objective = model.objective
    reference = verification.compute_reference(
        model, weights, verification.choose_length(objective)
    )
    has_pooler = objective.model.pooler and _keeps_pooler(stored, match)
    verbatim_file = stored.folder.verbatim_file
    verbatim = load_file(verbatim_file) if verbatim_file.exists() else {}
    arrays = _take_downstream(model, weights)
    token_ids = get_config_token_ids(stored.tokenizer, objective)
    beside = write_stock(directory, match, objective, arrays, has_pooler, verbatim, token_ids)
    verification.verify_stock(directory, match, objective, has_pooler, reference)
    return cards.stock_usage(match, objective, beside)


def _export_bundle(
    directory: Path, stored: StoredRun, model: Model, weights: Weights, generator: bool
) -> str:
    """Write and verify the StableHLO and its weights. Return the model card's usage section."""
    objective = model.objective
    reference = verification.compute_reference(model, weights, objective.length)
    write_bundle(directory, stored, model, weights, generator)
    _release_weights(weights)
    verification.verify_bundle(directory, reference)
    usage = cards.bundle_usage(objective)
    if not is_built_in(objective) and trains_with_another_mask(model):
        console.print(OTHER_TRAINING_MASK)
        usage = f"{OTHER_TRAINING_MASK}\n\n{usage}"
    return usage


def _keeps_pooler(stored: StoredRun, match: Match) -> bool:
    """A class for masked LM alone has no pooler. One that may have been trained is kept anyway."""
    inherited = stored.config.train.init_from or stored.folder.read()[1].imported_from
    needed = match.head is None or stored.fine_tuned or stored.objective.task == "masked_pairs"
    return needed or bool(inherited and match.family.trunk_has_pooler)


def write_stock(
    folder: Path,
    match: Match,
    objective: Objective,
    weights: Arrays,
    pooler: bool,
    verbatim: Arrays,
    token_ids: Values,
) -> list[str]:
    """Empties `weights`. Returns the names of those that the class has no place for."""
    family, vocabulary = match.family, objective.vocabulary
    for rewrite in (TargetUnits(), *family.rewrites):
        rewrite.export(weights, objective.model, objective)
    for name in [name for name in weights if name.startswith("backbone.pooler.") and not pooler]:
        del weights[name]
    shapes = {name: weight.shape for name, weight in weights.items()}
    table = applicable(family.table(match.head), shapes)
    tensors = dict(take_theirs(table, weights, shapes, objective.model.heads))
    if match.head and not match.model.tie_head:  # Transformers then unties the output bias too
        tensors |= {copy: tensors[original] for copy, original in match.head.bias_copies.items()}
    save_file(tensors | verbatim, folder / "model.safetensors", metadata={"format": "pt"})
    if weights:
        save_file(
            {k: np.ascontiguousarray(w) for k, w in weights.items()}, folder / "heads.safetensors"
        )
    ids = dict(token_ids)
    if isinstance(objective, EncoderDecoder):  # Marian would end a text that is cut with id 0
        ids |= {"decoder_start_token_id": objective.start, "forced_eos_token_id": None}
    marks = {"cls_token_id": vocabulary.cls, "sep_token_id": vocabulary.sep}
    kind = {"architectures": [match.name], "model_type": family.model_type, "dtype": "float32"}
    write_json(folder / "config.json", kind | match.config | ids | marks)
    return sorted(weights)
