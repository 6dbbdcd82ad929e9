"""Ways to choose which tokens of a row to predict. Each chooses among the eligible ones only."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int


def budget(rate: float, eligible: Bool[Array, " n"]) -> Int[Array, ""]:
    """How many tokens to choose: the rate's share, and at least one if any is eligible."""
    return jnp.array([slots(rate, n) for n in range(len(eligible) + 1)])[eligible.sum()]


def slots(rate: float, tokens: int) -> int:
    """The budget of a row with this many eligible tokens."""
    return min(tokens, max(1, round(rate * tokens)))


def choose_tokens(
    key: Array, eligible: Bool[Array, " n"], count: Array, preferred: Array | bool = False
) -> Bool[Array, " n"]:
    """Exactly `count` tokens, uniformly and without replacement; the `preferred` ones first."""
    priority = jnp.where(eligible, jax.random.uniform(key, eligible.shape) + 2 * preferred, -1)
    order = jnp.argsort(-priority)
    return jnp.zeros_like(eligible).at[order].set(jnp.arange(len(order)) < count)


def _span_lengths(noise: Float[Array, " n"], longest: int) -> Int[Array, " n"]:
    """Turns uniform noise into lengths with p(n) proportional to 1/n."""
    cumulative = np.cumsum(1 / np.arange(1, longest + 1))
    return 1 + jnp.sum(noise[:, None] >= cumulative[:-1] / cumulative[-1], axis=1)


def choose_words(
    key: Array,
    eligible: Bool[Array, " n"],
    word_starts: Bool[Array, " n"],
    count: Array,
    longest: int,
) -> Bool[Array, " n"]:
    """Runs of up to `longest` whole words, as in ALBERT; with 1, BERT's whole-word masking.

    Words are visited in random order. A run shrinks to fit `count`, and is skipped if it would
    overlap another. If not even one word fits, the shortest is chosen all the same.
    """
    length = len(eligible)
    columns = jnp.arange(length)
    starts = eligible & (word_starts | ~jnp.append(False, eligible[:-1]))
    word, stretch = jnp.cumsum(starts), jnp.cumsum(~eligible)
    borders = jnp.where(starts | ~eligible, columns, length)
    word_end = jax.lax.cummin(jnp.append(borders[1:], length), reverse=True)
    size = word_end - columns  # of a word, where one starts
    priority, noise = jax.random.uniform(key, (2, length))
    words = _span_lengths(noise, longest)

    def run_from(start: Array, most_words: Array | int) -> Bool[Array, " n"]:
        ahead = (columns >= start) & (word < word[start] + most_words)
        return eligible & ahead & (stretch == stretch[start])

    def candidates(state: tuple[Array, Array]) -> Bool[Array, " n"]:
        chosen, unvisited = state
        return unvisited & ~chosen & (size <= count - chosen.sum())

    def visit(state: tuple[Array, Array]) -> tuple[Array, Array]:
        chosen, unvisited = state
        start = jnp.argmax(jnp.where(candidates(state), priority, -1))
        run = run_from(start, words[start]) & (word_end - start <= count - chosen.sum())
        return chosen | (run & ~jnp.any(run & chosen)), unvisited & (columns != start)

    chosen, _ = jax.lax.while_loop(
        lambda state: candidates(state).any(), visit, (jnp.zeros_like(eligible), starts)
    )
    shortest = jnp.argmin(jnp.where(starts, size + priority / 2, jnp.inf))
    return jnp.where(chosen.any(), chosen, run_from(shortest, 1))


def choose_spans(
    key: Array, eligible: Bool[Array, " n"], count: Array, rate: float, longest: int
) -> Bool[Array, " n"]:
    """XLNet's targets: spans of n tokens, each somewhere in its own window of n / rate tokens.

    Random single tokens are then added or dropped to make exactly `count`.
    """
    span_key, fill_key = jax.random.split(key)
    length = len(eligible)
    noise, place = jax.random.uniform(span_key, (2, int(length * rate) + 2))
    sizes = _span_lengths(noise, longest)
    edges = jnp.round(jnp.append(0, jnp.cumsum(sizes)) / rate)
    starts = edges[:-1] + jnp.floor(place * (jnp.diff(edges) - sizes + 1))
    columns = jnp.arange(length)[:, None]
    in_span = jnp.any((columns >= starts) & (columns < starts + sizes), axis=1)
    return choose_tokens(fill_key, eligible, count, preferred=in_span)
