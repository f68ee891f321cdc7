"""What a run writes down each time that it starts."""

from typing import Any

from fl_jax.config.values import to_yaml
from fl_jax.data.recordings import recordings_in
from fl_jax.execution.placement import Placement
from fl_jax.privacy.secrecy import check_value
from fl_jax.runs.files import write_json, write_whole
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger.ledger import Ledger
from fl_jax.runs.ledger.ledger_files import save_ledger
from fl_jax.runs.ledger.recordings_file import load_recordings, save_recordings
from fl_jax.runs.stored.canary_file import save_canaries
from fl_jax.runs.stored.secret_file import save_secret
from fl_jax.training.circumstances import software
from fl_jax.training.experiment import Experiment


def write_start(folder: RunFolder, experiment: Experiment, ledger: Ledger) -> None:
    """Writes run.json last, so that the other files are there whenever it is."""
    record = dict(experiment.stored.record) if experiment.stored else {}
    record.pop("format_version", None)
    record.setdefault("corpus", experiment.corpus.identity)
    record["held_out"] = list(experiment.corpus.held_out)
    record["normalizer"] = experiment.corpus.normalizer.name
    record.setdefault("planned_rounds", experiment.config.rounds)
    if experiment.origin.starting_round is not None:
        record.setdefault("seed_round", experiment.origin.starting_round)
    record["sources"] = experiment.origin.digests
    if experiment.canaries:
        record["canaries"] = experiment.canaries.digest
    setting = environment(experiment.placement)
    if setting not in record.setdefault("environments", []):
        record["environments"].append(setting)
    # As YAML, which unlike JSON can hold every option of a user's own parts.
    config = to_yaml(experiment.config)
    record["config"] = config.split("\n")

    if not experiment.stored:  # An earlier attempt may have had other settings.
        for path in (*folder.start_hypotheses.values(), folder.decoding):
            path.unlink(missing_ok=True)
    record = experiment.origin.source.save(folder) | record
    if ledger.secret_check == check_value(experiment.secret):
        save_secret(folder, experiment.secret)
    if not (experiment.stored and load_recordings(folder)):
        own = recordings_in(experiment.corpus.folder, experiment.corpus.train_splits)
        others = (
            x
            for x in experiment.origin.heard
            if (x.corpus, x.speakers) != (own.corpus, own.speakers)
        )
        save_recordings(folder, [own, *others])
    if experiment.canaries:
        save_canaries(folder, experiment.canaries)
    save_ledger(folder, ledger, experiment.origin.lineage)
    if experiment.budgets:
        write_json(folder.budgets, {"budgets": experiment.budgets})
    write_whole(folder.config, config)
    write_json(folder.record, record)


def environment(placement: Placement) -> dict[str, Any]:
    return software() | {"devices": placement.size, "device_kind": placement.device.device_kind}
