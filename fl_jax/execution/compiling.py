"""Watches JAX compile."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import jax

# A quicker compilation leaves too little memory behind to be worth a search of the heap.
_LONG_SECONDS = 3.0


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


@contextlib.contextmanager
def releasing_compiler_memory() -> Iterator[None]:
    """glibc keeps what the compiler has freed, which for a large model is gigabytes."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)

    def listen(event: str, duration_secs: float, **kwargs: Any) -> None:
        if trim and event.endswith("/backend_compile_duration") and duration_secs > _LONG_SECONDS:
            trim(ctypes.c_size_t(0))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
