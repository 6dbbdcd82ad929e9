"""Transformer-XL: causal language modelling with segment recurrence (Dai et al., 2019)."""

from pydantic import NonNegativeInt, PositiveInt

from pretrax.data.layouts import Layout, Stream
from pretrax.errors import PretraxError
from pretrax.models import Context, Memory, Places, Visibility
from pretrax.objectives.base import Network, Outcome
from pretrax.objectives.clm import CausalLM, CausalSettings, Shifted


class MemorySettings(CausalSettings):
    memory: NonNegativeInt | None = None
    """Earlier tokens that each layer remembers in training. None: `data.length`."""
    eval_memory: NonNegativeInt | None = None
    """The same for validation, where it may be longer. None: as in training."""
    eval_same_length: bool = False
    """In validation, let every token see the same number of tokens: as many as the memory holds."""
    eval_max_distance: PositiveInt | None = None
    """In validation, `relative` positions treat greater distances as this one."""


class MemoryLM(CausalLM):
    settings: MemorySettings

    def check(self) -> None:
        self.require_relative_positions("memory_lm")
        if self.settings.eval_max_distance and self.model.positions != "relative":
            raise PretraxError(
                "objective.eval_max_distance applies to model.positions=relative only. "
                "Set it to None."
            )
        if self.settings.eval_same_length and not self.memory_size(training=False):
            raise PretraxError(
                "objective.eval_same_length with no memory would leave nothing to see. "
                "Set it to False, or raise objective.eval_memory."
            )

    def layout(self) -> Layout:
        return Stream(self.vocabulary, self.length + 1, overlap=1)

    @property
    def reach(self) -> int:
        return self.length + self.memory_size(training=True)

    def memory_size(self, training: bool) -> int:
        sizes = (None if training else self.settings.eval_memory, self.settings.memory, self.length)
        return next(size for size in sizes if size is not None)

    def initial_carry(self, rows: int, training: bool) -> Memory:
        return Memory.empty(self.model, rows, self.memory_size(training))

    def loss(  # type: ignore[override]
        self, network: Network, batch: Shifted, carry: Memory, context: Context
    ) -> Outcome:
        settings, evaluating = self.settings, not context.training
        memory = carry.cleared(~batch.continues)
        places = Places.in_order(batch.inputs.shape[1])._replace(documents=batch.documents)
        visibility = Visibility(
            queries=places,
            keys=memory.places().then(places),
            causal=True,
            window=self.memory_size(False) if evaluating and settings.eval_same_length else None,
            max_distance=settings.eval_max_distance if evaluating else None,
            consecutive_keys=True,
        )
        encoded = network.backbone(batch.inputs, visibility, context, memory)
        sums, accuracy = network.token_loss(encoded.states, batch.targets)
        carry = memory.extended(encoded, batch.documents)
        return Outcome({"tokens": sums}, {"accuracy": accuracy}, carry)
