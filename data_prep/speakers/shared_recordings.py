"""Speakers who have a recording in common are one person, whatever they are called."""

import hashlib

import numpy as np

from ..audio.stored import decode_flac, to_pcm
from .people import find_people

# It is the same in everybody's recordings.
SILENCE = 0
_FLAC_MD5 = slice(26, 42)


def recording_digest(flac: bytes, samples: int) -> int:
    """64 bits of the MD5 of its samples. FLAC's header has it, unless the encoder left zeros."""
    may_be_silent = len(flac) < 512 + samples / 50
    if may_be_silent and not decode_flac(flac).any():
        return SILENCE
    if not any(md5 := flac[_FLAC_MD5]):
        md5 = hashlib.md5(to_pcm(decode_flac(flac)).tobytes(), usedforsecurity=False).digest()
    return int.from_bytes(md5[:8], "little")


def sharing(digests: np.ndarray, owners: np.ndarray) -> set[tuple[int, ...]]:
    """Each set of several owners who have one recording.

    >>> sharing(np.array([7, 7, 8, 8, SILENCE, SILENCE]), np.array([2, 1, 3, 3, 4, 5]))
    {(1, 2)}
    """
    order = np.lexsort((owners, digests))
    digests, owners = digests[order], owners[order]
    is_new = np.append(True, (digests[1:] != digests[:-1]) | (owners[1:] != owners[:-1]))
    kept = is_new[: len(digests)] & (digests != SILENCE)
    _, firsts, counts = np.unique(digests[kept], return_index=True, return_counts=True)
    names, shared = owners[kept].tolist(), np.c_[firsts, firsts + counts][counts > 1]
    return {tuple(names[first:stop]) for first, stop in shared.tolist()}


def twins_among(digests: np.ndarray, owners: np.ndarray, speakers: list[str]) -> dict[str, str]:
    """For each speaker who is linked to others by a recording in common, one name for them all."""
    pairs = [(speakers[x[0]], speakers[other]) for x in sharing(digests, owners) for other in x[1:]]
    people = find_people({name for pair in pairs for name in pair}, pairs, {}).aliases
    return people | {person: person for person in people.values()}
