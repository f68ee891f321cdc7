"""Corpus format 1 has no ids, and says nothing of people."""

from typing import Any


def report(content: dict[str, Any]) -> dict[str, Any]:
    return {"splits_without_speakers": [], "merged_speakers": {}, "mapped_people": []} | content


def ids(stored: list[str] | None, split: str, count: int) -> list[str]:
    """An utterance without an id goes by its place, such as "train/17"."""
    return [f"{split}/{place}" for place in range(count)] if stored is None else stored
