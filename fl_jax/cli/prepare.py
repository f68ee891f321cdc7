"""Turn a corpus into a prepared folder."""

import argparse
import contextlib
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fl_jax.data_prep.prepare import KINDS, prepare
from fl_jax.training.progress import progress_bar

_EXAMPLES = 8  # report.json has the rest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument(
        "--source",
        type=Path,
        help="a folder, an archive or a manifest; librispeech and speech_commands download without",
    )
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--splits", metavar="A,B", help="only these splits")
    parser.add_argument("--language", help="en, fr, de, or another with --alphabet")
    parser.add_argument("--alphabet", metavar="LETTERS", help="the language's, as in a-zñáéíóú")
    parser.add_argument("--speakers", type=int, help="synthetic: training speakers (10,000)")
    parser.add_argument("--seed", type=int, help="synthetic: the synthesiser's seed (0)")


def main(arguments: argparse.Namespace) -> None:
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    with _Bars() as bars:
        report = prepare(progress=bars.clips, transfer_progress=bars.transfer, **given)
    summary = "\n".join(_describe(report, arguments.out / "report.json"))
    encoding = sys.stdout.encoding or "utf-8"  # which may lack the characters that were dropped
    print(summary.encode(encoding, "backslashreplace").decode(encoding))


class _Bars(contextlib.ExitStack):
    """A progress bar for each stage, which ends when the next begins."""

    _label = ""
    _done = -1

    def clips(self, done: int, total: int) -> None:
        self._show("clips", done, total)

    def transfer(self, label: str, done: int, total: int) -> None:
        self._show(f"{label} (MB)", -(-done // 10**6), -(-total // 10**6))

    def _show(self, label: str, done: int, total: int) -> None:
        if label != self._label:
            self.close()
            self._update = self.enter_context(progress_bar(label))
        if (label, done) != (self._label, self._done):
            self._update(done, total)
        self._label, self._done = label, done


def _describe(report: dict[str, Any], path: Path) -> Iterator[str]:
    speech = "synthetic " if report["synthetic"] else ""
    for name, split in report["splits"].items():
        yield (
            f"{name}: {split['utterances']:,} {speech}utterances, {split['speakers']:,} speakers, "
            f"{split['hours']:.2f} h"
        )
        spread = report["seconds_per_speaker"][name].items()
        yield "  seconds a speaker: " + ", ".join(f"{rank} {value:,.1f}" for rank, value in spread)
    for change in ("dropped", "transliterated"):
        if counts := report[f"{change}_characters"]:
            yield f"characters {change}: {sum(counts.values()):,} ({_commonest(counts)})"
    if skipped := report["skipped"]:
        yield f"{len(skipped):,} clips skipped, all listed in {path}:"
        for clip in skipped[:_EXAMPLES]:
            yield f"  {clip['file']}: {clip['reason']}"


def _commonest(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{key!r} {count:,}" for key, count in Counter(counts).most_common(_EXAMPLES))
