"""The rewritten convolutions against XLA's own, and within a round against a plain loop."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from jax.extend.core import jaxpr_as_fun

import fl_jax
from fl_jax.execution.convolutions import with_fast_convolutions
from tests.federated.problem import mesh_of


def random_convolution(rng):
    """Any order of axes, strides, dilations, groups, and padding that may also be negative."""
    space, groups = rng.integers(1, 3), rng.choice([1, 1, 2, 3])
    of_features, of_rows = rng.permutation([1, groups]).tolist()
    signal = [2 * of_rows, 2 * of_features, *rng.integers(7, 10, space)]
    kernel = [2 * groups, 2, *rng.integers(1, 4, space)]
    specs = [tuple(rng.permutation(space + 2).tolist()) for _ in range(3)]
    steps = rng.integers(1, [[4], [4], [3]], (3, space)).tolist()
    padding = rng.integers(-1, 5, (space, 2)).tolist()
    order = jax.lax.ConvDimensionNumbers(*specs)

    def convolve(x, w):
        return jax.lax.conv_general_dilated(
            x, w, steps[0], padding, steps[1], steps[2], order, of_features, of_rows
        )

    shapes = (
        np.array(x)[np.argsort(spec)] for x, spec in zip([signal, kernel], specs[:2], strict=True)
    )
    return convolve, [rng.standard_normal(shape, "f") for shape in shapes]


@pytest.mark.parametrize("seed", range(12))
def test_a_rewritten_convolution_and_its_gradients_are_xlas_own(seed):
    convolve, arrays = random_convolution(np.random.default_rng(seed))

    def with_gradients(*arrays):
        result, backward = jax.vjp(convolve, *arrays)
        return [result, *backward(jax.numpy.sin(result))]

    rewritten = with_fast_convolutions(jax.make_jaxpr(with_gradients)(*arrays))

    found = jax.jit(jaxpr_as_fun(rewritten))(*arrays)
    for own, expected in zip(found, jax.jit(with_gradients)(*arrays), strict=True):
        np.testing.assert_allclose(own, expected, atol=2e-4)


@pytest.mark.parametrize("padding", [(-1, 1), (-2, 2), (2, -1)])
def test_with_negative_padding_no_row_reads_the_next(padding):
    """XLA's own does, and the next row may be another client's."""
    signal, kernel = np.arange(32, dtype="f").reshape(2, 2, 8), np.ones((2, 2, 4), "f")
    program = jax.make_jaxpr(lambda x, w: jax.lax.conv_general_dilated(x, w, [1], [padding]))
    (found,) = jax.jit(jaxpr_as_fun(with_fast_convolutions(program(signal, kernel))))(
        signal, kernel
    )
    padded = np.pad(signal.sum(axis=1), [(0, 0), (2, 2)])[:, 2 - padding[0] : 10 + padding[1]]
    expected = [np.convolve(row, np.ones(4), "valid") for row in padded]
    np.testing.assert_array_equal(found[:, 0], expected)


class Convolutions(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.remat(nn.Conv)(4, (3, 3), strides=2)(x))
        x = nn.Conv(4, (3, 3), kernel_dilation=2, feature_group_count=2)(x)
        return nn.ConvTranspose(2, (2, 2), strides=(2, 2))(x)


def loss(params, batch, key):
    return ((Convolutions().apply(params, batch) - batch) ** 2).mean()


@pytest.mark.parametrize("clients_per_chunk", [1, 2])
def test_a_round_of_convolutions_is_the_plain_loops_and_has_only_the_fast_kind(clients_per_chunk):
    batches = np.random.default_rng(0).standard_normal((2, 2, 3, 8, 8, 2), "f")
    params = jax.jit(Convolutions().init)(jax.random.key(0), batches[0, 0])
    algorithm = fl_jax.federated_averaging(
        loss,
        cohort_size=2,
        client_optimizer=optax.sgd(0.1),
        server_optimizer=optax.sgd(1.0),
        clients_per_chunk=clients_per_chunk,
        mesh=mesh_of(1),
    )
    arguments = algorithm.init(params), fl_jax.Cohort(batches, np.ones((2, 2))), jax.random.key(0)
    compiled = jax.jit(algorithm.round).lower(*arguments).compile()

    gradient, ends = jax.jit(jax.grad(loss)), []
    for own in batches:
        weights = params
        for batch in own:
            weights = optax.tree.add_scale(weights, -0.1, gradient(weights, batch, None))
        ends.append(weights)
    expected = jax.tree.map(lambda a, b: (a + b) / 2, *ends)
    found = compiled(*arguments)[0].params
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), found, expected)
    lines = [line for line in compiled.as_text().splitlines() if " convolution(" in line]
    assert lines
    assert all("b01f_01io->b01f" in x and "_count=" not in x and "lhs_dil" not in x for x in lines)
