import hashlib
import http.server
import re
import shutil
import threading
from pathlib import Path

import pytest

from fl_jax.data_prep import downloads
from fl_jax.data_prep.downloads import Download, published
from fl_jax.data_prep.errors import CorpusError


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path[1:]
        start = int(re.search(r"\d+", self.headers["Range"])[0]) if server.resumes else 0
        server.asked.append((name, start))
        if name not in server.files:
            self.send_error(404)
            return
        body = server.files[name][start:]
        self.send_response(206 if server.resumes else 200)
        if server.states_length:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.breaks_after])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch, write_librispeech, write_wav):
    """A publisher on loopback, and the only one that the catalogue knows."""
    write_wav(tmp_path / "speech_commands_v0.02/yes/ann_nohash_0.wav", 100_000)
    write_librispeech(tmp_path / "dev-clean", "dev-clean")
    write_librispeech(tmp_path / "test-clean", "test-clean")
    archives = [Path(shutil.make_archive(path, "gztar", path)) for path in list(tmp_path.iterdir())]
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {path.name: path.read_bytes() for path in archives}
        server.asked, server.resumes, server.breaks_after = [], True, None
        server.states_length = True
        address = f"http://127.0.0.1:{server.server_port}"
        catalogue = [
            Download(f"{address}/{name}", len(data), hashlib.sha256(data).hexdigest(), name)
            for name, data in server.files.items()
        ]
        monkeypatch.setattr(downloads, "published", lambda dataset: catalogue)
        monkeypatch.setattr(downloads, "cache_folder", lambda: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_only_the_wanted_splits_are_fetched_and_only_once(server, prepared):
    for _ in range(2):
        rows, _, _ = prepared("librispeech", splits="dev-clean")
        assert rows == {"dev-clean": [("19", "dev-clean")]}
    assert server.asked == [("dev-clean.tar.gz", 0)]


def test_a_download_that_was_damaged_in_the_cache_is_fetched_again(server, prepared, tmp_path):
    rows, _, _ = prepared("librispeech", splits="dev-clean")
    kept = tmp_path / "cache/dev-clean.tar.gz"
    kept.write_bytes(bytes(kept.stat().st_size))
    assert prepared("librispeech", splits="dev-clean")[0] == rows


def test_downloads_and_the_corpus_are_their_owners_alone(server, prepared, tmp_path):
    *_, corpus = prepared("librispeech", splits="dev-clean")
    assert {folder.stat().st_mode & 0o777 for folder in (corpus, tmp_path / "cache")} == {0o700}


@pytest.mark.parametrize("resumes", [True, False])
def test_a_broken_transfer_is_taken_up_again(server, prepared, resumes):
    server.resumes, server.breaks_after = resumes, 150_000
    with pytest.raises(CorpusError, match="again to resume"):
        prepared("speech_commands")
    server.breaks_after = None
    assert list(prepared("speech_commands")[0].values()) == [[("ann", "yes")]]
    assert (server.asked[1][1] > 0) == resumes


@pytest.mark.parametrize("mishap", ["a page", "a page of no stated length", "an earlier break"])
def test_a_bad_answer_costs_nothing_that_was_fetched(server, prepared, tmp_path, mishap):
    name, files = "speech_commands_v0.02.tar.gz", server.files
    server.breaks_after = 150_000
    with pytest.raises(CorpusError):
        prepared("speech_commands")
    held = (tmp_path / f"cache/{name}.partial").read_bytes()
    server.resumes, server.breaks_after, server.states_length = False, 70_000, "no" not in mishap
    if "page" in mishap:
        server.files = {name: b"<html>Back soon</html>"}
    with pytest.raises(CorpusError, match="again to resume"):
        prepared("speech_commands")
    assert (tmp_path / f"cache/{name}.partial").read_bytes() == held == files[name][: len(held)]
    server.files, server.resumes, server.breaks_after = files, True, None
    assert list(prepared("speech_commands")[0].values()) == [[("ann", "yes")]]
    assert server.asked[-1] == (name, len(held))


def test_a_wrong_checksum_is_refused_and_not_kept(server, prepared):
    good = server.files["dev-clean.tar.gz"]
    server.files["dev-clean.tar.gz"] = good[::-1]
    with pytest.raises(CorpusError, match="checksum"):
        prepared("librispeech", splits="dev-clean")
    server.files["dev-clean.tar.gz"] = good
    assert list(prepared("librispeech", splits="dev-clean")[0]) == ["dev-clean"]


def test_a_missing_file_suggests_a_source(server, prepared):
    server.files.clear()
    with pytest.raises(CorpusError, match=r"Not Found.*--source"):
        prepared("speech_commands")


def test_tensorflow_datasets_ships_the_catalogue():
    files = {file.name: file for file in published("librispeech") + published("speech_commands")}
    assert {"dev-clean.tar.gz", "train-other-500.tar.gz", "speech_commands_v0.02.tar.gz"} < {*files}
    assert all(len(file.sha256) == 64 and file.url.endswith(name) for name, file in files.items())
