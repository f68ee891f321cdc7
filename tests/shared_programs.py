"""To trace a model is most of a small run's time, so tests share what they have traced.

A program is shared only where all that it was made from is the same. The weights, the data, the
secret and the learning rates are its arguments.
"""

import copy
import dataclasses

from fl_jax.config import plugins
from fl_jax.config.parts.assembly import build_algorithm
from fl_jax.config.values import build_config
from fl_jax.evaluation.decoding.batching import RowMapper
from fl_jax.models.pretrained.pretrained_model import PretrainedModel
from fl_jax.models.recognizer.model import RecognizerModel

build_row_mapper = RowMapper.__init__
_KEPT = {}


def shared_algorithm(config, model, placement, plan):
    fresh = build_algorithm(config, model, placement, plan)
    kinds = (config.clipping.kind, config.client.optimizer, config.server.optimizer)
    is_own = config.aggregator.kind or any(map(plugins.is_import_path, kinds))
    if not _signature(model) or is_own or config.local or config.privacy.noise == "skellam":
        return fresh
    client = dataclasses.replace(config.client, learning_rate=0, steps=1, epochs=None, batch_size=1)
    clients = (
        _signature(model),
        placement,
        config.mode,
        client,
        plan.clipping,
        fresh.executor.clients_per_chunk,
    )
    fresh.executor = _first(fresh.executor, *clients)
    rounds = None if config.server.decay == "none" else config.rounds
    algorithm = copy.copy(_first(fresh, *clients, config.client, config.server, rounds, plan))
    algorithm.noise_keys, algorithm._plan = fresh.noise_keys, plan
    algorithm._planned = fresh._planned
    return algorithm


def shared_row_mapper(self, function, model, placement, **options):
    build_row_mapper(self, function, model, placement, **options)
    if _signature(model):
        self._function = _first(self._function, function.__name__, _signature(model), placement)


def shared_config(settings):
    """An interpolation may read the environment, which tests change."""
    key = repr(settings)
    if key not in _KEPT or "${" in key:
        _KEPT[key] = build_config(settings)
    return copy.deepcopy(_KEPT[key])


def _first(value, *made_from):
    return _KEPT.setdefault(repr((type(value), *made_from)), value)


def _signature(model):
    if isinstance(model, RecognizerModel):
        return repr((model._build, model.frozen))
    if isinstance(model, PretrainedModel):
        marks = getattr(model, "rules", None) or model.tokenizer.blank
        cut = (model.frozen, model._first_stage, model.weight_shapes)
        return repr((model.checkpoint.config, model._tuning, marks, *cut))
    return None
