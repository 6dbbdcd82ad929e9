"""Small models, rows and texts for the tests."""

import json
import random
from dataclasses import asdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pretrax
from pretrax.api import checked
from pretrax.data.batches import TrainingBatches
from pretrax.data.layouts import NO_LABEL, Row
from pretrax.data.serialized_tokenizer import SerializedTokenizer
from pretrax.data.store import TokenStore
from pretrax.data.vocabulary import Vocabulary
from pretrax.models import Context
from pretrax.training import losses
from pretrax.training.blueprint import Blueprint
from pretrax.training.checkpoints import Checkpoints
from pretrax.training.inputs import Inputs
from pretrax.training.loop import Progress
from pretrax.training.run_folder import Resolved, RunFolder
from pretrax.training.stored import StoredRun
from pretrax.user_code.trust import record_trust

PAD, UNK, CLS, SEP, MASK, EOS = range(6)
OBJECTIVES = ("clm", "mlm", "plm", "rtd", "memory_lm")
RELATIVES = ("prefix_lm", "span_corruption", "seq2seq", "diffusion")
# Between them, these use every objective and nearly every setting of the block.
PAPERS = ("gpt3", "bert", "xlnet", "electra", "transformer_xl")
SMALL_MODEL = {"model.layers": 2, "model.width": 16, "model.heads": 2, "data.length": 16}
SMALL_RUN = SMALL_MODEL | {
    "model.layers": 1,
    "data.vocab_size": 300,
    "train.batch_size": 4,
    "train.steps": 6,
    "train.log_every": 1,
    "optimizer.name": "adamw",
    "optimizer.lr": 0.01,
    "mesh.data": 1,
}


def slow(*values):
    """A case that `make test-all` runs, and `make test` leaves to its neighbours."""
    return pytest.param(*values, marks=pytest.mark.slow)


def dotted(settings):
    """Lets a keyword such as model__width stand for "model.width"."""
    return {key.replace("__", "."): value for key, value in settings.items()}


def smaller(preset):
    return {
        "xlnet": {"objective.memory": 6},
        "speedrun": {"model.bigrams": 64, "model.windows": (3, 0)},
        "gpt3": {"model.windows": (0, 3)},
        "albert": {"model.embedding_width": 8},
    }.get(preset, {})


def small_config(preset="modern", **settings):
    base = SMALL_MODEL | {"model.dropout": 0.0} | smaller(preset)
    if "objective__name" in settings:  # the preset's own objective takes its settings with it
        base = {key: value for key, value in base.items() if not key.startswith("objective.")}
    return checked(pretrax.get_config(preset, base | dotted(settings)))


def toy_vocabulary(size):
    return Vocabulary(size, sentinels=tuple(range(size))[::-1])


def build(preset="modern", vocabulary=32, **settings):
    """A blueprint, and large random weights: fresh ones are partly zero, and hide leaks."""
    blueprint = Blueprint(
        small_config(preset, **settings).build_objective(toy_vocabulary(vocabulary))
    )
    return blueprint, random_weights(blueprint)


def random_weights(blueprint, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: jnp.asarray(rng.normal(spec.role == "scale", 0.3, spec.shape), jnp.float32)
        for name, spec in blueprint.specs.items()
    }


def row_of(tokens, documents=None, word_starts=None, continues=False):
    tokens = np.array(tokens, np.int32)
    return Row(
        tokens,
        np.array(tokens != PAD if documents is None else documents, np.int32),
        np.array(np.ones_like(tokens) if word_starts is None else word_starts, bool),
        np.zeros_like(tokens),
        np.int32(NO_LABEL),
        np.bool_(continues),
        np.False_,
    )


def stack(rows):
    return jax.tree.map(lambda *each: np.stack(each), *rows)


def random_store(vocabulary=32, documents=12, seed=0):
    rng = np.random.default_rng(seed)

    def sentence():
        return rng.integers(6, vocabulary, rng.integers(1, 9)).tolist()

    text = [[sentence() for _ in range(rng.integers(1, 9))] for _ in range(documents)]
    return TokenStore.from_ids(text, EOS)


def random_batches(objective, batch_size):
    store = random_store(objective.vocabulary.size)
    return TrainingBatches([(store, 1.0)], objective.layout(), batch_size, seed=0)


def prepare(objective, rows, seed=0, carry=None):
    count = len(rows.tokens)
    carry = objective.initial_carry(count, training=True) if carry is None else carry
    run = jax.jit(lambda *arguments: losses.prepare(objective, *arguments))
    return run(rows, np.arange(count), jax.random.key(seed), carry)


def loss_function(blueprint, training=False):
    """Jitted: (weights, examples, carry) -> Outcome."""

    def run(weights, examples, carry):
        rows = len(jax.tree.leaves(examples)[0])
        context = Context.seeded(
            jax.random.split(jax.random.key(0), rows), jax.random.key(1), training
        )
        return blueprint.objective.loss(blueprint.bind(weights), examples, carry, context)

    return jax.jit(run)


def outcome_of(blueprint, weights, rows, carry=None):
    batch = prepare(blueprint.objective, rows, carry=carry)
    return jax.device_get(loss_function(blueprint)(weights, batch.examples, batch.carry))


def write_stories(path, documents, seed):
    rng = random.Random(seed)
    parts = (
        ("The cat", "A sailor", "Our teacher", "The engine"),
        ("carried", "painted", "remembered", "questioned"),
        ("a lantern.", "the harbour.", "some apples.", "every window."),
    )
    texts = (
        " ".join(rng.choice(part) for _ in range(rng.randint(3, 9)) for part in parts)
        for _ in range(documents)
    )
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def train(workdir, corpus, preset="modern", extend=False, **settings):
    config = pretrax.get_config(preset, corpus | dotted(settings))
    return pretrax.train(config, workdir, extend=extend)


def logged(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def losses_of(workdir):
    return [(record["step"], record["loss"]) for record in logged(workdir)]


def assert_trees_close(actual, expected, tolerance):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=str(path))


def scramble(workdir):
    """Gives a run large random weights. Fresh biases are 0 and scales 1, which hides mix-ups."""
    stored = StoredRun(workdir)
    checkpoints, step = Checkpoints(stored.folder.checkpoints), stored.weights()[1]
    noise = random_weights(stored.blueprint)
    weights = jax.tree.map(jnp.add, stored.weights()[0], noise)
    checkpoints.save(step + 1, {"weights": weights}, asdict(Progress(step + 1)), best=None)
    checkpoints.wait()


def random_run(workdir, corpus, preset="modern", trusted=True, **settings):
    """A run folder with large random weights, made without compiling a step."""
    config = checked(pretrax.get_config(preset, corpus | smaller(preset) | dotted(settings)))
    return save_random_weights(workdir, config, Inputs(config), trusted)


def save_random_weights(workdir, config, inputs, trusted=True):
    folder = RunFolder(workdir)
    tokenizer = SerializedTokenizer.from_tokenizer(inputs.tokenizer)
    with folder.locked():
        resolved = Resolved(1, 0, 1, "float32", tokenizer.compute_sha256(), inputs.fingerprints())
        folder.write_config(config, resolved)
        for snapshot in config.list_snapshots() if trusted else ():
            record_trust(snapshot)
        tokenizer.write_files(folder.path)
        folder.metrics_file.write_text('{"step": 1, "tokens": 64, "loss": 6.0}\n')
    weights = random_weights(Blueprint(config.build_objective(inputs.vocabulary)))
    checkpoints = Checkpoints(folder.checkpoints)
    checkpoints.save(1, {"weights": weights}, asdict(Progress(1)), best=None)
    checkpoints.wait()
    return workdir


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def card_code(folder):
    """The Python in an export's model card, pointed at its folder."""
    code = (folder / "README.md").read_text().split("```python\n")[1].split("```")[0]
    return code.replace('folder = "."', f"folder = {str(folder)!r}")
