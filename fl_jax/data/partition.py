"""Which speakers play which part, and which utterances belong to which client."""

import hashlib

import numpy as np

from fl_jax.data.utterances import Utterances
from fl_jax.errors import UsageError
from fl_jax.privacy.seeds import Purpose, generator
from fl_jax.ragged import Groups


def set_aside(
    utterances: Utterances, share: float, purpose: str, seed: int, count: int | None = None
) -> tuple[Utterances, Utterances]:
    """The utterances of about that share of the speakers, or of exactly `count`, and the rest.

    Each speaker draws a lot from their own name, so no client's part depends on another client.
    Where no lot falls within the share, the lowest is taken.
    """
    speakers = utterances.speakers
    lots = np.array([int.from_bytes(_lot(seed, purpose, name)) / 2**256 for name in speakers])
    count = max(int(np.count_nonzero(lots < share)) if count is None else count, 1)
    if count >= len(speakers):
        raise UsageError(
            f"Too few training speakers ({len(speakers)}) to set {count} aside as {purpose} data. "
            "Lower the share under `partition`, or add speakers."
        )
    chosen = np.isin(utterances.speaker_index, np.argsort(lots)[:count])
    return utterances.subset(chosen), utterances.subset(~chosen)


def at_most(
    utterances: Utterances, count: int, seed: int, usable: np.ndarray | None = None
) -> Utterances:
    """Up to `count` random utterances of each speaker, `usable` ones if they have any.

    No other speaker sways that choice.
    """
    chosen = np.zeros(len(utterances), bool)
    for name, own in zip(utterances.speakers, by_speaker(utterances), strict=True):
        own = np.random.default_rng(list(_lot(seed, "utterances", name))).permutation(own)
        if usable is not None and usable[own].any():
            own = own[usable[own]]
        chosen[own[:count]] = True
    return utterances.subset(chosen)


def by_speaker(utterances: Utterances) -> Groups:
    """One client for each speaker, in the order of their names."""
    return Groups.by_owner(utterances.speaker_index, len(utterances.speakers))


def iid(utterances: Utterances, seed: int) -> Groups:
    """As many clients as speakers, and a random one for each utterance."""
    clients = len(utterances.speakers)
    owners = generator(seed, Purpose.PARTITION).integers(clients, size=len(utterances))
    return Groups.by_owner(owners, clients)


def pooled(utterances: Utterances, batches: int) -> Groups:
    """For central training: each batch of a step is a client that draws on all utterances."""
    return Groups.by_owner(np.zeros(len(utterances), int), 1).chosen(np.zeros(batches, int))


def _lot(seed: int, purpose: str, speaker: str) -> bytes:
    return hashlib.sha256(f"{seed}/{purpose}/{speaker}".encode()).digest()
