import types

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
from fl_jax.speech.whisper_mel import WhisperMel
from fl_jax.training.experiment import Experiment
from tests.federated.problem import flat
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


@pytest.mark.parametrize("seed", range(30))
def test_micro_batches_hold_every_utterance_once_and_follow_its_length(seed):
    rng = np.random.default_rng(seed)
    planner = Planner(None, None, LocalSchedule(8, steps=1), 0, False)
    positions = rng.integers(1, rng.choice([140, 990]), 8).tolist()
    step = [UtteranceSize(p, int(rng.integers(1, p + 1))) for p in positions]
    batches = ShapeLadder(MODEL, planner, rungs=11).micro_batches(step)
    assert sorted(index for _, members in batches for index in members) == list(range(8))
    for shape, members in batches:
        used = np.sum([step[index] for index in members], axis=0) + len(members) - 1
        assert all((*used, len(members)) <= np.array([shape.positions, shape.labels, shape.slots]))
        assert shape.positions <= max(1.27 * used[0], 134)


@pytest.mark.slow
def test_sentences_one_by_one_give_the_step_of_their_padded_batch(make_corpus, tmp_path):
    lengths = [0.6, 1.5, 4.9, 4.6]
    rows = [("train", name, "yes no", seconds) for name in "ab" for seconds in lengths]
    corpus = make_corpus([*rows, ("test", "t", "no", 0.5)])

    def outcome(chunk):
        settings = ["devices=1", "cohort_size=2", "splits.dev=null", "privacy.noise_multiplier=0"]
        settings += ["server.optimizer=sgd", "client.batch_size=4", "client.proximal=0.5"]
        settings += [f"speed.clients_per_chunk={chunk}", "augment.time_masks=2"]
        config = load_config("lamb_perlayer", small(corpus, tmp_path, *settings))
        setup = Experiment(config, RunFolder(tmp_path))
        waves = [on_devices(x, setup.placement) for x in setup.waves(0, WaveCounts())]
        start = setup.initial_state()
        state, metrics = setup.algorithm.stream_round(start, waves, setup.key)
        return waves[0].steps.in_step, flat(start.params) - flat(state.params), flat(metrics)

    (in_step, moved, metrics), (whole, expected, expected_metrics) = outcome(1), outcome(2)
    assert (in_step.max(), whole) == (3, None)
    assert np.linalg.norm(moved - expected) < 2e-3 * np.linalg.norm(expected)
    np.testing.assert_allclose(metrics, expected_metrics, rtol=1e-4)


def test_whispers_targets_are_padded_to_about_their_own_length():
    whisper = types.SimpleNamespace(
        front_end=WhisperMel(80, window=3000),
        packs_rows=False,
        can_learn=lambda targets, positions: len(targets) <= 444,
        step_operations=max,
    )
    ladder = ShapeLadder(whisper, Planner(None, None, LocalSchedule(2, steps=1), 0, False), 11)
    rooms = [ladder.fit([[UtteranceSize(1500, labels)]]).shape.labels for labels in (9, 30, 400)]
    assert rooms == [20, 40, 444]
