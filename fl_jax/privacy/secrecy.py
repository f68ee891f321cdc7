"""The secret behind a private training's noise and cohorts, and the keys that come from it.

Whoever knows the secret can subtract the noise. So it stays on the host, and a device gets only
one round's key, as an argument: a constant would be written to disk with the compiled program.
"""

import collections
import hmac
import itertools
import json
import os
import secrets
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from fl_jax.errors import UsageError

SECRET_BYTES = 32


def unshared_secret() -> bytes:
    """From the system's entropy, without waiting for a job's other processes."""
    return secrets.token_bytes(SECRET_BYTES)


def new_secret() -> bytes:
    """From the system's entropy. All processes of a job must call this, and all get the first's."""
    own = unshared_secret()
    if not jax.distributed.is_initialized():
        return own
    return multihost_utils.broadcast_one_to_all(np.frombuffer(own, np.uint32)).tobytes()


class DrawnSecret:
    """A secret that fl-jax drew itself, and that never gives one round the same noise twice.

    Only a secret that the user passed makes a training repeat.
    """

    def __init__(self, secret: bytes | None = None) -> None:
        self.secret = secret or new_secret()
        self._turns = collections.defaultdict[int, Iterator[int]](itertools.count)
        self._process = os.getpid()

    def __bytes__(self) -> bytes:
        return self.secret

    def turn(self, round_number: int) -> int | str:
        """Another value each time that this round is taken: first 0, as under a given secret."""
        # Forks, and the processes of a job, have one secret and cannot see each other's counts.
        if os.getpid() != self._process or jax.process_index() != 0:
            return secrets.token_bytes(SECRET_BYTES).hex()
        return next(self._turns[round_number])

    def __reduce__(self) -> tuple[object, ...]:
        """A copy cannot know what the original goes on to serve, so it draws its own."""
        return _drawn_alone, ()


def _drawn_alone() -> DrawnSecret:
    """A job's other processes may not be making a copy, so none is waited for."""
    return DrawnSecret(unshared_secret())


def require_secret(secret: object) -> None:
    if not (isinstance(secret, bytes) and len(secret) == SECRET_BYTES):
        raise ValueError(
            f"secret must be {SECRET_BYTES} random bytes, such as an earlier plan's `secret`. "
            "Leave it out to get a new one."
        )


def require_shared(secret: bytes, holder: str) -> None:
    """Refuses processes whose secrets differ. All processes of a job must call this."""
    found = multihost_utils.process_allgather(np.frombuffer(derive(secret, "check"), np.uint32))
    if (found != found[0]).any():
        raise UsageError(
            f"the processes have different secrets: build the {holder} in each of them after "
            "`jax.distributed.initialize`, or give all the same `secret`"
        )


def derive(secret: bytes, purpose: str, *context: object) -> bytes:
    """Another secret for each purpose and context, which reveals nothing of `secret` or the others.

    >>> derive(bytes(32), "noise", 1) == derive(bytes(32), "noise", 2)
    False
    """
    message = json.dumps([purpose, *context], sort_keys=True, default=repr)
    return hmac.digest(secret, message.encode(), "sha256")


def check_value(secret: bytes) -> str:
    """Tells one secret from another, and may be stored where the secret may not."""
    return derive(secret, "check")[:8].hex()


def known_secret(seed: int) -> bytes:
    """Stands in for a secret in a simulation that anyone should be able to repeat."""
    return derive(bytes(SECRET_BYTES), "known seed", seed)
