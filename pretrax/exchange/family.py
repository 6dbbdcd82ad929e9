"""What it takes to describe a family of Transformers classes, for export and import alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pretrax.errors import PretraxError
from pretrax.exchange.options import Option, Values
from pretrax.exchange.rewrites import Rewrite
from pretrax.exchange.tensors import Tensor
from pretrax.models import ModelSettings
from pretrax.objectives.base import Task

CLASSIC_TRUNK = {
    "norm": "layer",
    "norm_weights": "scale_and_bias",
    "norm_position": "post",
    "embedding_norm": False,
    "attention_bias": True,
    "feed_forward_bias": True,
    "qk_norm": False,
    "positions": "learned",
}


@dataclass(frozen=True)
class Head:
    name: str
    tensors: tuple[Tensor, ...]
    settings: Values = field(default_factory=dict)
    """What the class has built in."""
    options: tuple[Option, ...] = ()
    copies: Mapping[str, str] = field(default_factory=dict)
    """Tensors that a checkpoint may hold a second time, and their first names."""
    form: str | None = None
    """For a task, the `objective.head` that the class has."""
    framing: str | None = None
    """For a task, the `objective.framing` that it takes its summary by, if it takes one."""
    prefix: str | None = None
    """Where it keeps the trunk, if not where its family does."""

    @property
    def bias_copies(self) -> dict[str, str]:
        return {copy: first for copy, first in self.copies.items() if copy.endswith(".bias")}


@dataclass(frozen=True)
class Family:
    model_type: str
    trunk: str | None
    """The class without a head, if a model can be used so."""
    prefix: str
    """Where a class with a head keeps that trunk."""
    settings: Values
    """What the trunk has built in. A setting that is not here, nor in an option, is off."""
    options: tuple[Option, ...]
    tensors: tuple[Tensor, ...]
    heads: Mapping[Task, Head]
    directions: Mapping[bool, Values]
    """The config entries for causal (True) and bidirectional (False) attention, if it has them."""
    rewrites: tuple[Rewrite, ...] = ()
    trunk_has_pooler: bool = False
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The `attribute_map` of its config class: other names for the keys that the options read."""
    harmless_keys: tuple[str, ...] = ()
    """Its own config keys that change no output of the classes in `heads`."""

    def write(self, model: ModelSettings, head: Head | None) -> Values:
        options = (*self.options, *(head.options if head else ()))
        return {key: value for option in options for key, value in option.write(model).items()}

    def read(self, config: Values, head: Head | None) -> ModelSettings:
        """The settings that compute exactly what the class does under this config."""
        settings = self.settings | (head.settings if head else {})
        for option in (*self.options, *(head.options if head else ())):
            for name, value in option.read(config).items():
                if settings.setdefault(name, value) != value:
                    raise PretraxError(
                        f"It needs model.{name} to be both {settings[name]} and {value}."
                    )
        return ModelSettings.parse("model", settings)

    def table(self, head: Head | None) -> tuple[Tensor, ...]:
        if head is None:
            return self.tensors
        prefix, taken = head.prefix or self.prefix, {tensor.ours for tensor in head.tensors}
        trunk = (tensor for tensor in self.tensors if tensor.ours not in taken)
        inside = (
            replace(tensor, theirs=f"{prefix}.{tensor.theirs}".lstrip(".")) for tensor in trunk
        )
        return (*inside, *head.tensors)
