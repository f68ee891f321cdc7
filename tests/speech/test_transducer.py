"""Against an enumeration of all paths."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fl_jax
from tests.accelerator import as_on_a_gpu

TOKENS = 4
LENGTHS = np.array([4, 2, 1, 3])
LABELS = np.array([[1, 3, 3], [2, 1, 0], [3, 2, -2], [0, 0, 0]])


def paths(t, u, length, labels, durations):
    """Each as its choices (t, u, token, the duration's number)."""
    for number, duration in enumerate(durations or [1]):
        if duration and (t + duration, u) == (length, len(labels)):
            yield [(t, u, 0, number)]
        elif duration and t + duration < length:
            rest = paths(t + duration, u, length, labels, durations)
            yield from ([(t, u, 0, number), *path] for path in rest)
    for number, duration in enumerate(durations or [0]):
        if u < len(labels) and t + duration < length:
            rest = paths(t + duration, u + 1, length, labels, durations)
            yield from ([(t, u, labels[u], number), *path] for path in rest)


def enumerated(logits, length, labels, durations):
    """The loss and its gradient, in float64."""
    parts = np.split(np.exp(logits.astype(float)), [TOKENS], axis=-1)
    chances = np.concatenate([x / x.sum(axis=-1, keepdims=True) for x in parts], axis=-1)
    total, gradient = 0, np.zeros_like(chances)
    for path in paths(0, 0, length, labels[labels > 0], durations):
        chance, of_its_log = 1, np.zeros_like(chances)
        for t, u, token, number in path:
            chosen = [token, TOKENS + number] if durations else [token]
            chance *= chances[t, u, chosen].prod()
            of_its_log[t, u] -= chances[t, u]
            of_its_log[t, u, chosen] += 1
        total, gradient = total + chance, gradient + chance * of_its_log
    return (-np.log(total), -gradient / total) if total else (0, gradient)


def random_logits(durations, scale=2):
    shape = (len(LENGTHS), 5, LABELS.shape[1] + 1, TOKENS + len(durations))
    return np.random.default_rng(0).normal(0, scale, shape).astype("f")


@pytest.mark.parametrize("durations", [(), (0, 1, 2, 3, 4), (2, 0), (1, 2), (0, 1, 12)])
def test_the_loss_and_its_gradient_are_those_of_all_paths(durations):
    logits, weights = random_logits(durations), np.arange(1.0, 5)

    def weighted(logits):
        losses = fl_jax.transducer_loss(logits, LENGTHS, LABELS, durations)
        return losses @ weights, losses

    gradient, losses = jax.jit(jax.grad(weighted, has_aux=True))(logits)
    for row, own in enumerate(zip(logits, LENGTHS, LABELS, strict=True)):
        loss, expected = enumerated(*own, durations)
        assert losses[row] == pytest.approx(loss, rel=1e-5)
        np.testing.assert_allclose(gradient[row], weights[row] * expected, atol=3e-5)


def test_an_accelerator_has_the_same_loss():
    logits = random_logits((0, 1, 2))
    with as_on_a_gpu():
        found = jax.jit(lambda x: fl_jax.transducer_loss(x, LENGTHS, LABELS, (0, 1, 2)))(logits)
    expected = [enumerated(*x, (0, 1, 2))[0] for x in zip(logits, LENGTHS, LABELS, strict=True)]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_joint_gives_the_same_gradients_and_is_never_held_whole():
    rng, (rows, positions, count, width, tokens) = np.random.default_rng(0), (2, 200, 31, 8, 2000)
    shapes = [(rows, positions, width), (rows, count + 1, width), (width, tokens)]
    weights = [rng.normal(size=shape).astype("f") for shape in shapes]
    given = np.array([200, 150]), rng.integers(1, tokens, (rows, count))

    def whole(heard, said, head):
        logits = jnp.tanh(heard[:, :, None] + said[:, None]) @ head
        return fl_jax.transducer_loss(logits, *given).sum()

    def in_pieces(heard, said, head):
        def joint(position):
            return jnp.tanh(position[:, None] + said) @ head

        return fl_jax.transducer_loss(heard, *given, joint=joint).sum()

    programs = [
        jax.jit(jax.grad(f, (0, 1, 2))).lower(*weights).compile() for f in (whole, in_pieces)
    ]
    for expected, found in zip(*(program(*weights) for program in programs), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-3 * np.abs(expected).max())
    joint_bytes = 4 * rows * positions * (count + 1) * tokens
    assert programs[1].memory_analysis().temp_size_in_bytes < joint_bytes / 2


@pytest.mark.parametrize(
    ("labels", "durations", "problem"),
    [
        (LABELS[:, :2], None, r"at each position, logits \(4, 3, tokens\)"),
        (LABELS, [0], "with one above 0"),
        (LABELS, [1, 1], "distinct whole numbers"),
        (LABELS, [0.5, 1], "distinct whole numbers"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(labels, durations, problem):
    with pytest.raises(ValueError, match=problem):
        fl_jax.transducer_loss(random_logits(()), LENGTHS, labels, durations)


def test_lengths_are_cut_to_the_logits_and_a_label_without_a_logit_shows():
    logits = np.random.default_rng(0).normal(size=(3, 4, 3, TOKENS)).astype("f")[[0, 0, 0]]
    losses = fl_jax.transducer_loss(logits, [4, 12, 4], [[1, 2], [1, 2], [1, TOKENS]])
    assert losses[0] == losses[1] > 0
    assert np.isnan(losses[2])
