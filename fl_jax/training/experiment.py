"""All that an experiment's settings determine, built and checked before any file is written."""

import collections
import dataclasses
import functools
import logging
import re
from collections.abc import Callable
from typing import Self

import jax
from jaxtyping import PyTree

from fl_jax.checks import require_cohort
from fl_jax.config.parts import assembly, feeding
from fl_jax.config.parts.limits import Usable
from fl_jax.config.settings import Config
from fl_jax.data import partition
from fl_jax.data.canaries import FEWEST_CANARIES, TOO_FEW, CanaryPairs
from fl_jax.data.utterances import Utterances
from fl_jax.data.waves.cohorts import SpeechCohorts
from fl_jax.errors import UsageError, users_mistake
from fl_jax.evaluation.decoding.decoder import Decoder
from fl_jax.evaluation.teacher import Labeller, Teacher, stand_in, taught
from fl_jax.execution.compile_cache import use_compile_cache
from fl_jax.execution.placement import Placement
from fl_jax.federated.round import FederatedAveraging
from fl_jax.models.speech_model import SpeechModel
from fl_jax.privacy.accounting.caveats import Reason, Scope
from fl_jax.privacy.accounting.mechanism import PrivacyParameters
from fl_jax.privacy.plan import PrivacyPlan, parameters_of
from fl_jax.progress import working_on
from fl_jax.ragged import Groups
from fl_jax.runs.corpora import Corpus, open_corpus
from fl_jax.runs.files import from_json
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger.ledger import Ledger
from fl_jax.runs.sources.origin import Origin, find_origin
from fl_jax.runs.start_files import load_canaries
from fl_jax.runs.stored_run import StoredRun
from fl_jax.speech.features.front_end import SAMPLE_RATE
from fl_jax.speech.vocabularies import CtcVocabulary
from fl_jax.training.budgets import PublicRound
from fl_jax.training.failures import require_room
from fl_jax.training.keys import RunKeys, RunSecrets
from fl_jax.training.prefix_cache import PrefixCache
from fl_jax.training.rounds import CohortFeed
from fl_jax.training.states import ServerStates

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingSpeech:
    """What the clients hold.

    Attributes:
      usable: Which of the corpus's training speech is within the limits.
      train: The corpus's training speech, and then the planted canaries'.
      clients: Each one's utterances of `train`.
    """

    corpus: Corpus
    usable: Usable
    canaries: CanaryPairs | None
    train: Utterances
    clients: Groups


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Experiment:
    """The parts of an experiment that is ready to take rounds.

    Attributes:
      stored: The run so far, if it has begun.
      model: What the rounds train: `whole_model`, less any prefix that is in `cache`.
      budgets: Those of clipping.split=public.
      plan: What the sampler, the round and the ledger's parameters are all made from.
      ledger: As the folder had it, or blank.
    """

    config: Config
    folder: RunFolder
    placement: Placement
    stored: StoredRun | None
    origin: Origin
    speech: TrainingSpeech
    whole_model: SpeechModel
    cache: PrefixCache | None
    model: SpeechModel
    public_round: PublicRound
    budgets: dict[str, float] | None
    plan: PrivacyPlan
    ledger: Ledger
    keys: RunKeys
    algorithm: FederatedAveraging
    states: ServerStates
    feed: CohortFeed

    @classmethod
    @working_on("setting up")
    def of(
        cls,
        config: Config,
        folder: RunFolder,
        opener: Callable[[Config], Corpus] = open_corpus,
        placement: Placement | None = None,
        *,
        is_trial: bool = False,
    ) -> Self:
        """A trial will take no round, so no teacher labels its clients."""
        devices = placement or Placement.on_first(config.devices)
        use_compile_cache()
        corpus = opener(config)
        config = config.for_population(len(corpus.train.speakers))
        placement = feeding.placed_for(config, devices)
        stored = StoredRun(folder.path) if folder.has_begun() else None
        origin = find_origin(config, corpus, stored)
        secrets = RunSecrets(config, placement, origin, folder)

        whole_model = origin.source.for_training(config)
        if config.teacher:
            teacher: Labeller = stand_in(corpus.report)
            if placement.is_present:
                teacher = Teacher(config, corpus.report, origin.digests, placement, origin.stored)
            of_clients = stand_in(corpus.report) if is_trial else teacher
            corpus = taught(corpus, config, whole_model, of_clients, of_public=teacher)
        speech = _speech(config, corpus, whole_model, stored, secrets)
        cache = PrefixCache.if_it_helps(whole_model, speech.corpus, config, placement)
        model = cache.rest if cache else whole_model

        def first_weights() -> PyTree:
            require_room(model, placement)
            if not placement.is_sharded:
                return origin.source.first_weights(model, config)
            # On the host, since one device may not hold them.
            with jax.default_device(jax.local_devices(backend="cpu")[0]):
                return jax.device_get(origin.source.first_weights(model, config))

        public = PublicRound(config, speech.corpus.public, model, first_weights, cache, placement)
        budgets = public.budgets(stored)
        plan, ledger = _plan_and_ledger(config, speech, stored, budgets, secrets, cache is not None)
        if plan.noise is not None:
            model.require_independence_of_padding()
        keys = secrets.keys(plan, ledger)

        trained = feeding.model_for_training(config, model, placement)
        algorithm = assembly.build_algorithm(config, trained, placement, plan)
        states = ServerStates(algorithm, model, origin.source.is_pretrained, first_weights)
        draws = (keys.sampler, keys.minibatch_seed, config.rounds)
        feed = CohortFeed(config, speech.train, speech.clients, trained, algorithm, *draws)
        return cls(
            *(config, folder, placement, stored, origin, speech, whole_model, cache, model),
            *(public, budgets, plan, ledger, keys, algorithm, states, feed),
        )

    @property
    def corpus(self) -> Corpus:
        return self.speech.corpus

    @property
    def cohorts(self) -> SpeechCohorts:
        return self.feed.cohorts

    @functools.cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.model, self.placement)

    @functools.cached_property
    def unwritable_characters(self) -> dict[str, int]:
        """How often training meets each scored character that a public model cannot write."""
        train, vocabulary = self.corpus.train, self.model.tokenizer
        if not isinstance(vocabulary, CtcVocabulary):
            return {}
        report, found = self.corpus.report, collections.Counter[str]()
        digits = "".join(filter(str.isdigit, report.get("dropped_characters", ())))
        if lacks_digits := vocabulary.unwritable(digits):
            found.update(re.findall(f"[{lacks_digits}]", "".join(train.transcripts())))
        if vocabulary.unwritable(f"{report['alphabet']}-'"):
            words = collections.Counter(x for i in range(len(train)) for x in train.text(i).split())
            for word, count in words.items():
                found.update(vocabulary.unwritable(word) * count)
        return dict(found.most_common())

    def fill_cache(self) -> None:
        if self.cache:
            self.cache.fill({"train": self.corpus.train, **self.corpus.scored})
            if canaries := self.speech.canaries:
                self.cache.fill({"canaries": canaries.utterances(canaries.joined)})


def _speech(
    config: Config,
    corpus: Corpus,
    model: SpeechModel,
    stored: StoredRun | None,
    secrets: RunSecrets,
) -> TrainingSpeech:
    usable = Usable.of(corpus.unchosen, model, config.limits)
    if not usable.kept.any():
        raise UsageError(str(usable))
    corpus = corpus.with_usable(config.partition, usable.kept)
    train, canaries = corpus.train, None
    if (count := config.canaries.speakers) and stored:
        canaries = load_canaries(stored.folder)
    elif count:
        if count < FEWEST_CANARIES:
            log.warning("%s", TOO_FEW)
        rate, secret = model.front_end.frames_per_second, secrets.secret_of_canaries()
        alphabet, positions = corpus.report["alphabet"], rate / model.front_end.stride
        canaries = CanaryPairs.draw(count, alphabet, secret, positions)
    if canaries:
        # An attack would take canaries that the rounds leave out for a model that is private.
        each = canaries.utterances(canaries.everyone)
        if not Usable.of(each, model, config.limits).kept.all():
            raise UsageError(
                f"This run cannot train on canaries, which have {each.text_lengths.max()} "
                f"characters in {each.samples.max() / SAMPLE_RATE:g} s. Raise limits.seconds "
                "and limits.tokens, or set canaries.speakers=0."
            )
        planted = canaries.joined.repeat(config.canaries.repeats)
        train = train.followed_by(canaries.utterances(planted))
    return TrainingSpeech(corpus, usable, canaries, train, _clients(config, train))


def _clients(config: Config, train: Utterances) -> Groups:
    """Each client's utterances."""
    if config.mode == "central":
        return partition.pooled(train, config.cohort_size)
    with users_mistake():
        require_cohort(len(train.speakers), config.cohort_size)
    if config.partition.kind == "iid":
        return partition.iid(train, config.partition.seed)
    return partition.by_speaker(train)


def _plan_and_ledger(
    config: Config,
    speech: TrainingSpeech,
    stored: StoredRun | None,
    budgets: dict[str, float] | None,
    secrets: RunSecrets,
    has_prefix_cache: bool,
) -> tuple[PrivacyPlan, Ledger]:
    """A run that has begun keeps its noise and its separation, however long it then runs."""
    population, lineage = len(speech.clients), secrets.origin.lineage
    if stored is None:
        parameters = assembly.design_parameters(config, population)
        # A search for the best matrix may end a little elsewhere on another host.
        first, *_ = secrets.placement.gather(dataclasses.asdict(parameters))
        parameters = from_json(PrivacyParameters, first)
        ledger = Ledger.blank(config, parameters, lineage)
        z = ledger.noise_for(config.privacy, config.rounds)
        parameters = dataclasses.replace(parameters, noise_multiplier=z)
    else:
        ledger = stored.ledger
        if speech.corpus.proofs:
            ledger = dataclasses.replace(ledger, inherited_void=Reason.LOOKS_SPLIT)
        if lineage.are_browsers and Scope.BROWSER not in ledger.scope:
            ledger = dataclasses.replace(ledger, scope=(*ledger.scope, Scope.BROWSER))
        parameters = dataclasses.replace(ledger.parameters, population=population)
    clipping = assembly.build_clipping(config.clipping, budgets)
    secret = secrets.secret_of_plan(ledger, speech.corpus, speech.canaries, has_prefix_cache)
    plan = assembly.build_plan(config, parameters, clipping, secret)
    return plan, ledger.with_parameters(parameters_of(plan))
