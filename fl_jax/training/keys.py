"""Where a run's noise, cohorts, minibatches and canaries come from. ε rests on this file.

Two different sums must never get the same noise. So the plan's secret follows all that decides the
sums, and each round's key follows the weights too.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from fl_jax.config.settings import Config
from fl_jax.data.canaries import CanaryPairs
from fl_jax.execution.placement import Placement
from fl_jax.federated.noise_keys import digest_of
from fl_jax.federated.round import FederatedAveraging
from fl_jax.federated.server import ServerState
from fl_jax.privacy.plan import PrivacyPlan
from fl_jax.privacy.sampling import CohortSampler
from fl_jax.privacy.secrecy import derive, known_secret, new_secret
from fl_jax.privacy.seeds import Purpose, run_seed, seed_key
from fl_jax.runs.corpora import Corpus
from fl_jax.runs.folder import RunFolder
from fl_jax.runs.ledger.ledger import Ledger
from fl_jax.runs.resuming import unusual_settings
from fl_jax.runs.sources.origin import Origin
from fl_jax.runs.sources.stored_model import SOURCE_KEYS
from fl_jax.runs.start_files import read_secret
from fl_jax.training.circumstances import circumstances

# Of the record in `secret_of_plan`. Raise it when an entry comes to mean something else.
_RECORD_VERSION = 1


class RunSecrets:
    """What a start draws on, before there is a plan.

    Attributes:
      secret: The folder's, or else `of_this_start`. Only a run with a secret seed uses it.
      known_seed: Takes its place in any other run.
    """

    def __init__(
        self, config: Config, placement: Placement, origin: Origin, folder: RunFolder
    ) -> None:
        self.config, self.placement, self.origin = config, placement, origin
        self.of_this_start = new_secret()  # Every process takes part, even if the folder has one.
        self.secret = read_secret(folder) or self.of_this_start
        self.known_seed = run_seed(config.seed, generation=len(origin.lineage.earlier))

    def secret_of_canaries(self) -> bytes:
        """Like the cohorts, they follow `seed` unless the run has noise and a secret."""
        privacy = self.config.privacy
        is_secret = privacy.noisy and privacy.secret_seed is not False
        return derive(self.secret if is_secret else known_secret(self.known_seed), "canaries")

    def secret_of_plan(
        self, ledger: Ledger, corpus: Corpus, canaries: CanaryPairs | None, has_prefix_cache: bool
    ) -> bytes:
        """It follows all that decides the rounds' sums.

        So a round that is taken again gets the same noise only if it has the same sum, and a copy
        of the folder with another setting, or on another machine, shares no noise with this one.
        """
        if not ledger.secret_seed:
            return known_secret(self.known_seed)
        record = {
            "version": _RECORD_VERSION,
            # Plain values, as literals: JSON cannot hold every option of a user's own parts.
            "settings": {
                key: repr(value)
                for key, value in unusual_settings(self.config).items()
                if key not in (*SOURCE_KEYS, "privacy.delta")
            },
            "delta": ledger.delta,
            "corpus": corpus.report["fingerprint"],
            "sources": self.origin.digests,
            "canaries": canaries.digest if canaries else None,
            "circumstances": self._circumstances or self.of_this_start.hex(),
            "prefix_cache": has_prefix_cache,
        }
        if self.config.teacher:  # Another machine may round its way to other labels.
            record["labels"] = corpus.train.transcripts()
        return derive(self.secret, "run", record)

    def keys(self, plan: PrivacyPlan, ledger: Ledger) -> "RunKeys":
        seed, of_weights = self.known_seed, None
        if ledger.needs_secret and plan.secret:
            # The minibatches too: they follow a client's number, which other speakers shift.
            seed = int.from_bytes(derive(plan.secret, "minibatches"))
            of_weights = plan.secret if self._circumstances else None
        key = seed_key(seed, Purpose.ROUNDS)
        return RunKeys(self.secret, plan.sampler(self.known_seed), seed, key, of_weights)

    @functools.cached_property
    def _circumstances(self) -> list[dict[str, Any]] | None:
        """Those of each process, if all of them can repeat their sums."""
        each = self.placement.gather(circumstances(self.config, self.placement))
        return each if all(each) else None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RunKeys:
    """What the rounds draw on.

    Attributes:
      secret: The one that the folder keeps.
      repeatable_secret: The plan's, if it is secret and another start could come to the same.
    """

    secret: bytes
    sampler: CohortSampler
    minibatch_seed: int
    key: PRNGKeyArray
    repeatable_secret: bytes | None

    def after(self, state: ServerState, algorithm: FederatedAveraging) -> PRNGKeyArray:
        """The key of the round that follows `state`, and so of its noise.

        It follows the weights, so that copies of a run which have once parted share no more noise.
        Where each start has a secret of its own, no copy shares any.
        """
        if self.repeatable_secret is None:
            return self.key
        weights = algorithm.placement.local_copy(algorithm.trained(state).params)
        words = derive(self.repeatable_secret, "key", digest_of(weights).tolist())
        bits = jax.numpy.asarray(np.frombuffer(words, np.uint32, 2))
        return jax.random.wrap_key_data(bits, impl="threefry2x32")
