"""Users' text stays text, on the terminal and in files."""

import json
import unicodedata
import warnings

import numpy as np
import soundfile

from fl_jax.cli.main import main
from fl_jax.evaluation.reports import drawing
from fl_jax.runs.files import to_json, write_whole

ODD = "\x1b[2K\x9b\r\nFAKE\u202e\udc80"


def test_no_name_drives_the_terminal_or_begins_a_line(finished, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        "fl_jax.evaluation.decoding.decoder.Decoder.__call__", lambda *_: ["yes"] * 2
    )
    monkeypatch.chdir(tmp_path)
    soundfile.write("a.wav", np.full(800, 0.1), 16000)
    shared = {"audio": "a.wav", "text": "yes", "split": f"../{ODD}", f"f{ODD}": f"\ud83d{ODD}"}
    rows = [shared | {"speaker": f"{number}{ODD}", "id": f"{number}{ODD}"} for number in (1, 2)]
    rows.append(rows[0] | {"audio": f"{ODD}.wav"})
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert main(["prepare", "manifest", "--source", "rows.jsonl", "--out", "corpus\x1b\nFAKE"]) == 0
    (split,) = json.loads((tmp_path / "corpus\x1b\nFAKE/report.json").read_bytes())["splits"]
    assert main(["export", str(finished[0]), "--out", "model\x1b\nFAKE"]) == 0
    scored = ["model\x1b\nFAKE", "--data", "corpus\x1b\nFAKE", "--split", split]
    assert main(["evaluate", *scored]) == 0
    assert main(["compare", scored[0], *scored, "--by", f"f{ODD}"]) == 0
    for command in ("run", "sweep", "report", "evaluate", "bench"):
        assert main([command, ODD]) == 2
    printed = "".join(capsys.readouterr())
    assert {x for x in printed if unicodedata.category(x).startswith("C")} == {"\n"}
    assert ("FAKE" in printed, "\nFAKE" in printed) == (True, False)


def test_a_lone_surrogate_survives_json_and_breaks_no_other_file(tmp_path):
    assert json.loads(to_json({ODD: "é\\\ud83d"}).encode()) == {ODD: "é\\\ud83d"}
    write_whole(tmp_path / "page", ODD)
    figure, _ = drawing.column(1)
    drawing.label(figure, ODD)
    with warnings.catch_warnings(action="error"):
        assert len(drawing.as_files(drawing.Plot("a", "", "", figure, [{"name": ODD}]))) == 3
