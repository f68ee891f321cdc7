"""The manual's commands, typed in the order of its pages, with a tiny model and few rounds."""

import csv
import html
import json
import re
import shlex
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile

import fl_jax
from fl_jax.cli import main as command_line
from fl_jax.config import files
from tests.pretrained import tiny
from tests.small_runs import lines

ROOT = Path(__file__).parents[1]
HUB_NAME = "hf:nvidia/parakeet-ctc-0.6b"
PART = "train=*.norm_out.bias"
SMALL = ["init_from=tiny", PART, "rounds=2", "devices=1", "speed.shapes=1", "model.dtype=float32"]
GENDERS = ["female", "male", "", "female"]


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    typed = "".join(blocks).replace("\\\n", " ").splitlines()
    return [line.strip() for line in typed if line.strip().startswith("fl-jax ")]


def follow(page, only=""):
    for command in filter(re.compile(only).search, commands(page)):
        words = shlex.split(command.replace(HUB_NAME, "tiny"))[1:]
        words = [word.replace("canaries.speakers=100", "canaries.speakers=20") for word in words]
        if "parakeet_private" in words or "lamb_perlayer" in words:
            words[1:2] = ["parakeet_private", *SMALL]
        assert command_line.main(words) == 0, command


def as_json(capsys, command):
    capsys.readouterr()
    assert command_line.main([*shlex.split(command), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module", autouse=True)
def _after_the_tutorial(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("reader"))
        # JAX has started here, so this process should not fork.
        patch.setattr("fl_jax.data_prep.audio.encoding._LEAST_FILES_FOR_PROCESSES", 1000)
        patch.setattr("fl_jax.studies.planning.choices._HALVINGS", 2)
        tiny.parakeet(Path("tiny"), num_hidden_layers=1)
        rng, rows = np.random.default_rng(0), ["audio,text,speaker,gender"]
        for number, name in enumerate(["ann", *(f"p{k}" for k in range(119))]):
            Path("recordings", name).mkdir(parents=True)
            for take in range(1, 2 + number % 3):
                soundfile.write(f"recordings/{name}/{take}.wav", rng.normal(0, 0.1, 8000), 16000)
                text = " ".join(rng.choice(["a", "be", "go"], rng.integers(1, 4)))
                rows.append(f"{name}/{take}.wav,{text},{name},{GENDERS[number % 4]}")
        Path("recordings/clips.csv").write_text("\n".join(rows))
        follow("docs/tutorial.md")
        yield


@pytest.mark.parametrize("page", ["scores", "figures"])
def test_the_pages_that_go_on_from_it(page):
    follow(f"docs/{page}.md")


def test_the_page_on_leakage_attacks_an_export():
    follow("docs/leakage.md", only="runs/canaries")
    for run in ("canaries", "canaries_no_noise"):
        assert json.loads(Path(f"runs/{run}/attack.json").read_text())["members"] == 20


def test_the_tutorial_ends_with_an_export_and_a_figure():
    assert 7.9 < json.loads(Path("tuned/privacy.json").read_text())["epsilon"] <= 8
    pdf = Path("runs/compared/figures/wer_by_speaker.pdf").read_bytes()
    assert (b"/FontFile2" in pdf, b"/Type3" in pdf, b"/Subtype /Image" in pdf) == (
        True,
        False,
        False,
    )
    assert re.search(rb"/MediaBox \[ 0 0 234 ", pdf)  # 3.25 inches
    with Path("runs/compared/figures/wer_by_speaker.csv").open(encoding="utf-8-sig") as file:
        points = {row["runs"]: row for row in csv.DictReader(file) if row["rank"] == "all"}
    assert list(points) == ["privacy.noise_multiplier=0.0", "privacy.epsilon=8.0"]
    summary = json.loads(Path("runs/private/summary.json").read_text())
    assert float(points["privacy.epsilon=8.0"]["wer"]) == pytest.approx(summary["test"]["wer"])
    assert (summary["test"]["corpus"], summary["test"]["split"]) == ("mine", "test")


def by_gender(run):
    with Path("recordings/clips.csv").open() as file:
        genders = {row["speaker"]: row["gender"] or "unknown" for row in csv.DictReader(file)}
    heard, found = lines(Path(run, "hypotheses/test.jsonl")), {}
    for gender in {genders[row["speaker"]] for row in heard}:
        own = [row for row in heard if genders[row["speaker"]] == gender]
        aligned = jiwer.process_words(
            *([x[key] for x in own] for key in ("reference", "hypothesis"))
        )
        found[gender] = aligned, len({row["speaker"] for row in own})
    return found


def test_scores_by_group_are_jiwers(capsys):
    found, expected = (
        as_json(capsys, "evaluate runs/private --by Gender"),
        by_gender("runs/private"),
    )
    assert found["groups"].keys() == expected.keys() == {"female", "male", "unknown"}
    for gender, (aligned, speakers) in expected.items():
        own = found["groups"][gender]
        assert (own["wer"], own["speakers"]) == pytest.approx((100 * aligned.wer, speakers))
        assert own["small"]
        for kind in ("substitutions", "deletions", "insertions"):
            assert own[kind] == getattr(aligned, kind)
    with pytest.raises(fl_jax.UsageError, match="Choose --by from: gender, speech"):
        fl_jax.evaluate("runs/private", by="age")


def test_the_comparison_and_the_report_give_each_groups_cost(capsys):
    found = as_json(capsys, "compare runs/no_noise runs/private --by gender")
    page = html.unescape(Path("runs/compared/report.html").read_text())
    assert "What privacy cost privacy.epsilon=8.0, against privacy.noise_multiplier=0.0" in page
    plain, private = by_gender("runs/no_noise"), by_gender("runs/private")
    for gender, own in found["groups"].items():
        cost = 100 * (private[gender][0].wer - plain[gender][0].wer)
        assert own["difference"] == pytest.approx(cost)
        assert re.search(f"<td>gender: {gender}</td>.*<td>{re.escape(f'{cost:+.1f}')}</td>", page)


def test_a_model_differs_from_itself_by_nothing():
    found = fl_jax.compare("runs/private", "tuned", by="gender")
    for part in (found, found["worst_decile"], found["groups"]["female"]):
        assert (part["difference"], part["interval"]) == (0, [0, 0])


def test_scores_on_different_speech_are_kept_apart():
    fl_jax.run("runs/private/config.yaml", ["partition.seed=1", "out=runs/other"])
    with pytest.raises(fl_jax.UsageError, match=r"with seed 0.* with seed 1"):
        fl_jax.compare("runs/private", "runs/other")
    page = fl_jax.report(["runs/no_noise", "runs/other"], "runs/apart").read_text()
    assert "scored on different speech" in page
    assert ("Against" in page, "What privacy cost" in page) == (False, False)
    for name, seed in (("wer_by_speaker", 0), ("wer_by_speaker_2", 1)):
        points = Path(f"runs/apart/figures/{name}.csv").read_text().splitlines()[1:]
        assert all(f"with seed {seed}) of mine" in point for point in points)


def test_the_planned_command_runs_to_the_planned_epsilon(capsys):
    found = as_json(
        capsys, f"plan parakeet_private {shlex.join(SMALL)} --data data/mine --epsilon 3"
    )
    summary = as_json(capsys, f"{found['command'].removeprefix('fl-jax ')} out=runs/planned")
    assert (found["population"], summary["privacy"]["secret_seed"]) == (105, True)
    assert 2.97 < summary["privacy"]["epsilon"] == found["privacy"]["epsilon"] <= 3
    assert summary["privacy"]["noise_multiplier"] == found["chosen"]["noise_multiplier"]


def test_a_plan_counts_what_the_starting_model_spent(capsys):
    start = f"init_from=runs/private {PART} rounds=2 devices=1"
    asked = f"plan parakeet_private {start} cohort_size=9 privacy.noise=independent --epsilon 9"
    found = as_json(capsys, f"{asked} --data data/mine")
    assert found["chosen"]["noise_multiplier"] == found["privacy"]["noise_multiplier"]
    assert (found["chosen"]["cohort_size"], len(found["privacy"]["composed_with"])) == (9, 1)
    assert command_line.main(shlex.split(f"{asked} --population 999")) == 2
    assert "may have used the same speakers" in capsys.readouterr().err


def test_a_plan_is_refused_where_there_would_be_no_epsilon(capsys):
    asked = ["plan", "parakeet_private", *SMALL, "partition.kind=iid", "--epsilon", "2"]
    assert command_line.main([*asked, "--population", "999"]) == 2
    assert "would have no ε" in capsys.readouterr().err


def test_dev_cannot_choose_among_different_dev_sets():
    Path("study.yaml").write_text("extends: lamb_perlayer\ntune: {partition.seed: [0, 1]}")
    with pytest.raises(fl_jax.UsageError, match="different speech"):
        fl_jax.sweep("study.yaml", ["data=data/mine"])


def test_the_page_on_planning():
    follow("docs/planning.md")
    assert len(Path("plan.csv").read_text().splitlines()) == 5


@pytest.mark.parametrize("page", ["README.md", *ROOT.glob("docs/*.md")], ids=lambda x: Path(x).name)
def test_every_other_command_has_known_flags_and_settings(page, monkeypatch):
    """They need a download, a corpus or hours."""

    def check(arguments):
        if isinstance(name := getattr(arguments, "experiment", None), str) and name in shipped:
            files.load_config(name, ["data=DIR", "init_from=RUN", *arguments.overrides])

    shipped = files.shipped_names()
    for command in command_line.COMMANDS.values():
        monkeypatch.setattr(command, "main", check)
    for command in commands(page):
        plain = re.sub(r"\$\w+", "0", re.sub(r"(?<= )\[(--[^]]*)\]", r"\1", command))
        assert command_line.main(shlex.split(plain, comments=True)[1:]) == 0, command
