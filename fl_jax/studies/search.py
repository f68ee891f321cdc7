"""Draws the trials of a random search from the study's secret, so that it resumes exactly."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fl_jax.accounting.tuning import draw_trials
from fl_jax.config.settings import Config
from fl_jax.privacy.secrecy import derive, new_secret
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.secret_file import read_secret, require_own_secret, save_secret
from fl_jax.studies.study import Study
from fl_jax.training.run_settings import unusual_settings


class Trial(NamedTuple):
    """`secret` is for its run. If its folder is removed, it is trained again as it was."""

    point: int
    secret: bytes

    @property
    def name(self) -> str:
        """Not its place in the order, which would tell how many there are at least."""
        return derive(self.secret, "name").hex()[:10]


def keep_secret(study: Study) -> None:
    """The study's folder holds it as a run's does."""
    require_own_secret(RunFolder(study.out), check=None)
    save_secret(RunFolder(study.out), new_secret())


def draw(study: Study, arm: str, mean: float, points: Sequence[Config]) -> list[Trial]:
    """Each trial takes any point, even one that another has. Other points make another search."""
    settings = [(sorted(unusual_settings(config).items()), config.rounds) for config in points]
    secret = derive(_secret_of(study), "search", arm, float(mean), repr(settings))
    rng = np.random.default_rng(list(secret))
    chosen = rng.integers(len(points), size=draw_trials(mean, rng)).tolist()
    return [Trial(point, derive(secret, "trial", index)) for index, point in enumerate(chosen)]


@functools.cache
def _secret_of(study: Study) -> bytes:
    secret = read_secret(RunFolder(study.out))
    assert secret, "`keep_secret` comes first."
    return secret
