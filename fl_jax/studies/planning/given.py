"""The settings of a question about ε: those that were given, and else those of a run."""

from collections.abc import Mapping
from typing import Any

from fl_jax.errors import UsageError

CAVEAT = "not the run's own: it ignores starting models and partition"
MECHANISM = ("sampling", "accountant", "noise", "separation", "bits")


def settings(flags: Mapping[str, Any], needed: tuple[str, ...]) -> dict[str, Any]:
    """The needed settings, and any of the mechanism's: from the flags, or else their `run`."""
    found: dict[str, Any] = {}
    if run := flags["run"]:
        from fl_jax.runs.stored_run import StoredRun  # Slow to import.

        found = StoredRun(run).accounting_settings()
        if any(flags.get(x) not in (None, found[x]) for x in ("noise", "sampling")):
            del found["sampling"], found["separation"]  # They went with the run's own mechanism.
        if flags.get("noise") not in (None, found["noise"]):
            found.pop("bits", None)
    found |= {key: value for key, value in flags.items() if value is not None}
    if missing := [f"--{key.replace('_', '-')}" for key in needed if key not in found]:
        raise UsageError(f"Give {', '.join(missing)}{'' if run else ', or --run'}.")
    return {key: found[key] for key in (*needed, *MECHANISM) if key in found}
