"""Fetches hf:ORG/NAME[@REVISION] into huggingface_hub's cache."""

import errno
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fl_jax.data_prep import locks
from fl_jax.errors import NO_ROOM, UsageError, writing

PREFIX = "hf:"

_UNWRITABLE = (*NO_ROOM, errno.EACCES, errno.EROFS, errno.ENOTDIR)


def is_hub_name(model: str | Path) -> bool:
    return str(model).lower().startswith(PREFIX)


def download(
    name: str,
    patterns: list[str],
    check: Callable[[Path], object] = lambda _: None,
    *,
    needs_weights: bool = True,
) -> Path:
    """A folder, named after its commit, with the files that match.

    Args:
      check: Gets the folder when it holds the config, and may refuse the rest of the download.
      needs_weights: If the folder has none, it is certain that the hub has none either.
    """
    import huggingface_hub
    from huggingface_hub import constants, errors, file_download, utils

    # On a disk without locks, the library's own fails, or never comes free after a kill.
    vars(file_download)["WeakFileLock"] = locks.held
    repository, _, revision = name[len(PREFIX) :].strip().partition("@")
    get = functools.partial(huggingface_hub.hf_hub_download, repository, revision=revision or None)
    try:
        try:
            config = get("config.json")
        except errors.EntryNotFoundError:
            config = get("adapter_config.json")
        folder = Path(config).parent
        check(folder)
        weights = [pattern for pattern in patterns if pattern.endswith(".safetensors")]

        def lacks_weights() -> bool:
            return needs_weights and not any(any(folder.glob(pattern)) for pattern in weights)

        _fetch(repository, folder.name, patterns, may_be_cached=not lacks_weights())
        if lacks_weights():
            # Where the hub cannot list its files, that call silently settles for the cached ones.
            listed = huggingface_hub.HfApi().list_repo_files(repository, revision=folder.name)
            for file in utils.filter_repo_objects(listed, allow_patterns=patterns):
                get(file, revision=folder.name)
    except UsageError:
        raise
    except errors.HFValidationError as error:
        raise UsageError(f"{name} is no model's name. Write hf:ORG/NAME[@REVISION].") from error
    except errors.RevisionNotFoundError as error:
        raise UsageError(f"{PREFIX}{repository} has no revision {revision}.") from error
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError) as error:
        raise UsageError(
            f"The hub has no model {repository} that you may read. Check the name; a private or "
            "gated model needs `hf auth login`."
        ) from error
    except Exception as error:  # The HTTP client's own errors share no base with the library's.
        if getattr(error, "errno", None) in _UNWRITABLE:
            with writing(constants.HF_HUB_CACHE, ", or set HF_HOME to another folder"):
                raise
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(
            f"Cannot download {name}: {cause:.150}\nCheck the name and the network, and try "
            "again; or give a folder that holds the model."
        ) from error
    return folder


def _fetch(repository: str, commit: str, patterns: list[str], *, may_be_cached: bool) -> None:
    """The library shows its bars even if it has nothing to download."""
    import huggingface_hub

    class Hidden(huggingface_hub.utils.tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    fetch = functools.partial(
        huggingface_hub.snapshot_download, repository, revision=commit, allow_patterns=patterns
    )
    try:
        fetch(local_files_only=True)  # It knows what is missing, once it has listed the files.
    except FileNotFoundError:
        may_be_cached = False
    fetch(tqdm_class=Hidden if may_be_cached else None)
