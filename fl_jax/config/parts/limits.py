"""Which utterances a model can train on within a run's limits, and what that leaves out."""

import dataclasses

import numpy as np

from fl_jax import ragged
from fl_jax.config.settings import Limits
from fl_jax.data.targets import Targets
from fl_jax.data.utterances import Utterances
from fl_jax.models.speech_model import SpeechModel
from fl_jax.speech.features.front_end import SAMPLE_RATE


@dataclasses.dataclass(frozen=True)
class Usable:
    """`too_long` and `unfit` say of each utterance whether its audio, or else its text, is out."""

    utterances: Utterances
    limits: Limits
    most_seconds: float
    too_long: np.ndarray
    unfit: np.ndarray

    @classmethod
    def of(cls, utterances: Utterances, model: SpeechModel, limits: Limits) -> "Usable":
        targets = Targets(utterances, model, limits.tokens)
        too_long = utterances.samples > min(limits.seconds, model.most_seconds) * SAMPLE_RATE

        def surely_fits(most: int, positions: int) -> bool:
            return 2 < most <= limits.tokens and model.can_learn(np.zeros(most), positions)

        each = map(utterances.written, range(len(utterances)))
        most = model.tokenizer.most_tokens(utterances.text_lengths, each)
        (unsure,) = np.nonzero(~too_long & ~ragged.for_each(surely_fits, most, targets.positions))
        unfit = np.zeros(len(utterances), bool)
        unfit[unsure] = targets.counts(unsure) == 0
        return cls(utterances, limits, model.most_seconds, too_long, unfit)

    @property
    def kept(self) -> np.ndarray:
        return ~(self.too_long | self.unfit)

    def summary(self) -> dict[str, float]:
        """Of what is left out. `speakers` have nothing else."""
        samples, speakers = self.utterances.samples, self.utterances.speaker_index
        return {
            "utterances": int((~self.kept).sum()),
            "share_of_speech": float(samples[~self.kept].sum() / samples.sum()),
            "speakers": len(self.utterances.speakers) - len(np.unique(speakers[self.kept])),
        }

    def __str__(self) -> str:
        found, limits = self.summary(), self.limits
        if self.most_seconds <= limits.seconds:
            length = (
                f"the {self.most_seconds:g} s that this model hears, whatever limits.seconds is, "
                "so cut them"
            )
        else:
            length = f"limits.seconds={limits.seconds:g}, so raise that or cut them"
        is_bare = self.unfit & ~self.utterances.has_transcript()
        reasons = {
            "with no transcript, and none from a `teacher`": is_bare.sum(),
            f"longer than {length}": self.too_long.sum(),
            f"with a text that is past limits.tokens={limits.tokens}, is too long for its audio, "
            "or has nothing that the model can write": (self.unfit & ~is_bare).sum(),
        }
        return (
            f"Training leaves out {found['share_of_speech']:.1%} of the speech, and all that of "
            f"{found['speakers']:,} of {len(self.utterances.speakers):,} speakers: "
            + "; ".join(f"{n:,} utterances {reason}" for reason, n in reasons.items() if n)
            + "."
        )


def learnable(utterances: Utterances, model: SpeechModel, limits: Limits) -> dict[int, np.ndarray]:
    """The targets of those utterances that a run with these limits would train on."""
    (kept,) = np.nonzero(Usable.of(utterances, model, limits).kept)
    targets = Targets(utterances, model, limits.tokens)
    each = np.split(targets.tokens(kept), np.cumsum(targets.counts(kept)))
    return dict(zip(kept.tolist(), each[:-1], strict=True))
