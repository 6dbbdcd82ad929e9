"""The float32 forward pass by which an export is compared with its run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array

from pretrax.exchange.tensors import Arrays
from pretrax.models import ModelSettings, Places
from pretrax.objectives import Network, Objective
from pretrax.objectives.clm import CausalLM, CausalSettings
from pretrax.objectives.encoder_decoder import EncoderDecoder, logits_and_states
from pretrax.objectives.mlm import MaskedLM, MaskedSettings
from pretrax.objectives.rtd import DetectionSettings, ReplacedTokenDetection
from pretrax.objectives.seq2seq import SequenceSettings, SequenceToSequence
from pretrax.objectives.tasks import TASKS, Regression, TaskObjective
from pretrax.training.blueprint import Blueprint, Weights, weights_of

Outputs = dict[str, Array]
"""By name: the final `states`, the main head's `logits`, and `pooled` and `sentence` if any."""

TRUNK_OUTPUTS = ("states", "pooled")
MAX_COMPARED_POSITIONS = 64
MAX_LENGTH_FOR_TWO_SEQUENCES = 1024


class Inputs(NamedTuple):
    """The arguments of `logits_and_states`."""

    ids: np.ndarray
    real: np.ndarray
    segments: np.ndarray
    decoder_ids: np.ndarray | None


def create_inputs(objective: Objective, length: int) -> Inputs:
    """Return seeded sequences of `length` ids with special tokens, two segments and padding."""
    rng = np.random.default_rng(0)
    vocabulary = objective.vocabulary
    shape = (2 if length <= MAX_LENGTH_FOR_TWO_SEQUENCES else 1, length)

    def draw_ids() -> np.ndarray:
        ids = rng.integers(vocabulary.size, size=shape, dtype=np.int32)
        ids[:, ::5] = rng.choice(vocabulary.special or (vocabulary.eos,), ids[:, ::5].shape)
        return ids

    real = np.ones(shape, bool)
    real[-1, length - length // 8 :] = False
    segments = np.zeros(shape, np.int32)
    segments[:, length // 2 :] = 1
    ids = np.where(real, draw_ids(), np.int32(vocabulary.pad))
    decoder_ids = draw_ids() if isinstance(objective, EncoderDecoder) else None
    return Inputs(ids, real, segments, decoder_ids)


def sample_positions(length: int) -> np.ndarray:
    """Return evenly spaced positions that include the first and the last."""
    return np.linspace(0, length - 1, min(length, MAX_COMPARED_POSITIONS)).round().astype(np.int32)


def select_outputs(logits: Array, states: Array, real: Any) -> Outputs:
    """Return the states, and the logits at a sample of positions, with zeros at padding."""
    positions = sample_positions(real.shape[1])
    logits = logits[:, positions].reshape(len(real), len(positions), math.prod(logits.shape[2:]))
    return {
        "states": jnp.where(real[..., None], states, 0),
        "logits": jnp.where(real[:, positions, None], logits, 0),
    }


def find_mismatches(
    actual: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float
) -> dict[str, float]:
    """Return the greatest difference of each of `actual`'s outputs that is not as `expected`.

    `tolerance` is relative to the greatest finite magnitude in the expected output.
    """
    mismatches = {}
    for name, values in actual.items():
        reference = np.asarray(expected[name])
        if values.shape != reference.shape:
            mismatches[name] = math.inf
            continue
        magnitude = np.abs(reference).max(initial=0, where=np.isfinite(reference))
        close = np.isclose(values, reference, rtol=0, atol=tolerance * magnitude)
        if not close.all():
            mismatches[name] = float(np.abs(np.asarray(values)[~close] - reference[~close]).max())
    return mismatches


def move_to_device(weights: dict[str, Any]) -> Weights:
    """Convert `weights` in place, one at a time. A jitted call would copy them all at once."""
    for name in weights:
        weights[name] = jax.block_until_ready(jax.device_put(weights[name]))
    return weights


def is_built_in(objective: Objective) -> bool:
    return type(objective).__module__.startswith("pretrax.")


def create_stock_objective(objective: Objective, model: ModelSettings) -> Objective:
    """Return a built-in objective on `model`, with the heads that `objective`'s task implies."""
    arguments = (model, objective.vocabulary, objective.length)
    if isinstance(objective, TaskObjective) and objective.task in TASKS:
        settings = objective.settings.replace(lm_weight=0.0)
        if objective.task == "classification" and not settings.labels:
            return Regression(settings, *arguments)
        return TASKS[objective.task](settings, *arguments)
    if isinstance(objective, EncoderDecoder):
        return SequenceToSequence(SequenceSettings(), *arguments)
    if objective.causal:
        return CausalLM(CausalSettings(), *arguments)
    if objective.task == "detection":
        # A generator of the backbone's size is valid for any backbone. It is never computed.
        return ReplacedTokenDetection(DetectionSettings(generator_size=1.0), *arguments)
    if objective.task == "masked_pairs":
        return MaskedLM(MaskedSettings(sentence_task="nsp"), *arguments)
    return MaskedLM(MaskedSettings(), *arguments)


class Model:
    """An objective and the structure of its network, without weights. It computes in float32."""

    def __init__(self, objective: Objective, outline: Network) -> None:
        self.objective = objective
        self.shapes = {name: weight.shape for name, weight in weights_of(outline).items()}
        self._graph, state = nnx.split(outline)
        self._structure = jax.tree.structure(state)

    @classmethod
    def from_objective(cls, objective: Objective) -> Self:
        settings = objective.model.replace(precision="float32", attention="xla")
        blueprint = Blueprint(replace(objective, model=settings))
        return cls(blueprint.objective, blueprint.bind(blueprint.abstract()))

    def find_generator(self) -> Model | None:
        """Return the model of the objective's generator, if it has one."""
        objectives: list[Objective] = []

        def build_generator(weights: Weights) -> Network | None:
            generator = self.objective.generator(self.bind(weights))
            if generator is None:
                return None
            objectives.append(generator[0])
            return generator[1]

        outline = jax.eval_shape(build_generator, self.create_abstract_weights())
        if outline is None:
            return None
        return Model(objectives[0], outline)

    def create_abstract_weights(self) -> dict[str, Any]:
        return {name: jax.ShapeDtypeStruct(size, "float32") for name, size in self.shapes.items()}

    def bind(self, weights: Weights) -> Network:
        """Return the network. A weight that is absent, or has another shape, is zero."""
        leaves = []
        for name, shape in self.shapes.items():
            is_given = name in weights and weights[name].shape == shape
            leaves.append(weights[name] if is_given else jnp.zeros(shape))
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, leaves))

    def get_downstream_weights(self, weights: Weights) -> Weights:
        """Return the weights as they are used after pretraining, without helper networks."""
        return weights_of(self.objective.downstream(self.bind(weights)))

    @cached_property
    def has_main_head(self) -> bool:
        """Whether `Objective.logits` works. A user's objective can train without it."""
        if is_built_in(self.objective):
            return True
        states = jax.ShapeDtypeStruct(
            (1, self.objective.length, self.objective.states[1]), "float32"
        )
        try:
            jax.eval_shape(
                lambda weights, x: self.objective.logits(self.bind(weights), x),
                self.create_abstract_weights(),
                states,
            )
        except KeyError, AttributeError, TypeError:
            return False
        return True

    def compute_logits_and_states(self, weights: Weights, *inputs: Any) -> tuple[Array, Array]:
        """Compute what `pretrax.load` does. Without a main head, the logits have no classes."""
        network = self.bind(weights)
        # The default precision of a float32 product is TF32 on a GPU, and bfloat16 on a TPU.
        with jax.default_matmul_precision("highest"):
            if self.has_main_head:
                return logits_and_states(self.objective, network, *inputs)
            ids, real, segments = inputs[:3]
            places = Places.in_order(ids.shape[1], real, segments)
            states = self.objective.encode(network, ids, places).states
        return states[..., :0], states

    def compute_outputs(self, weights: Weights, inputs: Inputs) -> Outputs:
        logits, states = self.compute_logits_and_states(weights, *inputs)
        outputs = select_outputs(logits, states, inputs.real)
        if self.objective.own_backbone:
            return outputs
        network = self.objective.downstream(self.bind(weights))
        with jax.default_matmul_precision("highest"):
            if self.objective.model.pooler:
                outputs["pooled"] = network.backbone.pool(states)
            if self.objective.task == "masked_pairs" and "sentence" in network.heads:
                outputs["sentence"] = network.heads["sentence"](network.backbone.pool(states))
        return outputs


def run_forward(function: Callable[[Weights, Inputs], Outputs], *arguments: Any) -> Arrays:
    """Compile `function`, call it, and return its outputs on the host."""
    return jax.device_get(jax.jit(function)(*arguments))
