"""A name for each utterance that no other in its split has."""

import collections
import posixpath
from collections.abc import Sequence

from .records import Clip, Part


def utterance_ids(clips: Sequence[Clip]) -> list[str]:
    """The source's own, or else the file's name, with its folders where that is needed."""
    paths = {clip.file: posixpath.splitext(clip.file)[0] for clip in clips if not clip.id}
    needs_folders = len(set(map(posixpath.basename, paths.values()))) < len(paths)
    ids, seen = [], collections.Counter[str]()
    for clip in clips:
        name = clip.id
        if not name:
            name = paths[clip.file] if needs_folders else posixpath.basename(paths[clip.file])
            name += _place(clip.audio) if isinstance(clip.audio, Part) else ""
        seen[name] += 1
        ids.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return ids


def _place(part: Part) -> str:
    start = f"@{part.start:.10g}" if part.start else ""
    return start + "".join(f":{channel}" for channel in part.channels)
