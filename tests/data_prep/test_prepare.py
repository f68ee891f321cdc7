import subprocess
import sys
from pathlib import Path

import pytest
from array_record.python import array_record_module

from fl_jax.data.corpus import read_report
from fl_jax.data_prep.errors import CorpusError
from fl_jax.data_prep.prepare import prepare

EMPTY = Path(__file__).parent  # of corpora


@pytest.fixture
def source(tmp_path_factory, write_wav):
    folder = tmp_path_factory.mktemp("source")
    for take in range(3):
        write_wav(folder / "yes" / f"ann_nohash_{take}.wav")
    return folder


@pytest.mark.parametrize("out", ["empty", "new/nested"])
def test_the_report_is_returned_and_stored(source, tmp_path, out):
    (tmp_path / "empty").mkdir()
    report = prepare("speech_commands", tmp_path / out, source=source)
    assert report == read_report(tmp_path / out)
    expected = {
        "format_version": 3,
        "kind": "speech_commands",
        "language": "en",
        "alphabet": "abcdefghijklmnopqrstuvwxyz",
        "synthetic": False,
    }
    assert report.items() >= expected.items()
    names = {path.name for path in (tmp_path / out).iterdir()}
    assert names == {"report.json", "index", "utterances"}


@pytest.mark.parametrize("out", [".", "notes.txt", "notes.txt/corpus"])
def test_existing_files_are_never_replaced(source, tmp_path, out):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(CorpusError, match=r"[Pp]ick"):
        prepare("speech_commands", tmp_path / out, source=source)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_working_directory_is_not_replaced(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CorpusError, match="a folder inside it"):
        prepare("speech_commands", Path(), source=source)


def test_an_interrupted_preparation_leaves_nothing(source, tmp_path):
    def interrupt(done, total):
        assert not (tmp_path / "out").exists()
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare("speech_commands", tmp_path / "out", source=source, progress=interrupt)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("timit", {}, "synthetic, speech_commands"),
        ("synthetic", {"source": Path()}, "takes no source"),
        ("synthetic", {"speakers": 0}, "1 to 19,300"),
        ("synthetic", {"speakers": 19_301}, "1 to 19,300"),
        ("synthetic", {"speakers": 2.5}, "whole number"),
        ("synthetic", {"seed": -1}, "0 or more"),
        ("speech_commands", {"seed": 1}, "takes no seed"),
        ("librispeech", {"source": EMPTY, "alphabet": "abc"}, "takes no alphabet"),
        ("common_voice", {}, "cannot be downloaded.*--source"),
        ("kaldi", {"source": Path("nowhere")}, "There is no nowhere"),
        ("kaldi", {"source": EMPTY, "splits": " ,"}, "--splits is empty"),
        ("speech_commands", {"source": EMPTY}, "no folders with WORD/"),
        ("librispeech", {"source": EMPTY}, "no SPLIT/SPEAKER/CHAPTER"),
        ("common_voice", {"source": EMPTY}, "no clips/ folder"),
        ("kaldi", {"source": EMPTY}, r"no wav\.scp"),
        ("manifest", {"source": EMPTY}, "found none"),
    ],
)
def test_mistakes_are_explained_before_anything_is_written(tmp_path, kind, options, message):
    with pytest.raises(CorpusError, match=message):
        prepare(kind, tmp_path / "new" / "out", **options)
    assert not list(tmp_path.iterdir())


def test_a_fresh_process_is_silent_offline_and_light(source, tmp_path):
    # By its top-level name, the package can only work if it imports nothing of fl_jax.
    script = """
import sys

def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print(event, arguments)
        raise OSError("no network")

sys.addaudithook(refuse_network)
from data_prep import prepare
assert "tensorflow_datasets" not in sys.modules
prepare.prepare("speech_commands", sys.argv[2], source=sys.argv[1])
assert not {"tensorflow", "apache_beam", "jax", "fl_jax"} & set(sys.modules)
"""
    result = subprocess.run(
        [sys.executable, "-c", script, source, tmp_path / "out"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no device that acts as a full disk")
@pytest.mark.parametrize("samples", [800, 800_000], ids=["on closing", "on writing"])
def test_a_full_disk_is_named_and_leaves_nothing(source, tmp_path, write_wav, monkeypatch, samples):
    write_wav(source / "no/ann_nohash_0.wav", samples)
    writer = array_record_module.ArrayRecordWriter
    monkeypatch.setattr(
        array_record_module, "ArrayRecordWriter", lambda _, options: writer("/dev/full", options)
    )
    with pytest.raises(CorpusError, match="is full"):
        prepare("speech_commands", tmp_path / "out", source=source)
    assert not list(tmp_path.iterdir())


def test_a_corpus_that_is_finished_meanwhile_is_kept(source, tmp_path):
    def finish_first(done, total):
        (tmp_path / "report.json").write_text("theirs")

    with pytest.raises(CorpusError, match="pick a new folder"):
        prepare("speech_commands", tmp_path, source=source, progress=finish_first)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]
