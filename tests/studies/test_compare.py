import csv
import io
import json
import shutil

import pytest
from made_up_runs import HOSTILE, made_up_arms, made_up_run
from support import train

import pretrax
from pretrax.cli.main import main
from pretrax.studies import tables

pytestmark = pytest.mark.integration


def word_order(comparison):
    return next(y for y in comparison["yardsticks"] if y["name"] == "word_order")


def test_a_real_gap_is_clear_and_a_false_one_is_not(tmp_path):
    made_up_arms(tmp_path, {"good": 0.9, "twin": 0.9, "poor": 0.5})
    comparison = pretrax.compare(tmp_path, out=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert (page.count(">clear<"), page.count(">no clear difference<")) == (4, 2)
    verdicts = {
        frozenset((d["ahead"][:4], d["behind"][:4])): d["clear"]
        for d in word_order(comparison)["differences"]
    }
    pairs = {("good", "twin"): False, ("good", "poor"): True, ("twin", "poor"): True}
    assert verdicts == {frozenset(pair): clear for pair, clear in pairs.items()}
    (answer,) = word_order(comparison)["answer"]
    assert answer.startswith("No clear difference between")
    assert "clearly ahead of poor" in answer and "untrained model may do as well as poor" in answer
    assert [arm["seeds"] for arm in comparison["arms"]] == [3, 3, 3]
    assert [list(arm["settings"]) for arm in comparison["arms"]] == [["optimizer.lr"]] * 3


def test_one_seed_makes_no_claim_and_a_copy_is_no_second_seed(tmp_path):
    runs = made_up_arms(tmp_path, {"good": 0.95, "poor": 0.55}, seeds=1)
    copies = [shutil.copytree(run, f"{run}-copy") for run in runs]
    comparison = pretrax.compare([*runs, *copies], out=tmp_path / "report.html")
    assert ">clear<" not in (tmp_path / "report.html").read_text()
    (pair,) = word_order(comparison)["differences"]
    assert (pair["clear"], pair["p"]) == (False, None)
    assert "one seed cannot tell" in word_order(comparison)["answer"][0]
    assert sum("no new evidence" in note for note in comparison["notes"]) == 2


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"word": "b"}, "tokenizer"),
        ({"text": "news"}, "data"),
        ({"flops": 1.03e12}, "budget"),
        ({"train__init_from": "elsewhere"}, "starting weights"),
    ],
)
def test_unequal_runs_are_not_ranked_together(tmp_path, change, named):
    made_up_run(tmp_path / "a", 0.6)
    made_up_run(tmp_path / "b", 0.9, optimizer__lr=0.1, **change)
    comparison = pretrax.compare(tmp_path)
    assert [group["arms"] for group in comparison["groups"]] == [["a"], ["b"]]
    assert word_order(comparison)["differences"] == []
    assert comparison["notes"][0].startswith(f"The runs differ in {named}.")


def test_equal_steps_are_said_not_to_be_equal_flops(tmp_path):
    made_up_run(tmp_path / "a", 0.6, train__flops=None)
    made_up_run(tmp_path / "b", 0.9, flops=1.5e12, train__flops=None, objective__name="rtd")
    assert (
        "equal in tokens, not in FLOPs, which differ by 50%"
        in pretrax.compare(tmp_path)["notes"][0]
    )


def test_an_unfinished_run_is_shown_and_not_scored(tmp_path):
    _, late = made_up_arms(tmp_path, {"early": 0.7, "late": 0.9}, seeds=1)
    (late / "result.json").unlink()
    with (late / "metrics.jsonl").open("a") as log:
        log.write('{"step": 101, "tok')
    comparison = pretrax.compare(tmp_path, out=tmp_path / "report.html")
    assert [arm["status"] for arm in comparison["arms"]] == ["finished", "unfinished"]
    assert [score["arm"] for score in word_order(comparison)["scores"]] == ["early-0"]
    assert pretrax.compare(late, out=tmp_path / "alone.html")["yardsticks"] == []


def test_names_stay_text_in_every_format(tmp_path):
    made_up_run(tmp_path / HOSTILE, 0.9)
    made_up_run(tmp_path / "plain\n\x1b[2J", 0.7, optimizer__lr=0.1)
    files = {end: tmp_path / f"out.{end}" for end in ("html", "csv", "md", "tex", "json")}
    comparison = pretrax.compare(tmp_path, out=list(files.values()))
    text = {end: file.read_text() for end, file in files.items()}
    assert json.loads(text["json"])["yardsticks"] == comparison["yardsticks"]
    assert "<img src=x" not in text["html"] and "&lt;img src=x" in text["html"]
    rows = list(csv.DictReader(io.StringIO(text["csv"])))
    assert rows[0]["arm"] == f"'{HOSTILE}"
    assert float(rows[0]["mean"]) == word_order(comparison)["scores"][0]["mean"]
    assert r'\<img src=x onerror=alert(1)\> \& \$x^2\$ \\input{a}\_%\|\[b\]"' in text["md"]
    assert (
        r"\& \$x\textasciicircum{}2\$ \textbackslash{}input\{a\}\_\%\textbar{}{[}b]" in text["tex"]
    )
    assert all(line[0] in "%\\" or line.endswith(r"\\") for line in text["tex"].splitlines())
    assert "\x1b" not in str(tables.overview(comparison)) + text["csv"] + text["md"]


def test_losses_of_different_objectives_never_share_a_chart(tmp_path):
    made_up_run(tmp_path / "a", 0.7)
    made_up_run(tmp_path / "b", 0.7, optimizer__lr=0.1)
    made_up_run(tmp_path / "c", 0.7, objective__name="mlm")
    made_up_run(tmp_path / "d", 0.7, objective__name="mlm", objective__rate=0.4)
    pretrax.compare(tmp_path, out=tmp_path / "report.html")
    figures = (tmp_path / "report.html").read_text().split('id="losses"')[1].split("<figure>")[1:]
    assert [[n for n in "abcd" if f"</i>{n}</li>" in f] for f in figures] == [
        ["a", "b"],
        ["c"],
        ["d"],
    ]


def test_plain_runs_get_the_scores_of_evaluate_and_a_floor(tmp_path, corpus):
    train(tmp_path / "run", corpus)
    found = {
        y["metric"] + y["name"]: y["scores"][0] for y in pretrax.compare(tmp_path)["yardsticks"]
    }
    expected = {s["metric"] + s["task"]: s for s in pretrax.evaluate(tmp_path / "run", floor=True)}
    assert len(found) == 3
    for key, score in found.items():
        assert (score["mean"], score["untrained"]) == (
            expected[key]["value"],
            expected[key]["floor"],
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "no run folder nowhere"),
        ("run --out table.xlsx", "End table.xlsx in .html"),
        ("run --out run/result.json", "exists"),
        ("run --task word_ordr", "Did you mean word_order"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    made_up_run(tmp_path / "run", 0.7)
    assert main(["compare", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
