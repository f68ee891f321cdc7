import collections
import json

import pytest

from fl_jax.cli.main import main
from fl_jax.config.files import load_config, shipped_names
from fl_jax.data.waves.cohorts import WaveCounts
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.resuming import load_experiment
from fl_jax.training.dry_run.schedule import forecast
from fl_jax.training.experiment import Experiment
from tests.accelerator import packed_rows
from tests.data.waves import steps_of
from tests.small_runs import KNOWN_SEED, small
from tests.training.paper_corpora import write_corpus


def experiment(name, overrides, tmp_path):
    return Experiment.of(load_config(name, [*overrides, KNOWN_SEED]), RunFolder(tmp_path / "none"))


def figures(setup, rounds, devices_planned):
    return forecast(setup, rounds, devices_planned).figures


def busy_by_count(setup, rounds):
    """From the arrays of the waves: a step costs its positions and attention's, and 20 more."""
    work = held = 0
    devices, attention_length = setup.placement.size, 4 * setup.config.model.width
    for wave in (wave for number in rounds for wave in setup.feed.waves(number, WaveCounts())):
        computed = collections.Counter()
        for device, client, batch in steps_of(wave):
            rows, positions = len(batch.features), batch.features.shape[1] // 3
            cost = 20 + rows * positions * (1 + positions / attention_length)
            cost /= wave.width
            computed[device] += cost
            work += cost * (client is not None)
        held += devices * max(computed.values(), default=0)
    return work / held


@pytest.mark.parametrize("change", ["speed.clients_per_chunk=2", "client.batch_size=3"])
def test_the_planned_figure_is_that_of_the_waves(corpus, tmp_path, change):
    uneven = ["speed.shapes=11", "client.steps=null", "client.epochs=1", "devices=4", change]
    setup = experiment("lamb_perlayer", small(corpus, tmp_path, *uneven), tmp_path)
    found = figures(setup, range(4), None)
    assert 0.2 < found["device_busy"] == pytest.approx(busy_by_count(setup, range(4)))
    assert found["device_busy"] < 0.95
    on_one = experiment("lamb_perlayer", small(corpus, tmp_path, *uneven, "devices=1"), tmp_path)
    assert figures(on_one, range(4), devices_planned=4) == found


def test_waste_counts_attention_across_packed_utterances(make_corpus, tmp_path):
    data = make_corpus(
        [("train", name, "no", 3.9) for name in "aaaabbbb"] + [("test", "t", "no", 1)]
    )

    def planned():
        own = ["client.batch_size=16", "client.unit=seconds", "cohort_size=2", "devices=1"]
        own += ["splits.dev=null", "speed.shapes=11"]
        setup = experiment("lamb_perlayer", small(data, tmp_path, *own), tmp_path)
        return figures(setup, [0], None)

    one_by_one = planned()
    with packed_rows():
        packed = planned()
    assert (one_by_one["padding_share"] < 0.05, packed["padding_share"] < 0.2) == (True, True)
    assert one_by_one["wasted_share"] < 0.05 < 0.3 < packed["wasted_share"]


def test_a_run_reports_the_figure_of_its_waves(finished):
    setup = Experiment.of(load_experiment(finished[0] / "config.yaml"), RunFolder(finished[0]))
    speed, planned = finished[1]["speed"], figures(setup, range(4), None)
    assert speed["device_busy"] == pytest.approx(busy_by_count(setup, range(4)))
    assert speed["padding_share"] == pytest.approx(planned["padding_share"])


def test_a_cohort_that_cannot_fill_its_devices_is_told_what_would_help(corpus, tmp_path):
    def advice(devices, *overrides):
        setup = experiment("lamb_perlayer", small(corpus, tmp_path, *overrides), tmp_path)
        return " ".join(figures(setup, range(4), devices)["advice"])

    assert "too small for 8 devices. Raise cohort_size to 8" in advice(8)
    assert "too few clients for 64 devices" in advice(64)
    assert "client.steps" in advice(6, "client.steps=null", "client.epochs=1", "sampling=fixed")
    assert "speed.clients_per_chunk" in advice(1, "speed.clients_per_chunk=5", "sampling=fixed")
    assert advice(2, "sampling=fixed") == ""


def test_the_command_plans_for_devices_that_it_lacks(corpus, tmp_path, capsys):
    command = ["run", "lamb_perlayer", *small(corpus, tmp_path / "run", "sampling=fixed")]
    assert main([*command, "--dry-run", "--json", "--devices-planned", "8"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["devices_planned"], found["device_busy"]) == (8, pytest.approx(6 / 8))
    for flags in (["--devices-planned", "8"], ["--dry-run", "--devices-planned", "0"]):
        assert main([*command, *flags]) == 2
        assert "--devices-planned" in capsys.readouterr().err


@pytest.fixture(scope="module")
def paper_corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paper")
    return {
        kind: write_corpus(kind, folder / kind, 0.1) for kind in ("librispeech", "common_voice")
    }


def schedule_settings(name):
    config = load_config(name, ["data=x", "init_from=null"])
    return "librispeech" in name, config.mode, config.cohort_size, config.client.batch_size


PAPER = {schedule_settings(name): name for name in shipped_names() if name.startswith("paper/")}


@pytest.mark.parametrize("name", PAPER.values())
def test_the_papers_recipes_keep_eight_devices_busy(name, paper_corpora, tmp_path):
    data = paper_corpora["librispeech" if "librispeech" in name else "common_voice"]
    with packed_rows():
        setup = experiment(name, [f"data={data}", "init_from=null", "model.blocks=1"], tmp_path)
        found = figures(setup, range(max(200 // setup.config.cohort_size, 1)), devices_planned=8)
    assert (found["device_busy"] >= 0.9, found["padding_share"] <= 0.2) == (True, True), found
