"""Compiles for H100s that are not there."""

import importlib.util
import json
import math
import re

import numpy as np
import pytest

from fl_jax.cli.main import main
from fl_jax.config.files import load_config
from fl_jax.data.waves.cohorts import WaveCounts
from fl_jax.runs.folder import RunFolder
from fl_jax.training.bench.made_up import Spread, write_index_only
from fl_jax.training.bench.workloads import WORKLOADS, model_of
from fl_jax.training.dry_run import memory
from fl_jax.training.dry_run.absent_gpus import AbsentH100s
from fl_jax.training.dry_run.compiled_round import CompiledRound
from fl_jax.training.dry_run.schedule import forecast
from fl_jax.training.experiment import Experiment
from tests.pretrained import tiny
from tests.pretrained.runs import SETTINGS
from tests.small_runs import small

needs_compiler = pytest.mark.skipif(
    not importlib.util.find_spec("jax_plugins"), reason="`make oracles` installs the GPU's compiler"
)
FUSED = ["model.dtype=bfloat16", "model.attention=cudnn"]
QUICK = ["server.optimizer=sgd", "clipping.kind=global"]
FOR_EIGHT = ["--dry-run", "--json", "--for", "h100", "--devices-planned", "8"]


def settings_of(family, corpus, folder):
    if family == "recognizer":
        deep = ["model.dropout=0", "model.blocks=5", "model.width=32", "speed.clients_per_chunk=1"]
        return ["lamb_perlayer", *small(corpus, folder / "run", *deep)]
    getattr(tiny, family)(folder / "model")
    (folder / "own.yaml").write_text("lora: {rank: 2, layers: ['*.q_proj']}")
    own = [f"data={corpus}", f"out={folder / 'run'}", f"init_from={folder / 'model'}"]
    side_by_side = ["cohort_size=16", "speed.clients_per_chunk=2", "speed.disk_cache_gb=0"]
    return [str(folder / "own.yaml"), *SETTINGS, *own, *side_by_side]


@needs_compiler
@pytest.mark.usefixtures("fresh_programs")
@pytest.mark.parametrize("family", ["recognizer", "wav2vec2", "whisper"])
def test_a_round_compiles_for_eight_with_fused_attention_and_one_all_reduce(
    family, corpus, tmp_path, monkeypatch, capsys
):
    programs, peak_bytes = [], CompiledRound.peak_bytes

    def recording(compiled):
        programs.append(compiled.program.as_text())
        return peak_bytes(compiled)

    monkeypatch.setattr(CompiledRound, "peak_bytes", recording)
    monkeypatch.setattr("fl_jax.execution.placement.Placement.memory_bytes", 1000)
    assert main(["run", *settings_of(family, corpus, tmp_path), *FUSED, *QUICK, *FOR_EIGHT]) == 0
    found, (text,) = json.loads(capsys.readouterr().out), programs
    assert "__cudnn$fmhaSoftmaxBackward" in text
    # JAX 0.11 prints the operand's shape before the result's.
    (whole,) = re.findall(r"= (?:\(\(\S+ )?f32\[(\d+)\]\S* all-reduce(?:-start)?\(", text)
    # Where each device needs only a slice of a layer's sum, XLA makes that part a reduce-scatter.
    sliced = " ".join(re.findall(r"= \(\((.*?)\), .* reduce-scatter-start\(", text))
    shapes = re.findall(r"f32(\[.*?\])", sliced)
    summed = int(whole) + sum(math.prod(json.loads(shape)) for shape in shapes)
    assert 0 <= summed - found["trained_parameters"] < 20  # With the round's few counts.
    assert (found["device_kind"], found["devices"], found["fits"]) == ("NVIDIA H100", 8, False)
    assert 2 * found["bytes_per_client"] < 1e9 * found["peak_memory_gb"] < 1e9
    assert "will not fit" in found["advice"][0]
    assert "model.remat=true" in found["advice"][0]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("room", "least"), [(100, 1), (60, 2), (59, 4), (30, 8), (29, None)])
@pytest.mark.parametrize("present", [1, 4])
@needs_compiler
def test_it_names_the_least_devices_to_a_client_that_fit(
    present, room, least, corpus, tmp_path, monkeypatch
):
    needs = {1: 100, 2: 60, 4: 40, 8: 30}  # A part is sharded, and a part is not.
    monkeypatch.setattr(memory, "memory_bytes", lambda x, _: needs[x.placement.devices_per_client])
    settings = small(corpus, tmp_path, "devices=null", f"speed.devices_per_client={present}")
    config, gpus = load_config("lamb_perlayer", settings), AbsentH100s.in_one_host(8)
    setup = Experiment.of(config, RunFolder(tmp_path), placement=gpus)
    assert memory.least_devices_per_client(setup, needs[present], room) == least


def test_without_the_compiler_the_flag_says_how_to_install_it(
    corpus, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("jax._src.xla_bridge._topology_factories", {})
    command = ["run", "lamb_perlayer", *small(corpus, tmp_path / "run")]
    assert main([*command, *FOR_EIGHT]) == 2
    assert 'pip install ".[aot]"' in capsys.readouterr().err
    assert main([*command, "--for", "H100"]) == 2
    assert "--for needs --dry-run" in capsys.readouterr().err


@needs_compiler
@pytest.mark.usefixtures("fresh_programs")
def test_the_main_job_gets_full_chunks_keeps_its_speech_and_pays_for_its_launches(tmp_path):
    """On a real one, a round takes 14 ms from start to start."""
    words = Spread(
        lambda rng, n: rng.uniform(0.3, 4, n), lambda rng, n: rng.uniform(0.3, 1.3, n), 9
    )
    data = write_index_only(tmp_path, words, {"train": 2000, "dev": 2, "test": 2})
    config, gpu = load_config("lamb_perlayer", [f"data={data}"]), AbsentH100s.in_one_host(1)
    setup = Experiment.of(config, RunFolder(tmp_path / "run"), placement=gpu)
    expected = forecast(setup, range(20), devices_planned=1)
    assert expected.figures["device_busy"] > 0.75
    assert setup.cohorts.bytes_on_device == pytest.approx(
        2 * setup.speech.train.samples.sum(), rel=0.05
    )
    seconds = gpu.round_seconds(expected.turns, setup.cohorts.ladder, config.model.dtype)
    assert seconds == pytest.approx(0.014, rel=0.3)


@needs_compiler
@pytest.mark.usefixtures("fresh_programs")
def test_sentences_are_computed_32_at_a_time_with_a_quarter_of_needless_operations():
    workload, gpu, counts = WORKLOADS["sentences"], AbsentH100s.in_one_host(1), WaveCounts()
    config = workload.config(["cohort_size=256"])
    cohorts = workload.feed(config, model_of(config), gpu).cohorts
    plans = list(cohorts.plans(np.arange(256), 0, counts))
    assert min(x.jobs.kind.lanes_for(shape) for x in plans for shape in x.jobs.shapes) >= 32
    assert counts.useful_operations / counts.operations >= 0.75
