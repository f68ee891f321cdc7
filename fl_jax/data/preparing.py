"""`data_prep`, with its progress shown."""

import contextlib
from pathlib import Path
from typing import Any

from fl_jax.data_prep import prepare as data_prep
from fl_jax.progress import progress_bar, working_on


def prepare(
    kind: str, out: str | Path, *, source: str | Path | None = None, **options: Any
) -> dict[str, Any]:
    """Turns a corpus into a prepared folder, and returns the contents of its report.json.

    Args:
      kind: "synthetic", "speech_commands", "librispeech", "common_voice", "kaldi" or "manifest".
      out: A new or empty folder.
      source: A folder, an archive or a manifest. LibriSpeech and Speech Commands download without.
      **options: The other flags of `fl-jax prepare`, as in `speakers=40`, `splits=["train"]` or
        `speaker_map="people.csv"`.

    Raises:
      ValueError: An argument is wrong, or no clip is usable.
    """
    given = {name: x for name, x in options.items() if x is not None and x is not False}
    with working_on("preparing the corpus"), _Bars() as bars:
        return data_prep.prepare(
            kind, out, source=source, progress=bars.clips, transfer_progress=bars.transfer, **given
        )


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
