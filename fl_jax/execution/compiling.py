"""Watches JAX compile."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax


@contextlib.contextmanager
def compile_spans() -> Iterator[list[tuple[float, float]]]:
    """When JAX traced, lowered and compiled. A slow first round also pays for touching memory."""
    spans = []

    def listen(event: str, start_time: float, end_time: float, **kwargs: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))

    jax.monitoring.register_event_time_span_listener(listen)
    try:
        yield spans
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)


def covered_seconds(spans: list[tuple[float, float]]) -> float:
    total = reached = 0.0
    for start, end in sorted(spans):  # They nest.
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total
