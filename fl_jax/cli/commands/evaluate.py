"""Score a model: WER and CER, overall and by speaker or by group."""

import argparse
import json
from typing import Any

from fl_jax.cli.commands import options
from fl_jax.cli.commands.transcribe import add_decoding_arguments
from fl_jax.cli.terminal import ROWS_ON_SCREEN, print_table, show

MODEL = "a run, an export, a saved folder, hf:ORG/NAME, or JSON Lines of id and hypothesis"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="MODEL", help=MODEL)
    add_split_arguments(parser)
    add_decoding_arguments(parser)
    add = parser.add_argument
    add("--personalize", type=int, metavar="N", help="train on each speaker's first N utterances")
    add("--personal-layers", action="append", metavar="PATTERN", help="(local ones, or norms)")
    add("--personal-rate", type=float, metavar="R", help="Adam's, in that training")
    add("--personal-epochs", type=int, metavar="E", help="passes over those utterances")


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
    from fl_jax.evaluation.evaluate import evaluate
    from fl_jax.evaluation.reports.tables import SMALL_NOTE, speakers_text
    from fl_jax.runs.scored_data import ScoredData
    from fl_jax.speech.scores.speaker_errors import interval_text

    result = evaluate(**options(arguments))
    if arguments.json:
        show(json.dumps(result))
        return
    speech = " of synthetic speech" if result["synthetic"] else ""
    headline = (
        f"{result['split']} WER {result['wer']:.1f}%, CER {result['cer']:.1f}% on "
        f"{result['utterances']:,} utterances{speech}: {ScoredData.named_in(result)}"
    )
    show(
        headline,
        f"95% interval over speakers: {interval_text(result['interval']) or 'none, for one'}. "
        f"Their worst tenth: {result['worst_decile_wer']:.1f}%. "
        + ", ".join(f"{count} {kind}" for kind, count in _edits(result).items()),
        "",
    )
    if is_personal := "gain" in result:
        ends = interval_text(result["gain_interval"], signed=True) or "none, for one speaker"
        show(
            f"Before personalising, WER was {result['wer_before']:.1f}% on the same utterances: a "
            f"gain of {result['gain']:+.1f} points (paired 95% interval {ends})",
            "",
        )
    if arguments.by is None:
        _print_speakers(result["speakers"], is_personal)
        return
    rows = [
        {
            arguments.by: label,
            "speakers": speakers_text(own["speakers"]),
            "words": f"{own['words']:,}",
            "WER %": f"{own['wer']:.1f}",
            "95% interval": interval_text(own["interval"]),
            **({"gain": f"{own['gain']:+.1f}"} if is_personal else {}),
            **_edits(own),
        }
        for label, own in result["groups"].items()
    ]
    print_table(rows)
    if any(own["small"] for own in result["groups"].values()):
        show(SMALL_NOTE)
    if len(rows) > ROWS_ON_SCREEN:
        show("", headline)


def _print_speakers(speakers: dict[str, Any], is_personal: bool) -> None:
    names = list(speakers)
    if len(names) > ROWS_ON_SCREEN:
        show(f"The worst {ROWS_ON_SCREEN} of {len(names):,} speakers; --json has them all:")
        names = sorted(names, key=lambda name: -speakers[name]["wer"])[:ROWS_ON_SCREEN]
    show(f" WER %  CER %   words{'    gain' * is_personal}  speaker")
    for name in names:
        own = speakers[name]
        gain = f" {own['gain']:+7.1f}" if is_personal else ""
        show(f"{own['wer']:6.1f} {own['cer']:6.1f} {own['words']:7d}{gain}  {name}")


def _edits(scores: dict[str, Any]) -> dict[str, str]:
    return {kind: f"{scores[kind]:,}" for kind in ("substitutions", "deletions", "insertions")}
