"""The files of a run. docs/runs.md describes them."""

import contextlib
import logging
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fl_jax.data.waves.usage import Usage
from fl_jax.data_prep import locks
from fl_jax.errors import NO_ROOM, UsageError, writing
from fl_jax.paths import local_path
from fl_jax.runs.files import DamagedFile, append_line, read_json, read_lines, to_json, write_whole
from fl_jax.runs.own_files import withdraw_report

Json = dict[str, Any]

# Up to format 3, scores named no normalizer. They followed the rules of the training text.
UNNAMED_NORMALIZER = "training"

log = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = local_path(path)
        self.config = self.path / "config.yaml"
        self.record = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.speed = self.path / "speed.jsonl"
        self.diagnostics = self.path / "diagnostics.jsonl"
        self.budgets = self.path / "budgets.json"
        self.summary = self.path / "summary.json"
        self.checkpoints = self.path / "checkpoints"
        self.hypotheses = self.path / "hypotheses"
        self.start_hypotheses = {x: self.path / "start" / f"{x}.jsonl" for x in ("dev", "test")}
        self.decoding = self.path / "decoding.json"
        self.tensorboard = self.path / "tensorboard"
        self.trackers = self.path / "trackers"
        self.tokenizer = self.path / "tokenizer.json"
        self.subwords = self.path / "tokenizer.model"
        self.pretrained = self.path / "pretrained.json"
        self.pretrained_weights = self.path / "pretrained.safetensors"
        self.ledger = self.path / "ledger.json"
        self.choice = self.path / "choice.json"
        self.divergence = self.path / "divergence.json"
        self.secret = self.path / "secret"
        self.recordings = self.path / "recordings.npz"
        self.canaries = self.path / "canaries.npz"
        self.attack = self.path / "attack.json"
        self._exported = self.path / "exported"
        self._lock = self.path / ".lock"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder for this process. It comes free however the process ends."""
        created = [path for path in (self.path, *self.path.parents) if not path.exists()]
        with writing(self.path, ", or choose another `out`"):
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        is_a_runs = any(path.exists() for path in (self._lock, self.record, self.ledger))
        others = (path for path in self.path.iterdir() if not self._is_of_lock(path))
        if not is_a_runs and set(others) - {self.secret}:
            raise UsageError(f"{self.path} holds files that are not a run's. Choose another `out`.")
        with contextlib.ExitStack() as stack:
            try:
                with writing(self.path, ", or choose another `out`"):
                    stack.enter_context(locks.held(self._lock, wait=False))
            except locks.LockHeld as error:
                raise UsageError(
                    f"Another run is using {self.path}. Stop it, or choose another `out`."
                ) from error
            with contextlib.suppress(OSError):  # Some file systems have no permissions.
                self.path.chmod(0o700)  # It holds the secret, names and transcripts.
            try:
                yield
            finally:
                # A refused run leaves nothing behind.
                if all(map(self._is_of_lock, self.path.glob("*"))):
                    self._lock.unlink(missing_ok=True)
                    stack.close()
                    with contextlib.suppress(OSError):
                        for path in created:
                            path.rmdir()

    def is_claimed(self) -> bool:
        """Whether a run is going on in it, or may be."""
        return locks.is_held(self._lock)

    def _is_of_lock(self, path: Path) -> bool:
        return path.name.startswith(self._lock.name)

    def has_begun(self) -> bool:
        """Whether a round was ever written. Until then, the settings are free to change."""
        has_checkpoint = any(self.checkpoints.glob("[0-9]*"))
        if not (has_checkpoint or self.record.exists()):
            return False
        self.read_record()
        if has_checkpoint or self.last_logged_round():
            return True
        ledger = read_json(self.ledger, "speakers")
        return any(ledger.get(key) for key in ("rounds", "lost_rounds", "repeated_rounds"))

    @contextlib.contextmanager
    def exporting(self, round_number: int) -> Iterator[None]:
        """Around the step that hands out those weights. The run may never go back behind them.

        The mark comes first, so that no kill loses it. Until the step has succeeded it has a name
        of its own, so that a failure removes no other export's.
        """
        mark = self._exported / f"{round_number}.{secrets.token_hex(4)}"
        try:
            self._exported.mkdir(exist_ok=True)
            mark.touch()
        except OSError as error:  # A read-only run cannot go on, but one on a full disk will.
            if error.errno in NO_ROOM:
                raise
        try:
            yield
        except OSError:
            with contextlib.suppress(OSError):
                mark.unlink()
            raise
        with contextlib.suppress(OSError):
            mark.replace(mark.with_suffix(""))

    def last_exported_round(self) -> int:
        names = (path.stem for path in self._exported.glob("*"))
        return max(map(int, filter(str.isdecimal, names)), default=0)

    def log_round(self, metrics: Json, speed: Json, layers: Json, *, durable: bool) -> None:
        append_line(self.metrics, metrics, durable=durable)
        append_line(self.speed, speed, durable=False)
        if layers:
            line = {"round": metrics["round"], "layers": layers}
            append_line(self.diagnostics, line, durable=durable)

    def cut_logs(self, resumed_round: int) -> None:
        """Drops the rounds that a resumed run takes again."""
        for path in (self.metrics, self.speed, self.diagnostics):
            kept = [line for line in read_lines(path, "round") if line["round"] <= resumed_round]
            write_whole(path, "".join(to_json(line) + "\n" for line in kept))

    def last_logged_round(self) -> int:
        return max((line["round"] for line in read_lines(self.metrics, "round")), default=0)

    def read_record(self) -> Json:
        try:
            return read_json(self.record, "corpus", "planned_rounds")
        except DamagedFile as error:
            if self.ledger.exists() or self.checkpoints.exists():
                raise
            raise UsageError(
                f"{self.path} is not a run folder: its run.json is missing or unreadable. "
                "Give the folder that `fl-jax run` wrote."
            ) from error

    def read_summary(self) -> Json | None:
        """None until the run has finished."""
        if not self.summary.exists():
            return None
        try:
            return read_json(self.summary, "rounds", "test", "privacy")
        except DamagedFile:
            log.warning("%s", DamagedFile(self.summary, "Running the experiment writes it again."))
            return None

    def read_metrics(self) -> list[Json]:
        lines = read_lines(self.metrics, "round")
        for line in lines:
            if any(key.startswith("dev_") for key in line):
                line.setdefault("dev_normalizer", UNNAMED_NORMALIZER)
        return lines

    def speed_summary(self) -> dict[str, float | None]:
        keys = ("seconds", "waiting_seconds", "audio_seconds", "computed_seconds")
        lines = read_lines(self.speed, *keys)
        seconds, waiting = (sum(line[key] for line in lines) for key in keys[:2])
        # Formats 1 and 2 did not measure how busy the devices were, nor format 3 the operations.
        usage = Usage.summed([dict.fromkeys(Usage._fields, 0) | line for line in lines])
        return {
            "seconds": seconds,
            "audio_seconds_per_second": usage.audio_seconds / seconds if seconds else 0.0,
            "waiting_share": waiting / seconds if seconds else 0.0,
            **usage.shares(),
        }

    def read_attack(self) -> Json | None:
        """The last attack's result, if there was one."""
        with contextlib.suppress(DamagedFile):
            return read_json(self.attack, "round", "roc")
        return None

    def withdraw_results(self) -> None:
        """Removes each file that states an ε, before a round makes it too small."""
        self.summary.unlink(missing_ok=True)
        withdraw_report(self.path)


def read_hypotheses(path: Path) -> list[Json]:
    """Formats 1 and 2 kept only the speaker and the two texts."""
    unknown: Json = {"id": "", "seconds": None, "facts": {}, "normalizer": UNNAMED_NORMALIZER}
    return [unknown | row for row in read_lines(path, "speaker", "reference", "hypothesis")]
