"""How weights are named and laid out in a Transformers checkpoint."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pretrax.errors import PretraxError

Arrays = dict[str, np.ndarray]
Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Tensor:
    """One of theirs, or with {} in its name one for each layer. Several of ours are joined.

    `by_head` splits the last axis into heads. `leading` axes of size 1 go in front.
    """

    ours: tuple[str, ...]
    theirs: str
    transposed: bool = False
    by_head: bool = False
    leading: int = 0
    first_layer: int = 0
    only_with: str | None = None
    """A weight of ours without which this name does not apply."""

    def names(self, shapes: Shapes) -> list[tuple[str, int | None]]:
        """Their names, each with its layer."""
        if "{}" not in self.theirs:
            return [(self.theirs, None)]
        layers = range(self.first_layer, shapes[self.ours[0]][0])
        return [(self.theirs.format(layer), layer) for layer in layers]

    def arrange(self, parts: list[np.ndarray], heads: int) -> np.ndarray:
        array = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
        array = array.T if self.transposed else array
        if self.by_head:
            array = array.reshape(len(array), heads, -1)
        return array[(None,) * self.leading]

    def split(self, array: np.ndarray, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
        """The inverse of `arrange`."""
        widths = [shape[-1] for shape in shapes]
        joined = (*shapes[0][:-1], sum(widths))
        array = array.reshape(joined[::-1]).T if self.transposed else array.reshape(joined)
        return np.split(array, np.cumsum(widths)[:-1], axis=-1)


def weight(ours: str, theirs: str, **layout: int) -> tuple[Tensor, ...]:
    return (Tensor((ours,), theirs, **layout),)  # type: ignore[arg-type]


def dense(
    ours: str | tuple[str, ...],
    theirs: str,
    kind: Literal["linear", "conv"] = "linear",
    only_with: str | None = None,
) -> tuple[Tensor, ...]:
    """PyTorch's Linear stores outputs by inputs. GPT's Conv1D stores them as we do."""
    layers = (ours,) if isinstance(ours, str) else ours
    return (
        Tensor(
            tuple(f"{name}.kernel" for name in layers),
            f"{theirs}.weight",
            kind == "linear",
            only_with=only_with,
        ),
        Tensor(tuple(f"{name}.bias" for name in layers), f"{theirs}.bias"),
    )


def norm(ours: str, theirs: str, first_layer: int = 0) -> tuple[Tensor, ...]:
    return (
        *weight(f"{ours}.scale", f"{theirs}.weight", first_layer=first_layer),
        *weight(f"{ours}.bias", f"{theirs}.bias", first_layer=first_layer),
    )


def applicable(table: Iterable[Tensor], shapes: Shapes) -> list[Tensor]:
    """A table lists every weight that a class may have. The settings say which it does have."""
    first: dict[tuple[str, ...], Tensor] = {}
    for tensor in table:
        if tensor.ours[0] in shapes and tensor.only_with in (None, *shapes):
            first.setdefault(tensor.ours, tensor)
    return list(first.values())


def take_theirs(
    table: list[Tensor], weights: Arrays, shapes: Shapes, heads: int
) -> Iterator[tuple[str, np.ndarray]]:
    """Removes each weight as it is converted, so that no more than one exists twice."""
    for tensor in table:
        parts = [weights.pop(name) for name in tensor.ours]
        for name, layer in tensor.names(shapes):
            own = parts if layer is None else [part[layer] for part in parts]
            yield name, np.ascontiguousarray(tensor.arrange(own, heads))


def take_ours(table: list[Tensor], tensors: Arrays, shapes: Shapes, heads: int) -> Arrays:
    """Removes from `tensors` those that it uses, so that no more than one weight exists twice."""
    weights: Arrays = {}
    for tensor in table:
        # What stays 1 is a norm's scale that is skipped.
        weights |= {name: np.ones(shapes[name], np.float32) for name in tensor.ours}
        for name, layer in tensor.names(shapes):
            slots = [weights[n] if layer is None else weights[n][layer] for n in tensor.ours]
            array, expected = tensors.pop(name), tensor.arrange(slots, heads).shape
            if array.shape != expected:
                raise PretraxError(
                    f"The tensor {name} has the shape {array.shape}, but config.json implies "
                    f"{expected}. Check that the two files belong together."
                )
            if array.dtype.kind in "iub":
                raise PretraxError(
                    f"The tensor {name} has the dtype {array.dtype}, as a quantized weight has. "
                    "Import the unquantized checkpoint."
                )
            for slot, part in zip(
                slots, tensor.split(array, [s.shape for s in slots]), strict=True
            ):
                slot[...] = part
    return weights
