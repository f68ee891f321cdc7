"""What we take from jax-privacy: good matrices for correlated noise, and their sensitivity."""

import contextlib
import functools
import math
from collections.abc import Iterator

import jax
import numpy as np
from jax_privacy.matrix_factorization import buffered_toeplitz, optimization, toeplitz
from scipy import signal

from fl_jax.checks import require_count
from fl_jax.cores import use_cpu_cores
from fl_jax.privacy.accounting.accountant import quiet
from fl_jax.privacy.accounting.mechanism import MOST_BUFFERS, Correlation

_MOST_BLT_BUFFERS = 4
_LEAST_GAIN_FROM_BUFFER = 0.01
# A search ends once five steps gain less than this share.
_SETTLED = 1e-6
# A longer run takes the matrix that is best for this many rounds. Its ε is still exact.
_MOST_OPTIMIZED_ROUNDS = 10_000

_sensitivity_squared = jax.jit(
    functools.partial(toeplitz.minsep_sensitivity_squared, skip_checks=True),
    static_argnames="min_sep",
)


@functools.lru_cache(maxsize=1024)
def sensitivity(correlation: Correlation, rounds: int, separation: int) -> float:
    """The most that a user moves MX, in bounds. M's column must be non-negative, and not rise."""
    with _in_float64():
        squared = _sensitivity_squared(correlation.column(rounds), min_sep=min(separation, rounds))
        return math.sqrt(squared)


def running_sum_error(correlation: Correlation, rounds: int) -> float:
    """The noise in the sums' running total: its root mean square over rounds, for Z of size 1."""
    rounds = min(rounds, _MOST_OPTIMIZED_ROUNDS)
    # To filter by 1/M is to solve for it. jax-privacy would compile anew for each length.
    totals = signal.lfilter([1], np.trim_zeros(correlation.column(rounds), "b"), np.ones(rounds))
    return math.sqrt(np.mean(np.cumsum(totals**2)))


@functools.cache
def best_blt(rounds: int, separation: int) -> Correlation:
    """The least `running_sum_error` for a given ε, with no more buffers than pay."""
    rounds = min(rounds, _MOST_OPTIMIZED_ROUNDS)

    def error(correlation: Correlation) -> float:
        return running_sum_error(correlation, rounds) * sensitivity(correlation, rounds, separation)

    best = Correlation("blt")
    for buffers in range(1, _MOST_BLT_BUFFERS + 1):
        try:
            found = _optimized_blt(rounds, min(separation, rounds), buffers)
        except (RuntimeError, ValueError):
            break  # With a buffer too many, the library's optimum is singular.
        if error(found) > (1 - _LEAST_GAIN_FROM_BUFFER) * error(best):
            break
        best = found
    return best


@functools.cache
def best_banded(rounds: int, bands: int) -> Correlation:
    """The least `running_sum_error` for columns of unit norm."""
    require_count("the number of bands", bands, most=MOST_BUFFERS + 1)
    if min(bands, rounds) == 1:
        return Correlation("banded")
    rounds = min(rounds, _MOST_OPTIMIZED_ROUNDS)
    with _in_float64():
        column = toeplitz.optimize_banded_toeplitz(rounds, min(bands, rounds))
        return Correlation("banded", bands=column.tolist())


def square_root_bands(bands: int) -> Correlation:
    """Close to `best_banded`, with no search: the first bands of the running sum's square root."""
    column = np.cumprod([1, *(1 - 0.5 / np.arange(1, bands))])
    return Correlation("banded", bands=column.tolist())


def _optimized_blt(rounds: int, separation: int, buffers: int) -> Correlation:
    losses: list[float] = []

    def is_settled(step: optimization.CallbackArgs) -> bool:
        """The library would take all 600 steps, and those at the optimum are the slowest."""
        losses.append(float(step.loss))
        return len(losses) > 5 and losses[-1] > (1 - _SETTLED) * losses[-6]

    with _in_float64(), quiet():
        found = buffered_toeplitz.optimize(
            n=rounds,
            min_sep=separation,
            max_participations=None,
            error="mean",
            min_buffers=buffers,
            max_buffers=buffers,
            callback=is_settled,
        )
        return Correlation("blt", found.buf_decay.tolist(), found.output_scale.tolist())


@contextlib.contextmanager
def _in_float64() -> Iterator[None]:
    use_cpu_cores()  # This may be JAX's first computation, after which it would be too late.
    cpu = jax.local_devices(backend="cpu")[0]
    with jax.enable_x64(), jax.default_device(cpu), jax.numpy_rank_promotion("allow"):
        yield
