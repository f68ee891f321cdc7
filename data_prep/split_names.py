"""What corpora call their splits, and the folders of audio that are named for them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from .records import Clip, Part, Skipped

# Not Common Voice's `validated`, which is trained on.
NAMES_OF = {
    "train": ("train", "training"),
    "dev": ("dev", "devel", "development", "val", "valid", "validation"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_HELD_OUT = "|".join((*NAMES_OF["dev"], *NAMES_OF["test"]))
_HELD_OUT_NAME = re.compile(rf"(?<![a-z])({_HELD_OUT})(?![a-z])", re.IGNORECASE)
_SPLIT = re.compile(
    rf"(?<![a-z])(?:(train|test)(?:ing)?|({_HELD_OUT}))(?:[-_. ]?(?:set|data|split))?(?![a-z])"
    r"([-_.](?:clean|other)(?:[-_.]\d+)?)?"
)


def is_held_out(split: str) -> bool:
    return bool(_HELD_OUT_NAME.search(split))


def splits_by_folder(clips: Sequence[Clip | Skipped], manifest: Path, root: Path) -> list[str]:
    """Each clip's split, which is `train` unless a folder says otherwise.

    Args:
      root: The source's folder. Its name and those above it, as in /home/dev, say nothing.
    """
    folders = {index: folder for index, clip in enumerate(clips) if (folder := _folder(clip))}
    root = _absolute(root)
    common = Path(os.path.commonpath(set(folders.values()) or [root]))
    above = len((root if common.is_relative_to(root) else common).parts)
    exact: list[str | None] = [None] * len(clips)
    splits = list(exact)
    for index, folder in folders.items():
        speaker = _letters(getattr(clips[index], "speaker", None) or "")  # Dev and Val are people.
        names = [name.lower() for name in folder.parts[above:] if _letters(name) != speaker]
        exact[index] = next((_named(x)[0] for x in names if _SPLIT.fullmatch(x)), None)
        splits[index] = exact[index] or next((own[-1] for x in names if (own := _named(x))), None)
    # A name like hearing_test/ or dev_patel/ is a split's only beside one for training.
    if not any(split and split.startswith("train") for split in splits):
        splits = exact
    if not any(splits):
        return ["train"] * len(clips)
    # Whoever wrote train.csv has divided the audio anew.
    if len(own := _named(manifest.name.lower())) == 1:
        return own * len(clips)
    return [split or "train" for split in splits]


def _named(name: str) -> list[str]:
    """
    >>> [_named(x) for x in ("testing_set", "dev-clean", "cv-valid-train", "latest")]
    [['test'], ['dev-clean'], ['valid', 'train'], []]
    """
    return ["".join(parts) for parts in _SPLIT.findall(name)]


def _folder(clip: Clip | Skipped) -> Path | None:
    audio = clip.audio if isinstance(clip, Clip) else None
    return _absolute(audio.path).parent if isinstance(audio, Part) else None


def _absolute(path: Path) -> Path:
    """Links are not followed, since test/ may be one."""
    return Path(os.path.normpath(path.absolute()))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
