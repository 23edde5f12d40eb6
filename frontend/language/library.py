"""Run-time versions of Python's builtins and of `math` and NumPy functions, and hints for unknown names."""

import difflib
import inspect
import math
import random
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ..compile import load
from . import checks, functions, lookups, sorting
from .dtypes import ValueKind, boolean, f32, f64, i32, i64
from .iterators import eagerly
from .ranges import make_range
from .tiles import Tile, apply, cast, convert, kind_of, power
from .trace import UnlocatedError, Unrepeatable, current
from .views import View
from .watch import ROOT


def _extreme(function: str, *values: Any) -> Any:
    if len(values) == 1 and isinstance(values[0], Tile):
        return getattr(values[0], function)(axis=0)
    return reduce(partial(apply, function), values[0] if len(values) == 1 else values)


def _every(function: str, values: Any) -> Any:
    if isinstance(values, Tile):
        return values.all() if function == "and" else values.any()
    tests: list[Tile] = []
    for value in eagerly(values, lambda: bool(tests)):
        if isinstance(value, Tile):
            tests.append(cast(value, boolean))
        elif bool(value) != (function == "and"):
            return bool(value)
    return reduce(partial(apply, function), tests) if tests else function == "and"


def _integer(value: Tile) -> Tile:
    if not value.shape:
        return Tile(convert(value, ValueKind(i64, weak=True)))
    return value if value.dtype.is_integer else cast(value, i32)


def _real(value: Tile) -> Tile:
    if value.weak:
        return Tile(convert(value, ValueKind(f64)), weak=True)
    return cast(value, f64 if value.dtype is f64 else f32)


def _sum(values: Any, start: Any = 0) -> Any:
    return values.sum(axis=0) + start if isinstance(values, Tile) else sum(values, start)


def _dot(a: Any, b: Any) -> Tile:
    if len(kind_of(b).shape) > 2:
        raise UnlocatedError("np.dot pairs every matrix of one tile with every one of the other; write a @ b")
    return functions.dot(a, b)


def _reversed(items: Any) -> Any:
    return items[::-1] if isinstance(items, range) else reversed(items)  # A range can stay a loop.


def _as_python(value: Any) -> Any:
    """A Python number of the type that a run-time scalar stands for. Any other value is returned as it is."""
    if isinstance(value, Tile) and not value.shape and (value.weak or value.dtype is boolean):
        return False if value.dtype is boolean else 0.0 if value.dtype.is_float else 0
    return value


_ALWAYS: dict[Any, Callable[..., Any]] = {
    range: make_range,
    reversed: _reversed,
    print: checks.print,
    all: partial(_every, "and"),
    any: partial(_every, "or"),
}
_AT_RUN_TIME: dict[Any, Callable[..., Any]] = {
    min: partial(_extreme, "min"),
    max: partial(_extreme, "max"),
    isinstance: lambda value, kinds: isinstance(value, kinds) or isinstance(_as_python(value), kinds),
    type: lambda value: type(_as_python(value)),
    sum: _sum,
    int: _integer,
    float: _real,
    bool: lambda value: cast(value, boolean),
    len: lambda value: value.shape[0] if isinstance(value, View) else len(value),
    round: lambda value: _integer(functions.round(value)),
    math.floor: lambda value: _integer(functions.floor(value)),
    math.ceil: lambda value: _integer(functions.ceil(value)),
    math.trunc: _integer,
    math.fabs: functions.abs,
    math.prod: math.prod,
    math.pow: lambda base, exponent: apply("pow", base, exponent),
    np.abs: functions.abs,
    np.power: power,
    np.bitwise_count: lambda value: functions.popcount(functions.abs(value)),
    np.matmul: functions.dot,
    np.dot: _dot,
    np.logical_and: lambda a, b: cast(a, boolean) & cast(b, boolean),
    np.logical_or: lambda a, b: cast(a, boolean) | cast(b, boolean),
    np.logical_not: lambda a: ~cast(a, boolean),
}


_GENERATORS = random.Random, np.random.Generator, np.random.RandomState


def _is_run_time(value: Any) -> bool:
    return isinstance(value, Tile | View) or (
        isinstance(value, tuple | list) and any(map(_is_run_time, value))
    )


def is_ours(callee: Any) -> bool:
    return isinstance(callee, FunctionType | MethodType) and callee.__module__.startswith(f"{ROOT}.")


def takes_a_list(callee: Any) -> bool:
    """Whether to run an iterator to its end before the call, so that it shows whether it holds tiles."""
    return is_ours(callee) or any(callee is x for x in (min, max, sum, math.prod))


def counterpart(callee: Any, arguments: Sequence[Any]) -> Callable[..., Any]:
    """Return the function to call in place of one that does not accept tiles."""
    for table in (_ALWAYS, _AT_RUN_TIME) if _is_run_time(arguments) else (_ALWAYS,):
        if found := next((ours for theirs, ours in table.items() if theirs is callee), None):
            return found
    name = getattr(callee, "__name__", "")
    if callee is np.histogram and _is_run_time(arguments):
        raise UnlocatedError(
            "np.histogram does not take tiles; wl.histogram counts the integers below `bins`"
        )
    if current().blocks and isinstance(getattr(callee, "__self__", None), _GENERATORS):
        raise Unrepeatable(
            "Python would draw this random number once, when the kernel is compiled; "
            "use wl.rand(seed, coordinates...), or draw it before the grid and outside any run-time loop"
        )
    if callee is load:  # Unlike `tl.load`, `wl.load` reads a saved program.
        raise UnlocatedError(f"wl.load is not for kernels; {_REMEDIES[name]}")
    if not (_is_run_time(arguments) and any(vars(module).get(name) is callee for module in (math, np))):
        return callee
    if isinstance(callee, type):
        return partial(cast, dtype=callee)
    for module in (functions, lookups, sorting):
        if found := vars(module).get(name.replace("arc", "a")):
            return found
    raise UnlocatedError(f"`{name}` does not take tiles, and wl has no function of that name")


_REMEDIES = {
    "load": "write x.load(at, shape) for a window, or x.gather(indices, mask=...) for single elements",
    "store": "write x.store(at, tile) for a window, or x.scatter(indices, tile, mask=...) for elements",
    "constexpr": "write wl.Const",
    "jit": "write @wl.kernel; helpers are plain functions",
    "range": "write Python's range",
    "cast": "write x.astype(dtype)",
    "matmul": "write a @ b",
    "pow": "write x ** y",
    "relu": "write wl.maximum(x, 0)",
    "clamp": "write wl.clip",
    "trans": "write x.T",
    "permute": "write x.transpose(axes)",
    "unsqueeze": "write x[:, None] or wl.expand_dims",
    "random": "write wl.rand(seed, coordinates...)",
    "inf": "write math.inf",
    "associative_scan": "write wl.scan(combine, tiles, axis)",
    **dict.fromkeys(("cat", "concat"), "write wl.concatenate"),
    **dict.fromkeys(("static_assert", "device_assert"), "write Python's assert"),
    **dict.fromkeys(("static_print", "device_print"), "write wl.print"),
    **{
        name: f"write x.{name}(indices, ...)"
        for name in vars(View)
        if name.startswith(("atomic", "gather", "scatter"))
    },
    **{
        f"{long}{bits}": f"write wl.{long[0]}{bits}"
        for long in ("float", "int", "uint")
        for bits in (8, 16, 32, 64)
    },
    "bfloat16": "write wl.bf16",
    "float8": "write wl.f8e4m3 or wl.f8e5m2",
}


_KEYWORDS = {
    "mask": "out-of-bounds elements need no mask; for other masks use x.gather or x.scatter",
    "other": "write fill=",
    "dim": "write axis=",
    **dict.fromkeys(("keepdim", "keep_dims"), "write keepdims="),
}


def check_keywords(callee: Any, keywords: Iterable[str]) -> None:
    """Refuse a keyword that only Triton's or torch's version of a function has, and name warploom's."""
    for name in keywords if is_ours(callee) else ():
        if name in _KEYWORDS and name not in inspect.signature(callee).parameters:
            raise UnlocatedError(f"`{callee.__name__}` has no `{name}`; {_KEYWORDS[name]}")


def missing(owner: Any, name: str) -> UnlocatedError:
    """Build the error for an attribute that does not exist, with a guess at what was meant."""
    ours = isinstance(owner, ModuleType) and owner.__name__ == ROOT
    names = getattr(owner, "__all__", None) or [known for known in dir(owner) if not known.startswith("_")]
    close = difflib.get_close_matches(name, names, n=1)
    remedy = f"did you mean `{close[0]}`?" if close else "see docs/api.md for what there is"
    if ours:
        remedy = _REMEDIES.get(name, remedy)
    elif isinstance(owner, View) and hasattr(Tile, name):
        remedy = "load a tile from it first, with x.load(at, shape)"
    elif isinstance(owner, Tile) and hasattr(View, name):
        remedy = "only arrays have that"
    elif isinstance(owner, Tile | int | float) and name in vars(functions):
        remedy = f"write wl.{name}(x)"
    elif isinstance(owner, int | float) and hasattr(Tile, name):
        remedy = "convert it to a dtype first, as in wl.f32(x)"
    subject = (
        "wl" if ours else repr(owner).strip("<>") if isinstance(owner, Tile | View) else type(owner).__name__
    )
    return UnlocatedError(f"{subject} has no `{name}`; {remedy}")
