"""What `report.json` says about the speakers of a corpus."""

import collections
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..audio.stored import SAMPLE_RATE
from ..storage.index import Index
from ..tidying import Tidied, is_held_out
from .split_people import signs_of_split_people

_PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "max": 100}


def size(index: Index) -> dict[str, float]:
    return {
        "utterances": len(index.samples),
        "speakers": len(index.speakers),
        "hours": int(index.samples.sum()) / SAMPLE_RATE / 3600,
    }


def seconds_per_speaker(index: Index) -> dict[str, float]:
    seconds = np.bincount(index.speaker_index, weights=index.samples) / SAMPLE_RATE
    return {name: float(np.percentile(seconds, rank)) for name, rank in _PERCENTILES.items()}


def shared_speakers(indexes: Mapping[str, Index]) -> list[dict[str, Any]]:
    """The speakers that each training split has in common with each held-out one."""
    held_out = [name for name in indexes if is_held_out(name)]
    training = [name for name in indexes if name not in held_out]
    return [
        {"splits": [first, second], "speakers": sorted(common)}
        for first, second in itertools.product(training, held_out)
        if (common := set(indexes[first].speakers).intersection(indexes[second].speakers))
    ]


def looks_split(kind: str, indexes: Mapping[str, Index], tidy: Tidied) -> list[str]:
    """Over the splits that a run would train on."""
    named = [
        index
        for name, index in indexes.items()
        if not (name in tidy.without_speakers or is_held_out(name))
    ]
    utterances = collections.Counter(x.speakers[i] for x in named for i in x.speaker_index)
    ids = {name for index in named for name in index.ids or ()}
    report = {
        "kind": kind,
        "mapped_people": tidy.people.vouched,
        "merged_speakers": tidy.people.aliases,
    }
    return signs_of_split_people(report, dict(sorted(utterances.items())), ids)
