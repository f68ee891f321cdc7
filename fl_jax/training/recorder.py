"""Everything that a run writes: its record at each start, then logs, checkpoints and progress."""

import contextlib
import logging
import math
import time

from fl_jax.config.values import to_yaml
from fl_jax.data.recordings import recordings_in
from fl_jax.privacy.accounting.caveats import scope_kind
from fl_jax.privacy.accounting.statement import rounded_up, seed_kind
from fl_jax.privacy.secrecy import check_value
from fl_jax.progress import progress_bar
from fl_jax.runs.checkpoints import CheckpointWriter
from fl_jax.runs.files import write_json, write_whole
from fl_jax.runs.ledger.ledger import Ledger
from fl_jax.runs.ledger.ledger_files import for_checkpoint, save_ledger
from fl_jax.runs.own_files import withdraw_report
from fl_jax.runs.software import software
from fl_jax.runs.start_files import load_recordings, save_canaries, save_recordings, save_secret
from fl_jax.training.experiment import Experiment
from fl_jax.training.rounds import TakenRound
from fl_jax.training.trackers import OnRound, Trackers

log = logging.getLogger(__name__)

# The progress line gets a new ε at most so many times, and so often.
_EPSILON_UPDATES, _SECONDS_BETWEEN_EPSILONS = 50, 3.0


def write_start(setup: Experiment, ledger: Ledger) -> None:
    """Writes run.json last, so that the other files are there whenever it is."""
    folder, corpus, origin = setup.folder, setup.corpus, setup.origin
    canaries, placement = setup.speech.canaries, setup.placement
    record = dict(setup.stored.record) if setup.stored else {}
    record.pop("format_version", None)
    record.setdefault("corpus", corpus.identity)
    record["held_out"] = list(corpus.held_out)
    record["normalizer"] = corpus.normalizer.name
    record.setdefault("planned_rounds", setup.config.rounds)
    if origin.stored and origin.stored.run:
        record.setdefault("seed_round", origin.stored.run.round)
    record["sources"] = origin.digests
    if canaries:
        record["canaries"] = canaries.digest
    devices = {"devices": placement.size, "device_kind": placement.device.device_kind}
    environment = software() | devices
    if environment not in record.setdefault("environments", []):
        record["environments"].append(environment)
    # As YAML, which unlike JSON can hold every option of a user's own parts.
    config = to_yaml(setup.config)
    record["config"] = config.split("\n")

    if not setup.stored:  # An earlier attempt may have had other settings.
        for path in (*folder.start_hypotheses.values(), folder.decoding):
            path.unlink(missing_ok=True)
    record = origin.source.save(folder) | record
    if ledger.secret_check == check_value(setup.keys.secret):
        save_secret(folder, setup.keys.secret)
    if not (setup.stored and load_recordings(folder)):
        own = recordings_in(corpus.folder, corpus.names.train)
        others = (
            x for x in origin.recordings if (x.corpus, x.speakers) != (own.corpus, own.speakers)
        )
        save_recordings(folder, [own, *others])
    if canaries:
        save_canaries(folder, canaries)
    save_ledger(folder, ledger, origin.lineage)
    if setup.budgets:
        write_json(folder.budgets, {"budgets": setup.budgets})
    write_whole(folder.config, config)
    write_json(folder.record, record)


class Recorder(contextlib.ExitStack):
    """Writes in an order that leaves no file with less than the ε of the weights beside it."""

    def __init__(
        self, setup: Experiment, ledger: Ledger, resumed: int, on_round: OnRound | None
    ) -> None:
        super().__init__()
        config, folder = setup.config, setup.folder
        self._setup, self._config, self._ledger = setup, config, ledger
        self._dev_wer: float | None = None
        self._epsilon_round = 0
        self._has_warned = self._has_saved = False
        self._saved_at = time.monotonic()
        folder.cut_logs(resumed)
        self._trackers = self.enter_context(Trackers(config.trackers, folder, resumed, on_round))
        self.checkpoints = self.enter_context(
            CheckpointWriter(folder.checkpoints, config.checkpoint.keep, resumed)
        )
        self._show = self.enter_context(progress_bar("round"))

    def record(self, taken: TakenRound, *, stopping: bool, is_sound: bool) -> None:
        """Weights that may be diverging do not take the place of an earlier checkpoint."""
        number, line = taken.number, taken.metrics
        self._ledger = self._ledger.through(number)
        if line["non_finite"] and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Round %(round)d: %(non_finite)d of %(clients)d updates were NaN or infinite, and "
                "added nothing.",
                dict(line),
            )
        if number % self._config.evaluation.every == 0:
            guarantee, self._dev_wer = self._ledger.guarantee(number), line.get("dev_wer")
            line["epsilon"] = guarantee.epsilon
            if guarantee.epsilon is not None:
                line["secret_seed"] = guarantee.secret_seed
                if guarantee.scope:
                    line["epsilon_scope"] = "; ".join(guarantee.scope)
        saving = stopping or (is_sound and self._is_due(number))
        self._setup.folder.log_round(line, taken.speed, taken.layers, durable=saving)
        if saving:
            self._save(taken)
        self._trackers.log(line, taken.speed)
        self._show(number, self._config.rounds, self._status(taken))

    def _is_due(self, number: int) -> bool:
        checkpoint, minutes = self._config.checkpoint, (time.monotonic() - self._saved_at) / 60
        return number % checkpoint.every == 0 or minutes >= (checkpoint.minutes or math.inf)

    def _save(self, taken: TakenRound) -> None:
        if not self._has_saved:
            # A report that was begun while the run was starting knows only its earlier length.
            withdraw_report(self._setup.folder.path)
            self._has_saved = True
        save_ledger(self._setup.folder, self._ledger, self._setup.origin.lineage)
        state = self._setup.states.for_saving(taken.state)
        self.checkpoints.save(taken.number, state, for_checkpoint(self._ledger))
        self._saved_at = time.monotonic()

    def _status(self, taken: TakenRound) -> str:
        parts = [f"loss {taken.metrics['loss']:.2f}"]
        if self._dev_wer is not None:
            parts.append(f"dev WER {self._dev_wer:.1f}%")
        # ε of a slightly later round bounds this one's, and needs computing less often.
        if taken.number > self._epsilon_round:
            soon = int(_SECONDS_BETWEEN_EPSILONS / taken.speed["seconds"])
            ahead = max(self._config.rounds // _EPSILON_UPDATES, soon)
            self._epsilon_round = min(taken.number + ahead, self._config.rounds)
        guarantee = self._ledger.guarantee(self._epsilon_round)
        if guarantee.epsilon is not None:
            secret, scope = guarantee.secret_seed, "; ".join(self._ledger.scope)
            notes = ["" if secret else f"{seed_kind(secret)} seed", scope_kind(scope)]
            note = f" ({', '.join(filter(None, notes))})" if any(notes) else ""
            parts.append(f"ε ≤ {rounded_up(guarantee.epsilon)}{note}")
        return "  ".join(parts)
