"""Whether what a folder holds is still the run that a study describes.

Configs and weights are slow to load, so answers are kept. Each is for one `Study`, which is one
call of `sweep`, and for the contents of the summary that it rests on.
"""

import functools
from pathlib import Path

from fl_jax.config.settings import Config
from fl_jax.config.values import to_settings
from fl_jax.data.corpus import read_report
from fl_jax.models.pretrained.hub import is_hub_name
from fl_jax.runs import resuming as run_settings
from fl_jax.runs.corpora import corpus_folder
from fl_jax.runs.files import read_json
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.sources.stored_model import digest_at
from fl_jax.runs.stored_run import StoredRun
from fl_jax.studies.study import MOST_RUNS, Study

Stamp = tuple[Study, bytes]


def stamp(study: Study, run: str | Path) -> Stamp:
    try:
        return study, RunFolder(run).summary.read_bytes()
    except OSError:
        return study, b""


def has_finished(study: Study, stage: str, overrides: tuple[str, ...]) -> bool:
    config = config_of(study, stage, overrides)
    folder = RunFolder(str(config.out))
    return not changed_source(study, config) and run_settings.has_finished(folder, config)


def has_diverged(study: Study, stage: str, overrides: tuple[str, ...]) -> bool:
    """Whether to run it would only be to diverge again."""
    config = config_of(study, stage, overrides)
    folder = RunFolder(str(config.out))
    stored, resolved = StoredRun(folder.path), run_settings.continued(folder, config)
    resolved = resolved.for_population(len(stored.lineage.speakers))
    # Until a round is written, `continued` takes any settings.
    is_same = folder.has_begun() or (
        run_settings.defining_settings(resolved) == run_settings.defining_settings(stored.recorded)
    )
    fingerprint = read_report(corpus_folder(config))["fingerprint"]
    return (
        is_same
        and read_json(folder.divergence, "round")["round"] <= config.rounds
        and stored.record["corpus"]["fingerprint"] == fingerprint
        and not changed_source(study, config)
    )


def changed_source(study: Study, config: Config) -> str | None:
    """A starting model or tokenizer's file that is no longer the one that the run began from.

    Older runs recorded no digests. Those, and runs whose source is gone, are taken at their word.
    """
    settings = to_settings(config)
    for key, then in RunFolder(str(config.out)).read_record().get("sources", {}).items():
        is_local = (path := settings.get(key)) and not is_hub_name(path)
        if is_local and _digest(key, path, stamp(study, str(path))) not in (then, None):
            return path
    return None


@functools.lru_cache(MOST_RUNS)
def config_of(study: Study, stage: str, overrides: tuple[str, ...]) -> Config:
    return run_settings.load_experiment(study.stages[stage].extends, overrides)


@functools.lru_cache(MOST_RUNS)
def _digest(key: str, path: str, stamp: Stamp) -> str | None:
    return digest_at(key, path)
