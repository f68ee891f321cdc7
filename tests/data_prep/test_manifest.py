import shutil

import pytest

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
        ("m.csv", "Title\naudio;text;who\n", "line 2: no column is named speaker"),
        ("m.csv", "audio,text,Text,speaker\n", "line 1: two columns are named text"),
        ("m.csv", HEADER + "\na.wav,yes, sir,ann\n", "line 3: .* 3 cells and this row has 4"),
        ("m.csv", CLEAN + "a.wav,yes, sir,ann,\n", "line 4: .* this row has 5"),
        ("m.csv", HEADER + "a.wav,yes\n", "line 2: .* this row has 2"),
        ("m.csv", HEADER + "a.wav,yes,\n", "line 2: speaker is empty"),
        ("m.csv", HEADER + 'a.wav,"yes,ann\nb.wav,no,bo\n', "line 2: a quotation mark"),
        ("m.csv", HEADER + 'a.wav,"yes,ann\nb.wav,no",bo\n', "line 2: a quotation mark"),
        ("m.csv", HEADER + "a.wav,café,ann\n", "line 2: this is not UTF-8"),
        ("m.xlsx", "PK", "Save its sheet as CSV"),
        ("m.jsonl", "\n{'audio': 1}", "line 2: invalid JSON"),
        ("m.jsonl", "[]", "line 1: this is not an object"),
        ("m.jsonl", '{"audio": "a", "text": "b"}', "line 1: there is no key speaker"),
        ("m.jsonl", '{"audio": {}, "text": "b", "speaker": 1}', "line 1: audio is {}"),
    ],
)
def test_mistakes_name_the_line_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content, encoding="cp1252")
    with pytest.raises(CorpusError, match=message):
        manifest.read(source=tmp_path / name)
