import subprocess
import sys

from fl_jax.cli.main import main
from fl_jax.data.corpus import read_report
from fl_jax.data_prep.audio import encoding


def test_the_summary_and_the_warning(tmp_path, write_wav, capsys):
    write_wav(tmp_path / "a.wav", 16000)
    rows = ["a.wav,Café 42!,ann,train"] + ["a.wav,no!,bob,train"] * 3
    rows += ["a.wav,yes,bob,test", "gone.wav,yes,cy,test"]
    (tmp_path / "m.csv").write_text("\n".join(["audio,text,speaker,split", *rows]), "utf-8")

    assert main(["prepare", "manifest", "--source", f"{tmp_path}", "--out", f"{tmp_path}/o"]) == 0

    out, err = capsys.readouterr()
    for line in [
        "train: 4 utterances, 2 speakers, 0.00 h",
        "  seconds a speaker: min 1.0, p10 1.2, median 2.0, p90 2.8, max 3.0",
        "characters dropped: 6 ('!' 4, '4' 1, '2' 1)",
        "characters transliterated: 1 ('é' 1)",
        "digits dropped, in 1 transcripts: 'Café 42!' became 'cafe'",
        "  gone.wav: no such file",
    ]:
        assert line in out.splitlines()
    assert "warning: train and test share 1 of their speakers" in err


def test_processes_give_what_threads_give(tmp_path, write_wav, prepared, monkeypatch):
    write_wav(tmp_path / "a.wav", 16000)
    rows = [f"a.wav,yes,s{k % 7},{k / 250 if k % 2 else ''}" for k in range(220)] + ["b.wav,no,s,"]
    (tmp_path / "m.csv").write_text("\n".join(["audio,text,speaker,offset", *rows]))
    command = ["-m", "fl_jax", "prepare", "manifest", "--source", "m.csv", "--out", "o"]
    subprocess.run([sys.executable, *command], cwd=tmp_path, check=True)
    monkeypatch.setattr(encoding, "_LEAST_FILES_FOR_PROCESSES", 1000)
    assert read_report(tmp_path / "o") == prepared("manifest", tmp_path / "m.csv")[1]
