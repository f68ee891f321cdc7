import shutil

import pytest

from fl_jax.data.corpus import load_corpus
from fl_jax.data_prep.errors import CorpusError
from fl_jax.data_prep.readers import manifest

CLEAN = 'audio,text,speaker,split\nw/a.wav,"Yes, sir",007,\nw/b.wav,null,7,test\n'
HEADER = "audio,text,speaker\n"
SAVED = {
    "clean.csv": CLEAN,
    "sheet.csv": "\ufeffMy audio, by speaker;;;\r\n;;;\r\nAudio;Text; SPEAKER ;Split\r\n"
    "w\\a.wav;Yes, sir;007;\r\n;;;\r\n\r\nw\\b.wav;null;7;Test\r\n;;;\r\n",
    "typed.txt": 'speaker, text, audio, split\r007, "Yes,\rsir", w/a.wav\r7, null, w/b.wav, test.',
    "tabs.tsv": '"audio"\ttext\tspeaker\tsplit\tnote\nw/a.wav\t"Yes sir\t"007"\t\t\n'
    'w/b.wav\tnull"\t7\ttest\tx\n',
    "lines.jsonl": '\ufeff{"Audio": "w/a.wav", "text": "Yes, sir", "speaker": "007", "n": [1]}\n\n'
    '{"audio": "w/b.wav", "text": "null", "speaker": 7, "split": "test"}\r\n',
}


@pytest.fixture
def folder(tmp_path, write_wav):
    write_wav(tmp_path / "source/w/a.wav")
    write_wav(tmp_path / "source/w/b.wav")
    return tmp_path / "source"


@pytest.mark.parametrize("name", SAVED)
def test_however_it_was_saved(folder, prepared, name):
    (folder / name).write_bytes(SAVED[name].encode())
    rows, report, _ = prepared("manifest", folder / name)
    assert rows == {"train": [("007", "yes sir")], "test": [("7", "null")]}
    assert report["skipped"] == report["shared_speakers"] == []


def test_a_folder_or_archive_with_one_manifest(folder, prepared):
    (folder / "clips.csv").write_text(CLEAN)
    archive = shutil.make_archive(folder.with_name("all"), "zip", folder.parent, "source")
    assert prepared("manifest", archive, splits="test")[0] == {"test": [("7", "null")]}
    (folder / "more.tsv").touch()
    with pytest.raises(CorpusError, match=r"found clips\.csv, more\.tsv"):
        prepared("manifest", folder)


def test_a_split_may_have_any_name(folder, prepared):
    names = ["all", "dev.clean", "Held out", "../up", "-", "été"]
    lines = "".join(f"w/a.wav,yes,ann,{name}\n" for name in names)
    (folder / "m.csv").write_text("audio,text,speaker,split\n" + lines, encoding="utf-8")
    assert list(prepared("manifest", folder)[0]) == names


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.csv", "", "is empty"),
        ("m.csv", HEADER, "lists no clips"),
        ("m.csv", "Title\naudio;said;who\n", "line 2: no column is named text"),
        ("m.csv", "wav,wrd,sentence\na,b,c", "sentence and wrd could each be .*--text-column"),
        ("m.csv", "wav,wrd,spk_id,client_id\na,b,c,d", "could each be .*--speaker-column"),
        ("m.csv", "wav,wrd,offset\na,b,soon", "line 2: start is 'soon'.*--whole-files"),
        ("m.csv", "wav,wrd,start,end\na,b,2,1", "line 2: nothing lies between 2 and 1"),
        ("m.csv", "wav,wrd,start,stop\na,b,0.5,1.5", "line 2: .*count samples"),
        ("m.parquet", "PAR1", "Cannot read .* as Parquet"),
        ("m.csv", "audio,text,Text,speaker\n", "line 1: two columns are named text"),
        ("m.csv", HEADER + "\na.wav,yes, sir,ann\n", "line 3: .* 3 cells and this row has 4"),
        ("m.csv", CLEAN + "a.wav,yes, sir,ann,\n", "line 4: .* this row has 5"),
        ("m.csv", HEADER + "a.wav\n", "line 2: .* this row has 1"),
        ("m.csv", HEADER + "a.wav,yes,\n", "line 2: speaker is empty"),
        ("m.csv", HEADER + 'a.wav,"yes,ann\nb.wav,no,bo\n', "line 2: a quotation mark"),
        ("m.csv", HEADER + 'a.wav,"yes,ann\nb.wav,no",bo\n', "line 2: a quotation mark"),
        ("m.csv", HEADER + "a.wav,café,ann\n", "line 2: this is not UTF-8"),
        ("m.xlsx", "PK", "Save its sheet as CSV"),
        ("m.jsonl", "\n{'audio': 1}", "line 2: invalid JSON"),
        ("m.jsonl", "[]", "line 1: this is not an object"),
        ("m.jsonl", SAVED["lines.jsonl"][1:] + '{"audio": "a", "text": "b"}', "line 4: .*speaker"),
        ("m.jsonl", '{"audio": {}, "text": "b", "speaker": 1}', "line 1: audio is {}"),
    ],
)
def test_mistakes_name_the_line_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content, encoding="cp1252")
    with pytest.raises(CorpusError, match=message):
        manifest.read(source=tmp_path / name, scratch=tmp_path)


def test_flags_name_the_columns(folder, prepared):
    (folder / "m.csv").write_text("Clip,wrd,sentence,Who,start\nw/a.wav,no,Yes,ann,2024-05-01\n")
    flags = {"audio_column": "Clip", "text_column": "sentence", "speaker_column": "who"}
    assert prepared("manifest", folder, whole_files=True, **flags)[0] == {"train": [("ann", "yes")]}


def test_other_columns_are_facts_where_they_hold_for_a_speaker(folder, prepared):
    rows = ["ann,F,31,a", "ann,f,,b", "bob,,40,c", "bob,,41,d"]
    lines = ["audio,text,speaker,Sex,age,take", *(f"w/a.wav,yes,{row}" for row in rows)]
    (folder / "m.csv").write_text("\n".join(lines))
    _, report, out = prepared("manifest", folder)
    train = load_corpus(out, "train")
    assert train.facts == {"gender": ["F", None], "age": ["31", None]}
    assert (report["facts"]["age"]["conflicting"], report["columns_of_utterances"]) == (1, ["take"])
    assert [utterance.id for utterance in train] == ["a", "a#2", "a#3", "a#4"]


@pytest.mark.parametrize(
    "names", ["start_time,stop_time", "Start (s),End (s)", "start_sec,stop_sec"]
)
def test_times_under_other_names(folder, prepared, names):
    (folder / "m.csv").write_text(f"audio,text,speaker,{names}\nw/a.wav,yes,ann,0.01,0.03")
    assert load_corpus(prepared("manifest", folder)[2], "train").samples.tolist() == [320]


@pytest.mark.parametrize(("names", "noted"), [("from,to", 2), ("start,until", 1), ("start,end", 0)])
def test_times_that_were_not_understood_are_noticed(folder, prepared, names, noted):
    rows = "w/a.wav,yes,ann,0,0.02\nw/a.wav,no,ann,0.02,0.04"
    (folder / "m.csv").write_text(f"audio,text,speaker,{names}\n{rows}")
    assert sum(map(len, prepared("manifest", folder)[1]["audio_notes"].values())) == noted


def test_a_missing_clip_is_not_taken_from_another_folder(folder, prepared, write_wav):
    write_wav(folder / "c.wav")
    (folder / "w/m.csv").write_text(HEADER + "c.wav,no,ann\na.wav,yes,ann")
    assert prepared("manifest", folder / "w/m.csv")[0] == {"train": [("ann", "yes")]}


def test_a_manifest_that_is_not_read_is_named(folder, prepared, caplog):
    for name in ("train.jsonl", "test.json"):
        (folder / name).write_text('{"audio": "w/a.wav", "text": "yes", "speaker": 1}')
    prepared("manifest", folder)
    assert "test.json, which" in caplog.text


def test_a_users_own_table_is_train_in_any_folder(tmp_path, write_wav, prepared):
    write_wav(tmp_path / "dev/a.wav")
    (tmp_path / "dev/metadata.csv").write_text("audio,text,speaker,path\na.wav,yes,ann")
    assert list(prepared("manifest", tmp_path / "dev")[0]) == ["train"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("empty.csv", "audio,text,speaker\nw/a.wav, ,ann\n"),
        ("trimmed.tsv", "audio\tspeaker\ttext\nw/a.wav\tann\t\n"),
        ("none.csv", "My clips\nAudio;Speaker;Gender\nw/a.wav;ann;f\n"),
        ("null.jsonl", '{"audio": "w/a.wav", "speaker": "ann", "text": null}'),
        ("none.jsonl", '{"audio_filepath": "w/a.wav", "speaker": "ann", "duration": 1.0}'),
    ],
)
def test_a_client_may_have_no_transcript(folder, prepared, name, content):
    (folder / name).write_text(content)
    rows, report, _ = prepared("manifest", folder / name)
    assert (rows, report["without_transcript"]) == ({"train": [("ann", "")]}, 1)


def test_a_test_clip_needs_one_and_an_unknown_column_may_be_one(folder, prepared):
    (folder / "clips.csv").write_text("audio,text,speaker,split\nw/a.wav,,a,\nw/b.wav,,b,test\n")
    rows, report, _ = prepared("manifest", folder / "clips.csv")
    assert (list(rows), [x["file"] for x in report["skipped"]]) == (["train"], ["w/b.wav"])
    (folder / "clips.csv").write_text("audio,said,speaker\nw/a.wav,yes,a\n")
    with pytest.raises(CorpusError, match=r"line 2: .* Give --text-column one of: said"):
        prepared("manifest", folder / "clips.csv")
