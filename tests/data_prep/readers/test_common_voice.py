import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from fl_jax.data.corpus import load_corpus
from fl_jax.data_prep.errors import CorpusError
from fl_jax.data_prep.readers import common_voice

CASES = Path(__file__).parents[4] / "shared" / "cases" / "common_voice"
HEADER = "client_id path sentence locale"


def release(folder, header=HEADER, locale="", **tables):
    """Writes tables of (speaker, path, sentence), and one clip, `a.mp3`."""
    (folder / "clips").mkdir(parents=True)
    soundfile.write(folder / "clips/a.mp3", np.full(4800, 0.1), 48000)
    for name, rows in tables.items():
        lines = [header.split()]
        for row in rows:
            cells = dict(zip(HEADER.split(), (*row, locale), strict=True))
            lines.append([cells.get(column, "") for column in header.split()])
        text = "".join("\t".join(line) + "\n" for line in lines)
        (folder / f"{name}.tsv").write_text(text, encoding="utf-8")
    return folder


@pytest.mark.skipif(not CASES.exists(), reason="the Common Voice cases are not at hand")
@pytest.mark.parametrize("case", sorted(CASES.glob("*/")), ids=lambda case: case.name)
def test_outside_cases(case, prepared):
    expected = json.loads((case / "expected.json").read_bytes())
    rows, report, _ = prepared("common_voice", *case.glob("*/"))
    assert {name: sorted(map(list, pairs)) for name, pairs in rows.items()} == {
        name: sorted(pairs) for name, pairs in expected["splits"].items() if pairs
    }
    assert sorted(clip["file"] for clip in report["skipped"]) == sorted(expected["skipped"])


@pytest.mark.parametrize(
    "header",
    [
        "client_id path sentence up_votes down_votes age gender accent",
        "client_id path sentence up_votes down_votes age gender accent locale segment",
        "client_id path sentence up_votes down_votes age gender accents variant locale segment",
        "client_id path sentence_id sentence sentence_domain up_votes down_votes age gender "
        "accents variant locale segment",
    ],
)
def test_columns_are_read_by_name_and_cells_as_text(tmp_path, prepared, header):
    texts = ['"Offen bleibt es', "null", "NaN", "eins\u2028zwei", 'zu ist es"', '"Ja", rief er']
    release(tmp_path / "de", header, "de", validated=[("01", "a", text) for text in texts])
    rows, report, _ = prepared("common_voice", tmp_path)
    expected = ["offen bleibt es", "null", "nan", "eins zwei", "zu ist es", "ja rief er"]
    assert rows == {"validated": [("01", text) for text in expected]}
    assert (report["language"], report["skipped"]) == ("de", [])


def test_the_decoded_length_counts_and_bad_clips_are_listed(tmp_path, prepared):
    names = ["32000", "44100", "48000", "cut", "empty", "absent"]
    folder = release(tmp_path / "en", train=[("s", f"{name}.mp3", "hum") for name in names])
    clips = folder / "clips"
    for rate in (32000, 44100, 48000):
        soundfile.write(clips / f"{rate}.mp3", 0.3 * np.sin(np.arange(2 * rate) / 9), rate)
    whole = (clips / "48000.mp3").read_bytes()
    (clips / "cut.mp3").write_bytes(whole[: len(whole) // 2])
    assert soundfile.info(clips / "cut.mp3").duration == 2
    (clips / "empty.mp3").touch()
    with (folder / "train.tsv").open("a") as file:
        file.write('s\ta.mp3\t"broken by\na line feed"\t\n')

    _, report, out = prepared("common_voice", folder)

    train = load_corpus(out, "train")
    assert train.samples.tolist() == [len(utterance.audio) for utterance in train]
    np.testing.assert_allclose(train.samples, [32000, 32000, 32000, 16000], atol=4000)
    files = [clip["file"] for clip in report["skipped"]]
    assert files == ["train.tsv, line 8", "train.tsv, line 9", "empty.mp3", "absent.mp3"]


def test_validated_is_stored_only_when_asked_for_or_in_place_of_train(tmp_path):
    row = [("s", "a.mp3", "hum")]
    full = release(tmp_path / "full", train=row, test=row, validated=row, other=row, reported=[])
    small = release(tmp_path / "small", train=[], test=row, validated=row)
    assert list(common_voice.read(source=full).splits) == ["train", "test"]
    assert list(common_voice.read(source=full, splits=["validated"]).splits) == ["validated"]
    assert list(common_voice.read(source=small).splits) == ["validated"]
    with pytest.raises(CorpusError, match=r"from: train, test, other, validated\."):
        common_voice.read(source=full, splits=["reported"])


def test_the_language_comes_from_the_release_or_the_user(tmp_path, prepared):
    rows = [("s", "a.mp3", "Señor Müller")]
    release(tmp_path / "es", locale="es", train=rows)
    release(tmp_path / "renamed", locale="de", train=rows)
    assert prepared("common_voice", tmp_path / "renamed")[0]["train"] == [("s", "senor müller")]
    with pytest.raises(CorpusError, match="--language, from: es, renamed"):
        prepared("common_voice", tmp_path)
    with pytest.raises(CorpusError, match=r"'es'.*--alphabet"):
        prepared("common_voice", tmp_path / "es")
    stored, report, _ = prepared("common_voice", tmp_path, language="es", alphabet="a-zñ")
    assert stored["train"] == [("s", "señor muller")]
    assert (report["language"], report["alphabet"]) == ("es", "abcdefghijklmnopqrstuvwxyzñ")


def test_an_early_archive_is_named_after_its_language(tmp_path, prepared):
    folder = release(tmp_path / "x", "client_id path sentence", train=[("s", "a", "Noël")])
    archive = shutil.make_archive(tmp_path / "fr", "gztar", folder)
    assert prepared("common_voice", archive)[0] == {"train": [("s", "noël")]}
