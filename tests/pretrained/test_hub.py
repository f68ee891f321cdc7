"""Against a hub on this machine, which serves one model in two commits."""

import hashlib
import http.server
import json
import re
import threading

import huggingface_hub
import numpy as np
import pytest

import fl_jax
from tests.pretrained import tiny
from tests.pretrained.runs import tune

FIRST, SECOND = "1" * 40, "2" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        commits, path = self.server.commits, self.path.partition("?")[0]
        self.server.requests.append(path)
        found = re.fullmatch(r"(?:/api/models)?/org/model/(\w+)/(\w+)/?(.*)", path)
        if not found:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        verb, commit, name = found[1], found[2].replace("main", max(commits)), found[3]
        if verb != "resolve" and self.server.outages:
            self.server.outages -= 1
            return self.answer(418, b"", {})  # After a 503, the library waits and retries.
        if commit not in commits:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = {file.name: file.read_bytes() for file in commits[commit].iterdir()}
        ids = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        if verb == "resolve":
            return self.answer(200, files[name], {"X-Repo-Commit": commit, "ETag": ids[name]})
        tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": ids[n]} for n in files]
        info = {"id": "org/model", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return self.answer(200, json.dumps(tree if verb == "tree" else info).encode(), {})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body, headers):
        self.send_response(status)
        for pair in (*headers.items(), ("Content-Length", len(body))):
            self.send_header(*pair)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    tiny.wav2vec2(tmp_path / "first")
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.commits, server.requests = {FIRST: tmp_path / "first"}, []
    server.outages = 0
    constants, address = huggingface_hub.constants, f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_run_keeps_to_its_commit_and_then_needs_no_network(hub, corpus, tmp_path):
    run, (clip,) = tmp_path / "run", tiny.noise(2000)
    settings = ["train=lm_head.*", "server.learning_rate=0"]
    tune(corpus, "hf:org/model", run, *settings)
    assert json.loads((run / "run.json").read_text())["pretrained"]["revision"] == FIRST
    tiny.wav2vec2(tmp_path / "second", tokens=tiny.BLANK_LAST)
    hub.commits[SECOND] = tmp_path / "second"
    assert fl_jax.load_model("hf:org/model").logits(clip).shape[1] == len(tiny.BLANK_LAST)

    expected = fl_jax.load_model(f"hf:org/model@{FIRST}").logits(clip)
    hub.requests.clear()
    tune(corpus, "hf:org/model", run, *settings)
    np.testing.assert_array_equal(fl_jax.load_model(run).logits(clip), expected)
    assert hub.requests == []
    with pytest.raises(fl_jax.UsageError, match="init_from was"):
        tune(corpus, f"hf:org/model@{SECOND}", run, *settings)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf:org/other", "no model org/other"),
        ("hf:org/model@v9", "no revision v9"),
        ("hf:a/b/c", "Write hf:ORG/NAME"),
        ("hf:", "Write hf:ORG/NAME"),
    ],
)
def test_a_name_that_the_hub_lacks_is_refused(name, message, hub):
    with pytest.raises(fl_jax.UsageError, match=message):
        fl_jax.load_model(name)


def test_another_architecture_is_refused_before_its_weights_are_fetched(hub):
    (hub.commits[FIRST] / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(fl_jax.UsageError, match="type 'bert'"):
        fl_jax.load_model("hf:org/model")
    assert all(path.endswith("config.json") for path in hub.requests)


def test_without_a_network_the_error_says_so(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(fl_jax.UsageError, match=r"(?s)Cannot download hf:org/model.*network"):
        fl_jax.load_model("hf:org/model")


def test_an_outage_is_named_and_a_short_one_is_outlasted(hub):
    hub.outages = 2
    with pytest.raises(fl_jax.UsageError, match=r"Cannot download hf:org/model.*418"):
        fl_jax.load_model("hf:org/model")
    hub.outages, (clip,) = 1, tiny.noise(2000)
    expected = fl_jax.load_model(hub.commits[FIRST]).logits(clip)
    np.testing.assert_array_equal(fl_jax.load_model("hf:org/model").logits(clip), expected)


def test_only_a_real_download_shows_a_bar(hub, capsys):
    fl_jax.load_model("hf:org/model")
    assert "Fetching" in capsys.readouterr().err
    fl_jax.load_model("hf:org/model")
    assert capsys.readouterr().err == ""


def test_only_a_pickle_is_called_one(hub):
    (hub.commits[FIRST] / "model.safetensors").unlink()
    with pytest.raises(fl_jax.UsageError, match="copy the whole model again"):
        fl_jax.load_model(hub.commits[FIRST])
    (hub.commits[FIRST] / "pytorch_model.bin").touch()
    with pytest.raises(fl_jax.UsageError, match="Pickled"):
        fl_jax.load_model("hf:org/model")


def test_weights_that_were_damaged_in_the_cache_are_refused(hub, tmp_path):
    fl_jax.load_model("hf:org/model")
    (file,) = (tmp_path / "hub").rglob("model.safetensors")
    file.write_bytes(file.read_bytes()[:-8] + b"12345678")
    with pytest.raises(fl_jax.UsageError, match=r"blobs.*damaged"):
        fl_jax.load_model("hf:org/model")


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "hub").touch()
    with pytest.raises(fl_jax.UsageError, match=r"Cannot write .*hub: Not a directory.*HF_HOME"):
        fl_jax.load_model("hf:org/model")
