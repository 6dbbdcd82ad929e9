"""What `--overwrite` replaces, and what a failed or wrong export leaves behind."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import SafetensorError

import pretrax
from pretrax import PretraxError
from pretrax.cli.main import main
from pretrax.exchange import bundle, exporting
from pretrax.exchange.cards import remove_directories
from pretrax.exchange.destination import check_destination, write_manifest
from pretrax.exchange.word_vectors import check_vectors_destination

STORED = Path(__file__).parents[1] / "stored" / "format-1"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def earlier_export(tmp_path):
    directory = shutil.copytree(STORED / "exported", tmp_path / "out")
    write_manifest(directory)
    return directory


def test_a_project_with_a_readme_and_a_config_is_not_replaced(tmp_path, run_of):
    (tmp_path / "README.md").write_text("# My project\n")
    (tmp_path / "config.json").write_text('{"architectures": ["Mine"]}')
    before = read_files(tmp_path)
    with pytest.raises(PretraxError, match="was not replaced"):
        pretrax.export(run_of("gpt2"), tmp_path, overwrite=True)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("README.md", "README.md was changed"),
        ("model.safetensors", "model.safetensors was changed"),
        ("heads.safetensors", "heads.safetensors, which is no part"),
        (".git/HEAD", ".git/HEAD, which is no part"),
    ],
)
def test_an_export_with_a_users_change_is_not_replaced(earlier_export, name, message):
    check_destination(earlier_export, overwrite=True)
    (earlier_export / name).parent.mkdir(exist_ok=True)
    with (earlier_export / name).open("a") as file:
        file.write("mine")
    with pytest.raises(PretraxError, match=message):
        check_destination(earlier_export, overwrite=True)


@pytest.mark.parametrize("kind", ["exported", "bundle"])
def test_an_export_without_a_manifest_is_recognized_until_its_card_is_edited(tmp_path, kind):
    directory = shutil.copytree(STORED / kind, tmp_path / "out")
    check_destination(directory, overwrite=True)
    with (directory / "README.md").open("a") as file:
        file.write("\n## Citation\n")
    with pytest.raises(PretraxError, match="was not replaced"):
        check_destination(directory, overwrite=True)


def test_vectors_replace_exported_vectors(tmp_path, run_of):
    path = tmp_path / "vectors.txt"
    pretrax.export(run_of("gpt2"), path, vectors=True)
    first = path.read_bytes()
    pretrax.export(run_of("gpt2"), path, vectors=True, overwrite=True)
    assert path.read_bytes() == first


@pytest.mark.parametrize(
    "text",
    [
        "My notes.\n",
        "",
        "1 2\ncat 0.12345 -0.5 \n",  # fastText
        "1 2\ncat 0.12345678 -0.5\n",  # gensim
        "1 2\ncat 0.418 0.24968\n",  # GloVe, with a header
        "1 2\ncat 0.1234567 -0.5\ndog 1 2\n",  # an export with a line added
    ],
)
def test_vectors_replace_no_other_file(tmp_path, text):
    (tmp_path / "vectors.txt").write_text(text)
    with pytest.raises(PretraxError, match="was not replaced"):
        check_vectors_destination(tmp_path / "vectors.txt", overwrite=True)


def test_a_full_disk_gives_one_message_and_keeps_the_earlier_export(
    earlier_export, run_of, monkeypatch, capsys
):
    def write_partially(tensors, path, **options):
        path.write_bytes(b"partial")
        raise SafetensorError("Error while serializing: I/O error: No space left on device")

    run = run_of("gpt2")
    before = read_files(earlier_export.parent)
    monkeypatch.setattr(exporting, "save_file", write_partially)
    capsys.readouterr()
    assert main(["export", str(run), str(earlier_export), "--overwrite"]) == 1
    [message] = capsys.readouterr().err.splitlines()
    assert f"Could not write {earlier_export}" in message and "No space left" in message
    assert read_files(earlier_export.parent) == before


@pytest.mark.parametrize(
    ("module", "tensor", "message"),
    [
        (exporting, "transformer.h.1.attn.c_attn.weight", "GPT2LMHeadModel.*differs.*--bundle"),
        (bundle, "backbone.encoder.blocks.attention.key.kernel", "The bundle does not compute"),
    ],
)
def test_files_that_compute_another_function_do_not_appear(
    tmp_path, run_of, monkeypatch, module, tensor, message
):
    save_file = module.save_file

    def save_reversed(tensors, path, **options):
        save_file(tensors | {tensor: np.ascontiguousarray(tensors[tensor][::-1])}, path, **options)

    monkeypatch.setattr(module, "save_file", save_reversed)
    with pytest.raises(PretraxError, match=message):
        pretrax.export(run_of("gpt2"), tmp_path / "out", bundle=module is bundle)
    assert not list(tmp_path.iterdir())


def test_a_card_keeps_names_and_labels_but_no_directory():
    facts = {
        "objective": {"teacher": "/home/ada/runs/big", "labels": ["/people/person"]},
        "parts": [{"lexicon": "~/words.txt"}, {"lexicon": "C:\\Users\\ada\\words.txt"}],
        "imported_from": "openai-community/gpt2",
    }
    assert remove_directories(facts) == {
        "objective": {"teacher": "big", "labels": ["/people/person"]},
        "parts": [{"lexicon": "words.txt"}, {"lexicon": "words.txt"}],
        "imported_from": "openai-community/gpt2",
    }
