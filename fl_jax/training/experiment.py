"""All that an experiment's settings determine, built and checked before any file is written."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from fl_jax.checks import require_cohort
from fl_jax.config.parts import assembly, feeding
from fl_jax.config.parts.limits import Usable
from fl_jax.config.parts.optimizers import build_direction
from fl_jax.config.settings import Config
from fl_jax.data import partition
from fl_jax.data.canaries import FEWEST_CANARIES, TOO_FEW, CanaryPairs
from fl_jax.data.utterances import Utterances
from fl_jax.data.waves.cohorts import WaveCounts
from fl_jax.errors import UsageError, users_mistake
from fl_jax.evaluation.decoding.decoder import Decoder, OwnWeights
from fl_jax.evaluation.transcripts import Transcripts
from fl_jax.execution.compile_cache import use_compile_cache
from fl_jax.execution.placement import Placement
from fl_jax.execution.wave import AnyWave
from fl_jax.federated.diagnostics import Diagnostics
from fl_jax.federated.guards import Census
from fl_jax.federated.noise_keys import digest_of
from fl_jax.federated.server import ServerState
from fl_jax.privacy.accounting.mechanism import PrivacyParameters
from fl_jax.privacy.accounting.statement import BROWSER
from fl_jax.privacy.clipping import PerLayerClip
from fl_jax.privacy.plan import PrivacyPlan, parameters_of
from fl_jax.privacy.secrecy import derive, known_secret, new_secret
from fl_jax.privacy.seeds import Purpose, run_seed, seed_key
from fl_jax.ragged import Groups
from fl_jax.runs.corpora import Corpus, open_corpus
from fl_jax.runs.files import read_json
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger import accounts
from fl_jax.runs.ledger.ledger import Ledger
from fl_jax.runs.ledger.lineage import LOOKS_SPLIT
from fl_jax.runs.resuming import unusual_settings
from fl_jax.runs.sources.origin import find_origin
from fl_jax.runs.sources.stored_model import SOURCE_KEYS
from fl_jax.runs.stored.canary_file import load_canaries
from fl_jax.runs.stored.secret_file import read_secret
from fl_jax.runs.stored_run import StoredRun
from fl_jax.speech.features.front_end import SAMPLE_RATE
from fl_jax.training.budgets import Layers, budgets_from, diagnose_public
from fl_jax.training.circumstances import circumstances
from fl_jax.training.failures import require_room
from fl_jax.training.prefix_cache import PrefixCache
from fl_jax.trees.parts import trained_part

log = logging.getLogger(__name__)


class Experiment:
    """The parts of an experiment that is ready to take rounds.

    Attributes:
      plan: What the sampler, the round and the ledger's parameters are all made from.
      ledger: As the folder had it, or blank.
      secret: The folder's, or a new one. Only a run with noise and a secret seed uses it.
      stored: The run so far, if it has begun.
      train: What the clients hold: the corpus's training speech, and then the planted canaries'.
      usable: Which of the corpus's training speech is within the limits.
      model: What the rounds train: `whole_model`, less any prefix that is in `cache`.
      cohorts_for: From a number of devices, what `cohorts` would be on them.
    """

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        opener: Callable[[Config], Corpus] = open_corpus,
        placement: Placement | None = None,
    ) -> None:
        self.placement = placement or Placement.on_first(config.devices)
        use_compile_cache()
        self.corpus = opener(config)
        self.config = config = config.for_population(len(self.corpus.train.speakers))
        self.stored = stored = StoredRun(folder.path) if folder.has_begun() else None
        self._of_this_start = new_secret()  # Every process takes part in drawing it.
        self.secret = read_secret(folder) or self._of_this_start
        self.origin = find_origin(config, self.corpus, stored)
        self.whole_model = self.origin.source.for_training(config)
        self.usable = Usable.of(self.corpus.unchosen, self.whole_model, config.limits)
        if not self.usable.kept.any():
            raise UsageError(str(self.usable))
        self.corpus = self.corpus.with_usable(config.partition, self.usable.kept)
        self.canaries = self._canaries(stored)
        self.train = self.corpus.train
        if self.canaries:
            planted = self.canaries.joined.repeat(config.canaries.repeats)
            self.train = self.train.followed_by(self.canaries.utterances(planted))
        clients = _clients(config, self.train)

        self.cache = PrefixCache.if_it_helps(self.whole_model, self.corpus, config, self.placement)
        self.model = self.cache.rest if self.cache else self.whole_model
        self.decoder = Decoder(self.model, self.placement)
        self.budgets = self._measured_budgets(stored)
        self.plan, self.ledger = self._plan_and_ledger(len(clients), stored)
        if self.plan.noise is not None:
            self.model.require_independence_of_padding()
        trained = feeding.model_for_training(config, self.model, self.placement)
        self.algorithm = assembly.build_algorithm(config, trained, self.placement, self.plan)
        self._diagnostics = Diagnostics(
            self.algorithm, rounds=config.rounds, direction=build_direction(config.server)
        )

        seed = self._known_seed()
        if self.ledger.needs_secret and self.plan.secret:
            # The minibatches too: they follow a client's number, which other speakers shift.
            seed = int.from_bytes(derive(self.plan.secret, "minibatches"))
        self.key, self._sampler = (
            seed_key(seed, Purpose.ROUNDS),
            self.plan.sampler(self._known_seed()),
        )
        self.cohorts_for = functools.partial(
            feeding.build_cohorts,
            *(config, self.train, clients, trained, self.algorithm, seed),
            rounds=config.rounds,
        )
        self.cohorts = self.cohorts_for()
        if self.canaries:
            self._require_usable(self.canaries.utterances(self.canaries.everyone))

    def fill_cache(self) -> None:
        if self.cache:
            self.cache.fill({"train": self.corpus.train, **self.corpus.scored})
            if self.canaries:
                self.cache.fill({"canaries": self.canaries.utterances(self.canaries.joined)})

    def first_weights(self) -> PyTree:
        require_room(self.model, self.placement)
        return self.origin.source.first_weights(self.model, self.config)

    def initial_state(self) -> ServerState:
        state = self._state_of(self.first_weights())
        types = (x.dtype for x in jax.tree.leaves(state))
        if any(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) for dtype in types):
            raise UsageError(
                "The server's state holds a typed random key, which a checkpoint cannot. "
                "Keep `jax.random.key_data` of it instead."
            )
        return state

    def state_shapes(self) -> ServerState:
        """A state of zeros that takes no memory."""
        weights = self.model.weight_shapes
        shapes = jax.eval_shape(lambda x: self._state_of(x)._replace(clients=None), weights)
        zeros = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), shapes)
        return zeros._replace(clients=self.algorithm.remembering.empty_store(shapes.params))

    def transcripts(
        self,
        utterances: Utterances,
        state: ServerState,
        adjust: Callable[[PyTree], PyTree] = lambda params: params,
    ) -> Transcripts:
        """`adjust` changes whichever weights a speaker is heard with."""
        own: OwnWeights = {
            speaker: functools.partial(lambda weights: adjust(weights()), weights)
            for speaker, weights in self.own_weights(utterances, state).items()
        }
        heard = self.decoder.of_split(adjust(state.params), utterances, own)
        return Transcripts.of(utterances, heard, self.corpus.normalizer)

    def own_weights(self, utterances: Utterances, state: ServerState) -> OwnWeights:
        """For those of these speakers who have trained local layers."""
        if not (self.config.local and self.ledger.speakers_are_clients and state.clients):
            return {}
        scored = set(utterances.speakers)
        return {
            speaker: functools.partial(self.algorithm.params_of, state, client)
            for client, speaker in enumerate(self.corpus.train.speakers)
            if speaker in scored and client in state.clients
        }

    def clients(self, round_number: int, *, of_all_processes: bool = False) -> np.ndarray:
        """This process's share of a cohort, largest first."""
        share = (1, 0) if of_all_processes else (jax.process_count(), jax.process_index())
        return feeding.own_clients(self._sampler.draw(round_number), self.cohorts.planner, *share)

    def waves(self, round_number: int, counts: WaveCounts, draw: int = 0) -> Iterator[AnyWave]:
        """Each `draw` gives the same clients other minibatches."""
        return self.cohorts.waves(self.clients(round_number), round_number + (draw << 31), counts)

    def census(self, round_number: int) -> Census:
        is_counted = self.algorithm.private_sum.fewest
        reporting = np.int32(len(self._sampler.draw(round_number))) if is_counted else None
        return Census(reporting, self._mean_weight)

    def key_for(self, state: ServerState) -> PRNGKeyArray:
        """Of the round that follows `state`, and so of its noise.

        It follows the weights, so that copies of a run which have once parted share no more noise.
        Where each start has a secret of its own, no copy shares any.
        """
        if not (self.ledger.needs_secret and self._circumstances and self.plan.secret):
            return self.key
        weights = self.placement.local_copy(self.algorithm.trained(state).params)
        words = derive(self.plan.secret, "key", digest_of(weights).tolist())
        bits = jax.numpy.asarray(np.frombuffer(words, np.uint32, 2))
        return jax.random.wrap_key_data(bits, impl="threefry2x32")

    def diagnose(self, state: ServerState) -> dict[str, dict[str, float]]:
        """The diagnostics of the round that follows `state`."""
        cohort, redrawn = (self.waves(int(state.round), WaveCounts(), draw) for draw in (0, 1))
        return self._diagnostics(state, cohort, self.key_for(state), redrawn)

    def diagnose_public(self, public: Utterances) -> Layers:
        """The diagnostics of the first weights on these speakers. It reads no client."""
        if self.cache:
            self.cache.fill({"public speakers": public})
        weights = self.first_weights()
        return diagnose_public(self.config, public, self.model, self.placement, weights)

    def _canaries(self, stored: StoredRun | None) -> CanaryPairs | None:
        """Like the cohorts, they follow `seed` unless the run has noise and a secret."""
        config = self.config
        if not config.canaries.speakers:
            return None
        if stored is not None:
            return load_canaries(stored.folder)
        if config.canaries.speakers < FEWEST_CANARIES:
            log.warning("%s", TOO_FEW)
        is_secret = config.privacy.noisy and config.privacy.secret_seed is not False
        secret = derive(self.secret if is_secret else known_secret(self._known_seed()), "canaries")
        return CanaryPairs.draw(config.canaries.speakers, self.corpus.report["alphabet"], secret)

    def _require_usable(self, planted: Utterances) -> None:
        """An attack would take canaries that the rounds leave out for a model that is private."""
        if not Usable.of(planted, self.model, self.config.limits).kept.all():
            raise UsageError(
                f"This run cannot train on canaries, which have {planted.text_lengths.max()} "
                f"characters in {planted.samples.max() / SAMPLE_RATE:g} s. Raise limits.seconds "
                "and limits.tokens, or set canaries.speakers=0."
            )

    def _plan_and_ledger(
        self, population: int, stored: StoredRun | None
    ) -> tuple[PrivacyPlan, Ledger]:
        """A run that has begun keeps its noise and its separation, however long it then runs."""
        config = self.config
        if stored is None:
            parameters = assembly.design_parameters(config, population)
            # A search for the best matrix may end a little elsewhere on another host.
            parameters = PrivacyParameters.from_json(
                self.placement.gather(dataclasses.asdict(parameters))[0]
            )
            ledger = accounts.blank_ledger(config, parameters, self.origin.lineage)
            z = accounts.noise_multiplier(config.privacy, ledger, config.rounds)
            parameters = dataclasses.replace(parameters, noise_multiplier=z)
        else:
            ledger = stored.ledger
            if self.corpus.proofs:
                ledger = dataclasses.replace(ledger, inherited_void=LOOKS_SPLIT)
            if self.origin.lineage.are_browsers and BROWSER not in ledger.scope:
                ledger = dataclasses.replace(ledger, scope=(*ledger.scope, BROWSER))
            parameters = dataclasses.replace(ledger.parameters, population=population)
        clipping = assembly.build_clipping(config.clipping, self.budgets)
        plan = assembly.build_plan(config, parameters, clipping, self._secret_of_plan(ledger))
        return plan, ledger.with_parameters(parameters_of(plan))

    def _secret_of_plan(self, ledger: Ledger) -> bytes:
        """It follows all that decides the rounds' sums.

        So a round that is taken again gets the same noise only if it has the same sum, and a copy
        of the folder with another setting, or on another machine, shares no noise with this one.
        """
        if not ledger.secret_seed:
            return known_secret(self._known_seed())
        settings = {
            key: value
            for key, value in unusual_settings(self.config).items()
            if key not in (*SOURCE_KEYS, "privacy.delta")
        }
        corpus, digests = self.corpus.report["fingerprint"], self.origin.digests
        if self.canaries:
            digests = digests | {"canaries": self.canaries.digest}
        experiment = (repr(sorted(settings.items())), ledger.delta, corpus, digests)
        place = self._circumstances or self._of_this_start.hex()
        return derive(self.secret, "run", *experiment, place, self.cache is not None)

    @functools.cached_property
    def _circumstances(self) -> list[dict[str, Any]] | None:
        """Those of each process, if all of them can repeat their sums."""
        each = self.placement.gather(circumstances(self.config, self.placement))
        return each if all(each) else None

    @functools.cached_property
    def _mean_weight(self) -> float:
        return self.cohorts.planner.weights.mean()

    def _known_seed(self) -> int:
        return run_seed(self.config.seed, generation=len(self.origin.lineage.earlier))

    def _measured_budgets(self, stored: StoredRun | None) -> dict[str, float] | None:
        """Those of clipping.split=public. It refuses patterns that match nothing, too."""
        config, public = self.config, self.corpus.public
        trained = trained_part(self.model.weight_shapes, [*self.model.frozen, *config.local])
        PerLayerClip(1.0, budgets=config.clipping.budgets).layer_bounds(trained)
        if not (config.clipping.measured and public and self.placement.is_present):
            return None
        if stored is not None:
            return read_json(stored.folder.budgets, "budgets")["budgets"]
        return budgets_from(self.diagnose_public(public), config, self.model)

    def _state_of(self, params: PyTree) -> ServerState:
        state = self.algorithm.init(self.model.for_round(params))
        # The plan's secret follows the first weights already, and a checkpoint has no digest.
        return state._replace(first_weights=None, last_cohort=None)


def _clients(config: Config, train: Utterances) -> Groups:
    """Each client's utterances."""
    if config.mode == "central":
        return partition.pooled(train, config.cohort_size)
    with users_mistake():
        require_cohort(len(train.speakers), config.cohort_size)
    if config.partition.kind == "iid":
        return partition.iid(train, config.partition.seed)
    return partition.by_speaker(train)
