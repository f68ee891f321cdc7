"""Keeps a user's function from passing one client's update on to another.

The contract is that it is a pure function of its arguments, and is shown one client at a time.
"""

from collections.abc import Callable

import jax
from jaxtyping import PyTree

from fl_jax.errors import UsageError


def one_client_at_a_time(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Under `vmap` it becomes a loop, so a rule of its own for `vmap` never sees two clients."""
    return jax.custom_batching.sequential_vmap(lambda *arguments: function(*arguments))


def require_pure(name: str, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Returns the shapes of its results. JAX exports only a program that needs nothing else."""
    jitted = jax.jit(lambda *arguments: function(*arguments))
    try:
        traced = jitted.trace(*arguments)
    except NameError as error:  # Outside the round, the devices' axis has no name.
        if error.name:  # Python's own, for a variable.
            raise
        raise UsageError(
            f"{name} uses the devices' axis, which would mix clients and void ε."
        ) from error
    impure = UsageError(
        f"{name} calls back to the host, prints or writes to a reference. That could pass one "
        "client's update to others, and void ε. Write it as a pure function."
    )
    if traced.jaxpr.effects:
        raise impure
    try:
        jax.export.export(jitted)(*arguments)
    except NotImplementedError as error:
        raise impure from error
    except ValueError:  # It has no callback, but a kernel that JAX does not promise to keep.
        pass
    return traced.out_info
