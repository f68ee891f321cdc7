"""Exports a run's model, once it has been checked against its start."""

from pathlib import Path
from typing import Any

from fl_jax.evaluation.against_start import refuse_if_worse
from fl_jax.progress import working_on
from fl_jax.runs.export import folder


def export(
    run: str | Path, out: str | Path, *, allow_worse: bool = False, adapter: bool = False
) -> dict[str, Any]:
    """Writes a run's model as a folder to publish, and returns the contents of its privacy.json.

    Args:
      run: A run folder.
      out: A new or empty folder.
      allow_worse: Export it even if it is worse on dev than its start.
      adapter: Write only its LoRA adapter, for PEFT.

    Raises:
      UsageError: The run cannot be exported, or `out` cannot be written.
    """
    with working_on("exporting"):
        return folder.export(run, out, None if allow_worse else refuse_if_worse, adapter=adapter)
