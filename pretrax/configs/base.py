"""What presets are built from."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from pretrax.errors import PretraxError, suggest
from pretrax.training.config import DEFAULT_OBJECTIVE, GROUPS


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    length: int
    vocab_size: int
    batch_size: int
    steps: int
    lr: float | None
    warmup: float
    """A share of the budget, so that it follows a changed one."""


def tiny(lr: float | None, warmup: float = 0.1) -> Size:
    """The size that every preset has, and that trains in minutes on a CPU."""
    return Size(4, 128, 4, 128, 4096, batch_size=16, steps=1000, lr=lr, warmup=warmup)


def group(values: Mapping[str, Any]) -> ConfigDict:
    """Takes any value. Types and names are checked in one place, when the config is used."""
    return ConfigDict(dict(values), type_safe=False, convert_dict=False)


def defaults() -> ConfigDict:
    """Every setting at its default. `objective` holds a name, and takes that objective's own."""
    groups = {name: group(dict(settings())) for name, settings in GROUPS.items()}
    return ConfigDict(groups | {"objective": group({"name": DEFAULT_OBJECTIVE})})


def sized(sizes: Mapping[str, Size], name: str) -> ConfigDict:
    if name not in sizes:
        raise PretraxError(f"This preset has no size {name}. {suggest(name, sizes)}")
    size, config = sizes[name], defaults()
    config.model.update(layers=size.layers, width=size.width, heads=size.heads)
    config.data.update(length=size.length, vocab_size=size.vocab_size)
    config.train.update(batch_size=size.batch_size, steps=size.steps)
    config.optimizer.update(lr=size.lr, warmup=size.warmup)
    if size.lr is not None:  # a paper's recipe, or a long run: the defaults are tuned to short ones
        config.optimizer.update(beta1=0.9, beta2=0.95, momentum=0.95, muon_scale="longer_side")
        config.model.local_init = False
    return config


def classic(sizes: Mapping[str, Size], name: str) -> ConfigDict:
    """What the papers of 2018 to 2020 share, unless their preset says otherwise."""
    config = sized(sizes, name)
    config.model.update(
        norm="layer",
        norm_weights="scale_and_bias",
        norm_position="post",
        norm_epsilon=1e-5,
        embedding_norm=False,
        activation="gelu_tanh",
        attention_bias=True,
        feed_forward_bias=True,
        qk_norm=False,
        positions="learned",
        tie_head=True,
        softcap=None,
        dropout=0.1,
        init="normal",
        init_std=0.02,
        residual_init="same",
    )
    config.optimizer.update(name="adamw", beta2=0.999, weight_decay=0.01, decay_start=0.0)
    return config


def word_vectors(objective: str, size: str, other_sizes: Sequence[str] = ()) -> ConfigDict:
    """Of lower-cased words: 100 features at `tiny`, and the papers' 300 at `base`."""
    small = Size(1, 100, 1, 2048, 100_000, batch_size=32, steps=1000, lr=0.25, warmup=0)
    sizes = dict.fromkeys(("tiny", *other_sizes), small)
    config = sized(sizes | {"base": small._replace(width=300, vocab_size=1_000_000)}, size)
    config.objective.name = objective
    config.data.update(tokenizer="words", lowercase=True)
    config.model.positions = "buckets"  # unused, and at home with any width
    config.train.update(
        epochs=5 if size == "base" else 3, valid_every=10_000, checkpoint_every=10_000, log_every=50
    )
    config.optimizer.update(name="adagrad", decay_start=0.0)
    config.optimizer.epsilon = 1.0  # or a rare word's first, noisy gradients would throw it far
    config.mesh.data = 1
    return config


def quick_to_start(config: ConfigDict, size: str) -> ConfigDict:
    """At `tiny`, post-norm blocks with their papers' values learn only token frequencies.

    Weights of deviation 0.02 are too small for a width of 128, and attention's first gradients
    are smaller than an epsilon of 1e-6.
    """
    if size == "tiny":
        config.model.init_std = 0.06
        config.model.local_init = config.objective.name in ("mlm", "rtd")
        config.optimizer.update(
            epsilon=1e-9, beta2=0.98, bias_correction=True, embedding_rate=2.0, decay_start=0.7
        )
    return config
