import jax
import numpy as np
import pytest

from fl_jax.config.files import load_config
from fl_jax.data.cohorts import WaveCounts
from fl_jax.data.packing import UtteranceSize
from fl_jax.data.planner import Planner
from fl_jax.data.shapes import ShapeLadder
from fl_jax.execution.assemble import on_devices
from fl_jax.federated.cohorts.schedule import LocalSchedule
from fl_jax.runs.folder import RunFolder
from fl_jax.training.experiment import Experiment
from tests.models.clips import make_model
from tests.small_runs import small

MODEL = make_model()


@pytest.mark.parametrize("seed", range(60))
def test_a_step_fits_its_shape_whatever_the_settings(seed):
    rng = np.random.default_rng(seed)
    schedule = LocalSchedule(float(rng.choice([0.5, 1, 3, 8, 120, 1000])), steps=1)
    most_seconds, devices = float(rng.choice([0.7, 30, 100])), int(rng.choice([1, 1, 3, 8]))
    # With no utterances, there is nothing but the settings that it could follow.
    planner = Planner(None, None, schedule, 0, bool(rng.integers(2)), max_seconds=most_seconds)
    ladder = ShapeLadder(MODEL, planner, rungs=int(rng.choice([1, 4, 11, 50])))
    count = rng.integers(1, 40 if planner.in_seconds else max(min(schedule.batch_size, 40), 1) + 1)
    positions = rng.integers(1, 32 * most_seconds / rng.choice([1, 10]) + 1, count).tolist()
    step = [UtteranceSize(p, int(rng.integers(1, p + 1))) for p in positions]

    shape, (rows,) = ladder.fit([step], devices)
    assert sorted(np.concatenate(rows)) == list(range(count))
    assert (len(rows) <= shape.rows, shape.rows % devices) == (True, 0)
    for row in rows:
        assert len(row) <= shape.slots
        used = np.sum([step[index] for index in row], axis=0) + len(row) - 1
        assert all(used <= (shape.positions, shape.labels))


def test_in_bfloat16_no_other_speaker_changes_a_bit_of_a_clients_update(make_corpus, tmp_path):
    def update_of_first(rows):
        settings = ["model.dtype=bfloat16", "speed.shapes=11", "devices=1", "cohort_size=2"]
        settings += ["splits.dev=null", "privacy.noise_multiplier=0", "server.optimizer=sgd"]
        config = load_config("lamb_perlayer", small(make_corpus(rows), tmp_path, *settings))
        setup = Experiment(config, RunFolder(tmp_path))
        waves = setup.cohorts.waves([0], 0, WaveCounts())
        waves = [on_devices(wave, setup.placement) for wave in waves]
        state, _ = setup.algorithm.stream_round(setup.initial_state(), waves, setup.key)
        return len(waves[0].shapes), np.concatenate(jax.tree.leaves(state.params), axis=None)

    rows = [("train", name, "yes no", 0.8) for name in "aabb"] + [("test", "t", "no", 0.5)]
    shapes, alone = update_of_first(rows)
    more_shapes, beside_another = update_of_first([*rows, ("train", "z", "yes " * 9, 5.0)])
    assert (shapes, more_shapes) == (1, 2)
    assert np.array_equal(alone, beside_another)


@pytest.mark.parametrize("rungs", [1, 11])
@pytest.mark.parametrize(("clip", "limit"), [(11.9, 30), (30, 30), (35, 35), (40, 40), (13, 600)])
def test_a_long_clip_gets_a_shape_of_about_its_own_size(clip, limit, rungs):
    planner = Planner(None, None, LocalSchedule(2, steps=1), 0, False, max_seconds=limit)
    size = UtteranceSize(int(clip / 0.03) - 1, 50)
    shape, _ = ShapeLadder(MODEL, planner, rungs).fit([[size]])
    assert shape.rows <= 2
    assert shape.rows * shape.positions < 4 * size.positions
