"""Which speech a score is of, and how it was normalised. Only like scores are ever compared."""

import dataclasses
from pathlib import Path
from typing import Any, Self

from fl_jax.config.settings import Config


@dataclasses.dataclass(frozen=True)
class ScoredData:
    """`held_out` says how a run took the split from its training speakers, if it did."""

    corpus: str = dataclasses.field(compare=False)  # The folder's name, which may change.
    fingerprint: str
    split: str
    normalizer: str
    held_out: str | None = None

    @classmethod
    def of_run(
        cls, config: Config, fingerprint: str, split: str, normalizer: str, is_held_out: bool
    ) -> Self:
        partition = config.partition
        how = (
            f"{'' if partition.shares == 'by_count' else 'about '}"
            f"{partition.held_out_share:g} of {'+'.join(config.splits.train)}, "
            f"with seed {partition.seed}"
        )
        name = Path(config.data).expanduser().resolve().name if config.data else "synthetic"
        return cls(name, fingerprint, split, normalizer, how if is_held_out else None)

    @classmethod
    def named_in(cls, scores: dict[str, Any]) -> Self:
        return cls(**{field.name: scores[field.name] for field in dataclasses.fields(cls)})

    def __str__(self) -> str:
        held_out = f" (held out: {self.held_out})" if self.held_out else ""
        corpus = f"{self.corpus} [{self.fingerprint[:8]}]"
        return f"{self.split}{held_out} of {corpus}, {self.normalizer} normalizer"
