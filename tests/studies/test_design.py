import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import slow

from pretrax import PretraxError
from pretrax.configs.sweeps import axis, product, study, zipped
from pretrax.data.store import TokenStore
from pretrax.studies.design import SWEEPS, Design
from pretrax.studies.places import local_places
from pretrax.studies.survey import survey

pytestmark = pytest.mark.integration


def test_axes_combine():
    sizes = zipped(axis("model.width", [16, 32]), axis("model.heads", [1, 2]))
    arms = product(axis("objective.name", ["clm", "mlm"]), sizes)
    design = Design.of(study("modern", [*arms, {"name": "deep", "model.layers": 9}]), {})
    small, large = "width=16 heads=1", "width=32 heads=2"
    names = [f"clm {small}", f"clm {large}", f"mlm {small}", f"mlm {large}", "deep"]
    assert [arm.name for arm in design.arms] == names
    assert [arm.values["model"]["width"] for arm in design.arms] == [16, 32, 16, 32, 128]


@pytest.mark.parametrize(
    "name", [name if name in ("objectives", "masking") else slow(name) for name in SWEEPS]
)
def test_overrides_reach_every_arm_and_flops_agree_within_2_percent(name):
    design = Design.of(name, {"model.layers": "1", "data.length": 64, "sweep.rates": "0.5, 2"})
    assert design.settings.rates == (0.5, 2)
    budgets = {}
    for arm in survey(design, [], dry=True).arms:
        assert arm.values["model"]["layers"] == 1 and "layers" not in arm.name
        if arm.values["train"]["epochs"] is None:  # counts and word vectors have their own
            budgets.setdefault(arm.values["train"]["flops"], []).append(arm.flops)
    assert len(budgets) == (3 if name == "scaling" else 1)
    assert all(max(flops) / min(flops) < 1.02 for flops in budgets.values())


def test_an_override_of_the_budget_replaces_an_axis_of_budgets():
    arms = Design.of("scaling", {"train.tokens": 1e5}).arms
    assert [(a.values["train"]["tokens"], a.values["train"]["flops"]) for a in arms] == [
        (1e5, None)
    ] * 3


def test_presets_and_users_objectives_share_the_tokenizer():
    arms = [*axis("base", ["bert", "xlnet"]), {"objective.name": "examples/shuffled_tokens.py"}]
    design = Design.of(study("modern", arms), {})
    assert [arm.name for arm in design.arms] == ["bert", "xlnet", "shuffled_tokens"]
    assert all(arm.values["data"] == design.base["data"] for arm in design.arms)
    assert design.arms[1].values["model"]["positions"] == "relative"


@pytest.mark.parametrize(
    ("sweep", "overrides", "message"),
    [
        ("objective", {}, "Did you mean objectives"),
        ("configs/bert.py", {}, "A sweep needs arms"),
        ("objectives", {"sweep.seed": 1}, "Did you mean seeds"),
        ("objectives", {"objective.rate": 0.2}, "In the arm clm: objective.rate is not a setting"),
        ({"arms": axis("model.widht", [8])}, {}, "In the arm widht=8: .* Did you mean width"),
        ({"arms": axis("train.seed", [1, 2])}, {}, "Set sweep.seeds"),
        ({"arms": axis("optimizer.lr", [1, 2])}, {}, "Set sweep.rates=1"),
        ({"arms": axis("model.layers", range(1, 999))}, {}, "more than 3,000 runs"),
    ],
)
def test_a_mistake_is_named(sweep, overrides, message):
    with pytest.raises(PretraxError, match=message):
        Design.of(sweep, overrides)


def test_each_worker_gets_gpus_of_its_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")

    def visible(each, workers=None):
        places = local_places("gpu", 4, each, workers)
        return [place.environment["CUDA_VISIBLE_DEVICES"] for place in places]

    assert visible(1) == ["4", "5", "6", "7"]
    assert visible(2) == ["4,5", "6,7"]
    assert visible(1, workers=2) == ["4", "5"]


def test_each_worker_gets_cores_of_its_own_while_they_last(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {2, 3, 5, 8, 9}, raising=False)

    def cores(workers):
        return [place.cores for place in local_places("cpu", 1, 1, workers)]

    assert cores(None) == [(2, 3, 5, 8, 9)]
    assert cores(2) == [(2, 3), (5, 8)]
    assert cores(6) == [()] * 6


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_workers_that_fill_the_cores_get_one_thread_in_every_library(platform):
    script = (
        "import os, sys, numpy, threadpoolctl\n"
        "from pretrax.studies.places import local_places\n"
        "local_places(sys.argv[1], 1, 1, max(2, os.process_cpu_count()))[0].enter()\n"
        "import sklearn.linear_model\n"
        "print({pool['num_threads'] for pool in threadpoolctl.threadpool_info()})"
    )
    assert subprocess.check_output([sys.executable, "-c", script, platform]).strip() == b"{1}"


@given(st.lists(st.lists(st.lists(st.integers(6, 9), min_size=1), min_size=1), min_size=1))
def test_the_halves_of_a_text_share_nothing_and_lose_nothing(documents):
    store = TokenStore.from_ids(documents, eos=5)
    first, second = store.half(False, str), store.half(True, str)
    assert [*first.tokens, *second.tokens] == list(store.tokens)
    for half in (first, second):
        assert len(half.tokens) >= len(store.tokens) / 4
        assert (half.documents[0], half.documents[-1]) == (0, len(half.tokens))
        assert set(half.documents) <= set(half.sentences)


def test_each_half_counts_its_own_bytes():
    def decode(ids):
        return "".join({5: "", 6: "a", 7: "中"}[i] for i in ids)

    store = replace(TokenStore.from_ids([[[6] * 4], [[7] * 4]], eos=5), text_bytes=16)
    assert [store.half(second, decode).text_bytes for second in (False, True)] == [4, 12]
