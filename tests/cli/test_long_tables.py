"""The WER is still on a screen of 24 lines when the command ends."""

import pytest

from fl_jax.cli.main import main

EDITS = {"substitutions": 1, "deletions": 0, "insertions": 0}
SCORES = {"wer": 12.3, "cer": 4.5, "words": 9, "interval": None, "small": False} | EDITS
DATA = {"corpus": "mine", "fingerprint": "f", "split": "test", "normalizer": "standard"}


@pytest.mark.parametrize("by", [[], ["--by", "town"]])
def test_evaluate_with_thousands_of_speakers(by, monkeypatch, capsys):
    each = {f"s{k}": SCORES | {"wer": k / 100, "speakers": 1} for k in range(8000)}
    found = SCORES | DATA | {"held_out": None, "synthetic": False, "utterances": 8000}
    found |= {"worst_decile_wer": 76, "speakers": each, "groups": each}
    monkeypatch.setattr("fl_jax.evaluation.evaluate.evaluate", lambda *_, **__: found)
    assert main(["evaluate", "run", *by]) == 0
    screen = "\n".join(capsys.readouterr().out.splitlines()[-20:])
    assert "test WER 12.3%" in screen
    assert "s7999" in screen
