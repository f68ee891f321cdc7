import json

import dp_accounting
import jax
import jiwer
import pytest
from numpy.testing import assert_allclose
from tensorboardX.proto.event_pb2 import Event

import fl_jax
from fl_jax import run
from fl_jax.data.corpus import read_report
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.resuming import load_experiment
from fl_jax.training.experiment import Experiment
from tests.small_runs import KNOWN_SEED, lines, small, weights


def test_the_run_folder(finished, corpus):
    out, summary = finished
    assert json.loads((out / "summary.json").read_text()) == summary
    assert (summary["format_version"], summary["rounds"], summary["synthetic"]) == (5, 4, True)
    metrics = lines(out / "metrics.jsonl")
    assert [line["round"] for line in metrics] == [1, 2, 3, 4]
    assert ["dev_wer" in line for line in metrics] == [False, True, False, True]
    setup = Experiment.of(load_experiment(out / "config.yaml"), RunFolder(out))
    assert [line["clients"] for line in metrics] == [len(setup.feed.clients(t)) for t in range(4)]

    heard, test = lines(out / "hypotheses/test.jsonl"), fl_jax.load_corpus(corpus, "test")
    references = [test.text(i) for i in range(len(test))]
    assert [line["reference"] for line in heard] == references
    wer = jiwer.wer(references, [line["hypothesis"] for line in heard])
    assert summary["test"]["wer"] == pytest.approx(100 * wer)


def test_epsilon_is_the_trained_models_own(finished):
    privacy = finished[1]["privacy"]
    gaussian = dp_accounting.GaussianDpEvent(privacy["noise_multiplier"])
    event = dp_accounting.PoissonSampledDpEvent(6 / 40, gaussian)
    expected = dp_accounting.pld.PLDAccountant().compose(event, 4).get_epsilon(1e-5)
    assert expected <= privacy["epsilon"] <= 1.001 * expected
    assert (privacy["sampling"], privacy["adjacency"]) == ("poisson", "zero-out")


def test_devices_chunks_and_shapes_change_no_result(corpus, tmp_path):
    other = ["devices=4", "speed.shapes=2", "speed.clients_per_chunk=2", "speed.cache_mb=0"]
    for name, settings in (("usual", []), ("other", other)):
        run("lamb_perlayer", small(corpus, tmp_path / name, KNOWN_SEED, *settings))
    assert_allclose(weights(tmp_path / "other"), weights(tmp_path / "usual"), atol=1e-4)


def test_tensorboard_gets_every_rounds_loss(finished):
    (events,) = (finished[0] / "tensorboard").iterdir()
    data, losses = events.read_bytes(), {}
    while data:  # TFRecord: length, its checksum, the event, its checksum.
        length = int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        losses.update((event.step, v.simple_value) for v in event.summary.value if "loss" in v.tag)
    assert losses == {line["round"]: line["loss"] for line in lines(finished[0] / "metrics.jsonl")}


def test_a_run_records_its_versions_hardware_and_corpus(finished, corpus):
    record = json.loads((finished[0] / "run.json").read_text())
    (environment,) = record["environments"]
    assert record["corpus"]["fingerprint"] == read_report(corpus)["fingerprint"]
    assert (environment["packages"]["jax"], environment["devices"]) == (jax.__version__, 2)
