import types

import jax
import numpy as np
import pytest

from fl_jax.config.files import load_config
from fl_jax.data.waves.batcher import Batcher
from fl_jax.data.waves.cohorts import WaveCounts
from fl_jax.data.waves.shapes import ShapeLadder
from fl_jax.federated.cohorts.schedule import LocalSchedule
from fl_jax.runs.folder import RunFolder
from fl_jax.speech.features.whisper_mel import WhisperMel
from fl_jax.training.experiment import Experiment
from fl_jax.trees.axes import take
from tests.data.waves import picks_of
from tests.federated.problem import flat
from tests.models.clips import make_model
from tests.small_runs import small

MODEL = make_model()


def assert_seated(picks, fit):
    """Every utterance lies within its batch, and a gap parts it from the one before in its row."""
    before = {}
    for index in np.argsort(fit.seat.slot):
        pick, (shape, seat, micro_batch) = take((picks, fit), index)
        ends = (seat.position + pick.positions, seat.label + pick.labels)
        assert np.all(np.array([seat.row + 1, ends[0], seat.slot + 1, ends[1]]) <= shape)
        row = (pick.step, micro_batch, seat.row)
        assert seat[1:] == before.get(row, (0, 0, 0))
        assert shape == before.setdefault(row[:2], shape)
        before[row] = (seat.slot + 1, ends[0] + 1, ends[1] + 1)


@pytest.mark.parametrize("seed", range(60))
def test_a_step_fits_its_shape_whatever_the_settings(seed):
    rng = np.random.default_rng(seed)
    schedule = LocalSchedule(float(rng.choice([0.5, 1, 3, 8, 120, 1000])), steps=1)
    most_seconds, devices = float(rng.choice([0.7, 30, 100])), int(rng.choice([1, 1, 3, 8]))
    # With no utterances, there is nothing but the settings that it could follow.
    batcher = Batcher(None, None, schedule, 0, bool(rng.integers(2)), max_seconds=most_seconds)
    ladder = ShapeLadder(MODEL, batcher, rungs=int(rng.choice([1, 4, 11, 50])), devices=devices)

    def random_step():
        most = 40 if batcher.in_seconds else max(min(schedule.batch_size, 40), 1) + 1
        longest = 32 * most_seconds / rng.choice([1, 10])
        positions = rng.integers(1, longest + 1, rng.integers(1, most))
        return np.c_[positions, rng.integers(1, positions + 1)]

    picks = picks_of([random_step() for _ in range(3)])
    for fitting in (ladder.by_step, ladder.by_sentence, ladder.for_lanes):
        fit, is_own = fitting(picks), picks.step == 1
        assert_seated(picks, fit)
        np.testing.assert_equal(take(fit, is_own), fitting(take(picks, is_own)))
    assert_seated(picks, ladder.by_client(picks, words_alike=bool(seed % 2)))
    assert not np.any(ladder.by_step(picks).shape.rows % devices)


def test_in_bfloat16_no_other_speaker_changes_a_bit_of_a_clients_update(make_corpus, tmp_path):
    def update_of_first(rows):
        settings = ["model.dtype=bfloat16", "speed.shapes=11", "devices=1", "cohort_size=2"]
        settings += ["splits.dev=null", "privacy.noise_multiplier=0", "server.optimizer=sgd"]
        config = load_config("lamb_perlayer", small(make_corpus(rows), tmp_path, *settings))
        setup = Experiment.of(config, RunFolder(tmp_path))
        waves = setup.cohorts.waves([0], 0, WaveCounts())
        waves = [setup.placement.shard(wave) for wave in waves]
        state, _ = setup.algorithm.stream_round(setup.states.initial(), waves, setup.keys.key)
        return len(waves[0].shapes), np.concatenate(jax.tree.leaves(state.params), axis=None)

    rows = [("train", name, "yes no", 0.8) for name in "aabb"] + [("test", "t", "no", 0.5)]
    shapes, alone = update_of_first(rows)
    more_shapes, beside_another = update_of_first([*rows, ("train", "z", "yes " * 9, 5.0)])
    assert (shapes, more_shapes) == (1, 2)
    assert np.array_equal(alone, beside_another)


@pytest.mark.parametrize("rungs", [1, 11])
@pytest.mark.parametrize(("clip", "limit"), [(11.9, 30), (30, 30), (35, 35), (40, 40), (13, 600)])
def test_a_long_clip_gets_a_shape_of_about_its_own_size(clip, limit, rungs):
    batcher = Batcher(None, None, LocalSchedule(2, steps=1), 0, False, max_seconds=limit)
    positions = int(clip / 0.03) - 1
    shape = take(ShapeLadder(MODEL, batcher, rungs).by_step(picks_of([[(positions, 50)]])).shape)
    assert shape.rows <= 2
    assert shape.rows * shape.positions < 4 * positions


@pytest.mark.parametrize("seed", range(30))
def test_micro_batches_hold_every_utterance_once_and_follow_its_length(seed):
    rng = np.random.default_rng(seed)
    batcher = Batcher(None, None, LocalSchedule(8, steps=1), 0, False)
    positions = rng.integers(1, rng.choice([140, 990]), 8)
    picks = picks_of([np.c_[positions, rng.integers(1, positions + 1)]])
    fit = ShapeLadder(MODEL, batcher, rungs=11).by_sentence(picks)
    assert_seated(picks, fit)
    assert all(fit.shape.positions <= np.maximum(1.27 * positions, 134))


def test_lanes_take_only_shapes_that_the_lengths_foretell():
    ladder = ShapeLadder(MODEL, Batcher(None, None, LocalSchedule(8, steps=1), 0, False), 11)
    positions = np.arange(1, 1000)
    slow, quick = (picks_of(np.c_[positions, positions // n + 1][:, None]) for n in (9, 1.5))
    quick = jax.tree.map(lambda x: x[:800].astype(int), quick)
    for picks in (slow, quick):
        shapes = set(zip(*ladder.for_lanes(picks).shape, strict=True))
        assert shapes <= ladder.lane_shapes(positions)
        assert {shape[1] % 8 for shape in shapes} == {0}


def test_whoever_shares_its_lanes_changes_no_bit_of_a_clients_update(make_corpus, tmp_path):
    own = [("train", "m", "yes no", seconds) for seconds in (4.4, 5.0, 5.3, 2.5)]
    others = [("train", name, "no yes", 4.1 + n / 9) for n, name in enumerate("aaaabbz")]
    corpus = make_corpus([*own, *others, ("test", "t", "no", 0.5)])
    settings = ["model.dtype=bfloat16", "devices=1", "cohort_size=4", "splits.dev=null"]
    settings += ["privacy.noise_multiplier=0", "server.optimizer=sgd", "client.batch_size=4"]
    config = load_config(
        "lamb_perlayer", small(corpus, tmp_path, *settings, "speed.clients_per_chunk=4")
    )
    setup = Experiment.of(config, RunFolder(tmp_path))
    setup.cohorts.batcher.weights[:] = [0, 0, 1, 0]  # Only this client's update reaches the sum.

    def weights_after(clients):
        waves = [setup.placement.shard(x) for x in setup.cohorts.waves(clients, 0, WaveCounts())]
        return flat(
            setup.algorithm.stream_round(setup.states.initial(), waves, setup.keys.key)[0].params
        )

    alone = weights_after([2])
    assert not np.array_equal(alone, flat(setup.states.initial().params))
    for clients in ([1, 2], [3, 2], [0, 1, 3, 2]):
        assert np.array_equal(weights_after(clients), alone)


def test_whispers_targets_are_padded_to_about_their_own_length():
    whisper = types.SimpleNamespace(
        front_end=WhisperMel(80, window=3000),
        packs_rows=False,
        can_learn=lambda targets, positions: len(targets) <= 444,
        step_operations=max,
        labels_per_second=20,
    )
    ladder = ShapeLadder(whisper, Batcher(None, None, LocalSchedule(2, steps=1), 0, False), 11)
    rooms = ladder.by_step(picks_of([[(1500, labels)] for labels in (9, 30, 400)])).shape.labels
    assert rooms.tolist() == [20, 40, 444]


def test_a_large_batch_size_gives_a_client_of_few_words_few_rows():
    batcher = Batcher(None, None, LocalSchedule(100_000, steps=1), 0, False)
    fit = ShapeLadder(MODEL, batcher, 11).by_client(picks_of([[(30, 5)] * 5]), words_alike=True)
    assert 5 <= fit.shape.rows[0] <= 8
