"""Print one transcript for each audio file."""

import argparse

from fl_jax.cli.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="MODEL", help="a run, an export, a saved folder or hf:ORG/NAME"
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help="WAV, FLAC, MP3 or Ogg")


def main(arguments: argparse.Namespace) -> None:
    from fl_jax.inference.scoring import transcribe

    show(*transcribe(arguments.run, arguments.files))
