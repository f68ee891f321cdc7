"""WERs and their differences, with intervals. Speakers are independent, and utterances are not."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
from scipy import special

# An interval over fewer speakers than this covers the truth less often than it claims.
FEW_SPEAKERS = 10

_RESAMPLES = 4000
_DRAWS_AT_ONCE = 10**6

# Of the speakers at these positions, along the last axis.
Statistic = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class SpeakerErrors:
    """Each speaker's word errors, and the words of their references."""

    names: list[str]
    errors: np.ndarray
    words: np.ndarray
    normalizer: str

    def only(self, names: Iterable[str]) -> Self:
        wanted = set(names)
        kept = [i for i, name in enumerate(self.names) if name in wanted]
        names = [self.names[i] for i in kept]
        return type(self)(names, self.errors[kept], self.words[kept], self.normalizer)

    def is_paired_with(self, other: Self) -> bool:
        is_alike = (self.names, self.normalizer) == (other.names, other.normalizer)
        return is_alike and np.array_equal(self.words, other.words)

    def wer(self, chosen: np.ndarray | None = None) -> Any:
        """In percent, of all the words of the chosen speakers."""
        chosen = np.arange(len(self.names)) if chosen is None else chosen
        return 100 * self.errors[chosen].sum(-1) / np.maximum(self.words[chosen].sum(-1), 1)

    def worst_decile_wer(self, chosen: np.ndarray | None = None) -> Any:
        """That of the tenth of them, rounded up, whose own WERs are highest."""
        chosen = np.arange(len(self.names)) if chosen is None else chosen
        rates = (self.errors / np.maximum(self.words, 1))[chosen]
        worst = np.argsort(-rates, kind="stable")[..., : math.ceil(chosen.shape[-1] / 10)]
        return self.wer(np.take_along_axis(chosen, worst, axis=-1))

    def interval(self) -> list[float] | None:
        return _interval(self.wer, len(self.names))


def mean_errors(scored: Sequence[SpeakerErrors], diverged: int) -> SpeakerErrors | None:
    """Over seeds, on the same speech. Each that diverged has every word wrong."""
    if not scored:
        return None
    each = [seed.errors for seed in scored] + [scored[0].words] * diverged
    return dataclasses.replace(scored[0], errors=np.mean(each, axis=0))


def paired(
    first: SpeakerErrors, second: SpeakerErrors, *, worst_decile: bool = False
) -> dict[str, Any]:
    """The second's WER less the first's, with an interval in which both have the same speakers.

    Each model has its own worst tenth. The first's would flatter the second: speakers who were
    picked for doing badly do better at any second try.
    """
    if not first.is_paired_with(second):
        raise ValueError("the two were scored on different speech, or with different normalizers")
    score = SpeakerErrors.worst_decile_wer if worst_decile else SpeakerErrors.wer
    count = len(first.names)
    speakers = math.ceil(count / 10) if worst_decile else count
    return {
        "wers": [float(score(first)), float(score(second))],
        "difference": float(score(second) - score(first)),
        "interval": _interval(lambda chosen: score(second, chosen) - score(first, chosen), count),
        "speakers": speakers,
        "small": speakers < FEW_SPEAKERS,
    }


def is_clearly_worse(change: dict[str, Any]) -> bool:
    """Whether the second model of `paired` is. Nothing is worse than one that is no use at all."""
    low, _ = change["interval"] or (change["difference"], None)
    return low > 0 and change["wers"][0] < 100


def change_text(change: dict[str, Any]) -> str:
    """
    >>> change_text({"wers": [43.6, 35.4], "difference": -8.2, "interval": [-10.1, -6.3]})
    'from 43.6% to 35.4%: -8.2 points (95% interval -10.1 to -6.3)'
    """
    (before, after), ends = change["wers"], interval_text(change["interval"], signed=True)
    text = f"from {before:.1f}% to {after:.1f}%: {change['difference']:+.1f} points"
    return f"{text} (95% interval {ends})" if ends else text


def interval_text(interval: Sequence[float] | None, signed: bool = False) -> str:
    """
    >>> interval_text([-1.26, 0.5], signed=True)
    '-1.3 to +0.5'
    """
    return " to ".join(f"{end:{'+' * signed}.1f}" for end in interval or ())


def _interval(statistic: Statistic, speakers: int) -> list[float] | None:
    """A 95% bootstrap. Its percentiles are widened as Student's t is, or few speakers mislead."""
    if speakers < 2:
        return None
    reach = special.stdtrit(speakers - 1, 0.975) * math.sqrt(speakers / (speakers - 1))
    rng, batches = np.random.default_rng(0), math.ceil(_RESAMPLES * speakers / _DRAWS_AT_ONCE)
    shape = (math.ceil(_RESAMPLES / batches), speakers)
    values = [statistic(rng.integers(speakers, size=shape)) for _ in range(batches)]
    return np.quantile(values, special.ndtr([-reach, reach])).tolist()
