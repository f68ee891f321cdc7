"""Cohorts from ragged per-client arrays."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jaxtyping import PyTree

from fl_jax import ragged
from fl_jax.checks import require_count, require_positive
from fl_jax.federated.cohorts.cohort import Cohort
from fl_jax.federated.cohorts.layout import (
    MOST_STEPS_IN_WAVE,
    ClientBatches,
    Layout,
    lay_out,
    round_up,
)
from fl_jax.federated.cohorts.schedule import LocalSchedule, capped_weights
from fl_jax.privacy.sampling import CohortSampler
from fl_jax.privacy.secrecy import require_shared
from fl_jax.privacy.seeds import Lots, Purpose


class ClientData:
    """Turns each client's arrays into a round's cohort, in shapes that seldom change.

    Examples:
      >>> clients = [np.ones((n, 3)) for n in (1, 5, 40, 2)]
      >>> data = ClientData(clients, CohortSampler(4, 2), batch_size=4, steps=2)
      >>> data.cohort(round_number=0).batches.shape[1:]
      (2, 4, 3)

    Args:
      clients: For each client, a pytree with leaves [examples, ...]. Clients differ only in their
        number of examples, which may be 0.
      sampler: Draws the cohorts; it also drives the shuffling.
      batch_size: Examples in a step. A short batch is filled by repeating its own examples.
      steps: Local steps in a round. Give this or `epochs`.
      epochs: Passes over the client's examples in a round.
      shuffle: Each pass takes the examples in a new order.
      weight_cap: Weighs a client by min(1, examples / weight_cap). The default is equal weights.
        A round with `weighting="examples"` uses no cap.
      with_mask: The loss gets `(examples, mask)`, where `mask` is False for the repeats.
    """

    def __init__(
        self,
        clients: Sequence[PyTree],
        sampler: CohortSampler,
        *,
        batch_size: int,
        steps: int | None = None,
        epochs: int | None = None,
        shuffle: bool = True,
        weight_cap: float | None = None,
        with_mask: bool = False,
    ) -> None:
        require_count("batch_size", batch_size)
        if weight_cap is not None:
            require_positive("weight_cap", weight_cap)
        if sampler.population != len(clients):
            raise ValueError(
                f"the sampler's population is {sampler.population}, but there are "
                f"{len(clients)} clients: its ε would be wrong"
            )
        self._clients, self._sampler = clients, sampler
        self._schedule = LocalSchedule(batch_size, steps, epochs, shuffle)
        self._batch_size, self._weight_cap, self._with_mask = batch_size, weight_cap, with_mask
        self._example, counts = _example_types(clients)
        self._mean_examples = counts.mean()
        self._mean_weight = capped_weights(counts, weight_cap).mean()
        self._drawn: tuple[int | None, np.ndarray] = (None, np.zeros(0))
        self._is_secret_unchecked = jax.process_count() > 1

    def cohort(self, round_number: int) -> Cohort:
        """One round's whole cohort, for `round`.

        A Poisson cohort is padded to a size that it almost never passes. It is never cut: a larger
        one costs a compilation. With `epochs`, the cohort's longest client sets the number of
        steps, to a power of 4; where that is too much padding, use `waves`.
        """
        drawn = self._batches(round_number)
        width = self._usual_width()
        while width < len(drawn):
            width *= 2
        longest = max((len(client.batches) for client in drawn), default=1)
        steps = self._schedule.steps or 4 ** math.ceil(math.log2(max(longest, 4)) / 2)
        return self._read(Layout(drawn, round_up(width, jax.device_count()), steps), round_number)

    def waves(self, round_number: int, *, width: int | None = None) -> Iterator[Cohort]:
        """The same cohort for `stream_round`, in waves of at most `width` clients.

        The default width is 256 for each device. Memory follows neither the size of the cohort
        nor its longest client. Under `jax.distributed`, each process gets its own share.
        """
        if self._is_secret_unchecked and self._sampler.secret:
            require_shared(self._sampler.secret, "sampler")  # Or two could take one client.
            self._is_secret_unchecked = False
        devices = jax.local_device_count()
        if width is None:
            width = round_up(min(self._usual_width(), 256 * devices), devices)
        require_count("width", width)
        steps = self._schedule.steps or MOST_STEPS_IN_WAVE
        drawn = self._batches(round_number)[jax.process_index() :: jax.process_count()]
        layouts = lay_out(drawn, width=width, steps=steps, devices=min(devices, width))
        layouts = layouts if drawn else iter([Layout([], width, steps)])
        return (self._read(layout, round_number) for layout in layouts)

    def _draw(self, round_number: int) -> np.ndarray:
        """Each of a round's waves needs it."""
        if self._drawn[0] != round_number:
            self._drawn = round_number, self._sampler.draw(round_number)
        return self._drawn[1]

    def _usual_width(self) -> int:
        sampler = self._sampler
        margin = math.ceil(5 * math.sqrt(sampler.cohort_size)) * (sampler.sampling == "poisson")
        return min(sampler.cohort_size + margin, sampler.population)

    def _batches(self, round_number: int) -> list[ClientBatches]:
        clients = self._draw(int(round_number))
        leaves = (jax.tree.leaves(self._clients[client]) for client in clients.tolist())
        counts = np.array([len(own[0]) for own in leaves], int)
        lots = Lots(self._sampler.generator(Purpose.SHUFFLING, int(round_number)))
        steps = self._schedule.batches(clients, counts, np.ones(counts.sum(), int), lots)
        places = ragged.ranges(0, counts)[steps.examples].tolist()
        batches: list[list[list[int]]] = [[] for _ in clients]
        for owner, first, count in np.c_[steps.owners, ragged.starts(steps.counts), steps.counts]:
            batches[owner].append(places[first : first + count])
        weights = capped_weights(counts, self._weight_cap)
        drawn = map(ClientBatches, clients.tolist(), batches, weights.tolist(), counts.tolist())
        return [client for client in drawn if client.batches]

    def _read(self, layout: Layout, round_number: int) -> Cohort:
        shape = (layout.width, layout.steps, self._batch_size)
        examples = jax.tree.map(lambda x: np.zeros(shape + x.shape, x.dtype), self._example)
        mask = np.zeros(shape, bool)
        for position, client in layout.placed():
            rows = np.array([np.resize(batch, self._batch_size) for batch in client.batches])
            lengths = np.array([len(batch) for batch in client.batches])
            mask[position, : len(rows)] = np.arange(self._batch_size) < lengths[:, None]
            own = jax.tree.leaves(self._clients[client.client_id])
            for target, source in zip(jax.tree.leaves(examples), own, strict=True):
                target[position, : len(rows)] = np.asarray(source)[rows]
        cohort = layout.cohort((examples, mask) if self._with_mask else examples)
        # A cohort of everybody is the same in every round, so it may be used again.
        is_everybody = self._sampler.cohort_size == self._sampler.population
        return dataclasses.replace(
            cohort,
            drawn_by=self._sampler,
            sampler_identity=np.full(layout.width, self._sampler.identity, np.uint32),
            drawn_for=None if is_everybody else np.full(layout.width, round_number, np.int32),
            reporting=np.full(layout.width, len(self._draw(int(round_number))), np.int32),
            mean_weight=np.full(layout.width, self._mean_weight, np.float32),
            mean_examples=np.full(layout.width, self._mean_examples, np.float32),
            doubt=getattr(self._clients, "doubt", None),
        )


def _example_types(clients: Sequence[PyTree]) -> tuple[PyTree, np.ndarray]:
    """The shapes and types of one example, which all must share, and how many each client has."""
    example, counts = None, np.zeros(len(clients), int)
    for index, client in enumerate(clients):
        lengths = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(client)}
        if len(lengths) != 1 or lengths == {()}:
            raise ValueError(f"client {index} must hold arrays [examples, ...] of equal length")
        own = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), client)
        if example is not None and own != example:
            raise ValueError(f"client {index} has examples {own}, but client 0 has {example}")
        example, (counts[index],) = own, lengths.pop()
    return example, counts
