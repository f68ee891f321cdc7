"""Says, before a run, how its noise compares with the most that its clients can add up to."""

import dataclasses
import math

from fl_jax.privacy.accounting.correlation import INDEPENDENT
from fl_jax.training.experiment import Experiment
from fl_jax.trees.layers import value_count

# Of the whole run. In docs/results.md, models learn a new task below it, and only adjust above it.
_NOISE_THAT_LETS_A_MODEL_LEARN = 0.1


@dataclasses.dataclass(frozen=True)
class NoiseAgainstSignal:
    """The noise's norm, over that of the sum if every client pushed the same way at the bound.

    Attributes:
      speakers_needed: With the same share of them in each cohort, and so at the same ε.
    """

    in_a_round: float
    in_the_run: float
    trained_parameters: int
    speakers: int
    speakers_needed: int

    def __str__(self) -> str:
        return (
            f"A round's noise is {_rounded(self.in_a_round):,g} times the most signal that its "
            f"cohort can carry, and the whole run's is {_rounded(self.in_the_run):,g} times. To "
            f"learn much with this much privacy in these rounds, {self.trained_parameters:,} "
            f"trained weights need roughly {self.speakers_needed:,} speakers; this run has "
            f"{self.speakers:,}. A good starting model can still improve with fewer."
        )


def noise_against_signal(setup: Experiment) -> NoiseAgainstSignal | None:
    """None without noise. It rests on the settings alone, and so tells nothing of any speaker."""
    parameters, rounds = setup.ledger.parameters, setup.config.rounds
    if not parameters.noise_multiplier:
        return None
    shared = setup.algorithm.algorithm.training.shared(setup.model.weight_shapes)
    private_sum = setup.algorithm.private_sum
    multiplier = private_sum.update_multiplier * private_sum.inflation(shared)
    if parameters.correlation.buffers:
        from fl_jax.privacy.accounting.factorization import running_sum_error  # Slow to import.

        # That of independent noise which would leave as much in the weights.
        multiplier *= running_sum_error(parameters.correlation, rounds)
        multiplier /= running_sum_error(INDEPENDENT, rounds)
    weights, speakers = value_count(shared), len(setup.corpus.train.speakers)
    clients = parameters.cohort_size * speakers / parameters.population  # Canaries teach nothing.
    in_a_round = multiplier * math.sqrt(weights) / (clients * (1 - setup.config.drop_out))
    in_the_run = in_a_round / math.sqrt(rounds)
    needed = speakers * in_the_run / _NOISE_THAT_LETS_A_MODEL_LEARN
    return NoiseAgainstSignal(
        in_a_round, in_the_run, weights, speakers, math.ceil(_rounded(needed))
    )


def _rounded(x: float) -> float:
    return float(f"{x:.2g}")
