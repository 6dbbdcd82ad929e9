"""Starting a new run from another's weights. This is not resuming: nothing else carries over."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from pretrax.errors import PretraxError
from pretrax.objectives import Objective
from pretrax.terminal import console
from pretrax.training.blueprint import Weights, weights_of
from pretrax.training.stored import StoredRun
from pretrax.user_code.importer import is_same_class

BLOCKS = "backbone.encoder.blocks."
# A stored weight keeps its meaning when these change.
MAY_DIFFER = (
    *("windows", "rotary_base", "window_rotary_base", "max_positions"),
    *("segment_types", "relative_segments"),
)
TOKEN_TABLES = ("embeddings.tokens", "tokens.matrix", "tokens.bias")
NEW_TOKEN_NOISE = 0.1
"""The standard deviation of a new token's row around the mean row, relative to the table's."""


def check_backbone(source: StoredRun, objective: Objective) -> None:
    is_same_kind = is_same_class(type(source.objective), type(objective))
    if (source.objective.own_backbone or objective.own_backbone) and not is_same_kind:
        raise PretraxError(
            f"train.init_from={source.folder.path} is another kind of model. To start a "
            "Transformer from word vectors, export them with --vectors, and set train.vectors."
        )
    theirs, ours = source.objective.model.trunk(), objective.model.trunk()
    if wrong := [name for name in ours if theirs[name] != ours[name] and name not in MAY_DIFFER]:
        needed = ", ".join(f"model.{name}={theirs[name]}" for name in wrong)
        raise PretraxError(
            f"train.init_from={source.folder.path} has another backbone. "
            f"Give --config {source.folder.path}, or set {needed}."
        )


def warm_start(source: StoredRun, fresh: Weights) -> Weights:
    """Each of the abstract `fresh` weights that the source has too. A table may come up short."""
    mesh = next(iter(fresh.values())).sharding.mesh  # type: ignore[attr-defined]
    assert isinstance(mesh, Mesh)
    stored, step = source.weights(mesh=mesh)
    stored = _for_objective(source, stored, fresh)
    loaded: dict[str, Any] = {}
    notes = {}
    for name, new in fresh.items():
        old = stored.get(name)
        if old is None or not _fits(name, old.shape, new.shape):
            continue
        if old.shape != new.shape:
            loaded[name] = old[: new.shape[0]]
            if name.endswith(TOKEN_TABLES) and len(old) < new.shape[0]:
                loaded[name] = _append_mean_rows(old, new.shape[0] - len(old))
            notes[name] = f" ({len(old)} rows to {new.shape[0]})"
        else:
            loaded[name] = jax.device_put(old, new.sharding)

    console.print(f"Starting from step {step} of {source.folder.path}.")
    lists = {"Loaded": loaded, "New": fresh.keys() - loaded, "Unused": stored.keys() - loaded}
    for title, names in lists.items():
        whole = title == "Loaded" and all(n in loaded for n in fresh if n.startswith(BLOCKS))
        shown = {f"{BLOCKS}*" if whole and name.startswith(BLOCKS) else name for name in names}
        listed = ", ".join(name + notes.get(name, "") for name in sorted(shown))
        console.print(f"{title}: {listed or 'nothing'}")
    return loaded


def _append_mean_rows(table: jax.Array, row_count: int) -> jax.Array:
    """Return `table` with `row_count` rows for new tokens, near the mean of its rows.

    A row near 0 has a logit near 0, which outranks every token of a model such as GPT-2.
    """
    noise = np.random.default_rng(0).standard_normal((row_count, *table.shape[1:]), np.float32)
    return jnp.concatenate([table, table.mean(0) + NEW_TOKEN_NOISE * table.std(0) * noise])


def _for_objective(source: StoredRun, stored: Weights, fresh: Weights) -> Weights:
    """The same network goes on as it is. Any other gets the backbone as it is used downstream."""
    if stored.keys() == fresh.keys():
        return stored
    network = source.blueprint.bind(stored)
    return stored | weights_of(source.objective.downstream(network))


def _fits(name: str, old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    """Tables gain or lose rows with a mask token, a longer context or another segment."""
    table = name.startswith("backbone.embeddings.") or name.endswith(
        ("tokens.matrix", "tokens.bias")
    )
    return old == new or (table and old[1:] == new[1:])
