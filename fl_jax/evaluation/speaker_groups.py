"""Speakers in groups: by a fact about them, or by how much speech they have."""

import collections
import dataclasses
import itertools

import numpy as np

from fl_jax.data_prep.readers.formats.tables import column_name
from fl_jax.data_prep.speakers.facts import usual_name
from fl_jax.errors import UsageError

SPEECH = "speech"
UNKNOWN = "unknown"

Groups = dict[str, list[str]]


@dataclasses.dataclass(frozen=True)
class SpeakerTraits:
    """By speaker: the facts that are known of them, and their seconds in the split."""

    facts: dict[str, dict[str, str]]
    seconds: dict[str, float]

    @property
    def names(self) -> list[str]:
        """What they can be grouped by."""
        known = {name for own in self.facts.values() for name in own}
        return [*sorted(known - {SPEECH}), SPEECH]

    def groups(self, by: str) -> Groups:
        name = usual_name(column_name(by))
        if name not in self.names:
            raise UsageError(
                f"No speaker of this split has a value for {by!r}. Choose --by from: "
                f"{', '.join(self.names)}.\nFacts come from the source, when it is prepared."
            )
        if name == SPEECH:
            return self._quarters_by_speech()
        found = collections.defaultdict(list)
        for speaker, own in self.facts.items():
            found[own.get(name, UNKNOWN)].append(speaker)
        return dict(sorted(found.items(), key=lambda group: (group[0] == UNKNOWN, group[0])))

    def _quarters_by_speech(self) -> Groups:
        """The bounds are rounded, so speakers with all but equal amounts stay together."""
        quartiles = np.quantile(list(self.seconds.values()), [0.25, 0.5, 0.75], method="lower")
        bounds = sorted({float(f"{bound:.2g}") for bound in quartiles})
        labels = [
            f"up to {bounds[0]:g} s",
            *(f"{low:g} to {high:g} s" for low, high in itertools.pairwise(bounds)),
            f"over {bounds[-1]:g} s",
        ]
        found: Groups = {label: [] for label in labels}
        for speaker, seconds in self.seconds.items():
            found[labels[np.searchsorted(bounds, round(seconds, 6))]].append(speaker)
        return {label: speakers for label, speakers in found.items() if speakers}
