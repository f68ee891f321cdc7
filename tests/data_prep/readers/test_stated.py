"""What a source states is honoured: its language, its folders of splits, and its format."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from fl_jax.data.corpus import load_corpus
from fl_jax.data_prep.errors import CorpusError
from fl_jax.data_prep.readers import kaldi, manifest


@pytest.fixture
def listed(tmp_path):
    """Reads rows as a manifest, which lies under a folder that is named like a split."""

    def read(rows, name="clips.jsonl", **options):
        (folder := tmp_path / "dev").mkdir(exist_ok=True)
        usual = {"audio": "a.wav", "text": "ja", "speaker": "ann"}
        (folder / name).write_text("\n".join(json.dumps(usual | row) for row in rows))
        return manifest.read(source=folder / name, scratch=tmp_path, **options)

    return read


@pytest.mark.parametrize(
    ("rows", "language"),
    [
        ([{"locale": "de-AT"}, {"locale": "de_DE"}, {"locale": ""}, {"locale": "N/A"}], "de"),
        ([{"Language": "French"}, {"lang": "ｆｒａ"}, {"lang_id": "français"}], "fr"),
        ([{"source_lang": "de", "target_lang": "de"}], "de"),
        ([{"lang_id": 19, "language": "German"}], "de"),
        ([{"lang_id": 19}], "en"),
    ],
)
def test_a_manifest_is_in_the_language_that_it_states(rows, language, listed):
    assert listed(rows).language == language
    assert listed(rows, language="sv").language == "sv"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"lang": "de"}, {"lang": "fr", "audio": "b.wav"}], "de for a.wav, fr for b.wav"),
        ([{"source_lang": "de", "target_lang": "en"}], "several languages"),
        ([{"language": "English/Spanish"}], "several languages"),
        ([{"language": "Germna"}], "'Germna'.*--language"),
    ],
)
def test_a_doubtful_language_is_asked_for(rows, message, listed):
    with pytest.raises(CorpusError, match=message):
        listed(rows)
    assert len(listed(rows, language="de").splits["train"]) == len(rows)


def test_only_the_chosen_splits_state_the_language(listed):
    rows = [{"lang": "de"}, {"lang": "fr", "split": "test"}]
    assert listed(rows, splits=["test"]).language == "fr"


def test_lhotse_and_kaldi_state_it_too(tmp_path):
    sources = [{"type": "file", "channels": [0], "source": "a.wav"}]
    said = {"id": "a", "start": 0, "duration": 1, "text": "ja", "language": "German"}
    cut = {"start": 0, "channel": 0, "recording": {"sources": sources, "duration": 1}}
    (tmp_path / "cuts.jsonl").write_text(json.dumps(cut | {"supervisions": [said]}))
    assert manifest.read(source=tmp_path, scratch=tmp_path).language == "de"
    for name, line in {"wav.scp": "a a.wav", "text": "a oui", "utt2lang": "a fr"}.items():
        (tmp_path / name).write_text(line)
    assert kaldi.read(source=tmp_path).language == "fr"


@pytest.mark.parametrize(
    ("name", "folders", "splits"),
    [
        ("all", "data/train data/Test/bo validation other", "train test validation train"),
        ("all", "training_set testing_set dev-clean", "train test dev-clean"),
        ("all", "/mnt/val/train /mnt/val/test", "train test"),
        ("all", "/mnt/val/a /mnt/val/b", "train train"),
        ("all", "hearing_test/a hearing_test/b", "train train"),
        ("all", "pre_test post_test dev1 dev_patel clips", "train train train train train"),
        ("all", "clips testset TestData development", "train test test development"),
        ("all", "train-clean-100 test_noisy", "train-clean-100 test"),
        ("all", "an4_train an4_test", "train test"),
        ("all", "test", "test"),
        ("train", "train test", "train train"),
        ("test", "clips", "train"),
    ],
)
def test_audio_goes_to_the_split_that_its_folder_names(name, folders, splits, listed):
    files = [f"{folder}/a.wav" for folder in folders.split()]
    listing = listed([{"audio": file} for file in files], f"{name}.jsonl")
    found = {clip.file: split for split, clips in listing.splits.items() for clip in clips}
    assert [found[file] for file in files] == splits.split()


def test_a_row_overrules_a_folder_and_a_speakers_folder_is_no_split(listed):
    rows = [{"audio": "test/a.wav", "split": "train"}, {"audio": "dev/a.wav", "speaker": "Dev"}]
    assert list(listed(rows).splits) == ["train"]


FEATURES = {"label": {"names": ["nein", "ja"]}, "language": {"names": ["en", "de"]}}


def save(folder, audio, split="train", shards=2):
    folder.mkdir(parents=True)
    names = [f"data-{k:05}-of-{shards:05}.arrow" for k in range(shards)]
    state = {"_data_files": [{"filename": name} for name in names], "_split": split}
    (folder / "state.json").write_text(json.dumps(state))
    (folder / "dataset_info.json").write_text(json.dumps({"features": FEATURES}))
    for k, name in enumerate([*names, "cache-1.arrow"]):
        row = {"audio": audio, "label": k % 2, "language": 1, "speaker": f"{folder.name}{k}"}
        table = pyarrow.Table.from_pylist([row])
        with pyarrow.ipc.new_stream(folder / name, table.schema) as stream:
            stream.write_table(table)


def test_a_saved_dataset_keeps_its_splits_shards_and_labels(tmp_path, write_wav, prepared):
    sound, saved = write_wav(tmp_path / "a.wav"), tmp_path / "saved"
    save(saved / "train", {"bytes": (tmp_path / "a.wav").read_bytes(), "path": "a.wav"})
    save(saved / "other", {"array": sound.tolist(), "sampling_rate": 16000}, shards=1)
    (saved / "dataset_dict.json").write_text('{"splits": ["train", "other"]}')
    rows, report, folder = prepared("manifest", saved, text_column="label")
    assert rows == {"train": [("train0", "nein"), ("train1", "ja")], "other": [("other0", "nein")]}
    assert report["language"] == "de"
    assert load_corpus(folder, "other")[0].audio.tolist() == sound.tolist()

    (saved / "train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(CorpusError, match=r"Cannot read .*00001-of-00002.*whole copy"):
        prepared("manifest", saved, text_column="label")


@pytest.mark.parametrize(
    ("name", "stated", "split"),
    [("mine", None, "train"), ("mine", "test[:10%]", "test"), ("test", "train", "test")],
)
def test_a_single_saved_dataset(name, stated, split, tmp_path):
    save(tmp_path / name, "a.wav", stated)
    listing = manifest.read(source=tmp_path / name, scratch=tmp_path, text_column="label")
    assert [clip.text for clip in listing.splits[split]] == ["nein", "ja"]


def test_parquet_has_class_labels_too(tmp_path):
    table = pyarrow.Table.from_pylist([{"audio": "a.wav", "text": "ja", "language": 1}])
    metadata = {"huggingface": json.dumps({"info": {"features": FEATURES}})}
    pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), tmp_path / "a.parquet")
    assert manifest.read(source=tmp_path, scratch=tmp_path).language == "de"
