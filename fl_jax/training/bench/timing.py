"""Times a private round: that of `fl-jax run` on made-up speech, or one taken from Python."""

import resource
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from fl_jax.config.files import parse_override
from fl_jax.config.parts.feeding import placed_for
from fl_jax.config.settings import Config
from fl_jax.config.values import build_config
from fl_jax.data.waves.usage import Usage
from fl_jax.errors import UsageError
from fl_jax.execution.compile_cache import use_compile_cache
from fl_jax.execution.compiling import compile_spans, covered_seconds
from fl_jax.execution.placement import Placement
from fl_jax.models.speech_model import SpeechModel, parameter_count, trained_count
from fl_jax.training.bench.classifiers import CLASSIFIERS
from fl_jax.training.bench.plain_loop import time_plain_round, whole_batch
from fl_jax.training.bench.workloads import TIMED_ROUNDS, WORKLOADS, Workload, model_of
from fl_jax.training.failures import explained_failures, require_room
from fl_jax.training.rounds import Rounds


def bench(name: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The median time of `rounds` rounds, after one that compiles them."""
    return (_of_classifier if name in CLASSIFIERS else _of_speech)(name, overrides)


def _of_speech(name: str, overrides: Sequence[str]) -> dict[str, Any]:
    workload, config, placement, model = _set_up(name, overrides)
    with explained_failures(config):
        feed = workload.feed(config, model, placement)
        key, lines = jax.random.key(0), []
        state = feed.algorithm.init(model.for_round(model.init(key)))
        # The same steps in every round, so that no timed one meets a new shape.
        numbers = [0] * (1 + config.rounds)
        with Rounds(feed, state, numbers) as rounds, compile_spans() as spans:
            for _ in numbers:
                taken = rounds.take(state, key)
                state = taken.state
                lines.append(taken.speed)
    timed = lines[1:]
    usage, seconds = Usage.summed(timed), [line["seconds"] for line in timed]
    return {
        **_figures(name, config, placement, seconds, usage.useful_operations),
        "compile_seconds": covered_seconds(spans),
        "parameters": parameter_count(model),
        "trained_parameters": trained_count(model),
        **usage.shares(),
    }


def _of_classifier(name: str, overrides: Sequence[str]) -> dict[str, Any]:
    workload, given = CLASSIFIERS[name], dict(map(parse_override, overrides))
    if others := [key for key in given if key not in ("rounds", "cohort_size", "devices")]:
        raise UsageError(f"{name} takes only rounds, cohort_size and devices. Omit {others[0]}.")
    own = {"rounds": TIMED_ROUNDS, "cohort_size": workload.cohort_size}
    settings = own | {"client.steps": workload.steps} | given
    config = build_config(("", *pair) for pair in settings.items())
    placement = Placement.on_first(config.devices)
    use_compile_cache()
    algorithm, state, data = workload.training(config.cohort_size, placement.mesh)
    key, seconds, clients = jax.random.key(0), [], []
    with compile_spans() as spans:
        for number in range(1 + config.rounds):
            began = time.perf_counter()
            state, metrics = jax.block_until_ready(algorithm.round(state, data.cohort(number), key))
            seconds.append(time.perf_counter() - began)
            clients.append(int(metrics.clients))
    operations = sum(clients[1:]) * workload.operations_per_client
    parameters = sum(leaf.size for leaf in jax.tree.leaves(state.params))
    return {
        **_figures(name, config, placement, seconds[1:], operations),
        "compile_seconds": covered_seconds(spans),
        "parameters": parameters,
        "trained_parameters": parameters,
    }


def _figures(
    name: str, config: Config, placement: Placement, each: Sequence[float], operations: float
) -> dict[str, Any]:
    """From the seconds of `each` timed round, and the useful `operations` of them all."""
    seconds, device = statistics.median(each), placement.device
    peak = (device.memory_stats() or {}).get("peak_bytes_in_use")
    peak = peak or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    limit = operations / len(each) / placement.matmul_rate(config.model.dtype)
    steps_per_device = -(-config.cohort_size // placement.replicas) * (config.client.steps or 1)
    return {
        "workload": name,
        "seconds_per_round": seconds,
        "seconds_per_local_step": seconds / steps_per_device,
        "share_of_limit": limit / seconds,
        "peak_memory_bytes": peak,
        "cohort_size": config.cohort_size,
        "devices": placement.size,
        "device_kind": device.device_kind,
    }


def sweep(name: str, overrides: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    """`bench` over cohort sizes and device counts, against one device and against a plain loop."""
    if name in CLASSIFIERS:
        raise UsageError(f"--sweep is for speech. Give {name} a cohort_size and devices instead.")
    workload, config, placement, model = _set_up(name, overrides)
    most = placement.size
    counts = sorted({min(2**power, most) for power in range(most.bit_length() + 1)})
    speech, clients = workload.speech(config)
    if np.ptp(speech.samples):
        raise UsageError(f"--sweep needs a workload of one shape, which {name} is not.")
    batch = whole_batch(speech, clients[0][: int(config.client.batch_size)], model)
    for size in (config.cohort_size, 4 * config.cohort_size):
        settings = [*overrides, f"cohort_size={size}"]
        plain = time_plain_round(workload.config(settings), model, batch)
        results = [bench(name, [*settings, f"devices={count}"]) for count in counts]
        for result in results:
            seconds = result["seconds_per_round"]
            yield result | {
                "plain_loop_seconds": plain,
                "speed_up": plain / seconds,
                "scaling_efficiency": results[0]["seconds_per_round"] / seconds / result["devices"],
            }


def _set_up(name: str, overrides: Sequence[str]) -> tuple[Workload, Config, Placement, SpeechModel]:
    if name not in WORKLOADS:
        names = ", ".join([*WORKLOADS, *CLASSIFIERS])
        raise UsageError(f"There is no workload {name}. Choose from: {names}.")
    config = WORKLOADS[name].config(overrides)
    placement = placed_for(config, Placement.on_first(config.devices))
    use_compile_cache()
    require_room(model := model_of(config), placement)
    return WORKLOADS[name], config, placement, model
