"""Remembers the results of pure functions of formulas, which a model's layers ask for again and again."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

FunctionT = TypeVar("FunctionT", bound=Callable[..., object])

_MOST_RESULTS = 2**14  # Of each function.
_FUNCTIONS: list[Any] = []


def remembered(function: FunctionT) -> FunctionT:
    """Keep a function's latest results until `forget` is called. Callers must not change them."""
    _FUNCTIONS.append(lru_cache(_MOST_RESULTS)(function))
    return cast(FunctionT, _FUNCTIONS[-1])


def forget() -> None:
    """Drop all the results, which would keep a program's tensors and IR alive."""
    for function in _FUNCTIONS:
        function.cache_clear()
