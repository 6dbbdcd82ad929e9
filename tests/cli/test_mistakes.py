"""Every command, with the mistakes of a new user. Each gets one message, and changes no file."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from toy_tasks import write_task

import pretrax
from pretrax.cli.main import main
from pretrax.cli.parser import build_parser

pytestmark = pytest.mark.integration

STORED = Path(__file__).parents[1] / "stored" / "format-1"
OF_A_CONFIG = ("train --workdir new", "prepare", "show", "plan")
OF_TEXT = (*OF_A_CONFIG[:3], "sweep --workdir new")
OF_A_RUN = (
    "compare {}",
    "evaluate {}",
    "finetune {} task --workdir new",
    "predict {} texts.txt",
    "generate {}",
    "translate {} texts.txt",
    "fill-mask {} 'A [MASK].'",
    "embed {} texts.txt new.npy",
    "neighbours {} cat",
    "export {} new",
)
OF_A_FILE = (
    "compare causal --task {}",
    "evaluate causal {}",
    "evaluate causal --text {}",
    "finetune causal {} --workdir new",
    "predict tuned {}",
    "translate translator {}",
    "embed causal {} new.npy",
)


def each(commands, filling, message):
    return [(c.format(filling) if "{}" in c else f"{c} {filling}", message) for c in commands]


MISTAKES = [
    *each(OF_TEXT, "--config.data.train=nowhere", "nowhere"),
    *each(OF_TEXT[:3], "--config.data.train=empty.txt", "no text"),
    *each(OF_TEXT[:3], "--config.data.train=empty", "empty"),
    *each(OF_A_CONFIG, "--config robreta", "Did you mean roberta"),
    *each(OF_A_CONFIG, "--config objectives", "is a sweep"),
    *each((*OF_A_CONFIG, OF_TEXT[3]), "--config typo.py", r"typo.py, line 2: NameError"),
    *each((*OF_A_CONFIG, OF_TEXT[3]), "--config unclosed.py", r"SyntaxError.*line 1"),
    *each(OF_A_CONFIG, "--config.objective.name=unclosed.py", "SyntaxError"),
    *each(OF_A_RUN, "nowhere", "nowhere"),
    *each(OF_A_RUN, "texts.txt", "texts.txt"),
    *each(OF_A_RUN, "task", "task"),
    *each(OF_A_RUN, "edited", "config.json is damaged or has been edited"),
    *each(OF_A_RUN[1:], "sweep", "holds a sweep"),
    *each(OF_A_RUN[1:], "exported", "pretrax import"),
    *each(OF_A_FILE, "nowhere.csv", "nowhere.csv"),
    *each(OF_A_FILE, "empty.txt", "empty.txt"),
    *each(OF_A_FILE, "empty", "empty"),
    ("sweep --workdir new --config objectvies", "Did you mean objectives"),
    ("sweep --workdir new --config bert", "is a preset"),
    ("sweep --workdir causal", "does not hold a sweep"),
    ("train --workdir task", "does not hold a run"),
    ("train --workdir texts.txt", "is a file"),
    ("train --config tuned --workdir new", "fine-tuned"),
    ("finetune causal task --workdir causal", "causal"),
    ("compare truncated", "result.json is damaged"),
    ("predict causal texts.txt", "finetune"),
    ("generate masked", "does not predict next tokens"),
    ("translate causal texts.txt", "no decoder"),
    ("fill-mask causal 'A [MASK].'", "does not predict hidden tokens"),
    ("fill-mask masked 'No mask.'", r"\[MASK\]"),
    ("export causal task", "task"),
    ("export causal causal --overwrite", "causal"),
    ("export causal new --generator", "generator"),
    ("import ./nowhere new", "nowhere"),
    ("import empty new", "config.json"),
    ("import causal new", "already a run"),
    ("import exported causal", "causal"),
]
READ_ONLY = [
    "train --workdir locked/new --config.data.train=texts.txt --config.data.vocab_size=300",
    "finetune causal task --workdir locked/new",
    "compare sweep --out locked/new.csv",
    "predict tuned texts.txt --out locked/new.jsonl",
    "translate translator texts.txt --out locked/new.txt",
    "embed causal texts.txt locked/new.npy",
    "export causal locked/new",
    "import exported locked/new",
    "sweep --workdir locked/new --config.data.train=texts.txt --config.data.vocab_size=300",
]
OFFLINE = [
    "import somebody/model new",
    *(f"{command} --config.data.tokenizer=somebody/model" for command in OF_A_CONFIG),
]


@pytest.fixture(scope="module")
def home(tmp_path_factory, run_of, corpus):
    home = tmp_path_factory.mktemp("home")
    runs = {"causal": run_of(), "masked": run_of("bert"), "translator": run_of("t5")}
    runs |= {"edited": run_of(), "tuned": STORED / "fine-tuned", "sweep": STORED / "sweep"}
    for name, run in (runs | {"truncated": run_of()}).items():
        shutil.copytree(run, home / name)
    pretrax.export(home / "causal", home / "exported")
    write_task(home / "task", "classification")
    (home / "empty").mkdir()
    (home / "locked").mkdir(0o555)
    files = {
        "texts.txt": "\n".join(
            json.loads(line)["text"] for line in Path(corpus["data.train"]).read_text().splitlines()
        ),
        "empty.txt": "\n",
        "typo.py": "def get_config():\n    return confg\n",
        "unclosed.py": "def get_config(:\n",
        "edited/config.json": '{"pretrax_format": 1}',
        "truncated/result.json": '{"steps',
    }
    for name, text in files.items():
        (home / name).write_text(text)
    return home


def contents(folder):
    return {
        path: path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
        if path.name != ".lock"
    }


def test_every_command_is_tried():
    commands = next(action.choices for action in build_parser()._actions if action.choices)
    assert {line.split()[0] for line, _ in MISTAKES} == set(commands)


@pytest.mark.parametrize(("line", "message"), MISTAKES)
def test_a_mistake_is_named_and_changes_nothing(home, monkeypatch, capsys, line, message):
    monkeypatch.chdir(home)
    before = contents(home)
    assert main(shlex.split(line)) == 1
    [error] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    assert re.search(message, error)
    assert contents(home) == before


def test_a_read_only_folder_and_no_network(home):
    """In a process of its own, which gives up root's right to write anywhere."""
    code = (
        "import json, sys; from pretrax.cli.main import main; "
        "print(json.dumps([main(line.split()) for line in sys.argv[1:]]))"
    )
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    before = contents(home)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "HF_HOME": os.path.join(os.environ["PRETRAX_CACHE"], "hub"),  # noqa: PTH118
        }
        done = subprocess.run(
            [*unprivileged, sys.executable, "-c", code, *READ_ONLY, *OFFLINE],
            cwd=home,
            env=os.environ | hub,
            capture_output=True,
            text=True,
        )
    assert "Traceback" not in done.stderr
    assert json.loads(done.stdout) == [1] * len(READ_ONLY + OFFLINE)
    errors = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
    causes = ["locked.*permissions"] * len(READ_ONLY) + ["somebody/model"] * len(OFFLINE)
    for error, cause in zip(errors, causes, strict=True):
        assert re.search(cause, error)
    assert contents(home) == before
