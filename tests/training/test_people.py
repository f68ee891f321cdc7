"""What becomes of ε when a corpus's speakers are not its people, or have other names elsewhere."""

import hashlib
import json
import shutil

import jax
import numpy as np
import optax
import pytest
import soundfile

import fl_jax
from fl_jax.cli.main import main
from fl_jax.config.files import load_config
from fl_jax.data.recordings import recordings_in, same_speakers
from fl_jax.data_prep.prepare import prepare
from fl_jax.privacy.accounting.mechanism import Mechanism
from fl_jax.runs.corpora import open_corpus
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger.lineage import Lineage, SpeakerUse
from fl_jax.runs.sources.origin import recognised
from fl_jax.training.experiment import Experiment
from tests.small_runs import SMALL, small
from tests.studies.test_budget import TUNED

SHORT = ("rounds=1", "splits.dev=null", "privacy.noise_multiplier=1")
NAMES = [f"p{letter}" for letter in "abcdefghijkl"]


def rows_of(names):
    """The audio follows a row's place alone, so other names rename the same recordings."""
    return [("train", name, "yes", 0.4) for name in names] + [("test", "cy", "no", 0.4)]


def privacy_of(corpus, *overrides):
    """What a run would state, without taking its round."""
    config = load_config("lamb_perlayer", small(corpus, "nowhere", *SHORT, *overrides))
    return Experiment.of(config, RunFolder("nowhere")).ledger.through(1).summary(config.extrapolate)


@pytest.mark.parametrize(
    "names", [[f"{k // 3}-{k}" for k in range(12)] * 2, NAMES], ids=["chapters", "one clip each"]
)
def test_a_corpus_that_looks_split_has_no_epsilon_until_a_map_vouches(names, make_corpus, tmp_path):
    split = make_corpus(rows_of(names))
    privacy = privacy_of(split)
    assert (privacy["epsilon"], "--speaker-map" in privacy["reason"]) == (None, True)
    with pytest.raises(fl_jax.UsageError, match=r"cannot be met.*split"):
        privacy_of(split, "privacy.noise_multiplier=null", "privacy.epsilon=3")
    (people := tmp_path / "people.csv").write_text(
        "speaker,person\n" + "".join(f"{x},{y}\n" for x, y in zip(names, NAMES, strict=False))
    )
    assert privacy_of(make_corpus(rows_of(names), speaker_map=people))["epsilon"] > 0


def test_from_python_a_round_with_noise_refuses_such_speakers(make_corpus):
    clients = fl_jax.SpeechClients(make_corpus(rows_of(NAMES)), "train", seconds=0.5)
    plan = fl_jax.PrivacyPlan(12, 2, fl_jax.GlobalClip(1), fl_jax.GaussianNoise(1))
    cohort = fl_jax.ClientData(clients, plan.sampler(), batch_size=1, steps=1).cohort(0)
    algorithm = fl_jax.federated_averaging(
        lambda w, batch, key: w,
        plan=plan,
        client_optimizer=optax.sgd(1),
        server_optimizer=optax.sgd(1),
    )
    with pytest.raises(ValueError, match="--speaker-map"):
        algorithm.round(algorithm.init(0.0), cohort, jax.random.key(0))


def test_a_corpus_without_speakers_has_no_epsilon(make_corpus, tmp_path):
    made = make_corpus([("train", "x", "yes", 0.4)] * 12 + [("test", "y", "no", 0.4)])
    manifest = made.with_name("rows.csv")
    manifest.write_text(manifest.read_text().replace("speaker", "room"))
    prepare("manifest", tmp_path / "corpus", source=manifest)
    fl_jax.run("lamb_perlayer", small(tmp_path / "corpus", tmp_path / "run", *SHORT))
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "export")]) == 0
    privacy = json.loads((tmp_path / "export/privacy.json").read_text())
    assert (privacy["epsilon"], "names no speakers" in privacy["reason"]) == (None, True)


@pytest.fixture(scope="module")
def start(make_corpus, tmp_path_factory):
    """A private run, whose corpus is gone."""
    corpus, out = make_corpus(rows_of(NAMES * 2)), tmp_path_factory.mktemp("start")
    fl_jax.run("lamb_perlayer", small(corpus, out, *SHORT))
    shutil.rmtree(corpus)
    return out


def epsilon(rounds):
    setting = {"population": 12, "cohort_size": 6, "noise_multiplier": 1, "delta": 1e-5}
    return pytest.approx(fl_jax.privacy_guarantee(**setting, rounds=rounds).epsilon, rel=1e-4)


def test_renamed_speakers_are_known_by_their_recordings(start, make_corpus):
    renamed = [f"x{name}" for name in NAMES]
    assert privacy_of(make_corpus(rows_of(renamed * 2)), f"init_from={start}")[
        "epsilon"
    ] == epsilon(2)
    # Each of these has recordings of two of the earlier speakers.
    regrouped = make_corpus(rows_of(np.repeat(renamed, 2)))
    assert privacy_of(regrouped, f"init_from={start}")["epsilon"] is None


def test_other_recordings_are_other_speakers_only_while_that_can_be_checked(
    start, make_corpus, tmp_path
):
    others = make_corpus(
        [(split, f"x{name}", text, 0.5) for split, name, text, _ in rows_of(NAMES * 2)]
    )
    assert privacy_of(others, f"init_from={start}")["epsilon"] == epsilon(1)
    bare = shutil.copytree(start, tmp_path / "bare", ignore=shutil.ignore_patterns("recordings.*"))
    assert privacy_of(others, f"init_from={bare}")["epsilon"] == epsilon(2)


def test_a_recording_is_the_same_in_any_lossless_file_and_silence_is_nobodys(tmp_path):
    hiss = np.random.default_rng(0).integers(-999, 999, 8000, dtype="int16")
    for suffix in ("wav", "flac"):
        for name, audio in (("hiss", hiss), ("quiet", 0 * hiss)):
            soundfile.write(tmp_path / f"{name}.{suffix}", audio, 16000)
        table = [f"{name}.{suffix},yes,{name}{suffix}" for name in ("hiss", "quiet")]
        (tmp_path / "rows.csv").write_text("\n".join(["audio,text,speaker", *table]))
        flac = bytearray((tmp_path / f"hiss.{suffix}").read_bytes())
        if suffix == "flac":  # As from an encoder that could not go back to write its MD5.
            flac[26:42] = bytes(16)
            (tmp_path / "hiss.flac").write_bytes(flac)
        prepare("manifest", tmp_path / suffix, source=tmp_path / "rows.csv")
    heard = recordings_in(tmp_path / "wav", ["train"])
    assert same_speakers(tmp_path / "flac", ["train"], heard) == {("hissflac", "hisswav")}


def test_a_starting_model_is_matched_under_a_persons_other_names():
    private = Mechanism(population=2, cohort_size=1, noise_multiplier=1, rounds=1)
    aliases = {"19-1": "ann", "19-2": "ann"}

    def after(*speakers):
        return Lineage(["ann"], [SpeakerUse("seed", list(speakers), private)], aliases=aliases)

    assert not after("26-1", "26-2").overlapping()
    assert after("19-1", "26-1").overlapping()
    assert after("19-1", "26-1").reason_for_no_epsilon("poisson") is None
    assert "several people" in after("19-1", "19-2").reason_for_no_epsilon("poisson")


@pytest.mark.parametrize("names", [["19", "26"], ["ann", "bob"]])
def test_a_starting_model_on_a_split_corpus_leaves_no_epsilon(names, make_corpus):
    private = Mechanism(population=3, cohort_size=1, noise_multiplier=1, rounds=1)
    split = SpeakerUse("seed", ["19-1", "19-2", "26-1"], private, looks_split=True)
    folder = make_corpus(rows_of(names * 2))
    config = load_config("lamb_perlayer", [f"data={folder}", "splits.dev=null"])
    corpus = open_corpus(config)
    reason = Lineage(names, recognised([split], [], corpus, config)).reason_for_no_epsilon(
        "poisson"
    )
    assert "without a guarantee" in reason


def test_only_the_user_may_take_speakers_as_public_and_the_statement_says_so(corpus):
    with pytest.raises(fl_jax.UsageError, match=r"(?s)subwords.*partition\.public_share"):
        load_config("subwords", [f"data={corpus}"])
    assert load_config("subwords").partition.public_share
    given = ["tokenizer.kind=sentencepiece", "tokenizer.pieces=36", "partition.public_share=0.3"]
    (clause,) = privacy_of(corpus, *given)["scope"]
    assert clause.endswith("taken as public, for the subwords")


def test_a_split_corpus_is_planned_on_its_own_speech(make_corpus, capsys):
    splits = ["train"] * 20 + ["dev", "test"]
    corpus = make_corpus([(split, f"p{n}", "no", 0.5) for n, split in enumerate(splits)])
    asked = ["--data", str(corpus), "--epsilon", "8", "--cohort-sizes", "4", "--json"]
    assert (
        main(
            [
                "plan",
                "lamb_perlayer",
                *SMALL,
                "limits.seconds=1",
                "privacy.noise=independent",
                *asked,
            ]
        )
        == 0
    )
    assert "data=DIR" in json.loads(capsys.readouterr().out)["command"]


def with_twins(corpus, tmp_path, twins, **options):
    """The corpus of `make_corpus`, in which each (speaker, split) also has a recording of pa's."""
    manifest = shutil.copytree(corpus.parent, tmp_path / "source") / "rows.csv"
    with manifest.open("a") as file:
        for speaker, split in twins:
            shutil.copy(manifest.with_name("0.wav"), manifest.with_name(f"{speaker}.wav"))
            file.write(f"{speaker}.wav,{split},{speaker},yes\n")
    return prepare("manifest", tmp_path / "twins", source=manifest, **options), tmp_path / "twins"


def test_a_few_names_with_one_recording_become_one_person(make_corpus, tmp_path):
    report, corpus = with_twins(make_corpus(rows_of(NAMES * 2)), tmp_path, [("pb", "train")])
    assert (report["merged_speakers"], report["splits"]["train"]["speakers"]) == ({"pb": "pa"}, 11)
    assert privacy_of(corpus)["epsilon"] > 0


def test_many_such_names_leave_no_epsilon(make_corpus, tmp_path, caplog):
    twins = [(name, "train") for name in NAMES[1:4]]
    report, corpus = with_twins(make_corpus(rows_of(NAMES * 2)), tmp_path, twins)
    assert (report["merged_speakers"], "3 of 13 speakers have" in caplog.text) == ({}, True)
    assert privacy_of(corpus)["epsilon"] is None
    assert fl_jax.SpeechClients(corpus, "train", seconds=1).doubt


def test_a_client_under_another_name_is_no_public_or_dev_speaker(make_corpus, tmp_path):
    twins = [("qa", "dev"), ("ra", "other"), ("rb", "other")]
    _, corpus = with_twins(make_corpus(rows_of(NAMES * 2)), tmp_path, twins)
    central = ("mode=central", "clipping.kind=none", "privacy.noise_multiplier=0", "cohort_size=2")
    seed = small(corpus, tmp_path / "seed", *SHORT, *central, "splits.train=[other]")
    fl_jax.run("lamb_perlayer", seed)
    assert privacy_of(corpus)["epsilon"] > 0
    assert privacy_of(corpus, f"init_from={tmp_path}/seed")["epsilon"] is None
    (tmp_path / "study.yaml").write_text(TUNED + "trials: 3")
    with pytest.raises(fl_jax.UsageError, match="1 of its speakers are clients too"):
        fl_jax.sweep(tmp_path / "study.yaml", small(corpus, tmp_path / "study"))


@pytest.mark.parametrize("nobody", ["None", "nan", "N/A", " unknown", "?"])
def test_a_placeholder_is_no_name(make_corpus, nobody):
    rows = [*rows_of([*NAMES, nobody, "Nan"] * 2), ("test", nobody, "no", 0.4)]
    corpus = make_corpus(rows)
    assert fl_jax.load_corpus(corpus, "train").speakers == ["Nan", *NAMES]
    assert len(fl_jax.load_corpus(corpus, "test")) == 2
    assert privacy_of(make_corpus(rows_of([nobody] * 12)))["epsilon"] is None


def test_a_placeholder_in_a_corpus_of_an_earlier_release_leaves_no_epsilon(
    make_corpus, monkeypatch
):
    monkeypatch.setattr("fl_jax.data_prep.tidying.is_placeholder", lambda _: False)
    assert privacy_of(make_corpus(rows_of([*NAMES, "None"] * 2)))["epsilon"] is None


def test_the_statement_says_that_a_client_id_is_no_person(make_corpus):
    ids = [hashlib.sha512(name.encode()).hexdigest() for name in NAMES]
    assert "client_id" in privacy_of(make_corpus(rows_of(ids * 2)))["scope"][0]
