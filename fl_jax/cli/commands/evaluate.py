"""Score a model: WER and CER, overall and by speaker or by group."""

import argparse
import json
from typing import Any

from fl_jax.cli.commands.transcribe import add_decoding_arguments, decoding_options
from fl_jax.cli.terminal import print_table, show

MODEL = "a run, an export, a saved folder, hf:ORG/NAME, or JSON Lines of id and hypothesis"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="MODEL", help=MODEL)
    add_split_arguments(parser)
    add_decoding_arguments(parser)


def add_split_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", help="a prepared folder (the run's own)")
    parser.add_argument("--split", help="a split of it (the run's test split)")
    parser.add_argument(
        "--by", metavar="FACT", help="gender or another fact; `speech` for how much speakers have"
    )
    parser.add_argument(
        "--normalizer",
        choices=["standard", "whisper"],
        default="standard",
        type=str.lower,
        help="for references and hypotheses alike",
    )
    parser.add_argument("--json", action="store_true")


def main(arguments: argparse.Namespace) -> None:
    from fl_jax.inference.scoring import evaluate
    from fl_jax.parts.scored_data import ScoredData
    from fl_jax.reports.tables import SMALL_NOTE, speakers_text
    from fl_jax.scoring.speaker_errors import interval_text

    result = evaluate(
        arguments.run,
        arguments.data,
        arguments.split,
        arguments.by,
        normalizer=arguments.normalizer,
        **decoding_options(arguments),
    )
    if arguments.json:
        show(json.dumps(result))
        return
    speech = " of synthetic speech" if result["synthetic"] else ""
    show(
        f"{result['split']} WER {result['wer']:.1f}%, CER {result['cer']:.1f}% on "
        f"{result['utterances']:,} utterances{speech}: {ScoredData.named_in(result)}"
    )
    show(
        f"95% interval over speakers: {interval_text(result['interval']) or 'none, for one'}. "
        f"Their worst tenth: {result['worst_decile_wer']:.1f}%. "
        + ", ".join(f"{count} {kind}" for kind, count in _edits(result).items()),
        "",
    )
    if arguments.by is None:
        show(" WER %  CER %   words  speaker")
        for speaker, own in result["speakers"].items():
            show(f"{own['wer']:6.1f} {own['cer']:6.1f} {own['words']:7d}  {speaker}")
        return
    rows = [
        {
            arguments.by: label,
            "speakers": speakers_text(own),
            "words": f"{own['words']:,}",
            "WER %": f"{own['wer']:.1f}",
            "95% interval": interval_text(own["interval"]),
            **_edits(own),
        }
        for label, own in result["groups"].items()
    ]
    print_table(rows)
    if any(own["small"] for own in result["groups"].values()):
        show(SMALL_NOTE)


def _edits(scores: dict[str, Any]) -> dict[str, str]:
    return {kind: f"{scores[kind]:,}" for kind in ("substitutions", "deletions", "insertions")}
