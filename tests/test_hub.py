import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

import pretrax
from pretrax import hub
from pretrax.errors import PretraxError
from pretrax.exchange.cards import model_card
from pretrax.training.stored import StoredRun

OLD_COMMIT = "1" * 40
NEW_COMMIT = "2" * 40
REVISIONS = {"main": NEW_COMMIT, "v1": OLD_COMMIT, OLD_COMMIT: OLD_COMMIT, NEW_COMMIT: NEW_COMMIT}
COMMITS = {
    OLD_COMMIT: {"config.json": b'{"layers": 1}'},
    NEW_COMMIT: {"config.json": b'{"layers": 2}', "vocab.txt": b"a\nb\n", "weights.bin": b"pickle"},
}


class Mirror(BaseHTTPRequestHandler):
    """Serve `server.commits` as some/model and some/gated, with the hub's error codes."""

    def do_HEAD(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")[2:]
        repository, endpoint, revision, filename = [*parts, "", "", ""][:4]
        if repository == "overloaded":
            return self.send_failure(403, "")
        if repository not in ("model", "gated"):
            return self.send_failure(401, "RepoNotFound")
        commit = REVISIONS.get(revision or "main")
        if commit is None:
            return self.send_failure(404, "RevisionNotFound")
        files = self.server.commits[commit]
        if endpoint == "resolve" and repository == "gated":  # its metadata is public
            return self.send_failure(401, "GatedRepo")
        if endpoint == "resolve":
            body = files[filename]
        elif endpoint == "tree":
            tree = [{"type": "file", "path": n, "size": len(b), "oid": n} for n, b in files.items()]
            body = json.dumps(tree).encode()
        else:
            body = json.dumps({"id": f"some/{repository}", "sha": commit}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def send_failure(self, status, error_code):
        self.send_response(status)
        self.send_header("X-Error-Code", error_code)
        self.send_header("Content-Length", "0")
        self.end_headers()
        return b""

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Point the hub client at a loopback server, with an empty cache and timeouts of decades."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.commits = dict(COMMITS)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_ETAG_TIMEOUT": 1_500_000_000,
            "HF_HUB_DOWNLOAD_TIMEOUT": 1_500_000_000,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        yield server
        server.shutdown()


def test_download_returns_the_matching_files_of_the_main_branch(mirror):
    directory = hub.download("some/model", ["*.json", "*.txt"], "a directory")
    files = {path.name: path.read_bytes() for path in directory.iterdir()}
    assert files == {"config.json": b'{"layers": 2}', "vocab.txt": b"a\nb\n"}
    assert hub.get_commit(directory) == NEW_COMMIT


@pytest.mark.parametrize("revision", ["v1", OLD_COMMIT])
def test_a_revision_selects_its_commit_although_main_is_cached(mirror, revision):
    hub.download("some/model", ["config.json"], "a directory")
    directory = hub.download(f"some/model@{revision}", ["config.json"], "a directory")
    assert (directory / "config.json").read_bytes() == b'{"layers": 1}'
    assert hub.get_commit(directory) == OLD_COMMIT


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("some/gated", "^some/gated is a gated repository.*Request access.*HF_TOKEN"),
        ("some/missing", "^some/missing is not a directory, and the hub has no public repository"),
        ("not/a/name", "^not/a/name is not a directory, and the hub has no public repository"),
        ("some/model@v9", "^some/model has no revision 'v9'"),
        (f"some/model@{'3' * 40}", "^some/model has no revision '333"),
        ("some/overloaded", "the hub refused the request for it: .*403"),
    ],
)
def test_a_failed_download_names_its_cause(mirror, name, message):
    with pytest.raises(PretraxError, match=message):
        hub.download(name, ["*.json"], "a directory")


def test_offline_mode_serves_the_cache_and_is_named_for_a_miss(mirror, monkeypatch):
    directory = hub.download("some/model", ["*.json"], "a directory")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.download("some/model", ["*.json"], "a directory") == directory
    with pytest.raises(PretraxError, match="HF_HUB_OFFLINE forbids a download"):
        hub.download("some/model@v1", ["*.json"], "a directory")


def test_an_unreachable_hub_is_not_reported_as_a_wrong_name(mirror, monkeypatch):
    monkeypatch.setattr(Mirror, "do_GET", lambda handler: None)  # closes without a response
    with pytest.raises(PretraxError, match="the hub could not be reached"):
        hub.download("some/model", ["*.json"], "a directory")


@pytest.mark.parametrize(("name", "revision"), [("some/model", "v1"), ("some/model@v1", None)])
def test_an_import_takes_a_revision_and_records_its_commit(mirror, tmp_path, name, revision):
    stored_export = Path(__file__).parent / "stored" / "format-1" / "exported"
    mirror.commits[OLD_COMMIT] = {path.name: path.read_bytes() for path in stored_export.iterdir()}
    run = tmp_path / "run"
    assert pretrax.import_model(name, run, revision=revision)["revision"] == OLD_COMMIT
    resolved = json.loads((run / "config.json").read_text())["resolved"]
    assert (resolved["imported_from"], resolved["revision"]) == ("some/model", OLD_COMMIT)
    assert f'"revision": "{OLD_COMMIT}"' in model_card(StoredRun(run), 0, "", generator=False)


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(mirror, tmp_path):
    mirror.commits[NEW_COMMIT] = {
        "config.json": b'{"model_type": "bart"}',
        "model.safetensors": b"0",
    }
    with pytest.raises(PretraxError, match="model_type 'bart'"):
        pretrax.import_model("some/model", tmp_path / "run")
    assert not list(tmp_path.rglob("model.safetensors"))


def test_a_revision_is_refused_for_a_directory_or_beside_another(mirror, tmp_path):
    with pytest.raises(PretraxError, match="Drop --revision"):
        pretrax.import_model(tmp_path, tmp_path / "run", revision="v1")
    with pytest.raises(PretraxError, match="Give only one"):
        pretrax.import_model("some/model@v2", tmp_path / "run", revision="v1")
