"""The files of a run. docs/runs.md describes them."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from fl_jax.errors import UsageError

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.record = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.speed = self.path / "speed.jsonl"
        self.diagnostics = self.path / "diagnostics.jsonl"
        self.budgets = self.path / "budgets.json"
        self.summary = self.path / "summary.json"
        self.checkpoints = self.path / "checkpoints"
        self.hypotheses = self.path / "hypotheses"
        self.tensorboard = self.path / "tensorboard"
        self.tokenizer = self.path / "tokenizer.json"
        self.subwords = self.path / "tokenizer.model"
        self.ledger = self.path / "ledger.json"
        self._lock = self.path / ".lock"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder for this process. The system frees it however the process ends."""
        created = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        if not (self._lock.exists() or self.record.exists()) and any(self.path.iterdir()):
            raise UsageError(f"{self.path} holds files that are not a run's. Choose another `out`.")
        lock = filelock.FileLock(self._lock, blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise UsageError(
                f"Another run is using {self.path}. Stop it, or choose another `out`."
            ) from error
        try:
            yield
        finally:
            if list(self.path.iterdir()) == [self._lock]:  # A refused run leaves nothing behind.
                self._lock.unlink()
                with contextlib.suppress(OSError):
                    for path in created:
                        path.rmdir()
            lock.release()

    def has_begun(self) -> bool:
        """Whether a round was ever written. Until then, the settings are free to change."""
        if not self.record.exists():
            return False
        self.read_record()
        written = any(self.checkpoints.glob("[0-9]*")) or read_lines(self.metrics)
        return bool(written or json.loads(self.ledger.read_bytes())["lost_rounds"])

    def last_logged_round(self) -> int:
        return max((line["round"] for line in read_lines(self.metrics)), default=0)

    def read_record(self) -> dict[str, Any]:
        try:
            return read_json(self.record)
        except (OSError, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise UsageError(
                f"{self.path} is not a run folder: its run.json is missing or unreadable. "
                "Give the folder that `fl-jax run` wrote."
            ) from error

    def read_summary(self) -> dict[str, Any] | None:
        """None until the run has finished."""
        return read_json(self.summary) if self.summary.exists() else None


def read_json(path: Path) -> dict[str, Any]:
    """What `write_json` wrote."""
    content = json.loads(path.read_bytes())
    if content["format_version"] > FORMAT_VERSION:
        raise UsageError(
            f"{path.parent} has format {content['format_version']}, and this fl-jax reads up to "
            f"{FORMAT_VERSION}. Upgrade fl-jax."
        )
    return content


def write_whole(path: Path, content: str | bytes) -> None:
    """A kill or a full disk leaves the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.incomplete")
    with scratch.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
    scratch.replace(path)


def write_json(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    """Writes `content` with the format's version, and returns what it wrote."""
    content = {"format_version": FORMAT_VERSION, **content}
    write_whole(path, to_json(content, indent=2) + "\n")
    return content


def to_json(content: Any, indent: int | None = None) -> str:
    """Strict JSON, in which NaN and infinity become null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(content), indent=indent, ensure_ascii=False)


class RoundLog:
    """A JSON line for each round. Opening it drops the rounds that a resumed run takes again."""

    def __init__(self, path: Path, resumed_round: int) -> None:
        self._path = path
        kept = [line for line in read_lines(path) if line["round"] <= resumed_round]
        write_whole(path, "".join(to_json(line) + "\n" for line in kept))

    def append(self, line: dict[str, Any], *, durable: bool = False) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(to_json(line) + "\n")
            if durable:
                file.flush()
                os.fsync(file.fileno())


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a JSON Lines file: a kill may have cut the last one short."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]
