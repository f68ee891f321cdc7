"""The convolution with a gradient of our own, against JAX's."""

import jax
import numpy as np
import pytest

from fl_jax.models.products import depthwise_convolution


@pytest.mark.parametrize(("taps", "before", "length"), [(9, 4, 20), (5, 4, 7), (4, 1, 2)])
def test_a_depthwise_convolution_and_its_gradients_are_those_of_lax(taps, before, length):
    rng = np.random.default_rng(taps)
    x, dy = rng.normal(size=(2, 3, length, 6)).astype("float32")
    kernel = rng.normal(size=(taps, 1, 6)).astype("float32")

    def expected(x, kernel):
        padding, layout = [(before, taps - 1 - before)], ("NWC", "WIO", "NWC")
        return jax.lax.conv_general_dilated(
            x, kernel, (1,), padding, dimension_numbers=layout, feature_group_count=6
        )

    def with_gradients(convolve):
        y, backward = jax.vjp(convolve, x, kernel)
        return y, *backward(dy)

    found = with_gradients(lambda x, kernel: depthwise_convolution(x, kernel, before))
    for ours, theirs in zip(found, with_gradients(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
