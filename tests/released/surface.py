"""Describes what users can call or type. surface.json is its output for 6e9b9a6."""

import contextlib
import inspect
import io
import json
import re

import fl_jax
from fl_jax.cli.main import main

COMMANDS = "run sweep report prepare evaluate transcribe privacy plan audit bench"
# Only `federated_averaging` makes one: its constructor takes private types.
NOT_CONSTRUCTED = {"FederatedAveraging", "UsageError", "Clipping"}


def arguments(function):
    """[name, kind, default] for each argument."""
    return [
        [name, own.kind.name, None if own.default is own.empty else repr(own.default)]
        for name, own in inspect.signature(function).parameters.items()
    ]


def signatures():
    found = {}
    for name in fl_jax.__all__:
        public = getattr(fl_jax, name)
        if name not in NOT_CONSTRUCTED:
            found[name] = arguments(public)
        if inspect.isclass(public):
            for method, function in inspect.getmembers(public, inspect.isfunction):
                if not method.startswith("_") or method == "__call__":
                    found[f"{name}.{method}"] = arguments(function)
    return found


def printed(*command):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main(command)
    return out.getvalue()


def surface():
    return {
        "names": sorted(fl_jax.__all__),
        "signatures": signatures(),
        "flags": {
            command: sorted(set(re.findall(r"^  (--[\w-]+)", printed(command, "--help"), re.M)))
            for command in COMMANDS.split()
        },
        "experiments": printed("run").split(),
        "studies": printed("sweep").split(),
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
