"""TFDS's own builders, without TensorFlow, on a loopback mock of their downloads."""

import http.server
import io
import socket
import sys
import tarfile
import threading
import zipfile
from collections import Counter
from urllib.parse import urlsplit

import pytest
import requests
from tensorflow_datasets.core import shuffle
from tensorflow_datasets.core.download import download_manager
from tensorflow_datasets.core.utils import gcs_utils

from pretrax.data.settings import DataSettings
from pretrax.data.sources import Source
from pretrax.errors import PretraxError

TRAIN = ["A slow, grey film.", "Très bien joué.", "Nobody laughed."]
HELD_OUT = ["Worth the wait."]
LM1B = "1-billion-word-language-modeling-benchmark-r13output"


def create_tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(text.encode())
            archive.addfile(info, io.BytesIO(text.encode()))
    return buffer.getvalue()


def create_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def format_lines(template, texts):
    return "".join(template.format(text) + "\n" for text in texts)


DOWNLOADS = {
    "/~amaas/data/sentiment/aclImdb_v1.tar.gz": create_tar(
        {f"aclImdb/train/neg/{index}_1.txt": text for index, text in enumerate(TRAIN)}
        | {"aclImdb/test/pos/0_9.txt": HELD_OUT[0], "aclImdb/train/unsup/0_0.txt": "Unrated."}
    ),
    # Google Drive first answers with a confirmation page.
    "/uc": b'<form action="/ag_news_csv.tar.gz"><input name="confirm" value="t"></form>',
    "/ag_news_csv.tar.gz": create_tar(
        {
            "ag_news_csv/train.csv": format_lines('"1","Title","{}"', TRAIN),
            "ag_news_csv/test.csv": format_lines('"4","Title","{}"', HELD_OUT),
        }
    ),
    "/glue/data/SST-2.zip": create_zip(
        {
            "SST-2/train.tsv": "sentence\tlabel\n" + format_lines("{}\t0", TRAIN),
            "SST-2/dev.tsv": "sentence\tlabel\n" + format_lines("{}\t1", TRAIN[:1]),
            "SST-2/test.tsv": "index\tsentence\n" + format_lines("0\t{}", HELD_OUT),
        }
    ),
    f"/lm-benchmark/{LM1B}.tar.gz": create_tar(
        {
            f"{LM1B}/training-monolingual.tokenized.shuffled/news.en-00001": "\n".join(TRAIN),
            f"{LM1B}/heldout-monolingual.tokenized.shuffled/news.en.heldout-00000": HELD_OUT[0],
        }
    ),
    "/karpathy/char-rnn/master/data/tinyshakespeare/input.txt": b"a" * 90 + b"b" * 5 + b"c" * 5,
}


@pytest.fixture
def requested_paths(monkeypatch, tmp_path):
    """Serve `DOWNLOADS` on loopback, send every request there, and return the paths requested."""
    paths = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(urlsplit(self.path).path)
            self.send_response(200 if paths[-1] in DOWNLOADS else 404)
            self.end_headers()
            self.wfile.write(DOWNLOADS.get(paths[-1], b""))

        def log_message(self, *args):
            pass

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    send_request = requests.Session.request
    resolve_address = socket.getaddrinfo

    def send_to_mock(session, method, url, **options):
        session.trust_env = False
        mock_url = urlsplit(url)._replace(scheme="http", netloc=f"127.0.0.1:{server.server_port}")
        return send_request(session, method, mock_url.geturl(), **options)

    def resolve_mock_only(host, port, *args, **options):
        assert (host, port) == server.server_address
        return resolve_address(host, port, *args, **options)

    assert gcs_utils._is_gcs_disabled
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(requests.Session, "request", send_to_mock)
    monkeypatch.setattr(socket, "getaddrinfo", resolve_mock_only)
    # The recorded checksums are those of the real downloads.
    monkeypatch.setattr(
        download_manager.DownloadManager, "_register_or_validate_checksums", lambda *_, **__: None
    )
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield paths
    server.shutdown()
    server.server_close()


def read_texts(name, part="train", **values):
    source = Source.find(f"tfds:{name}", part, DataSettings(**values))
    return sorted(piece.text for piece in source.pieces(Counter()))


@pytest.mark.parametrize("name", ["imdb_reviews", "ag_news_subset", "glue/sst2", "lm1b"])
def test_a_catalogue_set_is_downloaded_once_and_read(requested_paths, capsys, name):
    assert read_texts(name) == sorted(TRAIN)
    assert requested_paths
    requested_paths.clear()
    assert read_texts(name, "test") == HELD_OUT
    assert not requested_paths
    assert "tensorflow" not in sys.modules
    assert capsys.readouterr().out == ""


def test_a_builder_that_opens_files_with_gfile_works(requested_paths):
    assert read_texts("tiny_shakespeare", "valid") == ["bbbbb"]


def test_a_split_too_large_to_shuffle_in_memory_is_prepared(requested_paths, monkeypatch):
    monkeypatch.setattr(shuffle, "MAX_MEM_BUFFER_SIZE", 1)
    assert read_texts("lm1b") == sorted(TRAIN)


@pytest.mark.parametrize(
    ("name", "field", "message"),
    [
        ("c4/en", "text", "needs Apache Beam"),
        ("wikipedia/20230601.en", "text", "needs Apache Beam"),
        ("xsum", "document", "needs a manual download"),
        ("imdb_reviews", "review", "has no field 'review'"),
        ("glue/mnli", "text", "has no field 'text'.*'hypothesis', 'premise'"),
        ("cifar10", "text", "has no field 'text'"),
    ],
)
def test_a_set_that_cannot_work_is_refused_before_any_download(
    requested_paths, name, field, message
):
    with pytest.raises(PretraxError, match=message):
        read_texts(name, field=field)
    assert not requested_paths


def test_a_failed_download_is_one_message(requested_paths):
    with pytest.raises(PretraxError, match=r"cannot provide glue/cola: .*HTTP code: 404"):
        read_texts("glue/cola")
