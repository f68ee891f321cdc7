"""Which of a model's layers are trained."""

import dataclasses
from collections.abc import Collection, Sequence

from fl_jax.errors import UsageError, users_mistake
from fl_jax.models.adapters import RANDOM_FACTOR, is_factor
from fl_jax.trees.layers import matching


@dataclasses.dataclass(frozen=True)
class Selection:
    """The adapters and what `train` matches or, without either, everything; less `freeze`.

    Attributes:
      freeze_random: Less each adapter's random factor, too.
      local: Layers that stay with each client. They are trained as if `train` named them.
    """

    train: Sequence[str] = ()
    freeze: Sequence[str] = ()
    freeze_random: bool = False
    local: Sequence[str] = ()

    def frozen(self, names: Sequence[str], never: Collection[str] = ()) -> tuple[str, ...]:
        """Those of `names` that are not trained, which include all of `never`."""
        with users_mistake("train: "):
            trained = {name for pattern in self.train for name in matching(pattern, names)}
        trained = (trained | set(filter(is_factor, names))) or set(names)
        trained |= self.local_among(names)
        trained -= {name for pattern in self.freeze for name in matching(pattern, names)}
        trained -= set(never)
        if self.freeze_random:
            trained = {name for name in trained if not name.endswith(RANDOM_FACTOR)}
        if not trained:
            cause = "`train` and `freeze` leave" if self.train else "freeze matches every tensor:"
            raise UsageError(f"{cause} nothing to train.")
        return tuple(name for name in names if name not in trained)

    def local_among(self, names: Sequence[str]) -> set[str]:
        with users_mistake("local: "):
            return {name for pattern in self.local for name in matching(pattern, names)}
