"""Turns a corpus into a prepared folder, which appears whole or not at all."""

import contextlib
import inspect
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .errors import NO_ROOM, CorpusError, require_utf8
from .paths import local_path
from .readers import common_voice, kaldi, librispeech, manifest, speech_commands, synthetic
from .records import Listing, Progress, TransferProgress
from .sources import open_source
from .speakers.people import read_speaker_map
from .tidying import NO_NAME

log = logging.getLogger(__name__)

# A reader's keyword parameters are the options of its kind.
_READERS: dict[str, Callable[..., Listing]] = {
    "synthetic": synthetic.read,
    "speech_commands": speech_commands.read,
    "librispeech": librispeech.read,
    "common_voice": common_voice.read,
    "kaldi": kaldi.read,
    "manifest": manifest.read,
}

KINDS = tuple(_READERS)


def prepare(
    kind: str,
    out: str | Path,
    *,
    source: str | Path | None = None,
    progress: Progress | None = None,
    transfer_progress: TransferProgress = lambda *_: None,
    **options: Any,
) -> dict[str, Any]:
    """Prepares a corpus in `out` and returns the contents of its `report.json`.

    Args:
        kind: One of `KINDS`.
        out: A folder that is empty or does not exist yet.
        source: The corpus as its publisher ships it: a folder, an archive or a manifest. Without
            it, LibriSpeech and Speech Commands are downloaded. The synthetic corpus has none.
        progress: Called on the caller's thread with the clips done, and their total.
        transfer_progress: Called while downloading or unpacking, with a label, the bytes done
            and their total.
        **options: The kind's own settings: `speakers` and `seed` for `synthetic`; `splits` for
            all but that and `speech_commands`; `language` and `alphabet` for `common_voice`,
            `kaldi` and `manifest`; `speaker_map` for all but `synthetic`. docs/data.md has those
            of `manifest` alone.

    Raises:
        CorpusError: An argument is wrong, or no clip is usable. A bad clip among good ones is
            no error: the report lists it under `skipped`.
    """
    known = _options_of(kind)
    if source is not None:
        options["source"] = local_path(source)
    if unknown := [name for name in options if name not in known]:
        raise CorpusError(
            f"The {kind} corpus takes no {' or '.join(unknown)}. Its options: {', '.join(known)}."
        )
    if options.get("data_root") is not None:
        options["data_root"] = local_path(options["data_root"])
    if options.get("splits") is not None:
        options["splits"] = _split_names(options["splits"])
    alphabet, map_file = options.pop("alphabet", None), options.pop("speaker_map", None)
    speaker_map = read_speaker_map(local_path(map_file)) if map_file else {}

    with _staged(local_path(out)) as (folder, scratch):
        if "source" in known:
            options["source"] = open_source(
                kind, options.get("source"), options.get("splits"), scratch, transfer_progress
            )
        if kind == "manifest":
            options["scratch"] = scratch
        listing = _READERS[kind](**options)

        from .storage.store import write_store  # Only now: tensorflow-datasets is slow.

        report = write_store(folder, kind, listing, progress, alphabet, speaker_map)
    if bare := report["without_transcript"]:
        log.warning(
            f"{bare:,} clips have no transcript. Only a run with a `teacher` trains on them."
        )
    _warn_of_speakers(report)
    return report


@contextlib.contextmanager
def _staged(out: Path) -> Iterator[tuple[Path, Path]]:
    """Yields a folder that becomes `out` on success, and a scratch folder that is then deleted."""
    target = out.resolve()
    require_utf8(target)
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise CorpusError(f"{out} exists and is not an empty folder. Pick a new one.")
        if target.is_mount() or target == Path.cwd():  # a rename cannot stand in for these
            raise CorpusError(
                f"{out} is a mount point or the working directory. Pick a folder inside it."
            )
        # On the file system of `out`, so that a rename can finish the job.
        nearest = next(parent for parent in target.parents if parent.exists())
        with tempfile.TemporaryDirectory(".incomplete", f".{target.name}.", nearest) as temporary:
            folder, scratch = Path(temporary, "corpus"), Path(temporary, "source")
            folder.mkdir(0o700)  # It will hold people's speech and names.
            scratch.mkdir()
            yield folder, scratch
            target.parent.mkdir(parents=True, exist_ok=True)
            folder.rename(target)  # fails if `out` has gained files in the meantime
    except OSError as error:
        if error.errno in NO_ROOM:
            raise CorpusError(
                f"The disk that holds {out} is full. Make room, or pick a folder on another disk."
            ) from error
        raise CorpusError(
            f"Cannot prepare {out}: {error}. "
            "Check that the source is readable, and pick a new folder on a writable disk with room."
        ) from error


def _options_of(kind: str) -> list[str]:
    if kind not in _READERS:
        raise CorpusError(f"Unknown kind of corpus {kind!r}. Choose from: {', '.join(KINDS)}.")
    names = [name for name in inspect.signature(_READERS[kind]).parameters if name != "scratch"]
    implied = {"alphabet": "language", "speaker_map": "source"}
    return names + [name for name, by in implied.items() if by in names]


def _split_names(splits: str | Iterable[str]) -> Sequence[str]:
    typed = splits.split(",") if isinstance(splits, str) else splits
    if names := [name.strip() for name in typed if name.strip()]:
        return names
    raise CorpusError("--splits is empty. Give names with commas between them, as in train,test.")


def _warn_of_speakers(report: dict[str, Any]) -> None:
    if unnamed := report["splits_without_speakers"]:
        log.warning(
            f"{', '.join(unnamed)}: no speakers are named. It can be scored and trained on, but "
            "with no user-level ε. If a manifest has them, give --speaker-column."
        )
    if signs := report["looks_split"]:
        log.warning(
            f"One person may be split into several speakers: {'; '.join(signs)}. A run will have "
            "no ε until you prepare the corpus with --speaker-map, to say who is who."
        )
    if nobody := [x["reason"] for x in report["skipped"] if x["reason"].endswith(NO_NAME)]:
        log.warning(
            f"{len(nobody):,} clips are left out, such as one where {nobody[0]}. If that is one "
            "person, say so with --speaker-map."
        )
    if report["kind"] == "common_voice" and not report["mapped_people"]:
        log.warning(
            "A speaker is one client_id, and whoever did not log in has one for each browser. An ε "
            "covers one client_id."
        )
    for shared in report["shared_speakers"]:
        training, held_out = shared["splits"]
        log.warning(
            f"{training} and {held_out} share {len(shared['speakers']):,} of their speakers, so "
            f"error rates on {held_out} will flatter a model trained on {training}. "
            "report.json names them."
        )
