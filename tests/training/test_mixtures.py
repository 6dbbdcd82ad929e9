import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_trees_close, logged, losses_of, small_config, train

import pretrax
from pretrax import PretraxError
from pretrax.training.stored import StoredRun

pytestmark = pytest.mark.integration

PHASES = [
    {"name": "memory_lm", "until": 0.5},
    {"name": "plm", "until": 0.5},
    {"name": "mlm", "after": 0.5},
]


def turns_of(parts):
    return small_config(objective__name="mixture", objective__parts=parts).draft.turns


def test_fifteen_to_one_holds_in_every_cycle_and_phases_end_on_time():
    mixed = turns_of({"mlm": 15, "clm": 1})
    assert all(sum(mixed.at(s + i, 1000) for i in range(16)) == 1 for s in range(40))
    phased = turns_of([{"name": "clm", "until": 0.25}, {"name": "mlm", "after": 0.25}])
    assert [phased.at(step, 8) for step in range(8)] == [0, 0, 1, 1, 1, 1, 1, 1]
    assert (mixed.shares(), phased.shares()) == ([15 / 16, 1 / 16], [0.25, 0.75])


@given(
    st.lists(st.integers(1, 9), min_size=3, max_size=3), st.floats(0.05, 0.9), st.integers(1, 60)
)
def test_the_count_of_steps_taken_is_that_of_going_through_them(weights, edge, steps):
    a, b, c = ({"name": "clm", "weight": weight} for weight in weights)
    turns, seen = turns_of([a, b | {"after": edge}, c | {"until": edge}]), Counter()
    for step in range(steps):
        seen[turns.at(step, steps)] += 1
        assert turns.taken(step + 1, steps) == [seen[part] for part in range(3)]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"mlm": 1}, "two or more"),
        ({"mlm": 0.9, "clm": 0.1}, "weight cannot be 0.9"),
        ({"mlm": 1, "cln": 1}, "Did you mean clm"),
        ([{"name": "mlm", "rat": 0.3}, {"name": "clm"}], "Did you mean rate"),
        ([{"name": "mlm", "until": 0.3}, {"name": "clm", "after": 0.5}], "just before 50%"),
        ([{"name": "mlm", "after": 0.6, "until": 0.5}, {"name": "clm"}], "never train"),
    ],
)
def test_bad_parts_are_refused(parts, message):
    with pytest.raises(PretraxError, match=message):
        turns_of(parts)


def test_a_run_in_phases_counts_its_flops_resumes_exactly_and_ignores_devices(tmp_path, corpus):
    settings = {"objective__name": "mixture", "objective__parts": PHASES, "train__steps": 8}
    settings |= {"train__checkpoint_every": 1, "train__keep_checkpoints": 8}
    result = train(whole := tmp_path / "whole", corpus, **settings)
    assert result["parts"] == {"memory_lm": 2, "plm": 2, "mlm": 4}
    assert result["valid_loss"] == result["valid_mlm_loss"] != result["valid_plm_loss"]
    trained = [next(p for p in result["parts"] if f"{p}_loss" in line) for line in logged(whole)]
    assert trained == ["memory_lm", "plm"] * 2 + ["mlm"] * 4

    def flops(name):
        overrides = corpus | {"objective.name": name, "data.tokenizer": whole}
        return pretrax.plan(pretrax.get_config("modern", overrides))["flops_per_step"]

    assert result["flops"] == sum(steps * flops(name) for name, steps in result["parts"].items())

    def resumed(name, **changes):
        shutil.copytree(whole, tmp_path / name)
        (tmp_path / name / "result.json").unlink()
        for step in range(2, 9):
            shutil.rmtree(tmp_path / name / "checkpoints" / str(step))
        train(tmp_path / name, corpus, **settings | changes)
        return losses_of(tmp_path / name), StoredRun(tmp_path / name).weights()[0]

    weights = StoredRun(whole).weights()[0]
    assert_trees_close(resumed("same"), (losses_of(whole), weights), 0)
    np.testing.assert_allclose(resumed("two", mesh__data=2)[0], losses_of(whole), atol=1e-4)

    for step in range(5, 9):  # the last step that trained plm's query was the fourth
        shutil.rmtree(tmp_path / "same" / "checkpoints" / str(step))
    earlier = StoredRun(tmp_path / "same").weights()[0]
    assert np.array_equal(earlier["heads.query"], weights["heads.query"])
    assert not np.array_equal(earlier["heads.tokens.matrix"], weights["heads.tokens.matrix"])

    assert pretrax.load(whole).fill_mask("The [MASK] carried")
    assert (
        pretrax.export(whole, tmp_path / "out", part="memory_lm")["format"] == "NanoChatForCausalLM"
    )
    with pytest.raises(PretraxError, match="cannot be extended"):
        train(whole, corpus, extend=True, **settings | {"train__steps": 16})
