"""The settings of an experiment. docs/configuration.md describes each key."""

import functools
import math
import operator
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal, Self

from fl_jax import checks
from fl_jax.models.adapters import Lora
from fl_jax.models.recognizer.architecture import Architecture
from fl_jax.paths import local_path
from fl_jax.privacy.accounting.mechanism import (
    MOST_ROUNDS,
    USUAL_BITS,
    Correlation,
    delta_within,
    usual_sampling,
)
from fl_jax.speech.augment import SpecAugment

NOISE_KEYS = ("noise_multiplier", "sigma", "epsilon")


def _whole(least: int = 1, most: int | None = None) -> Callable[[str, int], None]:
    return functools.partial(checks.require_count, least=least, most=most)


# Each kind of number carries its check. docs/configuration.md states the limits.
Count = Annotated[int, _whole()]
CountFromZero = Annotated[int, _whole(least=0)]
Clients = Annotated[int, _whole(most=10**7)]
Steps = Annotated[int, _whole(most=100_000)]
Rounds = Annotated[int, _whole(most=2**31 - 1)]  # A round's number has 32 bits.
RoundsFromZero = Annotated[int, _whole(least=0, most=2**31 - 1)]
Positive = Annotated[float, checks.require_positive]
NonNegative = Annotated[float, functools.partial(checks.require_positive, or_zero=True)]
Fraction = Annotated[float, checks.require_fraction]
Probability = Annotated[float, checks.require_delta]

_MOST_OFFSETS = 32


@dataclass(frozen=True)
class Section:
    """Applies the check in each key's type, unless the key is unset."""

    def __post_init__(self) -> None:
        for key in fields(self):
            for kind in (key.type, *typing.get_args(key.type)):  # As `Count`, or `Count | None`.
                if typing.get_origin(kind) is Annotated and getattr(self, key.name) is not None:
                    _, check = typing.get_args(kind)
                    check(key.name, getattr(self, key.name))


@dataclass(frozen=True)
class Synthetic(Section):
    speakers: Annotated[int, _whole(most=10**6)] = 10_000
    seed: CountFromZero = 0


@dataclass(frozen=True)
class Splits:
    train: list[str] = field(default_factory=lambda: ["train"])
    dev: str | None = "dev"
    test: str = "test"

    def __post_init__(self) -> None:
        if not self.train:
            raise ValueError("train must name at least one split")


@dataclass(frozen=True)
class Partition(Section):
    kind: Literal["speaker", "iid"] = "speaker"
    public_share: Fraction = 0.0
    held_out_share: Fraction = 0.1
    shares: Literal["auto", "by_name", "by_count"] = "auto"
    most_utterances: Count | None = None
    seed: CountFromZero = 0


@dataclass(frozen=True)
class Tokens(Section):
    kind: Literal["auto", "characters", "sentencepiece"] = "auto"
    pieces: Annotated[int, _whole(most=10**6)] = 256
    text: str | None = None
    model: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.text or self.model) and self.kind != "sentencepiece":
            raise ValueError("text and tokenizer.model need tokenizer.kind=sentencepiece")
        if self.text and self.model:
            raise ValueError("text and tokenizer.model are both set: set one of them to null")

    @property
    def is_fitted(self) -> bool:
        """Whether a new tokenizer would come from the corpus's public speakers."""
        return self.kind == "sentencepiece" and not (self.text or self.model)


@dataclass(frozen=True)
class Model(Architecture):
    custom: str | None = None
    options: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Pretrained(Section):
    blocks: Count | None = None
    dropout: Fraction = 0.0
    augment: bool = False
    language: str | None = None
    temperature: Positive = 1.0
    blank_bonus: NonNegative = 0.0
    blank_offsets: list[float] = field(default_factory=list, hash=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        offsets = self.blank_offsets
        if len(offsets) > _MOST_OFFSETS or not all(map(math.isfinite, offsets)):
            raise ValueError(f"blank_offsets takes up to {_MOST_OFFSETS} finite numbers")


@dataclass(frozen=True)
class Limits(Section):
    seconds: Positive = 30.0
    tokens: Count = 400


@dataclass(frozen=True)
class Optimizer(Section):
    optimizer: str = "sgd"
    learning_rate: NonNegative = 0.2
    clip_norm: Positive | None = None
    momentum: Fraction | None = None
    beta1: Fraction | None = None
    beta2: Fraction | None = None
    epsilon: Positive | None = None
    weight_decay: NonNegative | None = None
    trust_coefficient: Positive | None = None
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Client(Optimizer):
    clip_norm: Positive | None = 1.0
    steps: Steps | None = None
    epochs: Steps | None = None
    batch_size: Positive = 8
    unit: Literal["utterances", "seconds"] = "utterances"
    shuffle: bool = True
    proximal: NonNegative = 0.0
    correction: str | None = None
    weighting: Literal["equal", "examples"] = "equal"
    weight_cap: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weighting == "examples" and self.weight_cap:
            raise ValueError("weighting and client.weight_cap both weigh clients: give only one")
        if self.steps and self.epochs:
            raise ValueError("steps and client.epochs are both set: set one of them to null")


@dataclass(frozen=True)
class Server(Optimizer):
    optimizer: str = "lamb"
    learning_rate: NonNegative = 0.002
    warmup_rounds: RoundsFromZero = 0
    decay: Literal["none", "exponential", "step", "cosine"] = "none"
    decay_start: RoundsFromZero = 0
    decay_period: Rounds | None = None
    decay_factor: Fraction | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decay in ("exponential", "step") and not (self.decay_period and self.decay_factor):
            raise ValueError(
                f"decay={self.decay} needs server.decay_period and server.decay_factor"
            )


@dataclass(frozen=True)
class Clipping(Section):
    kind: str = "none"
    bound: Positive = 0.01
    split: Literal["uniform", "dim", "public"] = "uniform"
    rule: Literal["rescale", "cap"] = "rescale"
    power: NonNegative = 0.5
    budgets: dict[str, float] = field(default_factory=dict)
    quantile: Probability = 0.5
    rate: Positive = 0.2
    count_noise: Positive | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        for pattern, factor in self.budgets.items():
            checks.require_positive(f"budgets of {pattern}", factor)
        if self.budgets and not self.per_layer:
            raise ValueError("budgets need clipping.kind=per_layer or adaptive_per_layer")

    @property
    def per_layer(self) -> bool:
        return self.kind in ("per_layer", "adaptive_per_layer")

    @property
    def adaptive(self) -> bool:
        return self.kind in ("adaptive", "adaptive_per_layer")

    @property
    def measured(self) -> bool:
        return self.per_layer and self.split == "public"


@dataclass(frozen=True)
class Aggregator:
    kind: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.options and self.kind is None:
            raise ValueError("options need an import path in aggregator.kind")


@dataclass(frozen=True)
class Privacy(Section):
    noise_multiplier: NonNegative | None = None
    sigma: NonNegative | None = None
    epsilon: Positive | None = None
    delta: Probability | None = None
    max_delta: Probability = 1e-5
    noise: Literal["independent", "blt", "banded", "skellam"] = "independent"
    bits: int = USUAL_BITS
    separation: Clients | None = None
    accountant: Literal["pld", "rdp"] = "pld"
    secret_seed: bool | None = None
    new_speakers: bool = False
    searched: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bits != USUAL_BITS:
            Correlation(self.noise, bits=self.bits)
        if len(given := [key for key in NOISE_KEYS if getattr(self, key) is not None]) > 1:
            raise ValueError(f"{given[0]} and privacy.{given[1]} both set the noise: give only one")

    @property
    def noisy(self) -> bool:
        return any(getattr(self, key) for key in NOISE_KEYS)

    def delta_for(self, population: int) -> float:
        return self.delta or delta_within(population, self.max_delta)


@dataclass(frozen=True)
class Extrapolate(Section):
    population: int | None = None
    cohort_size: int | None = None
    delta: Probability | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.population is not None and self.cohort_size is not None:
            checks.require_cohort(self.population, self.cohort_size)
        elif (self.population, self.cohort_size) != (None, None):
            raise ValueError("population and extrapolate.cohort_size must be given together")


@dataclass(frozen=True)
class Canaries(Section):
    speakers: Annotated[int, _whole(least=0, most=10_000)] = 0
    repeats: Annotated[int, _whole(most=1000)] = 8


@dataclass(frozen=True)
class Evaluation(Section):
    every: Count = 50


@dataclass(frozen=True)
class Diagnostics(Section):
    every: Count | None = None


@dataclass(frozen=True)
class Checkpoint(Section):
    every: Count = 50
    minutes: Positive | None = 15.0
    keep: Count = 2


@dataclass(frozen=True)
class Speed(Section):
    devices_per_client: Count | None = None
    clients_per_chunk: Count | None = None
    shapes: Count = 11
    features: Literal["auto", "host", "device"] = "auto"
    cache_mb: CountFromZero = 1024
    disk_cache_gb: NonNegative = 50.0


@dataclass(frozen=True)
class Hosts(Section):
    coordinator: str | None = None
    count: int | None = None
    index: int | None = None
    slurm: bool = False
    hung_minutes: Positive = 60.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.coordinator, self.count, self.index) == (None, 1, None):
            return
        given = [value is not None for value in (self.coordinator, self.count, self.index)]
        if any(given) and not all(given) and not self.slurm:
            raise ValueError("coordinator, hosts.count and hosts.index must be given together")
        if self.coordinator is not None and not self.coordinator.rpartition(":")[2].isdecimal():
            raise ValueError(f"coordinator must be ADDRESS:PORT; got {self.coordinator}")
        if self.count is not None and self.index not in range(self.count):
            raise ValueError(f"index must be at least 0 and below hosts.count; got {self.index}")


@dataclass(frozen=True)
class Config(Section):
    data: str | None = None
    out: str | None = None
    rounds: Rounds = 100
    cohort_size: Clients = 32
    max_cohort_share: Positive | None = None
    seed: CountFromZero = 0
    devices: Annotated[int, _whole(most=2**16)] | None = None
    init_from: str | None = None
    teacher: str | None = None
    new_head: bool = False
    shrink_norms: Positive = 1.0
    train: list[str] = field(default_factory=list)
    freeze: list[str] = field(default_factory=list)
    local: list[str] = field(default_factory=list)
    mode: Literal["federated", "central"] = "federated"
    sampling: Literal["auto", "poisson", "fixed", "separated"] = "auto"
    drop_out: Fraction = 0.0
    trackers: list[Literal["tensorboard", "wandb", "mlflow"]] = field(
        default_factory=lambda: ["tensorboard"]
    )
    synthetic: Synthetic = field(default_factory=Synthetic)
    splits: Splits = field(default_factory=Splits)
    partition: Partition = field(default_factory=Partition)
    tokenizer: Tokens = field(default_factory=Tokens)
    limits: Limits = field(default_factory=Limits)
    model: Model = field(default_factory=Model)
    pretrained: Pretrained = field(default_factory=Pretrained)
    lora: Lora = field(default_factory=Lora)
    augment: SpecAugment = field(default_factory=SpecAugment)
    client: Client = field(default_factory=Client)
    server: Server = field(default_factory=Server)
    clipping: Clipping = field(default_factory=Clipping)
    aggregator: Aggregator = field(default_factory=Aggregator)
    privacy: Privacy = field(default_factory=Privacy)
    extrapolate: Extrapolate = field(default_factory=Extrapolate)
    canaries: Canaries = field(default_factory=Canaries)
    evaluation: Evaluation = field(default_factory=Evaluation)
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    hosts: Hosts = field(default_factory=Hosts)
    speed: Speed = field(default_factory=Speed)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.privacy.noisy:
            checks.require_count("rounds with noise", self.rounds, most=MOST_ROUNDS)
        for path in self.paths.values():
            local_path(path)  # It refuses a URL.
        if self.is_self_taught and not self.init_from:
            raise ValueError("teacher=start needs a starting model: set init_from")
        if self.max_cohort_share and (self.max_cohort_share > 1 or self.mode == "central"):
            raise ValueError("max_cohort_share is a share of a federated run's speakers, up to 1")
        if self.mode == "central" and (self.privacy.noisy or self.clipping.kind != "none"):
            raise ValueError("mode=central has no clients to protect: turn noise and clipping off")
        is_separated = self.privacy.separation or self.sampling == "separated"
        needs_clients = self.drop_out or self.aggregator.kind or self.local or is_separated
        if self.mode == "central" and (needs_clients or self.client.correction):
            raise ValueError(
                "mode=central has no clients, so it takes no drop_out, aggregator, separation, "
                "local or client.correction"
            )
        if self.privacy.noisy and self.client.correction:
            raise ValueError(
                "client.correction sends the server a second sum, which the noise does not cover. "
                "Train without noise. With noise, client.proximal, local and top-k work"
            )
        if self.privacy.noise != "independent" and self.extrapolate.population:
            raise ValueError(
                f"extrapolate has no ε for privacy.noise={self.privacy.noise}, which is made for "
                "one deployment alone: set extrapolate.population and cohort_size to null, and ask "
                "`fl-jax privacy` about the larger one"
            )
        if self.privacy.noisy and self.clipping.kind == "none":
            raise ValueError("noise needs clipping: set clipping.kind to global or per_layer")
        if self.privacy.noisy and self.client.weighting == "examples":
            raise ValueError(
                "client.weighting=examples would let one client outweigh the noise, and void ε: "
                "set client.weight_cap instead"
            )
        if self.clipping.measured and not self.partition.public_share:
            raise ValueError("clipping.split=public needs speakers: set partition.public_share")

    @property
    def paths(self) -> dict[str, str]:
        """Those that are set, by their dotted keys."""
        keys = ["data", "out", "init_from", "tokenizer.text", "tokenizer.model"]
        keys += [] if self.is_self_taught else ["teacher"]
        return {key: path for key in keys if (path := self.setting(key))}

    @property
    def is_self_taught(self) -> bool:
        return self.teacher == "start"

    @property
    def other_teacher(self) -> str | None:
        """The teacher, unless that is the starting model."""
        return None if self.is_self_taught else self.teacher

    def setting(self, key: str) -> Any:
        return operator.attrgetter(key)(self)

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """With these values for their dotted keys."""
        changes: dict[str, Any] = {}
        for key, value in settings.items():
            name, _, inner = key.partition(".")
            section = changes.get(name, getattr(self, name))
            changes[name] = replace(section, **{inner: value}) if inner else value
        return replace(self, **changes)

    def for_population(self, speakers: int) -> Self:
        """With the cohort that `max_cohort_share` allows."""
        if self.max_cohort_share is None:
            return self
        most = max(round(self.max_cohort_share * speakers), 1)
        return replace(self, cohort_size=min(self.cohort_size, most))

    @property
    def cohort_sampling(self) -> str:
        privacy = self.privacy
        if self.sampling != "auto":
            return self.sampling
        if privacy.noisy or privacy.separation:
            return usual_sampling(privacy.noise, privacy.separation)
        return "fixed"
