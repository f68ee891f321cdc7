import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from fl_jax.speech.batch import NO_LABEL, SEPARATOR
from fl_jax.speech.ctc import collapse, ctc_loss, positions_needed


@pytest.fixture(autouse=True, scope="module", params=["cpu", "gpu"])
def _each_recursion(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fl_jax.performance._traced_platform", lambda: request.param)
        loss_and_gradient.clear_cache()
        yield


@jax.jit
def loss_and_gradient(logits, real, labels):
    total = lambda x: ctc_loss(x, real, labels, 0)[0].sum()  # noqa: E731
    return *ctc_loss(logits, real, labels, 0), jax.grad(total)(logits)


@pytest.mark.parametrize("seed", range(5))
def test_loss_and_gradient_equal_optax(seed):
    rng = np.random.default_rng(seed)
    logits = 3 * rng.normal(size=(8, 40, 5)).astype("float32")
    real = np.arange(40) < rng.integers(20, 41, (8, 1))
    labels = rng.integers(1, 5, (8, 10)) * (np.arange(10) < rng.integers(0, 11, (8, 1)))

    def expected(logits):
        return optax.ctc_loss(logits, 1.0 - real, labels, 1.0 * (labels == 0))

    loss, aligned, gradient = loss_and_gradient(logits, real, labels)
    with jax.numpy_rank_promotion("allow"):
        assert_allclose(loss, expected(logits), rtol=1e-5)
        assert_allclose(gradient, jax.grad(lambda x: expected(x).sum())(logits), atol=5e-5)
    assert aligned.all()


def test_a_sentence_has_pytorchs_loss_and_gradient():
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    logits, labels = rng.normal(size=(2, 300, 30)).astype("float32"), rng.integers(1, 30, (2, 120))
    labels[1, 70:], lengths = 0, np.array([300, 201])
    loss, _, gradient = loss_and_gradient(logits, np.arange(300) < lengths[:, None], labels)
    exact = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    scores = exact.log_softmax(-1).transpose(0, 1)
    arguments = (torch.tensor(labels), lengths.tolist(), [120, 70])
    expected = torch.nn.functional.ctc_loss(scores, *arguments, reduction="none")
    expected.sum().backward()
    assert_allclose(loss, expected.detach(), rtol=1e-5)
    assert_allclose(gradient, exact.grad, atol=5e-4)


def test_every_short_target_against_a_sum_over_all_paths():
    logits = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
    probabilities = np.asarray(jax.nn.softmax(logits), float)
    mass = {}
    for path in itertools.product(range(3), repeat=4):
        heard = tuple(collapse(np.array(path), 0))
        mass[heard] = mass.get(heard, 0) + probabilities[range(4), path].prod()
    for target in (t for n in range(5) for t in itertools.product((1, 2), repeat=n)):
        labels = np.array([[*target, *[0] * (4 - len(target))]])
        (loss,), (aligned,), _ = loss_and_gradient(logits[None], np.ones((1, 4), bool), labels)
        assert aligned == (target in mass) == (positions_needed(np.array(target)) <= 4)
        assert loss == pytest.approx(-np.log(mass.get(target, 1)), rel=1e-5)


@pytest.mark.parametrize("frames", [2, 0])
def test_a_target_with_no_alignment_has_no_loss_and_no_gradient(frames):
    logits = np.random.default_rng(0).normal(size=(1, 5, 3)).astype("float32")
    loss, aligned, gradient = loss_and_gradient(
        logits, np.arange(5)[None] < frames, np.array([[1, 1]])
    )
    assert (loss[0], aligned[0]) == (0, False)
    assert not gradient.any()


def test_a_packed_row_is_the_sum_of_its_utterances():
    logits = np.random.default_rng(0).normal(size=(1, 14, 4)).astype("float32")
    real = ~np.isin(np.arange(14), [3, 11, 12, 13])[None]
    loss, _, gradient = loss_and_gradient(logits, real, np.array([[2, 2, SEPARATOR, 2, 3, 0]]))
    first = loss_and_gradient(logits[:, :3], real[:, :3], np.array([[2, 2]]))
    second = loss_and_gradient(logits[:, 4:], real[:, 4:], np.array([[2, 3]]))
    assert_allclose(loss, first[0] + second[0], rtol=1e-6)
    assert_allclose(gradient, np.hstack([first[2], np.zeros((1, 1, 4)), second[2]]), atol=1e-6)


def test_nan_logits_are_not_hidden():
    loss, _ = ctc_loss(jnp.full((1, 4, 3), jnp.nan), jnp.ones((1, 4), bool), jnp.array([[1]]), 0)
    assert np.isnan(loss[0])


def test_any_token_may_be_the_blank():
    logits = np.random.default_rng(0).normal(size=(2, 12, 4)).astype("float32")
    labels, real = np.array([[0, 0, 2], [1, 0, NO_LABEL]]), np.ones((2, 12), bool)
    with jax.numpy_rank_promotion("allow"):
        expected = optax.ctc_loss(logits, 1.0 - real, labels, 1.0 * (labels < 0), blank_id=3)
    assert_allclose(ctc_loss(logits, real, labels, blank=3)[0], expected, rtol=1e-5)
    assert collapse(np.array([0, 0, 3, 0, 1, 3]), blank=3) == [0, 0, 1]
