"""Keeps jitted programs by the value of their function, so that a second run compiles nothing.

Only fl-jax's own functions and frozen dataclasses have a value. A user's function or object may
read anything, so a program that holds one is never shared. A class whose fields say too much or too
little has a `made_from`: all that a trace can see of it.
"""

import contextvars
import dataclasses
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

_MOST_KEPT = 128  # A run takes about ten.
_BEING_CALLED = contextvars.ContextVar[Callable[..., PyTree]]("being_called")


class _NoValue(Exception):
    pass


def jit_by_value(function: Callable[..., PyTree], **options: Any) -> Callable[..., PyTree]:
    """`jax.jit`, which shares its compilations with those of equal functions."""

    @functools.cache  # Not before the first call: a program that is never run takes no room.
    def program() -> Callable[..., PyTree]:
        try:
            value = _value_of(function)
        except _NoValue:
            return jax.jit(function, **options)
        return _kept(value, getattr(function, "func", function).__name__, **options)

    def call(*arguments: PyTree) -> PyTree:
        token = _BEING_CALLED.set(function)
        try:
            return program()(*arguments)
        finally:
            _BEING_CALLED.reset(token)

    return call


def forget_programs() -> None:
    _kept.cache_clear()


@functools.lru_cache(_MOST_KEPT)
def _kept(value: Hashable, name: str, **options: Any) -> Callable[..., PyTree]:
    """It traces its caller's function. Holding the first would keep a model's weights alive."""

    def program(*arguments: PyTree) -> PyTree:
        return _BEING_CALLED.get()(*arguments)

    program.__name__ = program.__qualname__ = name  # For profiles.
    return jax.jit(program, **options)


def _value_of(x: Any) -> Any:
    if x is None or type(x) in (bool, int, float, str) or isinstance(x, np.generic):
        return type(x), repr(x)  # 1 equals 1.0, but they trace differently.
    if isinstance(x, Mesh | jax.ShapeDtypeStruct):
        return x
    return getattr(x, "__code__", type(x)), *map(_value_of, _parts_of(x))


def _parts_of(x: Any) -> list[Any]:
    if type(x) in (tuple, list):
        return list(x)
    if type(x) in (dict, types.MappingProxyType):
        return list(x.items())
    if isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    if isinstance(x, types.MethodType):
        return [x.__func__, x.__self__]
    if isinstance(x, types.FunctionType) and _is_ours(x.__globals__.get("__name__", "")):
        cells = [cell.cell_contents for cell in x.__closure__ or ()]
        return [cells, x.__defaults__, x.__kwdefaults__]
    if _is_ours(type(x).__module__):
        if hasattr(x, "made_from"):
            return [x.made_from]
        if isinstance(x, tuple):
            return list(x)
        if dataclasses.is_dataclass(x) and _is_frozen(x):
            return [getattr(x, field.name) for field in dataclasses.fields(x)]
    raise _NoValue


def _is_frozen(x: Any) -> bool:
    return x.__dataclass_params__.frozen


def _is_ours(module: str) -> bool:
    return module.startswith("fl_jax.")
