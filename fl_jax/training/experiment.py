"""All that an experiment's settings determine, built and checked before any file is written."""

import secrets
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxtyping import PyTree

from fl_jax.checks import require_cohort
from fl_jax.config.settings import Config
from fl_jax.data import partition
from fl_jax.data.cohorts import Usage
from fl_jax.errors import UsageError, users_mistake
from fl_jax.federated import processes as hosts
from fl_jax.federated.cohort import Cohort
from fl_jax.federated.diagnostics import Diagnostics
from fl_jax.federated.round import ServerState
from fl_jax.privacy.clipping import PerLayerClip
from fl_jax.privacy.sampling import CohortSampler
from fl_jax.privacy.seeds import Purpose, seed_key
from fl_jax.runs.checkpoints import saved_rounds
from fl_jax.runs.folder import RunFolder, read_json
from fl_jax.runs.ledger import Ledger, Use
from fl_jax.speech.tokenizer import Subwords
from fl_jax.training import assembly
from fl_jax.training import starting_model as seed_model
from fl_jax.training.budgets import measure_budgets
from fl_jax.training.compile_cache import use_compile_cache
from fl_jax.training.corpora import Corpus, open_corpus
from fl_jax.training.decoding import Decoder
from fl_jax.training.optimizers import build_direction
from fl_jax.training.tokenizers import load_tokenizer, new_tokenizer
from fl_jax.training.trained import TrainedModel
from fl_jax.trees.parts import trained_part


class Experiment:
    """An experiment that is ready to take rounds.

    Args:
      config: The settings.
      folder: The run's folder. Once that has a checkpoint, the tokenizer and the ledger come from
        there, so neither a seed model nor public text is needed again.
    """

    def __init__(
        self, config: Config, folder: RunFolder, opener: Callable[[Config], Corpus] = open_corpus
    ) -> None:
        self.config = config
        use_compile_cache()
        self.mesh = assembly.build_mesh(config.devices)
        self.corpus = opener(config)
        train, central = self.corpus.train, config.mode == "central"
        if central:
            clients = partition.pooled(train, config.cohort_size)
        elif config.partition.kind == "iid":
            clients = partition.iid(train, config.partition.seed)
        else:
            clients = partition.by_speaker(train)
        self._client_sizes = np.array([train.samples[own].sum() for own in clients])
        with users_mistake():
            require_cohort(len(clients), config.cohort_size)

        self.seed_model: TrainedModel | None = None
        if not saved_rounds(folder.checkpoints):
            earlier = self._begin()
        else:
            folder.read_record()  # Refuses checkpoints that have lost their record.
            self.tokenizer = load_tokenizer(folder)
        if folder.has_begun():
            self.ledger = Ledger.load(folder, config)
            if self.seed_model and earlier != self.ledger.earlier:
                raise UsageError(f"{config.init_from} has changed since this run began from it.")
        else:
            self.ledger = Ledger(config, train.speakers, earlier)
        self.task = assembly.build_task(config, self.tokenizer.size)
        noise, self.budgets = self.ledger.noise_multiplier, self._measured_budgets(folder)
        self.algorithm = assembly.build_algorithm(config, self.task, self.mesh, noise, self.budgets)
        self._diagnostics = Diagnostics(
            self.algorithm, rounds=config.rounds, direction=build_direction(config.server)
        )
        self.decoder = Decoder(self.task, self.tokenizer, self.mesh)

        # A run and its seed model often share a `seed`. They must not share cohorts and noise.
        seed = config.seed + (len(self.ledger.earlier) << 128)
        if config.privacy.secret_seed:
            # The minibatches too: they follow a client's number, which other speakers shift.
            seed = hosts.gather(secrets.randbits(128))[0]
        self.key = seed_key(seed, Purpose.ROUNDS)
        sampling = "fixed" if central else config.cohort_sampling
        self._sampler = CohortSampler(
            len(clients), config.cohort_size, sampling=sampling, seed=seed
        )
        self.cohorts = assembly.build_cohorts(
            config, train, clients, self.tokenizer, self.mesh, seed
        )

    def initial_state(self) -> ServerState:
        return self._state_of(self._initial_weights())

    def state_shapes(self) -> ServerState:
        """A state of zeros that takes no memory."""
        shapes = jax.eval_shape(self._state_of, self.task.weight_shapes)
        return jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), shapes)

    def waves(self, round_number: int, usage: Usage, draw: int = 0) -> Iterator[Cohort]:
        """This process's share of a cohort. In order of size, the shares are about equal work.

        Each `draw` gives the same clients other minibatches.
        """
        cohort = self._sampler.draw(round_number)
        by_size = cohort[np.argsort(self._client_sizes[cohort], kind="stable")]
        return self.cohorts.waves(hosts.own_share(by_size), round_number + (draw << 31), usage)

    def diagnose(self, state: ServerState) -> dict[str, dict[str, float]]:
        """The diagnostics of the round that follows `state`."""
        cohort, redrawn = (self.waves(int(state.round), Usage(), draw) for draw in (0, 1))
        return self._diagnostics(state, cohort, self.key, redrawn)

    def _initial_weights(self) -> PyTree:
        params = self.task.init(seed_key(self.config.seed, Purpose.INITIAL_WEIGHTS))
        if self.seed_model:
            return seed_model.seeded_weights(self.seed_model, params, self.config.new_head)
        return params

    def _measured_budgets(self, folder: RunFolder) -> dict[str, float] | None:
        """Those of clipping.split=public. It refuses patterns that match nothing, too."""
        config, public = self.config, self.corpus.public
        trained = trained_part(self.task.weight_shapes, config.freeze)
        PerLayerClip(1.0, budgets=config.clipping.budgets).layer_bounds(trained)
        if not (config.clipping.measured and public):
            return None
        if folder.has_begun():
            return read_json(folder.budgets)["budgets"]
        weights = self._initial_weights()
        return measure_budgets(config, public, self.task, self.tokenizer, self.mesh, weights)

    def _state_of(self, params: PyTree) -> ServerState:
        return self.algorithm.init(assembly.working_form(self.config, self.task, params))

    def _begin(self) -> list[Use]:
        """Opens the seed model and makes the tokenizer. Returns whom those and the budgets use."""
        config, corpus, earlier = self.config, self.corpus, []
        if config.init_from:
            seed = self.seed_model = TrainedModel(config.init_from)
            seed_model.check_architecture(seed, config)
            earlier = Ledger.load(seed.folder, seed.config).uses(seed.round)
        uses_public = config.clipping.measured
        if self.seed_model and not config.new_head:
            self.tokenizer = seed_model.inherited_tokenizer(seed, config, corpus.report["alphabet"])
        else:
            self.tokenizer = new_tokenizer(config.tokenizer, corpus)
            uses_public |= isinstance(self.tokenizer, Subwords)
        if uses_public and corpus.public:
            earlier.append(Use(str(config.out), corpus.public.speakers, mechanism=None))
        return earlier
