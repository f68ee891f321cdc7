"""Randomness as a function of seed, purpose, round and client; never of device, chunk or wave."""

import enum

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

# Raise it when a round's minibatches or masks change, and so its sum. The noise's key follows it,
# or a secret that a user passed would give two releases' sums the same noise.
VERSION_OF_DRAWS = 6
_MOST_COORDINATES = 4


class Purpose(enum.IntEnum):
    """Each value names a stream of random numbers. Changing one changes every stored run's."""

    LOCAL_TRAINING = 1
    SAMPLING = 3
    SHUFFLING = 4
    INITIAL_WEIGHTS = 5
    ROUNDS = 6
    PARTITION = 7
    CANARIES = 8
    SECOND_DRAW = 9
    DROP_OUT = 10
    DECODING = 11
    ROTATION = 12


def run_seed(seed: int, generation: int) -> int:
    """A run and its starting model often share a `seed`. They must not share cohorts and noise."""
    return seed + (generation << 128)


def generator(seed: int, purpose: Purpose, *indices: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *indices)))


class Lots:
    """A random number for any coordinates, such as (client, pass, example), by whole arrays.

    Each is a hash of its own coordinates, so it does not depend on which others are drawn.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self._keys = rng.integers(2**64, size=_MOST_COORDINATES, dtype=np.uint64)

    def __call__(self, *coordinates: np.ndarray | int) -> np.ndarray:
        x = np.zeros(1, np.uint64)
        for key, coordinate in zip(self._keys[: len(coordinates)], coordinates, strict=True):
            # A step of SplitMix64.
            x = (x ^ key) + np.atleast_1d(coordinate).astype(np.uint64) * 0x9E3779B97F4A7C15
            x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
            x = (x ^ (x >> 27)) * 0x94D049BB133111EB
            x ^= x >> 31
        return x


def seed_key(seed: int, purpose: Purpose) -> PRNGKeyArray:
    """A key that depends on all of `seed`, of which `jax.random.key` keeps the low 32 bits."""
    words = generator(seed, purpose).integers(2**32, size=2, dtype=np.uint32)
    return jax.random.wrap_key_data(jax.numpy.asarray(words), impl="threefry2x32")


def round_key(key: PRNGKeyArray, purpose: Purpose, round_number: ArrayLike) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.fold_in(key, int(purpose)), round_number)
