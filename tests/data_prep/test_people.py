import pytest

from fl_jax.data_prep.errors import CorpusError


@pytest.fixture
def report_on(tmp_path, write_wav, prepared):
    """Prepares a clip for each name, twice over unless told otherwise. `test:` gives a split."""
    write_wav(tmp_path / "a.wav")

    def run(names, speaker_map=None, times=2):
        rows = ["a.wav,yes,{},{}".format(*name.rpartition(":")[::2]) for name in names.split()]
        (tmp_path / "m.csv").write_text("\n".join(["audio,text,split,speaker", *rows * times]))
        (tmp_path / "map.csv").write_text(speaker_map or "")
        options = {"speaker_map": tmp_path / "map.csv"} if speaker_map else {}
        return prepared("manifest", tmp_path / "m.csv", **options)[1]

    return run


@pytest.mark.parametrize(
    "names",
    [
        "ann sp0.9-ann sp1.1-ann bob",
        "sp0.9-ann sp1.1-ann bob_sp0.9 bob_sp1.1",
        "ann rev1-ann ann-noise rev1-sp0.9-ann bob",
        "Zoë Zoe\u0308 Zoë\u200b bob",
    ],
)
def test_copies_are_one_client(report_on, names):
    report = report_on(names)
    assert (report["splits"]["train"]["speakers"], report["looks_split"]) == (2, [])


@pytest.mark.parametrize(
    "names", ["spk_1 spk_2 spk_3", "p225 p226 s5", "noise-ann music-bob", "F_01 F_02 M_01", "7 007"]
)
def test_people_with_like_names_stay_apart(report_on, names):
    report = report_on(names)
    assert (report["splits"]["train"]["speakers"], report["looks_split"]) == (
        len(names.split()),
        [],
    )


@pytest.mark.parametrize(
    ("names", "times", "sign"),
    [
        ("u1 u2 u3", 1, "every utterance"),
        ("19-198 19-227 26-495", 2, "'19-198' and '19-227' look like one person's chapters"),
        ("ann_session1 ann_session2 bob_session1", 2, "sessions"),
        ("Ann ann bob", 2, "two spellings"),
        ("ann speed0.9-ann bob", 2, "a copy and its original"),
        ("ann_aug ann bob", 2, "a copy and its original"),
        ("ses1_ann ses2_ann ses1_bob", 2, "sessions"),
        ("ann_a ann_b bob_a", 2, "sessions"),
        ("spk_1_1 spk_1_2 spk_2_1", 2, "sessions"),
        ("ann_2024-05-01 ann_2024-06-01 bob_2024-05-01", 2, "sessions"),
    ],
)
def test_a_corpus_that_looks_split_says_so(report_on, caplog, names, times, sign):
    (found,) = report_on(names, times=times)["looks_split"]
    assert sign in found
    assert "--speaker-map" in caplog.text


@pytest.mark.parametrize(
    "speaker_map",
    [
        "speaker,person\n19-198,ann\n19-227,ann\n19-300,ann\n26-495,bob\n",
        "\ufeffWho is who;\r\n;\r\nPerson;SPEAKER\r\nann;19-198\r\n;\r\nann ;19-227\r\nann;19-300",
    ],
)
def test_a_map_says_who_is_who_in_every_split(report_on, speaker_map):
    report = report_on("19-198 sp0.9-19-227 26-495 test:19-300", speaker_map)
    assert (report["splits"]["train"]["speakers"], report["looks_split"]) == (2, [])
    assert report["shared_speakers"] == [{"splits": ["train", "test"], "speakers": ["ann"]}]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("ann,a\nann,b", "line 3: ann is already a"),
        ("ann,", "line 2: a cell is empty"),
        *(
            (f"ann,{nobody}", "line 2: .* is a placeholder")
            for nobody in ("None", "NaT", "N.A.", "n.a.", "unspecified", "speaker_unknown")
        ),
        ("ann,Zoe\nbob,zoe.", "both 'Zoe' and 'zoe.'"),
        ("ann,bob\nbob,cy", "'bob' is a person, and also a speaker"),
        ("cy,a", "names no speaker of this corpus"),
        ("ann,a\nsp0.9-ann,b", "copies of one speaker"),
    ],
)
def test_a_map_that_cannot_be_right_is_refused(report_on, rows, message):
    with pytest.raises(CorpusError, match=message):
        report_on("ann sp0.9-ann", f"speaker,person\n{rows}")


def test_a_map_that_misses_a_chapter_keeps_the_warning(report_on):
    assert report_on("19-198 19-227 26-495", "speaker,person\n19-198,ann")["looks_split"]
