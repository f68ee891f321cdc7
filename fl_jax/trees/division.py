"""Divides the work on a large array among devices. No value changes."""

import math

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

# To exchange a smaller array takes longer than to repeat the work on it.
_LEAST_SIZE = 2**16


def divided(x: Array, mesh: Mesh | AbstractMesh) -> Array:
    """Inside a jitted function: `x`, sliced along the first axis that the devices divide evenly."""
    return jax.lax.with_sharding_constraint(x, division_of(jnp.shape(x), mesh))


def division_of(shape: tuple[int, ...], mesh: Mesh | AbstractMesh) -> NamedSharding:
    axes = [axis for axis, size in enumerate(shape) if size % mesh.size == 0]
    is_worth_it = axes and math.prod(shape) >= _LEAST_SIZE
    spec = PartitionSpec(*[None] * axes[0], mesh.axis_names) if is_worth_it else PartitionSpec()
    return NamedSharding(mesh, spec)
