import pytest
from support import train

import pretrax
from pretrax.cli.main import main
from pretrax.models.devices import Device


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        (["train.batch_size=1e8"], "1,048,576"),
        (["data.length=1e9"], "1,048,576"),
        (["model.width=1e8"], "65,536"),
        (["model.layers=1e8"], "1,024"),
        (["train.steps=1e12"], "2,147,483,647"),
        (["train.batch_size=500000", "data.length=2048"], "268,435,456 tokens"),
    ],
)
def test_an_absurd_size_is_refused_before_the_text_is_read(tmp_path, capsys, settings, limit):
    flags = [f"--config.{setting}" for setting in [*settings, "data.train=missing.jsonl"]]
    assert main(["train", f"--workdir={tmp_path / 'run'}", *flags]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith(f"error: {settings[0].partition('=')[0]}=")
    assert f"limit of {limit}" in message
    assert not (tmp_path / "run").exists()


def test_a_model_larger_than_the_hosts_memory_is_refused(tmp_path, corpus, monkeypatch):
    small_device = Device.here()._replace(memory=1000)
    monkeypatch.setattr(Device, "here", lambda: small_device)
    with pytest.raises(pretrax.PretraxError, match="Out of memory"):
        train(tmp_path, corpus)
