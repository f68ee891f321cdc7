"""Turn a corpus into a prepared folder."""

import argparse
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fl_jax.cli.commands import options
from fl_jax.cli.terminal import show
from fl_jax.data.preparing import prepare
from fl_jax.data_prep.prepare import KINDS

_EXAMPLES = 8  # report.json has the rest
_EXAMPLE_LENGTH = 80


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kind", choices=KINDS)
    add(
        "--source",
        help="a folder, an archive or a manifest; librispeech and speech_commands download without",
    )
    add("--out", required=True, help="a new folder")
    add("--splits", metavar="A,B", help="only these splits")
    add("--language", help="en, fr, de, or another with --alphabet (as stated)")
    add("--alphabet", metavar="LETTERS", help="the language's, as in a-zñáéíóú")
    add("--speaker-map", help="a table with speaker and person")
    add("--data-root", help="kaldi, manifest: where the audio's paths begin")
    for role in ("audio", "text", "speaker"):
        add(f"--{role}-column", metavar="NAME", help=f"manifest: that of the {role}")
    add(
        "--whole-files",
        action="store_true",
        default=None,
        help="manifest: ignore the columns of times and channels",
    )
    add("--speakers", type=int, help="synthetic: training speakers (10,000)")
    add("--seed", type=int, help="synthetic: the synthesiser's seed (0)")


def main(arguments: argparse.Namespace) -> None:
    report = prepare(**options(arguments))
    show(*_describe(report, Path(arguments.out, "report.json")))


def _describe(report: dict[str, Any], path: Path) -> Iterator[str]:
    speech = "synthetic " if report["synthetic"] else ""
    for name, split in report["splits"].items():
        yield (
            f"{name}: {split['utterances']:,} {speech}utterances, {split['speakers']:,} speakers, "
            f"{split['hours']:.2f} h"
        )
        spread = report["seconds_per_speaker"][name].items()
        yield "  seconds a speaker: " + ", ".join(f"{rank} {value:,.1f}" for rank, value in spread)
    if merged := report["merged_speakers"]:
        alias, person = next(iter(merged.items()))
        yield f"speaker names merged into people: {len(merged):,}, such as {alias} into {person}"
    if facts := report["facts"]:
        known = (f"{name} ({fact['speakers']:,})" for name, fact in facts.items())
        yield f"facts about speakers: {', '.join(known)}"
    if columns := report["columns_of_utterances"]:
        yield f"columns left out, since they differ within speakers: {', '.join(columns)}"
    yield from _changes(report, path)


def _changes(report: dict[str, Any], path: Path) -> Iterator[str]:
    for rule, change in report["text_changes"].items():
        before, after = (_shortened(change["examples"][0][key]) for key in ("before", "after"))
        yield f"{rule}, in {change['transcripts']:,} transcripts: {before!r} became {after!r}"
    for change in ("dropped", "transliterated"):
        if counts := report[f"{change}_characters"]:
            yield f"characters {change}: {sum(counts.values()):,} ({_commonest(counts)})"
    for note, files in report["audio_notes"].items():
        yield f"{len(files):,} clips, such as {', '.join(files[:3])}: {note}"
    if skipped := report["skipped"]:
        yield f"{len(skipped):,} clips skipped, all listed in {path}:"
        for clip in skipped[:_EXAMPLES]:
            yield f"  {clip['file']}: {clip['reason']}"


def _commonest(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{key!r} {count:,}" for key, count in Counter(counts).most_common(_EXAMPLES))


def _shortened(text: str) -> str:
    return text if len(text) <= _EXAMPLE_LENGTH else f"{text[:_EXAMPLE_LENGTH]}..."
