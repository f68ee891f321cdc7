"""Rounds that a killed run takes again with other noise, and so counts once more.

Up to run format 3, a secret seed was stored nowhere. Each stretch of such rounds becomes a
mechanism with the ε that those releases gave it.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from fl_jax.privacy.accounting.mechanism import INDEPENDENT, Mechanism
from fl_jax.runs.ledger.ledger import Ledger


def ledger_to_go_on(ledger: Ledger, resumed: int, rounds: int) -> Ledger:
    """Where the secret seed was not kept, the rounds past the checkpoint count twice."""
    if not ledger.needs_secret or ledger.secret_check is not None:
        return ledger
    stretches = ledger.repeated_rounds
    if ledger.rounds > resumed:
        stretches = (*stretches, ledger.rounds - resumed)
    repeats = as_mechanisms(ledger.parameters.mechanism(rounds), stretches)
    return dataclasses.replace(
        ledger, rounds=resumed, repeated_rounds=stretches, repeats=tuple(repeats)
    )


def as_mechanisms(kept: Mechanism, stretches: Sequence[int]) -> list[Mechanism]:
    """What the lost stretches of these lengths add to the ε of the rounds that were kept."""
    if not stretches:
        return []

    def like_kept(sensitivity: float, turns: int) -> Mechanism:
        return dataclasses.replace(
            kept,
            noise_multiplier=kept.noise_multiplier / sensitivity,
            rounds=turns * kept.separation,
            correlation=INDEPENDENT,
        )

    if kept.correlation.decays:
        return [like_kept(_blt_sensitivity(kept, stretches, own), 1) for own in stretches]
    lost = like_kept(1, sum(math.ceil(length / kept.separation) for length in stretches))
    # The end of a banded column that a checkpoint cuts is seen again after each kill.
    seen_again = len(stretches) * (1 - float(kept.correlation.column(1)[0]) ** 2)
    if not seen_again:
        return [lost]
    if kept.sampling == "separated":
        return [lost, like_kept(math.sqrt(seen_again), 1)]
    # Both views follow one draw, so they are one sampled Gaussian with a longer column.
    return [lost, like_kept(math.sqrt(1 + seen_again), len(stretches))]


def _blt_sensitivity(kept: Mechanism, stretches: Sequence[int], length: int) -> float:
    """A lost stretch adds its own rows of MX, which also hold the user's turns before it."""
    from fl_jax.privacy.accounting.factorization import sensitivity  # Slow to import.

    correlation, separation = kept.correlation, kept.separation
    furthest = kept.rounds + sum(stretches)
    # At worst, the earlier turns were just before the stretch, and every b rounds before that.
    column = correlation.column(furthest + length)
    earlier = [column[row + 1 : row + furthest : separation].sum() for row in range(length)]
    apart = float(np.linalg.norm(earlier)) + sensitivity(correlation, length, separation)
    return min(apart, sensitivity(correlation, furthest, separation))
