"""Low-rank adapters (LoRA, arXiv:2106.09685): a matrix W acts as W + A·B, and B starts at zero.

The factors of the matrix "x.weight" or "x.kernel" are the layers "x.lora_a", [inputs, rank], and
"x.lora_b", [rank, outputs].
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from fl_jax.checks import require_count
from fl_jax.errors import UsageError, users_mistake
from fl_jax.trees.layers import matching

RANDOM_FACTOR, ZERO_FACTOR = ".lora_a", ".lora_b"


@dataclasses.dataclass(frozen=True)
class Lora:
    """There are none without a `rank`. `freeze_random` keeps each A as it was drawn."""

    rank: int | None = None
    layers: list[str] = dataclasses.field(default_factory=list, hash=False)
    freeze_random: bool | None = None

    def __post_init__(self) -> None:
        if self.rank is not None:
            require_count("rank", self.rank)
        if self.layers and self.rank is None:
            raise ValueError("layers needs lora.rank. For no adapters, set lora.layers=[] too")
        if self.rank and not self.layers:
            raise ValueError("rank needs lora.layers, such as ['*.q_proj', '*.v_proj']")

    def factors(
        self, matrices: Mapping[str, tuple[int, int]], rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """New ones, given the (inputs, outputs) of each matrix by the name of its weight."""
        if not self.rank:
            return {}
        modules = {name: name.rpartition(".")[0] for name in matrices}
        with users_mistake("lora.layers: "):
            names = [*modules.values(), *modules]
            chosen = {name for pattern in self.layers for name in matching(pattern, names)}
        factors = {}
        for name, (inputs, outputs) in sorted(matrices.items()):
            if chosen.isdisjoint((name, modules[name])):
                continue
            if self.rank > min(inputs, outputs):
                raise UsageError(f"lora.rank={self.rank} exceeds {name}, {inputs} × {outputs}.")
            random = rng.standard_normal((inputs, self.rank)) / np.sqrt(inputs)
            factors[modules[name] + RANDOM_FACTOR] = random.astype(np.float32)
            factors[modules[name] + ZERO_FACTOR] = np.zeros((self.rank, outputs), np.float32)
        return factors


def is_factor(name: str) -> bool:
    return name.endswith((RANDOM_FACTOR, ZERO_FACTOR))


def merged(weights: Mapping[str, Any]) -> dict[str, Any]:
    """The same function without adapters. A kernel is [inputs, outputs], a weight its transpose."""
    plain = {name: weight for name, weight in weights.items() if not is_factor(name)}
    for name in weights:
        if name.endswith(RANDOM_FACTOR):
            module = name.removesuffix(RANDOM_FACTOR)
            product = weights[name] @ weights[module + ZERO_FACTOR]
            if (kernel := f"{module}.kernel") in plain:
                plain[kernel] = plain[kernel] + product
            else:
                plain[f"{module}.weight"] = plain[f"{module}.weight"] + product.T
    return plain
