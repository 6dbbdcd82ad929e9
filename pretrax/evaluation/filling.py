"""Guessing the token behind each [MASK] of a text."""

import re
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from tokenizers import AddedToken, Tokenizer

from pretrax.data.examples import ExampleRows
from pretrax.data.framing import Frame
from pretrax.errors import PretraxError
from pretrax.evaluation.reader import Reader
from pretrax.objectives import Network, Objective, Targets
from pretrax.objectives.tasks.base import places_of


def _probabilities(
    objective: Objective, network: Network, rows: ExampleRows, targets: Targets
) -> Array:
    return jax.nn.softmax(objective.target_logits(network, rows.tokens, places_of(rows), targets))


def _encode_masked_text(frame: Frame, text: str, mask: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids of `text`, and the indices of its masks.

    A mask is written [MASK] or as the tokenizer's own mask token, in any case.
    """
    tokenizer = frame.tokenizer
    if mask is None or tokenizer.encode_special_tokens:
        tokenizer = Tokenizer.from_str(tokenizer.to_str())  # keeps special tokens whole
    token = "[MASK]" if mask is None else str(tokenizer.id_to_token(mask))
    if mask is None:
        # A word's token includes its space, so the mask must consume the space before it.
        tokenizer.add_special_tokens([AddedToken(token, lstrip=True, normalized=False)])
        mask = tokenizer.token_to_id(token)
    text = re.sub(rf"(?i)\[MASK\]|{re.escape(token)}", lambda _: token, text)
    ids = np.array(Frame(tokenizer).ids([text])[0], int)
    return ids, np.flatnonzero(ids == mask)


def fill_masks(reader: Reader, frame: Frame, text: str, top_k: int) -> list[list[dict[str, Any]]]:
    objective, tokenizer = reader.objective, frame.tokenizer
    ids, mask_indices = _encode_masked_text(frame, text, objective.vocabulary.mask)
    if not len(mask_indices) or top_k < 1:
        raise PretraxError("Give a text with [MASK] in it, and a top-k of 1 or more.")

    ids[mask_indices] = objective.vocabulary.ordinary()[0]  # the objective hides it, in its own way
    example, start = frame.around(ids.tolist())
    if len(example.tokens) > objective.reach:
        raise PretraxError(
            f"The text has {len(example.tokens)} tokens, and this model reads {objective.reach}. "
            "Shorten it."
        )
    [rows] = reader.in_order(_probabilities, [example.marked(start + mask_indices)])

    def guess(index: int, shares: np.ndarray) -> dict[str, Any]:
        token = tokenizer.decode([index], skip_special_tokens=False)
        return {"token": token, "id": index, "probability": shares[index].item()}

    return [[guess(index, row) for index in np.argsort(-row)[:top_k].tolist()] for row in rows]
