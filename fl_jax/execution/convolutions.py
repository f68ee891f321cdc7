"""Keeps a model's convolutions fast inside the executor's loops on a CPU.

XLA has a fast kernel for one order of the axes. It brings a convolution into that order only
outside loops and branches, so inside them a gradient is 20 to 60 times slower. This rewrites the
traced program, after its gradients are taken, and so reaches any model as its author wrote it.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.lax import ConvDimensionNumbers, conv_general_dilated_p, optimization_barrier
from jaxtyping import Array

from fl_jax.trees.jaxprs import rewritten


class _Axis(NamedTuple):
    """How the window moves along one axis of space."""

    stride: int
    padding: tuple[int, int]
    signal_dilation: int
    kernel_dilation: int


def with_fast_convolutions(program: ClosedJaxpr) -> ClosedJaxpr:
    return rewritten(program, conv_general_dilated_p, _convolution)


def _convolution(signal: Array, kernel: Array, **options: Any) -> Array:
    """XLA's convolution, by a plain one for each group. Its own is slow with groups."""
    as_it_is = functools.partial(conv_general_dilated_p.bind, **options)
    if 0 in (signal.size, kernel.size, jax.eval_shape(as_it_is, signal, kernel).size):
        return as_it_is(signal, kernel)
    (rows, channels, *space), (outputs, inputs, *window), result_axes = options["dimension_numbers"]
    signal = signal.transpose(rows, *space, channels)
    kernel = kernel.transpose(*window, inputs, outputs)
    names = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    axes = list(map(_Axis, *(options[name] for name in names)))
    types = {name: options[name] for name in ("precision", "preferred_element_type")}
    if (groups := options["feature_group_count"] * options["batch_group_count"]) == 1:
        result = _plain_convolution(signal, kernel, axes, **types)
    else:
        grouped_axis = 0 if options["batch_group_count"] > 1 else -1
        parts = _in_groups(signal, groups, grouped_axis), _in_groups(kernel, groups, -1)
        results = jax.lax.map(lambda x: _plain_convolution(x[0], x[1], axes, **types), parts)
        result = _merged(jnp.moveaxis(results, 0, -2), -2)
    rows, channels, *space = result_axes
    return result.transpose(np.argsort([rows, *space, channels]).tolist())


def _plain_convolution(signal: Array, kernel: Array, axes: Sequence[_Axis], **types: Any) -> Array:
    """[rows, *space, channels] with [*window, channels, outputs]: the fast kernel's order."""
    for number, axis in enumerate(axes):
        if axis.signal_dilation > 1:
            return _by_phases(signal, kernel, axes, number, **types)
    last = signal.ndim - 1
    channels_last = (0, last, *range(1, last))
    order = ConvDimensionNumbers(channels_last, (last, last - 1, *range(last - 1)), channels_last)
    strides, padding, _, dilation = zip(*axes, strict=True) if axes else [()] * 4
    is_wider = np.greater(kernel.shape[:-2], signal.shape[1:-1]).any()  # XLA would swap the two.
    # With negative padding, XLA's kernel reads on into the next row, which may be another client's.
    if is_wider or np.less(padding, 0).any():
        edges = [(low, high, 0) for low, high in ((0, 0), *padding, (0, 0))]
        signal = jax.lax.pad(signal, jnp.zeros((), signal.dtype), edges)
        padding = ((0, 0),) * len(axes)
    # Without the barriers, XLA would fold the transposes back into the convolution.
    signal, kernel = optimization_barrier((signal, kernel))
    return optimization_barrier(
        jax.lax.conv_general_dilated(
            signal, kernel, strides, padding, None, dilation, order, **types
        )
    )


def _by_phases(
    signal: Array, kernel: Array, axes: Sequence[_Axis], number: int, **types: Any
) -> Array:
    """A transposed convolution, or a strided one's gradient, without products with zeros.

    It spreads the signal's values `period` apart on that axis. So each phase of the result meets
    only some of the kernel's taps. The phases are computed as channels, and then interleaved.
    """
    stride, (low, high), period, dilation = axes[number]
    size, taps = signal.shape[1 + number], kernel.shape[number]
    reach = dilation * (taps - 1)
    length = period * (size - 1) + low + high - reach + 1
    offsets = np.arange(-(low // period), (reach - low + period - 1) // period + 1)
    tap, gap = np.divmod(period * offsets[:, None] + low - np.arange(period), dilation)
    tap[(tap < 0) | (gap > 0)] = taps  # Past the end, where `take` gives zero.
    by_phase = jnp.moveaxis(jnp.take(kernel, tap, number, fill_value=0), number + 1, -2)
    padding = (-int(offsets[0]), -(-length // period) + int(offsets[-1]) - size)
    without_gaps = [*axes[:number], _Axis(1, padding, 1, 1), *axes[number + 1 :]]
    phases = _plain_convolution(signal, _merged(by_phase, -2), without_gaps, **types)
    phases = jnp.moveaxis(_in_groups(phases, period, -1), 0, number + 2)
    return jax.lax.slice_in_dim(_merged(phases, number + 1), 0, length, stride, number + 1)


def _in_groups(x: Array, groups: int, axis: int) -> Array:
    """That axis cut into equal parts, which lie along a new first axis."""
    axis %= x.ndim
    shape = (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    return jnp.moveaxis(x.reshape(shape), axis, 0)


def _merged(x: Array, axis: int) -> Array:
    """That axis and the next as one."""
    return jax.lax.collapse(x, axis % x.ndim, axis % x.ndim + 2)
