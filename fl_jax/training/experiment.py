"""All that an experiment's settings determine, built and checked before any file is written."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from fl_jax.data import partition
from fl_jax.data.cohorts import Usage
from fl_jax.data.utterances import Utterances
from fl_jax.data_prep.corpus import read_report
from fl_jax.errors import users_mistake
from fl_jax.federated.cohort import Cohort
from fl_jax.federated.round import ServerState
from fl_jax.federated.sampling import CohortSampler
from fl_jax.federated.seeds import Purpose, seed_key
from fl_jax.privacy.accounting import ADJACENCY, Guarantee
from fl_jax.privacy.noise import GaussianNoise
from fl_jax.speech.tokenizer import Characters
from fl_jax.training import assembly
from fl_jax.training.config import Config
from fl_jax.training.corpora import corpus_folder
from fl_jax.training.decoding import Decoder


class Experiment:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.mesh = assembly.build_mesh(config.devices)
        folder, splits = corpus_folder(config), config.splits
        self.corpus = read_report(folder)
        cache_bytes = config.speed.cache_mb * 2**20
        self.train = Utterances.open(folder, splits.train, cache_bytes)
        self.dev = Utterances.open(folder, [splits.dev], cache_bytes // 8) if splits.dev else None
        self.test = Utterances.open(folder, [splits.test])
        self.clients = partition.by_speaker(self.train)
        with users_mistake():
            self.sampler = CohortSampler(
                len(self.clients),
                config.cohort_size,
                sampling=config.cohort_sampling,
                seed=config.seed,
            )
        self.tokenizer = Characters(self.corpus["alphabet"])
        self.task = assembly.build_task(config, self.tokenizer.size)
        multiplier = config.privacy.noise_multiplier
        self.noise = GaussianNoise(multiplier) if multiplier else None
        self.algorithm = assembly.build_algorithm(config, self.task, self.mesh, self.noise)
        self.decoder = Decoder(self.task, self.tokenizer, self.mesh)
        self.cohorts = assembly.build_cohorts(
            config, self.train, self.clients, self.tokenizer, self.mesh
        )

    def initial_state(self) -> ServerState:
        params = self.task.init(seed_key(self.config.seed, Purpose.INITIAL_WEIGHTS))
        return self.algorithm.init(assembly.working_form(self.config, self.task, params))

    def waves(self, round_number: int, usage: Usage) -> Iterator[Cohort]:
        return self.cohorts.waves(self.sampler.draw(round_number), round_number, usage)

    def privacy(self, rounds: int) -> dict[str, Any]:
        settings, sampling = self.config.privacy, self.sampler.sampling
        if self.noise is None:
            known = {"sampling": sampling, "adjacency": ADJACENCY[sampling], "reason": "no noise"}
            return dict.fromkeys(field.name for field in dataclasses.fields(Guarantee)) | known
        found = self.sampler.guarantee(
            self.noise, rounds=rounds, delta=settings.delta, accountant=settings.accountant
        )
        return dataclasses.asdict(found)
