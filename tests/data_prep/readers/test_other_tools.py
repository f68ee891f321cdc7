"""One small corpus, as each tool would leave it, prepares to the same utterances."""

import gzip
import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile

from fl_jax.data.corpus import load_corpus
from tests.data_prep.recordings import chirp

SOUND = np.rint(chirp(3) * 2**15) / 2**15
# id, speaker, text, start, end
ROWS = [("a", 7, "Go on", 1.5, 3), ("b", 12, "Stop!", 0, 0.5), ("c", 7, "null", 0.25, 2)]
DECOY = np.full_like(SOUND, 0.25)


def piece(start, end):
    return SOUND[int(16000 * start) : int(16000 * end)]


def flac(samples):
    soundfile.write(file := io.BytesIO(), np.int16(samples * 2**15), 16000, format="FLAC")
    return file.getvalue()


def json_lines(path, records):
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def table(path, header, row, separator=","):
    lines = [row.format(*cells, *(int(16000 * time) for time in cells[3:])) for cells in ROWS]
    path.write_text("\n".join([header, *lines]).replace(",", separator))


def nemo(folder):
    fields = ("id", "speaker", "text", "offset", "duration")
    rows = (dict(zip(fields, (*row[:4], row[4] - row[3]), strict=True)) for row in ROWS)
    json_lines(folder / "train.json", (row | {"audio_filepath": "long.flac"} for row in rows))


def nemo_of_whole_files(folder):
    rows = ({"audio_filepath": f"{x[0]}.flac", "speaker": x[1], "text": x[2]} for x in ROWS)
    json_lines(folder / "train.json", (row | {"duration": 0.1} for row in rows))


def speechbrain_csv(folder):
    table(
        folder / "t.csv", "ID,spk_id,wrd,start,stop,wav", "{0},{1},{2},{5},{6},$data_root/long.flac"
    )


def speechbrain_json(folder):
    def part(start, end):
        return {"file": "{data_root}/long.flac", "start": 16000 * start, "stop": 16000 * end}

    rows = {x[0]: {"wav": part(*x[3:]), "words": x[2], "spk_id": x[1]} for x in ROWS}
    (folder / "train.json").write_text(json.dumps(rows, indent=2))


def spreadsheet(folder):
    header = "\ufeffMy clips\n,,\nID,Speaker ID,Transcript,Start,End,File name,Channel"
    table(path := folder / "t.csv", header, "{0},{1},{2},{3},{4},stereo.flac,B\r\n,,,", ";")
    path.write_text(path.read_text().replace(".5", ",5").replace(".25", ",25"))


def audio_folder(folder):
    table(folder / "metadata.csv", "file_name,speaker_id,transcription", "{0}.flac,{1},{2}")


def parquet(folder):
    rows = [
        {"audio": {"bytes": flac(piece(*times)), "path": f"{name}.flac"}}
        | {"client_id": speaker, "sentence": text, "begin_time": 5.0}
        for name, speaker, text, *times in ROWS
    ]
    for number, shard in enumerate([rows[:2], rows[2:]]):
        path = folder / f"train-0000{number}-of-00002.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(shard), path)


RECORDING = {
    "id": "r",
    "sources": [{"type": "file", "channels": [0, 1], "source": "stereo.flac"}],
    "sampling_rate": 16000,
    "duration": 3.0,
}


def supervision(name, speaker, text, start, end):
    place = {"recording_id": "r", "start": start, "duration": end - start, "channel": 1}
    return {"id": name, "speaker": str(speaker), "text": text} | place


def lhotse(folder):
    json_lines(folder / "x_recordings_train.jsonl.gz", [RECORDING])
    json_lines(folder / "x_supervisions_train.jsonl.gz", (supervision(*row) for row in ROWS))


def lhotse_cuts(folder):
    cut = {"id": "cut", "channel": 1, "recording": RECORDING, "type": "MonoCut"}
    cuts = (
        cut | {"start": start, "supervisions": [supervision(*said, 0, end - start)]}
        for *said, start, end in ROWS
    )
    json_lines(folder / "cuts_train.jsonl.gz", cuts)


def kaldi(folder):
    (folder / "wav.scp").write_text("r flac -cds stereo.flac |")
    for name, row in {"text": "{2}", "utt2spk": "{1}", "segments": "r,{3},{4},1"}.items():
        table(folder / name, "", "{0}," + row, " ")
    return "kaldi"


def spontaneous_speech(folder):
    (folder / "audios").symlink_to(".")
    header = "client_id,audio_file,transcription,split"
    table(path := folder / "ss-corpus-en.tsv", header, "{1},{0}.flac,[noise] {2},train", "\t")
    path.write_text(path.read_text() + "\n9\ta.flac\t\tunassigned")
    return "common_voice"


@pytest.mark.parametrize(
    "write",
    [
        *(nemo, nemo_of_whole_files, speechbrain_csv, speechbrain_json, spreadsheet, audio_folder),
        *(parquet, lhotse, lhotse_cuts, kaldi, spontaneous_speech),
    ],
)
def test_each_form_gives_the_same_utterances(tmp_path_factory, prepared, write):
    folder = tmp_path_factory.mktemp("source")
    (folder / "long.flac").write_bytes(flac(SOUND))
    (folder / "stereo.flac").write_bytes(flac(np.stack([DECOY, SOUND], axis=1)))
    for name, _, _, *times in ROWS:
        (folder / f"{name}.flac").write_bytes(flac(piece(*times)))
    rows, _, out = prepared(write(folder) or "manifest", folder)
    assert rows == {"train": [("7", "go on"), ("12", "stop"), ("7", "null")]}
    for utterance, (name, _, _, *times) in zip(load_corpus(out, "train"), ROWS, strict=True):
        assert utterance.id == name
        np.testing.assert_array_equal(utterance.audio, piece(*times))


def test_a_folder_for_each_split(tmp_path, write_wav, prepared):
    for split in ("train", "validation"):
        write_wav(tmp_path / split / "a.wav")
        json_lines(tmp_path / split / "metadata.jsonl", [{"file_name": "a.wav", "text": split}])
    rows, report, _ = prepared("manifest", tmp_path)
    assert [text for ((_, text),) in rows.values()] == list(rows) == ["train", "validation"]
    assert report["splits_without_speakers"] == ["train", "validation"]
