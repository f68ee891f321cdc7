"""Everything that a run writes while it trains: logs, checkpoints and progress."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator

from fl_jax.privacy.statement import rounded_up
from fl_jax.runs.checkpoints import CheckpointWriter
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.logs import Logs
from fl_jax.training.experiment import Experiment
from fl_jax.training.progress import progress_bar
from fl_jax.training.rounds import Finished

log = logging.getLogger(__name__)

_EPSILON_UPDATES = 50

# (a round, whether it is the last before a stop)
Record = Callable[[Finished, bool], None]


@contextlib.contextmanager
def recording(setup: Experiment, folder: RunFolder, resumed: int) -> Iterator[Record]:
    config, wer, warned = setup.config, None, False
    if resumed < config.rounds:
        folder.summary.unlink(missing_ok=True)
    epsilon = functools.cache(lambda rounds: setup.ledger.guarantee(rounds)["epsilon"])
    epsilon_step = -(-config.rounds // _EPSILON_UPDATES)

    def record(finished: Finished, stopping: bool) -> None:
        nonlocal wer, warned
        number, line = finished.number, finished.metrics
        if line["non_finite"] and not warned:
            warned = True
            log.warning(
                "Round %d: %d of %d updates were NaN or infinite, and added nothing. If that "
                "goes on, lower the learning rates.",
                *(line[key] for key in ("round", "non_finite", "clients")),
            )
        if number % config.evaluation.every == 0:
            line["epsilon"], wer = epsilon(number), line.get("dev_wer")
        saving = stopping or number % config.checkpoint.every == 0
        # With a secret seed, the log is the record of which rounds were spent.
        logs.append(finished, durable=saving or config.privacy.secret_seed)
        if saving:
            checkpoints.save(number, finished.state)
        # ε of a slightly later round bounds this one's, and needs computing less often.
        ahead = min(-(-number // epsilon_step) * epsilon_step, config.rounds)
        update(number, config.rounds, _status(line["loss"], wer, epsilon(ahead)))

    with (
        Logs(folder, resumed) as logs,
        CheckpointWriter(folder.checkpoints, config.checkpoint.keep, resumed) as checkpoints,
        progress_bar("round") as update,
    ):
        yield record


def _status(loss: float, wer: float | None, epsilon: float | None) -> str:
    parts = [
        f"loss {loss:.2f}",
        "" if wer is None else f"dev WER {wer:.1f}%",
        "" if epsilon is None else f"ε ≤ {rounded_up(epsilon)}",
    ]
    return "  ".join(filter(None, parts))
