"""Draws the trials of a random search from the study's secret, so that it resumes exactly."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fl_jax.privacy.accounting.renyi import draw_trials
from fl_jax.privacy.secrecy import check_value, derive, new_secret
from fl_jax.runs.files import DamagedFile
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.stored.draws import read_secret, require_own_secret, save_secret
from fl_jax.studies.study import Study
from fl_jax.studies.trainings import Trainings


class Trial(NamedTuple):
    """Its `name` is not its place in the order, which would tell how many there are at least."""

    point: int
    name: str


def keep_secret(trainings: Trainings) -> None:
    """The study's folder holds it as a run's does. Another would draw another search."""
    folder = RunFolder(trainings.out)
    found = read_secret(folder)
    is_lost = found is None or trainings.secret_check not in (None, check_value(found))
    if is_lost and any(x.is_trial for x in trainings.by_name.values()):
        raise DamagedFile(
            folder.secret,
            "It drew this study's trials, and another would train a second search. Restore it "
            "from a copy, or choose another `out`.",
        )
    require_own_secret(folder, check=None)
    save_secret(folder, secret := found or new_secret())
    trainings.secret_check = check_value(secret)


def draw(
    study: Study, arm: str, mean: float, count: int, settings: Iterable[object]
) -> list[Trial]:
    """Each trial takes any of `count` points, even another's. Other settings, another search."""
    secret = derive(_secret_of(study), "search", arm, float(mean), repr(list(settings)))
    rng = np.random.default_rng(list(secret))
    chosen = rng.integers(count, size=draw_trials(mean, rng)).tolist()
    names = (derive(derive(secret, "trial", index), "name") for index in range(len(chosen)))
    return [Trial(point, name.hex()[:10]) for point, name in zip(chosen, names, strict=True)]


@functools.cache
def _secret_of(study: Study) -> bytes:
    secret = read_secret(RunFolder(study.out))
    assert secret, "`keep_secret` comes first."
    return secret
