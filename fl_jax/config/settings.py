"""The settings of an experiment. docs/configuration.md describes each key."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from fl_jax.checks import (
    require_cohort,
    require_count,
    require_delta,
    require_fraction,
    require_positive,
)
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

# Limits that docs/configuration.md states. A round's number has 32 bits.
_MOST_ROUNDS = 2**31 - 1
_MOST_CLIENTS = 10**7
_MOST_STEPS = 100_000
_MOST_OFFSETS = 32
_MOST_CANARIES, _MOST_REPEATS = 10_000, 1000
_MOST_DEVICES = 2**16
_MOST_PIECES = _MOST_SYNTHETIC_SPEAKERS = 10**6


def _require(check: Any, section: object, *names: str, **options: Any) -> None:
    """Applies a check to those of a section's keys that are set."""
    for name in names:
        if (value := getattr(section, name)) is not None:
            check(name, value, **options)


@dataclass(frozen=True)
class Synthetic:
    speakers: int = 10_000
    seed: int = 0

    def __post_init__(self) -> None:
        require_count("speakers", self.speakers, most=_MOST_SYNTHETIC_SPEAKERS)
        require_count("seed", self.seed, least=0)


@dataclass(frozen=True)
class Splits:
    train: list[str] = field(default_factory=lambda: ["train"])
    dev: str | None = "dev"
    test: str = "test"

    def __post_init__(self) -> None:
        if not self.train:
            raise ValueError("train must name at least one split")


@dataclass(frozen=True)
class Partition:
    kind: Literal["speaker", "iid"] = "speaker"
    public_share: float = 0.0
    held_out_share: float = 0.1
    shares: Literal["auto", "by_name", "by_count"] = "auto"
    most_utterances: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        _require(require_fraction, self, "public_share", "held_out_share")
        _require(require_count, self, "most_utterances")
        require_count("seed", self.seed, least=0)


@dataclass(frozen=True)
class Tokens:
    kind: Literal["auto", "characters", "sentencepiece"] = "auto"
    pieces: int = 256
    text: str | None = None
    model: str | None = None

    def __post_init__(self) -> None:
        require_count("pieces", self.pieces, most=_MOST_PIECES)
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
class Pretrained:
    blocks: int | None = None
    dropout: float = 0.0
    language: str | None = None
    temperature: float = 1.0
    blank_bonus: float = 0.0
    blank_offsets: list[float] = field(default_factory=list, hash=False)

    def __post_init__(self) -> None:
        require_positive("temperature", self.temperature)
        require_positive("blank_bonus", self.blank_bonus, or_zero=True)
        if len(self.blank_offsets) > _MOST_OFFSETS or not all(
            map(math.isfinite, self.blank_offsets)
        ):
            raise ValueError(f"blank_offsets takes up to {_MOST_OFFSETS} finite numbers")
        _require(require_count, self, "blocks")
        require_fraction("dropout", self.dropout)


@dataclass(frozen=True)
class Limits:
    seconds: float = 30.0
    tokens: int = 400

    def __post_init__(self) -> None:
        _require(require_positive, self, "seconds", "tokens")


@dataclass(frozen=True)
class Optimizer:
    optimizer: str = "sgd"
    learning_rate: float = 0.2
    clip_norm: float | None = None
    momentum: float | None = None
    beta1: float | None = None
    beta2: float | None = None
    epsilon: float | None = None
    weight_decay: float | None = None
    trust_coefficient: float | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _require(require_positive, self, "clip_norm", "epsilon", "trust_coefficient")
        _require(require_positive, self, "learning_rate", "weight_decay", or_zero=True)
        _require(require_fraction, self, "momentum", "beta1", "beta2")


@dataclass(frozen=True)
class Client(Optimizer):
    clip_norm: float | None = 1.0
    steps: int | None = None
    epochs: int | None = None
    batch_size: float = 8
    unit: Literal["utterances", "seconds"] = "utterances"
    shuffle: bool = True
    proximal: float = 0.0
    correction: str | None = None
    weighting: Literal["equal", "examples"] = "equal"
    weight_cap: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(require_count, self, "steps", "epochs", most=_MOST_STEPS)
        _require(require_positive, self, "batch_size", "weight_cap")
        require_positive("proximal", self.proximal, or_zero=True)
        if self.weighting == "examples" and self.weight_cap:
            raise ValueError("weighting and client.weight_cap both weigh clients: give only one")
        if self.steps and self.epochs:
            raise ValueError("steps and client.epochs are both set: set one of them to null")


@dataclass(frozen=True)
class Server(Optimizer):
    optimizer: str = "lamb"
    learning_rate: float = 0.002
    warmup_rounds: int = 0
    decay: Literal["none", "exponential", "step", "cosine"] = "none"
    decay_start: int = 0
    decay_period: int | None = None
    decay_factor: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(require_count, self, "warmup_rounds", "decay_start", least=0, most=_MOST_ROUNDS)
        _require(require_count, self, "decay_period", most=_MOST_ROUNDS)
        _require(require_fraction, self, "decay_factor")
        if self.decay in ("exponential", "step") and not (self.decay_period and self.decay_factor):
            raise ValueError(
                f"decay={self.decay} needs server.decay_period and server.decay_factor"
            )


@dataclass(frozen=True)
class Clipping:
    kind: str = "none"
    bound: float = 0.01
    split: Literal["uniform", "dim", "public"] = "uniform"
    rule: Literal["rescale", "cap"] = "rescale"
    power: float = 0.5
    budgets: dict[str, float] = field(default_factory=dict)
    quantile: float = 0.5
    rate: float = 0.2
    count_noise: float | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _require(require_positive, self, "bound", "rate", "count_noise")
        require_delta("quantile", self.quantile)
        require_positive("power", self.power, or_zero=True)
        for pattern, factor in self.budgets.items():
            require_positive(f"budgets of {pattern}", factor)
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
class Privacy:
    noise_multiplier: float | None = None
    sigma: float | None = None
    epsilon: float | None = None
    delta: float | None = None
    max_delta: float = 1e-5
    noise: Literal["independent", "blt", "banded", "skellam"] = "independent"
    bits: int = USUAL_BITS
    separation: int | None = None
    accountant: Literal["pld", "rdp"] = "pld"
    secret_seed: bool | None = None
    new_speakers: bool = False
    searched: bool = False

    def __post_init__(self) -> None:
        _require(require_positive, self, "noise_multiplier", "sigma", or_zero=True)
        _require(require_positive, self, "epsilon")
        _require(require_count, self, "separation", most=_MOST_CLIENTS)
        _require(require_delta, self, "delta", "max_delta")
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
class Extrapolate:
    population: int | None = None
    cohort_size: int | None = None
    delta: float | None = None

    def __post_init__(self) -> None:
        _require(require_delta, self, "delta")
        if self.population is not None and self.cohort_size is not None:
            require_cohort(self.population, self.cohort_size)
        elif (self.population, self.cohort_size) != (None, None):
            raise ValueError("population and extrapolate.cohort_size must be given together")


@dataclass(frozen=True)
class Canaries:
    speakers: int = 0
    repeats: int = 8

    def __post_init__(self) -> None:
        require_count("speakers", self.speakers, least=0, most=_MOST_CANARIES)
        require_count("repeats", self.repeats, most=_MOST_REPEATS)


@dataclass(frozen=True)
class Evaluation:
    every: int = 50

    def __post_init__(self) -> None:
        require_count("every", self.every)


@dataclass(frozen=True)
class Diagnostics:
    every: int | None = None

    def __post_init__(self) -> None:
        _require(require_count, self, "every")


@dataclass(frozen=True)
class Checkpoint:
    every: int = 50
    keep: int = 2

    def __post_init__(self) -> None:
        _require(require_count, self, "every", "keep")


@dataclass(frozen=True)
class Speed:
    clients_per_chunk: int | None = None
    shapes: int = 11
    features: Literal["auto", "host", "device"] = "auto"
    cache_mb: int = 1024
    disk_cache_gb: float = 50.0

    def __post_init__(self) -> None:
        _require(require_count, self, "clients_per_chunk", "shapes")
        require_count("cache_mb", self.cache_mb, least=0)
        require_positive("disk_cache_gb", self.disk_cache_gb, or_zero=True)


@dataclass(frozen=True)
class Hosts:
    coordinator: str | None = None
    count: int | None = None
    index: int | None = None
    slurm: bool = False

    def __post_init__(self) -> None:
        given = [value is not None for value in (self.coordinator, self.count, self.index)]
        if any(given) and not all(given) and not self.slurm:
            raise ValueError("coordinator, hosts.count and hosts.index must be given together")
        if self.coordinator is not None and not self.coordinator.rpartition(":")[2].isdecimal():
            raise ValueError(f"coordinator must be ADDRESS:PORT; got {self.coordinator}")
        if self.count is not None and self.index not in range(self.count):
            raise ValueError(f"index must be at least 0 and below hosts.count; got {self.index}")


@dataclass(frozen=True)
class Config:
    data: str | None = None
    out: str | None = None
    rounds: int = 100
    cohort_size: int = 32
    max_cohort_share: float | None = None
    seed: int = 0
    devices: int | None = None
    init_from: str | None = None
    new_head: bool = False
    shrink_norms: float = 1.0
    train: list[str] = field(default_factory=list)
    freeze: list[str] = field(default_factory=list)
    local: list[str] = field(default_factory=list)
    mode: Literal["federated", "central"] = "federated"
    sampling: Literal["auto", "poisson", "fixed", "separated"] = "auto"
    drop_out: float = 0.0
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
        require_count("rounds", self.rounds, most=_MOST_ROUNDS)
        if self.privacy.noisy:
            require_count("rounds with noise", self.rounds, most=MOST_ROUNDS)
        paths = (self.data, self.out, self.init_from, self.tokenizer.text, self.tokenizer.model)
        for path in filter(None, paths):
            local_path(path)  # It refuses a URL.
        require_count("cohort_size", self.cohort_size, most=_MOST_CLIENTS)
        _require(require_positive, self, "max_cohort_share", "shrink_norms")
        if self.max_cohort_share and (self.max_cohort_share > 1 or self.mode == "central"):
            raise ValueError("max_cohort_share is a share of a federated run's speakers, up to 1")
        _require(require_count, self, "devices", most=_MOST_DEVICES)
        require_count("seed", self.seed, least=0)
        if self.mode == "central" and (self.privacy.noisy or self.clipping.kind != "none"):
            raise ValueError("mode=central has no clients to protect: turn noise and clipping off")
        require_fraction("drop_out", self.drop_out)
        is_separated = self.privacy.separation or self.sampling == "separated"
        if self.mode == "central" and (self.drop_out or self.aggregator.kind or is_separated):
            raise ValueError(
                "mode=central has no clients, so it takes no drop_out, aggregator or separation"
            )
        if self.mode == "central" and (self.local or self.client.correction):
            raise ValueError(
                "mode=central has no clients, so it takes no local or client.correction"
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
