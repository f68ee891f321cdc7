import logging

from tests.pretrained import tiny
from tests.pretrained.runs import tune


def test_each_line_comes_once_and_names_its_split(corpus, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tiny.wav2vec2(tmp_path / "public")
    caplog.set_level(logging.INFO, "fl_jax")
    tune(corpus, tmp_path / "public", tmp_path / "run", "train=lm_head.*", "rounds=1")
    bars = capsys.readouterr().err
    assert all(f"frozen layers on {split}  " in bars for split in ("train", "dev", "test"))
    for line in ("Keeping the frozen", "starting model on dev:", "starting model on test:"):
        assert caplog.text.count(line) == 1
