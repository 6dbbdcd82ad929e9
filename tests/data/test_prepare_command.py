import json

from pretrax.cli.main import main


def test_prepare_reports_each_part(tmp_path, capsys):
    (tmp_path / "train.csv").write_text("Body\nabc\nde\n")
    (tmp_path / "valid.txt").write_text("f")
    settings = {
        "train": tmp_path / "train.csv",
        "valid": tmp_path / "valid.txt",
        "field": "body",
        "vocab_size": 262,
    }
    command = ["prepare", *(f"--config.data.{key}={value}" for key, value in settings.items())]
    assert main(command) == 0
    assert capsys.readouterr().out.startswith("train: 2 documents, 7 tokens, 0.00% unknown\n")
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["valid"]["tokens"] == 2
