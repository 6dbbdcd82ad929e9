"""What an objective is. The trainer knows nothing else of any objective."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, final

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from pretrax.data.framing import Framing
from pretrax.data.layouts import Layout, Row
from pretrax.data.vocabulary import Vocabulary
from pretrax.errors import PretraxError
from pretrax.models import Backbone, Context, Encoded, ModelSettings, Places, TokenHead, Visibility
from pretrax.objectives.metrics import Mean, Metric
from pretrax.objectives.targets import Graded, Targets, graded, map_over_targets, summed
from pretrax.objectives.turns import Turns
from pretrax.settings import Settings

Counts = dict[str, Array]
"""For each loss term, how many targets a row has."""
Task = Literal[
    "causal",
    "masked",
    "masked_pairs",
    "permutation",
    "detection",
    "text_to_text",
    "classification",
    "choice",
    "tagging",
    "spans",
]
Scoring = Literal["likelihood", "pseudo_likelihood", "plausibility"]
"""Each token given those before it; given all others, while it is hidden; or judged in sight."""


class Network(nnx.Module):
    """All that is trained: the backbone, and an objective's heads and helper networks."""

    def __init__(self, backbone: Backbone, heads: Mapping[str, nnx.Module | nnx.Param]) -> None:
        self.backbone = backbone
        self.heads: Any = nnx.Dict(heads)

    def token_logits(self, states: Float[Array, "... width"]) -> Float[Array, "... vocabulary"]:
        return self.heads["tokens"](states, self.backbone.embeddings)

    def token_grades(
        self,
        states: Float[Array, "rows slots width"],
        ids: Int[Array, "rows slots"],
        smoothing: float = 0.0,
    ) -> Graded:
        embeddings = self.backbone.embeddings
        return map_over_targets(
            lambda part, _: graded(self.token_logits(part[0]), part[1], smoothing),
            (states, ids),
            embeddings.settings,
            embeddings.tokens.shape[0],
        )

    def token_loss(
        self, states: Float[Array, "rows slots width"], targets: Targets, smoothing: float = 0.0
    ) -> tuple[Float[Array, " rows"], Mean]:
        """Each row's sum of cross-entropies, and the accuracy, from the states at the targets."""
        return summed(self.token_grades(states, targets.ids, smoothing), targets.weights)


class Outcome(NamedTuple):
    sums: Mapping[str, Float[Array, " rows"]]
    """For each loss term, each row's sum over its targets. Never a mean: the step divides once."""
    metrics: Mapping[str, Metric] = {}
    carry: Any = None


class View(NamedTuple):
    """One example, as `pretrax show` prints it."""

    inputs: Int[Array, " n"]
    targets: Targets | None = None
    order: Int[Array, " n"] | None = None
    """Targets are predicted in the order of these values, if in any."""


@dataclass(frozen=True)
class Objective(ABC):
    """A subclass annotates `settings` with its own class, whose fields become `objective.*`."""

    settings: Settings
    model: ModelSettings
    vocabulary: Vocabulary
    length: int

    causal: ClassVar[bool] = False
    """Whether `logits` looks only to the left, and predicts the next token."""
    needs_mask_token: ClassVar[bool] = False
    """If so, a tokenizer that has no mask token is given one."""
    needs_sentinels: ClassVar[bool] = False
    """The same for span corruption's."""
    reads_pairs: ClassVar[bool] = False
    """If so, its text is parallel: documents are a source, its target, and so on."""
    reads_prompt_whole: ClassVar[bool] = False
    """Whether, though `causal`, it reads a prompt in both directions before it continues it."""
    own_backbone: ClassVar[bool] = False
    """Whether `backbone` is no Transformer. Then it is used frozen, and no stock class holds it."""
    budget_apart: ClassVar[bool] = False
    """Whether it keeps its own budget in a sweep, as a baseline for the arms of any budget."""
    mixes_layers: ClassVar[bool] = False
    """Whether a probe learns a mix of its layers."""
    any_order: ClassVar[bool] = False
    """Whether it predicts hidden tokens at every rate, and so has a bound and a sampler."""

    @property
    def parts(self) -> Mapping[str, Objective]:
        """The objectives whose steps train it, by the label that their figures are logged under."""
        return {"": self}

    @property
    def turns(self) -> Turns:
        return Turns()

    @property
    def main(self) -> Objective:
        """The part that stands for the run after training."""
        return self

    @property
    def framing(self) -> Framing | None:
        """The markers that go round a text after training."""
        return self.layout().cls_place

    @property
    def task(self) -> Task | None:
        """Which of the usual heads it has, for export. With None, its heads go beside the trunk."""
        return None

    def check(self) -> None:  # noqa: B027
        """Raises PretraxError if this backbone or length cannot express the objective."""

    @abstractmethod
    def layout(self) -> Layout:
        """How text is cut into the rows that `prepare` reads."""

    def blank(self) -> Any:
        """A row of nothing but padding, for tracing."""
        return self.layout().blank()

    def backbone(self, rngs: nnx.Rngs) -> Backbone:
        return Backbone(self.model, self.vocabulary.size, rngs)

    @property
    def states(self) -> tuple[int, int]:
        """The backbone's layers above its embeddings, and the width of its states."""
        return self.model.layers, self.model.width

    @property
    def sparse(self) -> bool:
        """Whether a text's vector has a feature for each token, and so is no mean of states."""
        return False

    def heads(self, rngs: nnx.Rngs) -> dict[str, nnx.Module | nnx.Param]:
        return {"tokens": TokenHead(self.model, self.vocabulary.size, rngs)}

    def initial_carry(self, rows: int, training: bool) -> Any:
        """State that `loss` hands from one step to the next. Each array's first axis is rows."""
        return None

    @abstractmethod
    def prepare(self, row: Row, key: Array) -> tuple[Any, Counts]:
        """Turns one row into an example of static shape. Runs under jit and vmap."""

    @abstractmethod
    def loss(self, network: Network, batch: Any, carry: Any, context: Context) -> Outcome:
        """Scores some examples. No row's result may depend on the rows beside it."""

    def term_weights(self) -> dict[str, float]:
        """Multipliers of the loss terms. A term that is not named has 1."""
        return {}

    def downstream(self, network: Network) -> Network:
        """The network as it is used after pretraining, without its helpers."""
        return network

    def generator(self, network: Network) -> tuple[Objective, Network] | None:
        """A helper network that is a model in its own right, with the objective that it serves."""
        return None

    @final
    def encode(self, network: Network, ids: Int[Array, "rows n"], places: Places) -> Encoded:
        """The states of uncorrupted text, as every later use sees them.

        Each document of `places` is one run of columns, with its positions in order.
        """
        visibility = Visibility.among(places, self.causal, packed=True)
        return self.downstream(network).backbone(ids, visibility, Context.inference())

    def logits(
        self, network: Network, states: Float[Array, "... width"]
    ) -> Float[Array, "... classes"]:
        """What the main head makes of final states."""
        return network.token_logits(states)

    @property
    def reach(self) -> int:
        """How many tokens it has learned to read at once."""
        return self.length

    def scoring(self, network: Network) -> Scoring | None:
        """What `token_scores` gives. None if it cannot score text."""
        if "tokens" not in network.heads:
            return None
        if self.causal:
            return "likelihood"
        return "pseudo_likelihood" if self.needs_mask_token else "plausibility"

    def target_logits(
        self, network: Network, ids: Int[Array, "rows n"], places: Places, targets: Targets
    ) -> Float[Array, "rows slots vocabulary"]:
        """Its guess at each target, made as `scoring` says. Rows may hold several texts."""
        if self.causal:
            targets = targets._replace(columns=jnp.maximum(targets.columns - 1, 0))
        elif self.needs_mask_token:
            ids = jnp.where(targets.chosen(ids.shape[1]), self.vocabulary.mask or 0, ids)
            if not self.own_backbone:
                backbone = self.downstream(network).backbone
                visibility = Visibility.among(places, packed=True)
                encoded = backbone(ids, visibility, Context.inference(), at=targets.columns)
                return network.token_logits(encoded.states)
        return network.token_logits(targets.pick(self.encode(network, ids, places).states))

    def token_scores(
        self, network: Network, ids: Int[Array, "rows n"], places: Places, targets: Targets
    ) -> Float[Array, "rows slots"]:
        """A log-probability for each target. A text's score is their sum."""
        logits = self.target_logits(network, ids, places, targets)
        picked = jnp.take_along_axis(logits, targets.ids[..., None], axis=-1)[..., 0]
        return picked - jax.nn.logsumexp(logits, axis=-1)

    def view(self, row: Row, example: Any) -> View:
        """By default, the example's `inputs` and `targets`, if it has fields of those names."""
        targets = getattr(example, "targets", None)
        inputs = getattr(example, "inputs", row.tokens)
        return View(inputs, targets if isinstance(targets, Targets) else None)

    def eligible(self, row: Row) -> Bool[Array, " n"]:
        """The tokens that may be hidden and predicted: neither padding nor special."""
        return (row.documents != 0) & ~jnp.isin(row.tokens, jnp.array(self.vocabulary.special))

    def require_relative_positions(self, feature: str) -> None:
        if self.model.positions == "learned":
            raise PretraxError(
                f"{feature} cannot use model.positions=learned: remembered tokens would share "
                "their positions with new ones. Set model.positions to rotary or relative."
            )
