"""Randomness as a function of seed, purpose, round and client; never of device, chunk or wave."""

import enum

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray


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


def seed_key(seed: int, purpose: Purpose) -> PRNGKeyArray:
    """A key that depends on all of `seed`, of which `jax.random.key` keeps the low 32 bits."""
    words = generator(seed, purpose).integers(2**32, size=2, dtype=np.uint32)
    return jax.random.wrap_key_data(jax.numpy.asarray(words), impl="threefry2x32")


def round_key(key: PRNGKeyArray, purpose: Purpose, round_number: ArrayLike) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.fold_in(key, int(purpose)), round_number)
