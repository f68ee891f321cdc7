"""Roughly how much memory a function needs, from its trace alone."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core
from jaxtyping import PyTree

from fl_jax.trees.layers import byte_count

# Such as attention's scores, their softmax, and the gradients of both.
_LARGEST_VALUES_AT_ONCE = 4


def working_bytes(function: Callable[..., PyTree], weights: PyTree, *others: PyTree) -> int:
    """Those of `function(weights, *others)`'s result, and of the largest values on the way there.

    A value with the size of a weight is taken for that weight in another type or order.
    """
    traced, result = jax.make_jaxpr(function, return_shape=True)(weights, *others)
    of_weights = {math.prod(x.shape) for x in jax.tree.leaves(weights)}
    passing = (x for x in _values(traced.jaxpr) if x.size not in of_weights)
    largest = max((x.size * x.dtype.itemsize for x in passing), default=0)
    return byte_count(result) + _LARGEST_VALUES_AT_ONCE * largest


def _values(jaxpr: core.Jaxpr) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield from (x.aval for x in equation.outvars if isinstance(x.aval, jax.core.ShapedArray))
        for inner in core.jaxprs_in_params(equation.params):
            yield from _values(inner)
