"""Reads a study: stages, each a grid of settings and seeds. docs/studies.md has the format."""

import contextlib
import dataclasses
import itertools
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import OmegaConf

from fl_jax.config import files as config_files
from fl_jax.config.files import STUDIES
from fl_jax.config.keys import exclusive, flatten, suggestion
from fl_jax.config.overrides import Overrides, as_typed, parse_override, quoted_if_needed
from fl_jax.config.yaml_text import explained, read_yaml
from fl_jax.errors import UsageError
from fl_jax.paths import local_path

MOST_RUNS = 10_000
_MOST_TRIALS, _MOST_POINTS = 1000, 10**15
_PATHS = re.compile(
    r"((?:[\w-]+:)?(?:data|init_from|teacher(?!=start$)|tokenizer\.(?:text|model))=)(.+)"
)

# An axis is a column of the tables, beside these.
_COLUMNS = re.compile(
    r"stage|seeds?|chosen|status|folder|diverged|unfinished|published|wer|epsilon|delta|ε|δ"
    r"|(dev|test|published)[_ ](wer|cer|WER)(_std)?|extrapolated[_ ].*|secret_seed|noise seed"
    r"|epsilon_scope|ε scope|own_epsilon|own ε|(dev|test)[_ ]scored[_ ]on|gdp_mu|Gaussian DP μ"
    r"|paired_(with|difference|low|high)|paired difference \(95% interval\)"
)

# {axis: label}
Arm = dict[str, str]
Settings = dict[str, Any]
# {label: settings}
Axis = dict[str, Settings]


@dataclasses.dataclass
class Stage:
    """A grid over one experiment.

    Attributes:
      init_from: An earlier stage. Each arm starts from the arm of it that has the same labels,
        and the same seed or else its first.
      grid: {name: `Axis`}, once it is read. So is the value of an arm's own `tune.KEY`.
      tune: A grid too. Each arm takes the point with the lowest dev WER under the first seed.
      trials: Try a secret number of random points of `tune`, with this mean, in place of all.
      published: Test WERs to print beside ours: the labels of an arm, and `wer`.
    """

    extends: str = "???"
    init_from: str | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    grid: dict[str, Any] = dataclasses.field(default_factory=dict)
    tune: dict[str, Any] = dataclasses.field(default_factory=dict)
    trials: float | None = None
    seeds: list[int] = dataclasses.field(default_factory=lambda: [0])
    published: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def arms(self) -> list[Arm]:
        return _points(self.grid)

    def point_count(self, arm: Arm) -> int:
        return math.prod(map(len, self.tuned(arm).values()))

    def point(self, arm: Arm, index: int) -> Arm:
        """The last axis turns fastest."""
        axes = self.tuned(arm)
        places = np.unravel_index(index, [len(labels) for labels in axes.values()])
        return {axis: list(axes[axis])[place] for axis, place in zip(axes, places, strict=True)}

    def candidates(self, arm: Arm) -> list[Arm]:
        """Every point. A search may have too many, so its first stands with each other label."""
        if not self.searches(arm):
            return _points(self.tuned(arm))
        first, axes = self.point(arm, 0), self.tuned(arm).items()
        return [first, *(first | {axis: label} for axis, own in axes for label in list(own)[1:])]

    def searches(self, arm: Arm) -> bool:
        """Whether that arm draws its trials at random."""
        return self.trials is not None and self.point_count(arm) > 1

    def overrides(self, arm: Arm, candidate: Arm) -> Settings:
        settings = dict(self.settings)
        for grid, point in ((self.grid, arm), (self.tuned(arm), candidate)):
            for axis, label in point.items():
                settings |= exclusive(grid[axis][label])
        return {key: value for key, value in settings.items() if not key.startswith("tune.")}

    def published_wer(self, arm: Arm) -> float | None:
        fits = (p for p in self.published if all(_label(p.get(a)) == arm[a] for a in arm))
        return next((float(entry["wer"]) for entry in fits), None)

    def tunes(self, key: str) -> bool:
        arms = (own for axis in self.grid.values() for own in axis.values())
        return key in self.tune or any(f"tune.{key}" in settings for settings in arms)

    def retune(self, key: str, values: list[Any]) -> None:
        """Every arm gets these values, also one that had its own."""
        self.tune[key] = _axis(key, values)
        for settings in (own for axis in self.grid.values() for own in axis.values()):
            settings.pop(f"tune.{key}", None)

    def tuned(self, arm: Arm) -> dict[str, Axis]:
        """An arm's own `tune` replaces the stage's values for those keys."""
        own = (pair for axis, label in arm.items() for pair in self.grid[axis][label].items())
        return self.tune | {k.removeprefix("tune."): v for k, v in own if k.startswith("tune.")}


@dataclasses.dataclass(frozen=True, eq=False)
class Study:
    """Its stages, and the folder of their runs.

    Attributes:
      total_epsilon: The most that all its runs may spend together.
      noise: The settings with which they then do so, by `Cell.arm_name`.
    """

    name: str
    out: Path
    stages: dict[str, Stage]
    total_epsilon: float | None = None
    noise: Mapping[str, Settings] = dataclasses.field(default_factory=dict)


def load_study(study: str | Path, overrides: Overrides = ()) -> Study:
    """Overrides are key=value for every stage, or STAGE:key=value for one."""
    overrides = as_typed(overrides)
    path = config_files.find(str(study), Path(), STUDIES)
    content = read_yaml(path)
    total_epsilon = content.pop("total_epsilon", None)
    listed = content.pop("stages", None) or {"main": {}}
    if not isinstance(listed, dict) or not all(isinstance(own, dict) for own in listed.values()):
        raise UsageError(f"{path}: `stages` must map each stage's name to its keys.")
    stages = {str(name): _stage(path, str(name), content, own) for name, own in listed.items()}
    starting, out = _starting_stages(stages), None
    for override in overrides:
        key = override.partition("=")[0].strip()
        if key == "out":
            out = parse_override(override)[1]
        elif key == "total_epsilon":
            total_epsilon = parse_override(override)[1]
        else:
            _apply(override, stages)
    # A stage that only made a starting model is not needed once `init_from` names a run.
    unneeded = starting - _starting_stages(stages)
    stages = {name: stage for name, stage in stages.items() if name not in unneeded}
    _check(stages)
    name = str(study) if path.is_relative_to(STUDIES) else path.stem
    folder = local_path(out) if out else _usual_folder(name, overrides)
    return Study(name, folder, stages, _number("total_epsilon", total_epsilon))


def _usual_folder(name: str, overrides: Sequence[str]) -> Path:
    """The same however a path is spelt, unless a study is there under the spelling that it had."""

    def respelt(override: str) -> str:
        if not (match := _PATHS.fullmatch(override)) or not Path(match[2]).expanduser().exists():
            return override
        return match[1] + os.path.relpath(Path(match[2]).expanduser().resolve())

    typed, plain = (
        Path("runs", "studies", config_files.run_name(name, each))
        for each in (overrides, list(map(respelt, overrides)))
    )
    return typed if typed.exists() else plain


def _number(key: str, value: Any) -> float | None:
    if value is None:
        return None
    with contextlib.suppress(ValueError):
        if 0 < (number := float(str(value))) < math.inf:
            return number
    raise UsageError(f"{key} must be a number above 0; got {value}")


def _stage(path: Path, name: str, shared: Settings, own: Settings) -> Stage:
    if not re.fullmatch(r"[\w-]+", name):
        raise UsageError(f"{path}: a stage's name may hold letters, digits, _ and -; got {name!r}")
    given = {key: value for key, value in (shared | own).items() if value is not None}
    known = [field.name for field in dataclasses.fields(Stage)]
    if unknown := [key for key in given if key not in known]:
        if unknown[0] == "total_epsilon":
            raise UsageError(f"{path}: total_epsilon is the whole study's. Put it above `stages`.")
        advice = suggestion(str(unknown[0]), [*known, "total_epsilon"])
        advice = advice or "A run's go under `settings`."
        raise UsageError(f"{path}: Unknown key {unknown[0]}. {advice}")
    if "extends" not in given:
        raise UsageError(f"{path}: stage {name} needs `extends`, the experiment that it varies.")
    with explained(f"{path}: "):
        checked = OmegaConf.merge(OmegaConf.structured(Stage), given)
        stage = Stage(**OmegaConf.to_container(checked))  # type: ignore[arg-type]
    stage.extends = str(config_files.find(stage.extends, path.parent))
    stage.settings = flatten(shared.get("settings") or {}) | exclusive(flatten(stage.settings))
    for grid in (stage.grid, stage.tune):
        grid |= {key: _axis(key, listed) for key, listed in grid.items()}
    return stage


def _apply(override: str, stages: dict[str, Stage]) -> None:
    only, override = re.fullmatch(r"(?:([\w-]+):)?(.*)", override, re.DOTALL).groups()  # type: ignore[union-attr]
    if only and only not in stages:
        raise UsageError(f"There is no stage {only}. This study has: {', '.join(stages)}.")
    key, value = parse_override(override)
    values = value if isinstance(value, list) else [x.strip() for x in str(value).split(",")]
    varying = [stage for stage in stages.values() if stage.tunes(key) or key in stage.grid]
    has_starting_stage = bool(_starting_stages(stages))
    for stage in [stages[only]] if only else varying or stages.values():
        if key == "extends":
            stage.extends = str(config_files.find(str(value), Path()))
        elif key == "seeds":
            if not all(str(seed).isdecimal() for seed in values):
                raise UsageError(f"seeds must be whole numbers, as in seeds=0,1,2; got {value}")
            stage.seeds = [int(seed) for seed in values]
        elif key == "trials":
            stage.trials = _number(key, value)
        elif key == "init_from":
            if stage.init_from or only or not has_starting_stage:
                stage.init_from, stage.settings[key] = None, value
        elif stage.tunes(key):
            stage.retune(key, values)
        elif key in stage.grid:
            stage.grid[key] = _narrowed(key, stage.grid[key], values)
        else:
            stage.settings |= exclusive({key: quoted_if_needed(key, value)})


def _narrowed(axis: str, choices: Axis, values: list[Any]) -> Axis:
    """New values for a key, or some of the labels of an axis."""
    if choices == _axis(axis, [own.get(axis) for own in choices.values()]):
        return _axis(axis, values)
    if unknown := [label for label in map(_label, values) if label not in choices]:
        raise UsageError(f"{axis} has no {unknown[0]}. Choose from: {', '.join(choices)}.")
    return {label: choices[label] for label in map(_label, values)}


def _starting_stages(stages: dict[str, Stage]) -> set[str]:
    return {stage.init_from for stage in stages.values() if stage.init_from}


def _check(stages: dict[str, Stage]) -> None:
    runs = 0
    for position, (name, stage) in enumerate(stages.items()):
        if not stage.seeds or len(set(stage.seeds)) < len(stage.seeds):
            raise UsageError(f"Stage {name} needs `seeds` that differ; got {stage.seeds}.")
        if not all(isinstance(entry.get("wer"), int | float) for entry in stage.published):
            raise UsageError(f"Each entry of `published` in stage {name} needs a number `wer`.")
        if stage.trials is not None and not 2 <= stage.trials <= _MOST_TRIALS:
            raise UsageError(f"trials must be from 2 to {_MOST_TRIALS:,}; got {stage.trials:g}")
        arms = math.prod(map(len, stage.grid.values()))
        for arm in stage.arms() if arms <= MOST_RUNS else ():
            if (points := stage.point_count(arm)) > _MOST_POINTS:
                raise UsageError(f"`tune` has over {_MOST_POINTS:,} points. Give it fewer.")
            runs += math.ceil(stage.trials or points) + len(stage.seeds) - 1
        if max(arms, runs) > MOST_RUNS:
            raise UsageError(f"This study has over {MOST_RUNS:,} runs. Split it.")
        _check_axes(name, stage)
        if len(stage.seeds) > 1 and stage.trials and any(map(stage.searches, stage.arms())):
            raise UsageError(f"With `trials`, stage {name} shows one model an arm. Give one seed.")
        if stage.init_from is None:
            continue
        if stage.init_from not in list(stages)[:position]:
            raise UsageError(
                f"init_from of stage {name} must name an earlier stage; got {stage.init_from}. "
                "A run folder goes under `settings`."
            )
        start = stages[stage.init_from]
        starts = {tuple(arm.values()) for arm in start.arms()}
        for arm in stage.arms():
            if tuple(map(arm.get, start.grid)) not in starts:
                raise UsageError(
                    f"Stage {name} must have the axes of {stage.init_from} "
                    f"({', '.join(start.grid)}), with labels that it has too."
                )
    has_trials = any(stage.trials is not None for stage in stages.values())
    if has_trials and not any(x.searches(arm) for x in stages.values() for arm in x.arms()):
        raise UsageError("`trials` draws points of `tune`, and no arm has two. Give `tune`.")


def _check_axes(name: str, stage: Stage) -> None:
    for axis in (*stage.grid, *stage.tune):
        if _COLUMNS.fullmatch(axis):
            advice = " Give `seeds` to repeat each arm." if axis.startswith("seed") else ""
            raise UsageError(f"Rename the axis {axis}: the tables have such a column.{advice}")
    if both := [axis for axis in stage.grid if stage.tunes(axis)]:
        raise UsageError(f"Stage {name} has {both[0]} in both `grid` and `tune`. Keep one.")


def _points(grid: Mapping[str, Axis]) -> list[Arm]:
    return [dict(zip(grid, point, strict=True)) for point in itertools.product(*grid.values())]


def _axis(name: str, listed: Any) -> Axis:
    """From a key's values, or from labelled settings."""
    if isinstance(listed, Mapping):
        is_sound = all(isinstance(own or {}, Mapping) for own in listed.values())
        axis = {_label(label): flatten(own or {}) for label, own in listed.items() if is_sound}
    else:
        axis = {_label(x): {name: x} for x in (listed if isinstance(listed, list) else [listed])}
    if not axis:
        advice = "a dotted key with a list of values, or map labels to settings"
        raise UsageError(f"The axis {name} must be {advice}.")
    for own in axis.values():
        own |= {k: _axis(k.removeprefix("tune."), own[k]) for k in own if k.startswith("tune.")}
    return axis


def _label(value: Any) -> str:
    """One spelling for a value, whether it came from YAML or was typed."""
    try:
        return json.dumps(value) if isinstance(value, bool) else f"{float(value):.12g}"
    except (TypeError, ValueError):
        return value if isinstance(value, str) else json.dumps(value)
