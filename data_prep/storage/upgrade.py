"""Corpus format 1 has no ids, and says nothing of people. Up to 2, only training text is kept."""

from typing import Any

from fl_jax.data_prep.transcripts.alphabets import is_letter, lower_case, without_region
from fl_jax.data_prep.transcripts.text import rules_for


def report(content: dict[str, Any]) -> dict[str, Any]:
    return {"splits_without_speakers": [], "merged_speakers": {}, "mapped_people": []} | content


def has_transcripts(report: dict[str, Any]) -> bool:
    return report["format_version"] >= 3


def as_stored(text: str, report: dict[str, Any]) -> str:
    """Without the letters and digits that an older corpus has lost of its own transcripts."""
    rules = rules_for(report["alphabet"], report["language"])
    lost_digits = any(map(str.isnumeric, report["dropped_characters"]))
    return "".join(
        rules.spelling(x) if is_letter(x) or (lost_digits and x.isnumeric()) else x
        for x in lower_case(text, without_region(report["language"]))
    )
