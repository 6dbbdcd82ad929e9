"""What objectives need to know of a tokenizer."""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Int

SENTINELS = 100
"""Span corruption's tokens, from <extra_id_0> up."""


@dataclass(frozen=True)
class Vocabulary:
    """The number of ids, and which have a role. The defaults are a trained tokenizer's.

    Roles may share an id: a tokenizer with only an end-of-text token uses it for all but `mask`.
    """

    size: int
    pad: int = 0
    cls: int = 2
    sep: int = 3
    mask: int | None = 4
    eos: int = 5
    special: tuple[int, ...] = (0, 1, 2, 3, 4, 5)
    """Every control id and the unknown token. None is masked, or drawn as a replacement."""
    sentinels: tuple[int, ...] = ()
    bos: int | None = None
    """The id that a causal model reads before each document, if that is not `eos`."""
    spellings: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """Each id's token, once there is a tokenizer."""

    def ordinary(self) -> Int[np.ndarray, " ordinary"]:
        return np.setdiff1d(np.arange(self.size), self.special).astype(np.int32)
