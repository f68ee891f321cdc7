"""Reads YAML as people mean it. To YAML 1.1, 010 is eight, 1:30 is ninety and `no` is false."""

import contextlib
import copy
import functools
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fl_jax.config.keys import key_types
from fl_jax.errors import UsageError

_TEXT, _NULL, _LIST = "tag:yaml.org,2002:str", "tag:yaml.org,2002:null", "tag:yaml.org,2002:seq"
_TEXT_TYPES = (str, str | None, list[str])
_LEADING_ZEROS = re.compile(r"[-+]?0[0-9_]*[0-9]")
_BASE_SIXTY = re.compile(r"[-+]?[0-9][0-9_]*(:[0-5]?[0-9])+(\.[0-9_]*)?")


def read_yaml(path: Path) -> dict[Any, Any]:
    # As bytes, so that YAML itself reads the byte-order mark.
    content = parse_yaml(path.read_bytes(), f"{path}: ")
    if not content:
        raise UsageError(f"{path} is empty. Give it settings, such as `extends: lamb_perlayer`.")
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold `key: value` lines, not a list or a lone value.")
    return content


def parse_yaml(source: str | bytes, origin: str, key: str = "") -> Any:
    """A file's content or, given its `key`, an override's value. `origin` prefixes errors."""
    with explained(origin):
        return copy.deepcopy(_parsed(source, key))


@contextlib.contextmanager
def explained(prefix: str) -> Iterator[None]:
    """Turns the errors of YAML and OmegaConf into a line that starts with `prefix`."""
    try:
        yield
    except OmegaConfBaseException as error:
        raise UsageError(prefix + str(error).splitlines()[0]) from error
    except RecursionError as error:
        raise UsageError(f"{prefix}its value contains itself, or is nested too deeply.") from error
    except (yaml.YAMLError, OSError) as error:
        problem = re.sub(r'in "<\w+ string>",', "at", " ".join(str(error).split()))
        if "alias" in problem:
            problem += ". Put a pattern that begins with * in quotes."
        elif "${" in problem and "flow" in problem:
            problem += ". Between brackets or braces, put ${...} in quotes."
        raise UsageError(prefix + problem) from error


@functools.lru_cache(maxsize=1024)  # A study reads the same files and overrides for each run.
def _parsed(source: str | bytes, key: str) -> Any:
    """OmegaConf makes the values: it reads 1e-5 as a number, and refuses a key given twice."""
    if (root := yaml.compose(source, yaml.SafeLoader)) is None:
        return None
    _respell(root, key, set())
    in_list = yaml.serialize(yaml.SequenceNode(_LIST, [root]))  # OmegaConf takes no lone value.
    try:
        return typing.cast(list[Any], OmegaConf.to_container(OmegaConf.create(in_list)))[0]
    except yaml.MarkedYAMLError as error:  # Its line numbers are not those of the user's file.
        raise yaml.YAMLError(error.problem) from error


def _respell(node: yaml.Node, path: str, seen: set[int]) -> None:
    """Rewrites the scalars below `node`, so that YAML can read them in only one way."""
    if id(node) in seen:
        return
    seen.add(id(node))
    kind = _type_of(path)
    if isinstance(node, yaml.MappingNode):
        holds_users_keys = typing.get_origin(kind) is dict
        for key, value in node.value:
            _respell(key, "", seen)
            name = key.value if isinstance(key, yaml.ScalarNode) else ""
            _respell(value, path if holds_users_keys else f"{path}.{name}", seen)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _respell(item, path, seen)
    elif isinstance(node, yaml.ScalarNode) and node.style is None and node.tag != _NULL:
        if kind in _TEXT_TYPES or _BASE_SIXTY.fullmatch(node.value):
            node.tag, node.style = _TEXT, '"'
        elif _LEADING_ZEROS.fullmatch(node.value):
            node.tag, node.value = "tag:yaml.org,2002:int", str(int(node.value.replace("_", "")))


def _type_of(path: str) -> Any:
    """The type of the setting at `path`, which in a study has the study's own keys before it."""
    parts, types = path.split("."), key_types()
    for start in range(len(parts)):
        if (kind := types.get(".".join(parts[start:]))) is not None:
            return kind
        if typing.get_origin(kind := types.get(".".join(parts[start : start + 2]))) is dict:
            return kind
    return None
