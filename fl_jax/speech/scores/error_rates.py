"""Word and character error rates."""

from collections.abc import Sequence

import regex

# A character of a script that has no spaces between words. Each counts as a word.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}ー]"
_ADDED_SPACE = regex.compile(rf"(?<={UNSPACED}) | (?={UNSPACED})")


def error_rates(references: Sequence[str], hypotheses: Sequence[str]) -> dict[str, float]:
    """The rates in percent, and the counts behind them. The three kinds of edit are the words'.

    Counts are summed over utterances, so a long one counts for more than a short one.
    """
    import jiwer  # Here, since text is normalised in places that score nothing.

    words = jiwer.process_words(list(references), list(hypotheses))
    letters = jiwer.process_characters(_as_written(references), _as_written(hypotheses))
    counts = {
        "utterances": len(references),
        "words": words.hits + words.substitutions + words.deletions,
        "word_errors": words.substitutions + words.deletions + words.insertions,
        "characters": letters.hits + letters.substitutions + letters.deletions,
        "character_errors": letters.substitutions + letters.deletions + letters.insertions,
        "substitutions": words.substitutions,
        "deletions": words.deletions,
        "insertions": words.insertions,
    }
    wer = 100 * counts["word_errors"] / max(counts["words"], 1)
    cer = 100 * counts["character_errors"] / max(counts["characters"], 1)
    return {"wer": wer, "cer": cer, **counts}


def _as_written(texts: Sequence[str]) -> list[str]:
    return [_ADDED_SPACE.sub("", text) for text in texts]
