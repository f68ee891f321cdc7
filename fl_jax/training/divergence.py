"""Stops a run that has diverged, before its checkpoints have."""

from typing import Any

from jaxtyping import PyTree

from fl_jax.execution.placement import Placement
from fl_jax.trees.norms import all_finite

# One speaker whose update is never finite must not stop a run, also where cohorts are small.
_MOST_FAILED_UPDATES = 8


class DivergenceWatch:
    def __init__(self, placement: Placement, last_round: int) -> None:
        self._is_finite, self._last_round = placement.jit(all_finite), last_round
        self._failed_updates = self._sound_updates = 0

    @property
    def is_sound(self) -> bool:
        """False while the newest updates have all been NaN or infinite."""
        return not self._failed_updates

    def cause(self, weights: PyTree, metrics: dict[str, Any]) -> str | None:
        """Why the run must stop after the round that gave these, if it must."""
        if not self._is_finite(weights):
            return "the server's step left NaN or infinity in the weights"
        sound = metrics["clients"] - metrics["non_finite"]
        self._sound_updates += sound
        self._failed_updates = 0 if sound else self._failed_updates + metrics["non_finite"]
        never_trained = metrics["round"] == self._last_round and not self._sound_updates
        if self._failed_updates >= _MOST_FAILED_UPDATES or (never_trained and not self.is_sound):
            return f"the last {self._failed_updates:,} updates were all NaN or infinite"
        return None
