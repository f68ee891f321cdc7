"""Another system's transcripts, matched to a split's utterances by their ids."""

import collections
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fl_jax.data_prep.readers.formats.documents import read_records
from fl_jax.errors import UsageError

_MOST_NAMED = 5


def read_hypotheses(path: Path) -> list[tuple[str, Any]]:
    """The id and the text of each JSON line."""
    found = []
    for record in read_records(path):
        values = {key.strip().lower(): value for key, value in record.values.items()}
        if not (isinstance(values.get("id"), str) and "hypothesis" in values):
            raise UsageError(
                f"{path}, {record.place}: it needs `id` and `hypothesis`, and has "
                f"{_some(list(record.values))}."
            )
        # In a run's own file, `hypothesis` is as some normalizer left it.
        is_own = "normalizer" in values and "raw_hypothesis" in values
        found.append((values["id"], values["raw_hypothesis" if is_own else "hypothesis"]))
    return found


def in_order_of(ids: Sequence[str], given: Iterable[tuple[str, Any]], name: str) -> list[str]:
    """A text for each of `ids`. A score of only some of them would pass for the whole split's."""
    given, known = list(given), set(ids)
    counts = collections.Counter(key for key, _ in given)
    faults = {
        "missing": [key for key in ids if key not in counts],
        "repeated": [key for key, count in counts.items() if count > 1],
        "unknown": [key for key in counts if key not in known],
        "without text": [key for key, text in given if not isinstance(text, str)],
    }
    if found := [f"{len(own):,} {fault} ({_some(own)})" for fault, own in faults.items() if own]:
        raise UsageError(
            f"{name}: of the ids, {'; '.join(found)}.\nGive each id of the split once, and no "
            'other, with "" where nothing was heard.'
        )
    texts = dict(given)
    return [texts[key] for key in ids]


def _some(names: Sequence[Any]) -> str:
    more = ", …" if len(names) > _MOST_NAMED else ""
    return ", ".join(f"{name!r:.80}" for name in names[:_MOST_NAMED]) + more
