"""Transcribes users' audio files."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fl_jax.data_prep.audio.cutting import sound_of
from fl_jax.data_prep.audio.stored import Waveform
from fl_jax.data_prep.errors import AudioError
from fl_jax.data_prep.paths import is_url
from fl_jax.data_prep.records import Part
from fl_jax.errors import UsageError
from fl_jax.evaluation.loaded_model import LoadedModel, in_batches, load_model
from fl_jax.progress import progress_bar

log = logging.getLogger(__name__)


class UnreadableFiles(UsageError):
    """`transcripts` has one for each file, with None for those that the message names."""

    transcripts: list[str | None]


def transcribe(
    run: str | Path, files: Sequence[str | Path] | str | Path, **options: Any
) -> list[str]:
    """One transcript for each audio file, of any length, sample rate and channel count.

    The options are those of `load_model`, such as `language`.

    Raises:
      UsageError: Some files cannot be read. It names them, once the others are done, and its
        `transcripts` is the list with None in their places.
    """
    model = load_model(run, **options)
    results = list(
        each_transcript(model, [files] if isinstance(files, str | Path) else list(files))
    )
    if problems := [str(x) for x in results if isinstance(x, AudioError)]:
        error = UnreadableFiles("\n".join(problems))
        error.transcripts = [x if isinstance(x, str) else None for x in results]
        raise error
    return [x for x in results if isinstance(x, str)]


def each_transcript(
    model: LoadedModel, files: Sequence[str | Path], *, with_progress: bool = True
) -> Iterator[str | AudioError]:
    """In the files' order, as they come: the transcript, or why there is none."""
    batches = in_batches(
        map(read_file, files), lambda x: 0 if isinstance(x, AudioError) else len(x)
    )
    done = 0
    with progress_bar("files") if with_progress else contextlib.nullcontext() as show:
        for batch in batches:
            texts = iter(model.transcribe(x for x in batch if not isinstance(x, AudioError)))
            results = [x if isinstance(x, AudioError) else next(texts) for x in batch]
            batch.clear()  # Before the next one is read.
            yield from results
            done += len(results)
            if show and len(results) < len(files):  # One batch has no progress to show.
                show(done, len(files))


def read_file(file: str | Path) -> Waveform | AudioError:
    """The whole file at 16 kHz in mono, as `prepare` would read it."""
    if is_url(file):
        return AudioError(file, "it is a URL, and only local files are read")
    if isinstance(sound := sound_of(Part(Path(file))), AudioError):
        return AudioError(Path(file), sound.reason)  # Its traceback would hold the file's samples.
    for note in sound.notes:
        log.warning("%s: %s.", file, note)
    return sound.waveform
