from fl_jax.cli.main import main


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
        "  gone.wav: no such file",
    ]:
        assert line in out.splitlines()
    assert "warning: train and test share 1 of their speakers" in err
