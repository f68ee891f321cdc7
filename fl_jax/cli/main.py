"""`fl-jax`. Results go to standard output, and progress to standard error."""

import argparse
import contextlib
import importlib
import logging
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from fl_jax import __version__
from fl_jax.cli.terminal import tell
from fl_jax.data_prep.errors import CorpusError
from fl_jax.errors import UsageError
from fl_jax.signals import stop_signals

_TO_TRAIN = ("run", "sweep", "report", "prepare")
_TO_USE = ("evaluate", "compare", "transcribe", "export")
_TO_CHECK = ("privacy", "plan", "attack", "audit", "bench", "doctor")
_RESUMED = ("run", "sweep")
# Each has `add_arguments` and `main`, and imports what is slow to import only in `main`.
COMMANDS = {
    name: importlib.import_module(f"fl_jax.cli.commands.{name}")
    for name in (*_TO_TRAIN, *_TO_USE, *_TO_CHECK)
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


class _ConsoleHandler(logging.Handler):
    """Prints above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tell(prefix + record.getMessage())


def main(arguments: Sequence[str] | None = None) -> int:
    log = logging.getLogger("fl_jax")
    log.handlers, log.propagate = [_ConsoleHandler()], False
    log.setLevel(logging.INFO)
    try:
        return _dispatch(sys.argv[1:] if arguments is None else list(arguments))
    except (UsageError, CorpusError, OSError) as error:
        tell(f"fl-jax: {error}")
        return 2
    except UnicodeEncodeError as error:  # From a file's name, or an argument, in other bytes.
        tell(f"fl-jax: {error.object:.200} is not UTF-8 text. Rename it, or type it again.")
        return 2
    except KeyboardInterrupt as interrupt:
        tell(f"fl-jax: {str(interrupt) or 'Interrupted.'}")
        return 128 + getattr(interrupt, "signal_number", signal.SIGINT)


def _dispatch(arguments: list[str]) -> int:
    parser = _Parser(
        prog="fl-jax", description="Private federated learning for speech recognition."
    )
    parser.add_argument("--version", action="version", version=f"fl-jax {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in COMMANDS.items():
        summary = (command.__doc__ or "").splitlines()[0]
        command.add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    if arguments and arguments[0] in COMMANDS:
        # Intermixed, so that flags may stand between a command's other arguments.
        parsed = subparsers.choices[arguments[0]].parse_intermixed_args(arguments[1:])
        # A scheduler's signal may come while a training is still importing.
        with stop_signals() if arguments[0] in _RESUMED else contextlib.nullcontext():
            return COMMANDS[arguments[0]].main(parsed) or 0
    parser.parse_args(arguments)
    parser.print_help()
    return 0
