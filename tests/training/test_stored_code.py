"""A run directory holds its objective's code, which executes only if it is trusted."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from support import random_run

import pretrax
from pretrax.api import checked
from pretrax.cli.main import main
from pretrax.errors import UntrustedCode
from pretrax.training import resuming
from pretrax.training.run_folder import RunFolder
from pretrax.training.stored import StoredRun
from pretrax.training.stored_code import fingerprint_code, fingerprint_stored_code
from pretrax.user_code.importer import import_file
from pretrax.user_code.snapshot import read_snapshot

OBJECTIVE = """
import json
from pathlib import Path

from helpers.scales import FACTOR

from pretrax.objectives.clm import CausalLM

OFFSET = json.loads((Path(__file__).parent / "tables" / "offset.json").read_text())


class Scaled(CausalLM):
    def logits(self, network, states):
        return FACTOR * network.token_logits(states) + OFFSET
"""
MARKING_OBJECTIVE = """
import os

from pretrax.objectives.clm import CausalLM

os.environ["EXECUTED"] = "yes"


class Marking(CausalLM):
    pass
"""


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def write_objective(directory, factor=2, offset=1):
    files = {
        "scaled.py": OBJECTIVE,
        "helpers/scales.py": "from .constants import FACTOR",
        "helpers/constants.py": f"FACTOR = {factor}",
        "tables/offset.json": str(offset),
        "unrelated.py": "raise SystemExit",
    }
    write_files(directory, files)
    return str(directory / "scaled.py")


def edit_config(run, edit):
    stored = json.loads((run / "config.json").read_text())
    edit(stored)
    (run / "config.json").write_text(json.dumps(stored))


def convert_to_format_1(stored):
    stored["pretrax_format"] = 1
    for key in (
        "code",
        "is_code_relocatable",
        "setting_files",
        "directory",
        "initial_weights",
        "revision",
    ):
        del stored["resolved"][key]


@pytest.fixture(autouse=True)
def new_user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("EXECUTED", "no")


def test_a_run_is_unaffected_by_editing_or_deleting_its_code(tmp_path, corpus):
    source = tmp_path / "source"
    first = random_run(tmp_path / "first", corpus, objective__name=write_objective(source))
    name = write_objective(source, factor=5, offset=-3)
    second = random_run(tmp_path / "second", corpus, objective__name=name)
    plain = random_run(tmp_path / "plain", corpus)
    shutil.rmtree(source)
    first = first.rename(tmp_path / "moved")

    ids = [[7, 8, 9]]
    logits = pretrax.load(plain).logits(ids)
    np.testing.assert_allclose(pretrax.load(first).logits(ids), 2 * logits + 1, atol=1e-5)
    np.testing.assert_allclose(pretrax.load(second).logits(ids), 5 * logits - 3, atol=1e-5)
    assert not list(first.rglob("unrelated.py"))


def test_the_stored_code_is_the_code_that_the_config_executed(tmp_path, corpus):
    name = write_objective(tmp_path / "source")
    run = random_run(tmp_path / "run", corpus, objective__name=name)
    config = checked(pretrax.get_config("modern", corpus | {"objective.name": name}))
    write_objective(tmp_path / "source", factor=9)
    RunFolder(run).write_config(config, RunFolder(run).read()[1])
    assert [path.read_text() for path in run.rglob("constants.py")] == ["FACTOR = 2"]


@pytest.mark.parametrize("change", [{"factor": 3}, {"offset": 0}])
@pytest.mark.parametrize("in_mixture", [False, True])
def test_resuming_allows_moved_code_and_refuses_a_changed_dependency(
    tmp_path, corpus, change, in_mixture
):
    def get_settings(name):
        if in_mixture:
            return {"objective.name": "mixture", "objective.parts": {"clm": 1, name: 1}}
        return {"objective.name": name}

    def check_resuming(name):
        config = checked(pretrax.get_config("modern", corpus | get_settings(name)))
        return resuming.check_settings(RunFolder(run), config, extend=False)

    run = random_run(tmp_path / "run", corpus | get_settings(write_objective(tmp_path / "a")))
    shutil.rmtree(tmp_path / "a")
    assert check_resuming(write_objective(tmp_path / "b")) is False
    with pytest.raises(pretrax.PretraxError, match="is not the code that"):
        check_resuming(write_objective(tmp_path / "b", **change))


@pytest.fixture(params=["copy", "mixture", "format 1"])
def foreign_run(request, tmp_path, corpus, monkeypatch):
    """A run of another user, whose code this process has not imported."""
    write_files(tmp_path, {"theirs/marking.py": MARKING_OBJECTIVE})
    name = str(tmp_path / "theirs" / "marking.py")
    settings = {"objective.name": name}
    if request.param == "mixture":
        settings = {"objective.name": "mixture", "objective.parts": {name: 1, "clm": 1}}
    run = random_run(tmp_path / "run", corpus | settings, trusted=False)
    result = {"steps": 1, "loss": 6.0, "valid_loss": 6.0, "tokens": 64, "flops": 1}
    (run / "result.json").write_text(json.dumps(result))
    if request.param == "format 1":
        shutil.rmtree(run / "code")
        edit_config(run, convert_to_format_1)
        write_files(tmp_path, {"theirs/marking.py": MARKING_OBJECTIVE + "# not yet imported"})
    monkeypatch.setenv("EXECUTED", "no")
    return run


def test_no_command_executes_untrusted_code(foreign_run, tmp_path, corpus, capsys):
    run = str(foreign_run)
    new = str(tmp_path / "new")
    settings = [f"--config.{key}={value}" for key, value in corpus.items()]
    for command in (
        ["evaluate", run],
        ["generate", run],
        ["export", run, new],
        ["compare", run],
        ["finetune", run, corpus["data.valid"], "--workdir", new],
        ["plan", "--config", run],
        ["show", "--config", run],
        ["train", "--config", run, "--workdir", new],
        ["train", *settings, f"--config.train.init_from={run}", "--workdir", new],
    ):
        assert main(command) == 1, command
        assert "--trust-code" in capsys.readouterr().err, command
    assert main(["train", *settings, "--workdir", run]) == 1
    assert os.environ["EXECUTED"] == "no"

    assert main(["plan", "--config", run, "--trust-code"]) == 0
    assert os.environ["EXECUTED"] == "yes"
    assert pretrax.load(run, trust_code=True).step == 1
    with pytest.raises(UntrustedCode):
        pretrax.load(run)


@pytest.mark.parametrize(
    "name", ["scaled.py", "helpers/constants.py", "jax.py", "helpers/__init__.py"]
)
def test_an_edited_copy_of_trusted_code_is_not_executed(tmp_path, corpus, name):
    run = random_run(tmp_path / "run", corpus, objective__name=write_objective(tmp_path / "a"))
    write_files(next(run.glob("code/*")), {name: MARKING_OBJECTIVE})
    with pytest.raises(pretrax.PretraxError, match="is not the code that"):
        StoredRun(run, trust_code=True)
    assert os.environ["EXECUTED"] == "no"


def test_a_format_1_run_refuses_an_edited_objective_and_migrates_when_it_resumes(tmp_path, corpus):
    name = write_objective(tmp_path / "source")
    config = checked(pretrax.get_config("modern", corpus | {"objective.name": name}))
    run = random_run(tmp_path / "run", corpus, objective__name=name)
    shutil.rmtree(run / "code")
    edit_config(run, convert_to_format_1)
    fingerprint = fingerprint_code(config.list_snapshots(), dependencies=False)
    edit_config(run, lambda stored: stored["resolved"].update(objective_sha256=fingerprint))
    assert StoredRun(run, trust_code=True).config.objective_name == name
    new_seed = random_run(tmp_path / "new", corpus, objective__name=name)
    old, new = (fingerprint_stored_code(*RunFolder(each).read()) for each in (run, new_seed))
    assert old == new

    write_files(tmp_path, {"source/scaled.py": OBJECTIVE.replace("+ OFFSET", "- OFFSET")})
    with pytest.raises(pretrax.PretraxError, match="is not the code that"):
        StoredRun(run, trust_code=True)

    assert resuming.check_settings(RunFolder(run), config, extend=False) is False
    RunFolder(run).write_config(config, RunFolder(run).read()[1])
    assert StoredRun(run, trust_code=True).config.objective_name.startswith(str(run / "code"))


def test_a_file_that_a_setting_names_is_fingerprinted(tmp_path, corpus, monkeypatch):
    source = """
from pretrax.objectives.clm import CausalLM, CausalSettings

class TableSettings(CausalSettings):
    table: str = ""

class WithTable(CausalLM):
    settings: TableSettings
"""
    write_files(tmp_path, {"with_table.py": source, "table.txt": "1"})
    settings = {"objective.name": str(tmp_path / "with_table.py")}
    monkeypatch.chdir(tmp_path)
    run = random_run(tmp_path / "run", corpus | settings | {"objective.table": "table.txt"})
    write_files(tmp_path, {"other/table.txt": "2", "other/copy.txt": "1"})
    monkeypatch.chdir(tmp_path / "other")
    assert StoredRun(run).config.objective.table == str(tmp_path / "table.txt")
    config = checked(
        pretrax.get_config("modern", corpus | settings | {"objective.table": "copy.txt"})
    )
    assert resuming.check_settings(RunFolder(run), config, extend=False) is False
    write_files(tmp_path, {"table.txt": "2"})
    with pytest.raises(pretrax.PretraxError, match=r"table\.txt is not the file"):
        StoredRun(run)


@pytest.mark.parametrize(
    ("source", "names", "is_relocatable"),
    [
        ('HERE = Path(__file__).parent\ndef f(): open(HERE / "a" / "k.txt")', ["a/k.txt"], True),
        ('open(os.path.join(os.path.dirname(__file__), "a/k.txt"))', ["a/k.txt"], True),
        ('Path(__file__).parents[1].joinpath("up.txt").read_text()', ["../up.txt"], False),
        ('open(Path(__file__).parent / f"{name}.txt")', [], False),
        ('Path(__file__).parent.glob("*.txt")', [], False),
        ('sys.path.insert(0, str(Path(__file__).parent))\nx = "a/k.txt"', [], True),
        (
            'def main(): Path(__file__).with_name("out")\nif __name__ == "__main__": main()',
            [],
            True,
        ),
        ("import plugins", ["plugins/__init__.py", "plugins/one.py"], True),
    ],
)
def test_a_snapshot_has_the_files_that_a_module_locates(tmp_path, source, names, is_relocatable):
    files = {"code/entry.py": source, "code/a/k.txt": "", "up.txt": "", "code/plugins/one.py": ""}
    files["code/plugins/__init__.py"] = (
        "import importlib\nimportlib.import_module('.one', __name__)"
    )
    write_files(tmp_path, files)
    snapshot = read_snapshot(tmp_path / "code/entry.py")
    assert [file.name for file in snapshot.dependencies] == names
    assert snapshot.is_relocatable == is_relocatable


def test_code_that_reads_outside_its_directory_executes_in_place_and_is_checked(tmp_path, corpus):
    source = (
        MARKING_OBJECTIVE
        + "import pathlib\n(pathlib.Path(__file__).parents[1] / 'k.txt').read_text()"
    )
    write_files(tmp_path, {"code/marking.py": source, "k.txt": "1"})
    run = random_run(tmp_path / "run", corpus, objective__name=str(tmp_path / "code/marking.py"))
    assert StoredRun(run).config.objective_name == str(tmp_path / "code/marking.py")
    write_files(tmp_path, {"k.txt": "2"})
    with pytest.raises(pretrax.PretraxError, match="is not the code that"):
        StoredRun(run)


def test_a_snapshot_follows_sys_path_and_omits_libraries(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    entry = f"""
import random, sys
sys.path.append({str(tmp_path / "library")!r})
import numpy, shared.values as values

def get_late_value():
    from late import VALUE
    return VALUE + values.VALUE + random.Random(0).randrange(1)
"""
    files = {
        "project/random.py": entry,
        "project/late.py": "VALUE = 1",
        "library/shared/__init__.py": "",
        "library/shared/values.py": "VALUE = 10",
    }
    write_files(tmp_path, files)
    module = import_file(str(tmp_path / "project/random.py"))
    names = [file.name for file in read_snapshot(tmp_path / "project/random.py").files]
    assert names == ["random.py", "late.py", "shared/__init__.py", "shared/values.py"]
    write_files(tmp_path, {"project/late.py": "VALUE = 2"})
    assert module.get_late_value() == 11
