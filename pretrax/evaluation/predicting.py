"""A fine-tuned model's answers: for rows with targets, to grade them, and for new files."""

import json
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pretrax.data.examples import ExampleRows
from pretrax.data.records import Record
from pretrax.data.tasks.columns import Columns, Kind
from pretrax.data.tasks.files import items_of, read_cells, read_records
from pretrax.data.tasks.items import Item
from pretrax.data.tasks.options import DEFAULT_OPTIONS, TaskOptions
from pretrax.errors import PretraxError
from pretrax.evaluation.pretrained import Pretrained
from pretrax.evaluation.reader import Reader
from pretrax.evaluation.sampling import Sampling
from pretrax.evaluation.scores import Score
from pretrax.files import local_path
from pretrax.models import Context
from pretrax.objectives import Network, Targets
from pretrax.objectives.tasks import Responses, TaskObjective
from pretrax.objectives.tasks.base import Encoding, places_of
from pretrax.terminal import console


def _outputs(
    objective: TaskObjective, network: Network, rows: ExampleRows, targets: Targets
) -> Array:
    """At each mark: the outputs, then the loss and whether it counts."""
    states = objective.encode(network, rows.tokens, places_of(rows)).states
    outputs = objective.outputs(network, states, rows, Context.inference())
    counted = objective.counted(rows)
    losses = jnp.where(counted, objective.losses(outputs, rows), 0)
    return targets.pick(jnp.dstack([outputs, losses, counted]))


def answer(
    reader: Reader, items: Sequence[Item], encodings: Sequence[Encoding]
) -> tuple[list[dict[str, Any]], float]:
    """A prediction for each item, and the mean loss."""
    objective = reader.objective
    assert isinstance(objective, TaskObjective)
    read = reader.in_order(_outputs, (example for each in encodings for example in each.examples))
    outputs = (each[:, :-2] for each in read)
    predictions = [
        objective.predict(item, encoding, list(islice(outputs, len(encoding.examples))))
        for item, encoding in zip(items, encodings, strict=True)
    ]
    loss, count = np.vstack([each[:, -2:] for each in read]).sum(0, dtype=float)
    return predictions, float(loss / max(count, 1))


def scores_of(reader: Reader, items: Sequence[Item], encodings: Sequence[Encoding]) -> list[Score]:
    assert isinstance(reader.objective, TaskObjective)
    tallies = reader.objective.grade(items, answer(reader, items, encodings)[0])
    return [Score.of(tally, truncated=sum(e.truncated for e in encodings)) for tally in tallies]


def predict(
    model: Pretrained,
    file: str | Path,
    named: Mapping[str, str],
    encoding: str,
    tokens: int,
    options: TaskOptions = DEFAULT_OPTIONS,
) -> list[dict[str, Any]]:
    """Each row of the file, with its prediction added."""
    objective = model.objective
    if not isinstance(objective, TaskObjective):
        raise PretraxError(
            f"{model.stored.folder.path} is not fine-tuned, so it has nothing to predict. "
            "Give it a task with pretrax finetune first."
        )
    path, remembered = local_path(file), dict(objective.settings.columns)
    columns = Columns(named, preferred=remembered)
    kind = cast(Kind, model.config.objective_name)
    records, items = read_unlabelled(path, kind, columns, encoding, options)
    if isinstance(objective, Responses):
        prompts = [objective.encode_prompt(item, model.frame) for item in items]
        texts = model.continued(prompts, max(1, tokens), Sampling.of(0, None, None, 0))
        predictions = [{"prediction": text.strip()} for text in texts]
    else:
        encodings = objective.encode_items(items, model.frame)
        predictions = answer(model.reader, items, encodings)[0]
        if cut := sum(each.truncated for each in encodings):
            console.print(f"{cut:,} of {len(items):,} rows were cut to {objective.length} tokens.")
    return [_joined(row, new) for (_, row), new in zip(records, predictions, strict=True)]


def read_unlabelled(
    path: Path, kind: Kind, columns: Columns, encoding: str, options: TaskOptions
) -> tuple[list[Record], list[Item]]:
    """Return the rows of `path`, and an item without a target for each."""
    records = read_records(path, columns, encoding, options)
    return records, items_of(read_cells(records, columns), kind, labelled=False)


def format_row(row: Any) -> str:
    """Return `row` as a line of JSON. A Parquet value such as a date becomes a string."""
    return json.dumps(row, ensure_ascii=False, default=str) + "\n"


def _joined(row: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """A field of the file that has a prediction's name is kept, as input_NAME."""
    return {f"input_{name}" if name in new else name: value for name, value in row.items()} | new
