"""Print one transcript for each audio file."""

import argparse
import sys

from fl_jax.cli.commands import options
from fl_jax.cli.terminal import show, tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a run, an export, a saved folder or hf:ORG/NAME"
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help="WAV, FLAC, MP3 or Ogg")
    add_decoding_arguments(parser)


def add_decoding_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--language", help="for Whisper or MMS: a code or a name")
    parser.add_argument("--beam", type=int, metavar="N", help="a CTC model's beam search (greedy)")
    parser.add_argument("--lm", metavar="FILE", help="an ARPA or KenLM model, for that search")
    parser.add_argument("--lm-weight", type=float, metavar="W", help="on its log-probability")
    parser.add_argument("--word-bonus", type=float, metavar="B", help="added for each word")


def main(arguments: argparse.Namespace) -> int:
    from fl_jax.evaluation.loaded_model import load_model
    from fl_jax.evaluation.transcription import each_transcript

    given, status = options(arguments), 0
    files = given.pop("files")
    with_progress = not sys.stdout.isatty()  # On a screen, the transcripts show it.
    for transcript in each_transcript(load_model(**given), files, with_progress=with_progress):
        if not isinstance(transcript, str):
            tell(f"fl-jax: {transcript}")
            transcript, status = "", 2  # An empty line, so that lines still match files.
        show(transcript)
    return status
