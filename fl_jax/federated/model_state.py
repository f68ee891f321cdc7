"""Refuses the state of a model that a round cannot carry: only weights pass through clipping."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from fl_jax.trees.parts import trained_part

# In a plain dict, only their names show BatchNorm's statistics: Flax's, and PyTorch's.
_STATISTICS = ({"mean", "var", "scale"}, {"mean", "var", "bias"}, {"running_mean", "running_var"})


def require_trainable(params: PyTree, freeze: Sequence[str]) -> None:
    if not jax.tree.leaves(params):
        raise ValueError("params holds no arrays")
    for path, node in jax.tree.leaves_with_path(params, is_leaf=_is_random_state):
        if _is_random_state(node):
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} is a Flax random state, which would draw one "
                "mask for every client and step. Build the layer without `rngs`, and call it with "
                "the loss's key, as in `dropout(x, rngs=nnx.Rngs(key))`."
            )
    trained = trained_part(params, freeze)
    refuse_running_statistics(trained, "params")
    for path, leaf in jax.tree.leaves_with_path(trained, is_leaf=_names_statistics):
        if _names_statistics(leaf):
            raise _statistics_error(f"params{jax.tree_util.keystr(path)}")
        if not jnp.issubdtype(jnp.result_type(leaf), jnp.floating):
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} is {jnp.result_type(leaf)}. Every leaf must "
                "be a trainable float, or be named in `freeze`: other state would bypass clipping."
            )


def refuse_running_statistics(tree: PyTree, where: str) -> None:
    """Refuses the state that BatchNorm keeps in Flax Linen or NNX."""
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: _is_flax(x, "BatchStat")):
        name = jax.tree_util.keystr(path)
        if jax.tree.leaves(node) and (_is_flax(node, "BatchStat") or "batch_stats" in name):
            raise _statistics_error(where + name)


def _statistics_error(name: str) -> ValueError:
    return ValueError(
        f"{name} holds BatchNorm's running statistics. Such state follows the clients' data "
        "without passing through clipping: use LayerNorm or GroupNorm, or freeze statistics that "
        "came from public data."
    )


def _names_statistics(node: object) -> bool:
    if not isinstance(node, Mapping):
        return False
    present = {name for name, value in node.items() if jax.tree.leaves(value)}
    return any(names <= present for names in _STATISTICS)


def _is_random_state(node: object) -> bool:
    return _is_flax(node, "RngState")


def _is_flax(node: object, kind: str) -> bool:
    """By name, so that the round need not import Flax."""
    return any(base.__name__ == kind for base in type(node).__mro__)
