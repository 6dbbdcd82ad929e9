import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import pretrax
from pretrax.evaluation import decoding
from pretrax.evaluation.sampling import Sampling
from pretrax.models import Context, Places, Visibility

pytestmark = pytest.mark.integration

SAMPLING = Sampling.of(0.5, None, None, 0)  # greedy text from random weights only repeats itself


def uncached(model, index, prompt, tokens):
    reach, ids = model.objective.reach, list(prompt)
    start = max(0, len(ids) - reach)
    for place in range(tokens):
        start = len(ids) - reach // 2 if len(ids) - start > reach else start
        row = np.array([ids[start:] + [0] * (reach - len(ids) + start)])
        logits = model.logits(row)[:, len(ids) - start - 1]
        ids.append(SAMPLING.pick(logits, np.int32([index]), np.int32([place])).item())
    return ids[len(prompt) :]


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("speedrun", {}),
        ("gpt1", {}),  # learned positions, post-norm
        ("gpt3", {"model__scan_layers": True}),  # windows
        ("llama", {"model__key_value_heads": 1}),  # rotary
        ("transformer_xl", {"objective__memory": 0}),  # relative
    ],
)
def test_cached_decoding_is_uncached_decoding_past_the_models_length(run_of, preset, settings):
    model, rng = pretrax.load(run_of(preset, **settings)), np.random.default_rng(0)
    prompts = [rng.integers(6, 60, size).tolist() for size in (1, 7, 16, 20)]
    never = np.zeros(model.objective.vocabulary.size, bool)
    cached = model.decoder.continuations(prompts, 20, SAMPLING, never)
    assert cached == [uncached(model, i, prompt, 20) for i, prompt in enumerate(prompts)]
    assert len({token for row in cached for token in row}) > 3


def test_a_prefix_model_reads_its_prompt_as_it_was_trained_to(run_of):
    model, prompt = (
        pretrax.load(run_of("speedrun", objective__name="prefix_lm")),
        [9, 30, 12, 41, 7],
    )
    never = np.zeros(model.objective.vocabulary.size, bool)
    [written] = model.decoder.continuations([prompt], 8, SAMPLING, never)
    network, ids = model.blueprint.bind(model.weights), np.array([prompt + written[:-1]])
    places = Places.in_order(12)._replace(ranks=np.maximum(np.arange(12), 4)[None])
    states = network.backbone(ids, Visibility.among(places), Context.inference()).states[0, 4:]
    assert (
        written
        == SAMPLING.pick(network.token_logits(states), np.zeros(8, int), np.arange(8)).tolist()
    )


def test_lengths_seeds_and_temperatures_share_a_few_compiles(run_of):
    model = pretrax.load(run_of(data__length=128))
    before = decoding._decode._cache_size()
    for words in range(1, 9):
        model.generate(["cat " * words, "a"], tokens=words, temperature=words / 4, seed=words)
    assert decoding._decode._cache_size() - before <= 2


def test_a_sample_depends_on_its_seed_and_not_its_neighbours_and_ends_at_a_stop(run_of):
    model = pretrax.load(run_of(data__length=128))
    first, twin = model.generate(["The cat", "The cat"], tokens=16)
    assert first.startswith("The cat") and first != twin
    assert model.generate(["The cat", "A sailor painted"], tokens=16)[0] == first
    assert model.generate(["The cat", ""], tokens=16, seed=1)[0] != first
    new = first.removeprefix("The cat")
    for stop in (new[6], new[4:12]):
        stopped = model.generate(["The cat", ""], tokens=16, stop=stop)[0]
        assert stopped == "The cat" + new[: new.index(stop)]


@given(st.integers(0, 10**6), st.integers(1, 60), st.floats(0.01, 0.99))
def test_top_k_and_top_p_keep_what_sorting_would(seed, k, p):
    logits = np.random.default_rng(seed).normal(0, 3, 50).astype(np.float32)
    best = np.argsort(-logits)[:k]
    expected = best[: np.searchsorted(softmax(logits[best] / 0.7).cumsum(), p) + 1]
    kept = np.isfinite(Sampling.of(0.7, k, p, 0).filtered(jnp.array([logits]))[0])
    assert set(np.flatnonzero(kept)) == set(expected)


def test_samples_follow_the_tempered_distribution():
    logits, rows = np.float32([0, 1, 2, 3]), np.arange(20_000)
    picked = Sampling.of(2, 3, None, 0).pick(
        jnp.tile(logits, (len(rows), 1)), rows % 100, rows // 100
    )
    np.testing.assert_allclose(
        np.bincount(picked) / len(rows), [0, *softmax(logits[1:] / 2)], atol=0.01
    )
