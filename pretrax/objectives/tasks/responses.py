"""Prompts and responses, or chats: next-token prediction with the loss on the responses only."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from jaxtyping import Array

from pretrax.data.chat import has_chat_template, render_chat
from pretrax.data.examples import Example, ExampleRows
from pretrax.data.framing import Frame, count_common_prefix
from pretrax.data.generation_config import get_stop_ids
from pretrax.data.tasks.items import Item
from pretrax.errors import PretraxError
from pretrax.models import Context
from pretrax.objectives import tallies
from pretrax.objectives.base import Network, Objective, Task
from pretrax.objectives.tallies import Tally
from pretrax.objectives.tasks.base import Encoding, TaskObjective, next_token_losses


class Conversation(NamedTuple):
    ids: list[int]
    responses: list[slice]
    """Where each response is in `ids`, with the token that ends it."""


def _uses_chat_template(item: Item, frame: Frame) -> bool:
    return bool(item.messages) and has_chat_template(frame.tokenizer)


class Responses(TaskObjective):
    """Messages are rendered with the tokenizer's chat template, if it has one.

    Otherwise each response is learned with a space before it and an EOS after it.
    """

    @property
    def task(self) -> Task:
        return "causal"

    def check(self) -> None:
        if not self.causal:
            raise PretraxError(
                "Responses are written from left to right. Fine-tune a causal run, such as one "
                "of clm or memory_lm."
            )
        super().check()

    def heads(self, rngs: nnx.Rngs) -> dict[str, nnx.Module | nnx.Param]:
        return Objective.heads(self, rngs)

    def downstream(self, network: Network) -> Network:
        return network

    def logits(self, network: Network, states: Array, context: Context | None = None) -> Array:
        return network.token_logits(states)

    def encode_prompt(self, item: Item, frame: Frame) -> list[int]:
        """Return the ids, with their markers, after which the response to `item` is generated."""
        if _uses_chat_template(item, frame):
            return frame.ids([render_chat(frame.tokenizer, item.messages, True)])[0]
        history = self._encode_turns(item.texts[:-1], frame).ids
        return frame.opening + history + frame.ids(item.texts[-1:])[0]

    def _encode_turns(self, turns: Sequence[str], frame: Frame) -> Conversation:
        """Encode `turns`, which alternate between a prompt and its response."""
        ids: list[int] = []
        responses = []
        for prompt, response in zip(turns[::2], turns[1::2], strict=True):
            [exchange], start = frame.encode_continuations(prompt, [f" {response}"])
            responses.append(slice(len(ids) + start, len(ids) + len(exchange) + 1))
            ids += [*exchange, self.vocabulary.eos]
        return Conversation(ids, responses)

    def _encode_messages(self, item: Item, frame: Frame) -> Conversation:
        """Encode the messages of `item` and its target, up to the stop token after the target."""
        messages = [*item.messages, ("assistant", item.target)]
        tokenizer = frame.tokenizer
        stop_ids = get_stop_ids(tokenizer, self.vocabulary.eos)
        [ids] = frame.ids([render_chat(tokenizer, messages)])
        responses = []
        for index, (role, content) in enumerate(messages):
            if role != "assistant" or index == 0:
                continue
            prompt = render_chat(tokenizer, messages[:index], add_generation_prompt=True)
            answered = render_chat(tokenizer, messages[: index + 1])
            prompt_ids, answered_ids = frame.ids([prompt, answered])
            start = count_common_prefix(prompt_ids, ids)
            end = count_common_prefix(answered_ids, ids)
            stops = [i + 1 for i in range(start, len(ids)) if ids[i] in stop_ids]
            if any(stop <= end for stop in stops):
                # What a template writes after the stop token, such as a newline, is not generated.
                end = max(stop for stop in stops if stop <= end)
            elif end < len(answered_ids) and stops:  # Qwen3's drops earlier turns' reasoning
                end = stops[0]
                rendered = tokenizer.decode(ids[start:end]).strip()
                if not (rendered and content.strip().endswith(rendered)):
                    raise PretraxError(
                        f"In {item.where}, the chat template renders message {index + 1} "
                        "differently once others follow it, so its tokens cannot be located. "
                        "Use rows with one response, or another template."
                    )
            responses.append(slice(start, end))
        if not responses or not all(0 < each.start < each.stop for each in responses):
            raise PretraxError(
                f"{item.where} has no prompt before its response, or the chat template omits one "
                "of them. Start the row with a user's message."
            )
        ids = ids[: responses[-1].stop]
        if ids[-1] not in stop_ids:
            ids.append(stop_ids[0])
            responses[-1] = slice(responses[-1].start, len(ids))
        return Conversation(ids, responses)

    def encode_items(self, items: Sequence[Item], frame: Frame) -> list[Encoding]:
        """A text that is too long loses its start, but keeps half a row of what leads to its last
        response. Then it loses its end."""
        return [self._encode_item(item, frame) for item in items]

    def _encode_item(self, item: Item, frame: Frame) -> Encoding:
        if _uses_chat_template(item, frame):
            opening = []
            ids, responses = self._encode_messages(item, frame)
        else:
            opening = frame.opening
            ids, responses = self._encode_turns([*item.texts, item.target], frame)
        learned = np.zeros(len(ids), bool)
        for response in responses:
            learned[response] = True
        room = self.length - len(opening)
        begin = max(0, min(len(ids) - room, responses[-1].start - room // 2))
        marks = len(opening) + np.flatnonzero(learned[begin : begin + room])
        example = Example.of(opening + ids[begin : begin + room])
        return Encoding([example.marked(marks[marks > 0])], len(ids) > room)

    def outputs(
        self, network: Network, states: Array, rows: ExampleRows, context: Context
    ) -> Array:
        return next_token_losses(network, states, rows)[..., None]

    def losses(self, outputs: Array, rows: ExampleRows) -> Array:
        return outputs[..., 0]

    def predict(self, item: Item, encoding: Encoding, outputs: list[np.ndarray]) -> dict[str, Any]:
        """For grading. A new response is generated instead."""
        return {"nats": float(outputs[0].sum(dtype=np.float64)), "tokens": len(outputs[0])}

    def grade(self, items: Sequence[Item], predictions: Sequence[dict[str, Any]]) -> list[Tally]:
        sums = np.array([(p["nats"], p["tokens"]) for p in predictions])
        return [tallies.perplexity("perplexity", sums, self.vocabulary.size)]
