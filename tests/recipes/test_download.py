import hashlib
import http.server
import threading
import urllib.error
import urllib.request
from unittest import mock

import pytest

from fusezoo.recipes.data.sources import download
from fusezoo.recipes.errors import RecipeError
from fusezoo.recipes.train import compose
from tests.recipes.running import failure, train

TEXT = b"First Citizen:\nBefore we go on, a line of our own.\n" * 20
SHA256 = hashlib.sha256(TEXT).hexdigest()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    return tmp_path / "cache/fusezoo"


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests += 1
            self.send_response(self.server.status)
            self.send_header("Content-Length", str(len(TEXT)))
            self.end_headers()
            self.wfile.write(self.server.body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status, server.body = 0, 200, TEXT
        server.url = f"http://127.0.0.1:{server.server_port}/input.txt"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_downloads_once(server, tmp_path):
    source = ("data=shakespeare", f"data.url={server.url}", f"data.sha256='{SHA256}'")
    for name in ("first", "second"):
        assert train(tmp_path / name, *source).summary["characters"] == len(TEXT)
    assert server.requests == 1


def test_damaged_copy_is_fetched_again(server):
    download(server.url, SHA256).write_bytes(b"damaged")
    assert download(server.url, SHA256).read_bytes() == TEXT


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [(200, TEXT.upper(), "sha256"), (200, TEXT[:99], "sha256"), (404, TEXT, "Not Found")],
    ids=["altered", "cut short", "missing"],
)
def test_bad_download_is_not_kept(server, cache, status, body, expected):
    server.status, server.body = status, body
    with pytest.raises(RecipeError, match=expected):
        download(server.url, SHA256)
    assert not list(cache.glob("*.txt*"))


def test_without_a_network_it_says_what_to_do(tmp_path, capsys):
    with mock.patch.object(urllib.request, "urlopen", side_effect=urllib.error.URLError("offline")):
        line = failure(capsys, train, tmp_path / "run", "data=shakespeare")
    assert "offline" in line
    assert "data.path=FILE" in line


def test_checksum_is_that_of_tiny_shakespeare(data_file):
    digest = hashlib.sha256(data_file("tinyshakespeare.txt").read_bytes()).hexdigest()
    assert compose("data=shakespeare")["data"]["sha256"] == digest
