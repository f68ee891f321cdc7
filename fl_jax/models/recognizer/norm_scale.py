"""Moves scale between each LayerNorm and the matrix after it, which changes no output."""

from collections.abc import Mapping

import numpy as np

_MATRIX_AFTER = {"attention_norm": "qkv", "mlp_norm": "up", "norm": "head"}


def with_norms_shrunk(weights: Mapping[str, np.ndarray], factor: float) -> dict[str, np.ndarray]:
    """A norm's gradient grows by `factor` and its matrix's shrinks by it. For pre-LayerNorm."""
    scales = dict.fromkeys(_MATRIX_AFTER, 1 / factor) | dict.fromkeys(
        _MATRIX_AFTER.values(), factor
    )

    def scale(name: str) -> float:
        module = name.split(".")[-2]
        # The head's bias is added after its matrix.
        return 1 if name == "head.bias" else scales.get(module, 1)

    return {name: x * np.float32(scale(name)) for name, x in weights.items()}
