"""A run folder in Cloud Storage, as an emulator on loopback plays it."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import pytest
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import HANDLERS, create_server
from support import losses_of, train

import pretrax

pytestmark = pytest.mark.integration

SCRIPT = """
import json, sys
import pretrax
from etils import epath

settings, out = json.loads(sys.argv[1]), sys.argv[2]
config, run = pretrax.get_config("modern", settings), epath.Path("gs://runs/a")
pretrax.train(config, str(run))
kept = sorted(path.name for path in (run / "checkpoints").iterdir())
# As if it had been killed during its last save.
(run / "result.json").unlink()
(run / "checkpoints" / "6" / "commit_success.txt").unlink()
pretrax.train(config, str(run))
pretrax.export(str(run), out)
log = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
print(json.dumps([kept, [[line["step"], line["loss"]] for line in log]]))
"""


@pytest.fixture
def emulated(monkeypatch):
    def download(request, response, storage, plain=objects.download):
        """With a header that the real service sends, and TensorStore needs."""
        plain(request, response, storage)
        with contextlib.suppress(NotFound):
            stored = storage.get_file_obj(
                request.params["bucket_name"], request.params["object_id"]
            )
            response["x-goog-generation"] = stored["generation"]

    for _, methods in HANDLERS:
        if methods.get("GET") is objects.download:
            monkeypatch.setitem(methods, "GET", download)
    monkeypatch.setattr(objects, "download", download)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="runs")
    server.start()
    here = f"127.0.0.1:{port}"
    # No client may look for credentials or for a bucket anywhere else.
    yield {name: value for name, value in os.environ.items() if "GOOGLE" not in name} | {
        "STORAGE_EMULATOR_HOST": f"http://{here}",
        "TENSORSTORE_GCS_HTTP_URL": f"http://{here}",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "FSSPEC_GCS_TOKEN": "anon",
        "CLOUDSDK_CONFIG": os.devnull,
        "NO_GCE_CHECK": "True",
        **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), here),
    }
    server.stop()


def test_a_run_in_a_bucket_prunes_resumes_and_exports(tmp_path, corpus, emulated):
    settings = corpus | {"train.checkpoint_every": 2}
    train(tmp_path / "local", settings)
    command = [sys.executable, "-c", SCRIPT, json.dumps(settings), tmp_path / "out"]
    done = subprocess.run(command, env=emulated, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    kept, losses = json.loads(done.stdout)
    assert kept == ["4", "6"] and "Resuming from step 4" in done.stderr
    assert list(map(tuple, losses)) == losses_of(tmp_path / "local")
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_any_other_address_is_refused_and_not_taken_for_a_folder(corpus):
    with pytest.raises(pretrax.PretraxError, match="not on a file system"):
        train("s3://runs/a", corpus)
    with pytest.raises(pretrax.PretraxError, match="not on a file system"):
        pretrax.sweep("objectives", "gs://runs/a")
