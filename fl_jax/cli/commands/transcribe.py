"""Print one transcript for each audio file."""

import argparse

from fl_jax.cli.terminal import show, tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="MODEL", help="a run, an export, a saved folder or hf:ORG/NAME"
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help="WAV, FLAC, MP3 or Ogg")


def main(arguments: argparse.Namespace) -> int:
    from fl_jax.inference.transcription import each_transcript

    status = 0
    for heard in each_transcript(arguments.run, arguments.files):
        if not isinstance(heard, str):
            tell(f"fl-jax: {heard}")
            heard, status = "", 2  # An empty line, so that lines still match files.
        show(heard)
    return status
