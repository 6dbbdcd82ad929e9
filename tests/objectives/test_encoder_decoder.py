import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import EOS, PAD, build, outcome_of, prepare, row_of, slow, small_config, stack

from pretrax import PretraxError
from pretrax.data.vocabulary import Vocabulary
from pretrax.objectives.targets import cross_entropy

SENTINELS = tuple(range(999, 899, -1))


def pairs_row(*pairs, room=8):
    """Each pair is a source and a target."""
    tokens, documents = np.zeros((2, 2, room), int)
    for side in (0, 1):
        ids = [(token, number) for number, pair in enumerate(pairs, 1) for token in pair[side]]
        tokens[side, : len(ids)], documents[side, : len(ids)] = zip(*ids, strict=True)
    return row_of(tokens.ravel(), documents.ravel())


def test_the_decoder_reads_the_start_token_and_then_each_target_but_the_last():
    objective = build("transformer")[0].objective
    batch = prepare(objective, stack([pairs_row(([6, EOS], [7, 8, EOS]), ([9, EOS], [10, EOS]))]))
    assert batch.examples.inputs[0, :5].tolist() == [PAD, 7, 8, PAD, 10]
    assert batch.examples.targets.ids[0, :5].tolist() == [7, 8, EOS, 10, EOS]
    assert batch.examples.targets.weights[0].tolist() == [1] * 5 + [0] * 3
    assert batch.counts["tokens"].tolist() == [5]


@pytest.mark.parametrize("preset", ["transformer", "t5", "speedrun", slow("gpt2"), slow("xlnet")])
def test_targets_sum_to_one_and_packed_pairs_score_as_they_do_alone(preset):
    blueprint, weights = build(preset, vocabulary=3, objective__name="seq2seq")
    a, b = ([1, 2, 2], [2, 0]), ([0, 1], [1, 1, 2])
    rows = [pairs_row(([1, 2], target)) for target in itertools.product(range(3), repeat=3)]
    rows += [pairs_row(a, b), pairs_row(a), pairs_row(b), pairs_row(([2, 1], b[1]))]
    *every, packed, first, second, other = outcome_of(blueprint, weights, stack(rows)).sums[
        "tokens"
    ]
    assert np.exp(-np.array(every)).sum() == pytest.approx(1, abs=1e-5)
    assert packed == pytest.approx(first + second, abs=1e-5)
    assert abs(other - second) > 1e-4


def test_label_smoothing_gives_the_rest_to_the_other_tokens():
    logits, ids = np.random.default_rng(0).normal(0, 2, (5, 7)).astype("f"), np.arange(5)
    wanted = np.where(np.eye(7)[ids], 0.9, 0.1 / 6)

    def naive(logits):
        return -jnp.sum(wanted * jax.nn.log_softmax(logits), 1)

    def ours(logits):
        return cross_entropy(jnp.asarray(logits), ids, 0.1)[0]

    np.testing.assert_allclose(ours(logits), naive(logits), atol=1e-5)
    np.testing.assert_allclose(jax.jacrev(ours)(logits), jax.jacrev(naive)(logits), atol=1e-5)


def corrupting(**settings):
    config = small_config("t5", **settings)
    return config.build_objective(Vocabulary(1000, sentinels=SENTINELS))


def test_t5s_own_lengths():
    objective = corrupting(data__length=512)
    assert (objective.text_length, objective.target_length) == (568, 114)
    with pytest.raises(PretraxError, match="100 sentinels"):
        corrupting(data__length=2048)


@pytest.mark.parametrize("placement", ["anywhere", "paper"])
@pytest.mark.parametrize("rate", [0.15, 0.55])
def test_input_and_target_merge_into_the_text_at_every_length(rate, placement):
    objective = corrupting(data__length=64, objective__rate=rate, objective__placement=placement)
    most = objective.text_length
    lengths = np.repeat(np.arange(most + 1), 4)
    rows = stack([row_of(np.arange(6, 6 + most) * (np.arange(most) < n)) for n in lengths])
    examples = jax.device_get(prepare(objective, rows).examples)
    for index, length in enumerate(lengths):
        source = examples.source[index][examples.source_documents[index] > 0].tolist()
        target = examples.targets.ids[index][examples.targets.weights[index] > 0].tolist()
        assert source[-1:] == [EOS] * int(length > 0) and target[-1:] == [EOS] * int(length > 1)
        spans = {}
        for token in target[:-1]:
            span = spans.setdefault(token, []) if token in SENTINELS else span
            span += [token] * (token not in SENTINELS)
        merged = [each for token in source[:-1] for each in spans.get(token, [token])]
        assert merged == list(range(6, 6 + length))
        assert list(spans) == list(SENTINELS[: len(spans)]) and all(spans.values())
        if length > 1:
            noise = min(max(round(rate * length), 1), length - 1)
            assert sum(map(len, spans.values())) == noise
            assert len(spans) == min(max(round(noise / 3), 1), length - noise)
            assert placement != "paper" or (source[-2] in SENTINELS and source[0] == 6)


def test_every_position_is_sometimes_noise_and_sometimes_not():
    objective = corrupting(data__length=20, objective__placement="anywhere")
    keys = jax.random.split(jax.random.key(0), 1000)
    noise = jax.jit(jax.vmap(lambda key: objective.noise_mask(key, 20)))(keys)[:, :20].mean(0)
    assert 0.02 < noise.min() < noise.max() < 0.25
