"""Print one transcript for each audio file."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help="a run folder")
    parser.add_argument("files", nargs="+", metavar="FILE", help="WAV, FLAC, MP3 or Ogg")


def main(arguments: argparse.Namespace) -> None:
    from fl_jax.training.trained import transcribe

    print(*transcribe(arguments.run, arguments.files), sep="\n")
