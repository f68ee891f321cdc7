"""What a function's trace tells of it, and changing that trace."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core
from jaxtyping import Array, PyTree

from fl_jax.trees.layers import byte_count

# Such as attention's scores, their softmax, and the gradients of both.
_LARGEST_VALUES_AT_ONCE = 4


def working_bytes(function: Callable[..., PyTree], weights: PyTree, *others: PyTree) -> int:
    """Roughly those of `function(weights, *others)`'s result, and of its largest passing values.

    A value with the size of a weight is taken for that weight in another type or order.
    """
    traced, result = jax.make_jaxpr(function, return_shape=True)(weights, *others)
    of_weights = {math.prod(x.shape) for x in jax.tree.leaves(weights)}
    values = (x.aval for equation in _equations(traced.jaxpr) for x in equation.outvars)
    passing = (
        x for x in values if isinstance(x, jax.core.ShapedArray) and x.size not in of_weights
    )
    largest = max((x.size * x.dtype.itemsize for x in passing), default=0)
    return byte_count(result) + _LARGEST_VALUES_AT_ONCE * largest


def collectives_over(axis: str, jaxpr: core.Jaxpr) -> Iterator[str]:
    """The names of the operations that use that named axis."""
    for equation in _equations(jaxpr):
        named = [equation.params.get(key) for key in ("axes", "axis_name")]
        if any(isinstance(name, str) and name == axis for name in jax.tree.leaves(named)):
            yield equation.primitive.name


def rewritten(
    program: core.ClosedJaxpr, primitive: core.Primitive, replacement: Callable[..., Array]
) -> core.ClosedJaxpr:
    """With a call of `replacement` for each use of `primitive`, also within its calls and loops."""

    def visit(node: Any) -> Any:
        if isinstance(node, core.Jaxpr):  # From JAX 0.11 on, so is a `ClosedJaxpr`.
            return node.replace(eqns=list(map(replaced, node.eqns))) if has_it(node) else node
        if isinstance(node, core.ClosedJaxpr):
            return node.replace(jaxpr=visit(node.jaxpr)) if has_it(node.jaxpr) else node
        return tuple(map(visit, node)) if type(node) is tuple else node

    def has_it(jaxpr: core.Jaxpr) -> bool:
        return any(equation.primitive is primitive for equation in _equations(jaxpr))

    def replaced(equation: core.JaxprEqn) -> core.JaxprEqn:
        if equation.primitive is not primitive:
            return equation.replace(params={k: visit(x) for k, x in equation.params.items()})
        jitted = jax.jit(functools.partial(replacement, **equation.params))
        (call,) = jax.make_jaxpr(jitted)(*(x.aval for x in equation.invars)).eqns
        return equation.replace(primitive=call.primitive, params=call.params)

    return visit(program)


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def is_tracing() -> bool:
    """Whether this call is inside a `jit`, `scan`, `vmap` or the like."""
    with jax.core.eval_context():
        untraced = core.get_opaque_trace_state()
    return core.get_opaque_trace_state() != untraced
