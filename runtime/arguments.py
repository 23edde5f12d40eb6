"""Checks a call's arguments against the program's parameters, in one way for the CPU and the GPU."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..errors import ArgumentError
from ..hardware.architectures import MAX_EXTENT
from ..hardware.formats import FORMATS
from ..interpreter.views import strided
from .arrays import Array, as_numpy, describe
from .memo import CAPACITY
from .plan import Parameter, Plan
from .scalars import Scalar, scalar

# Whether two strided arrays share an element is NP-hard. This many steps settle all but contrived cases.
OVERLAP_WORK = 100_000


class Arguments(NamedTuple):
    values: list[Array | Scalar]
    arrays: list[Array]
    device: int | None


def name_of(plan: Plan, position: int) -> str:
    name = plan.parameters[position].name
    return f"argument {position}" + (f" (`{name}`)" if name and name != f"arg{position}" else "")


def check(plan: Plan, given: Sequence[Any]) -> Arguments:
    """The arguments, described; or an `ArgumentError` about the first that is wrong."""
    if len(given) != len(plan.parameters):
        wanted = ", ".join(map(_spelled, plan.parameters))
        count = f"{len(plan.parameters)} argument{'s' * (len(plan.parameters) != 1)}"
        raise ArgumentError(f"{plan.name} takes {count} ({wanted}), but was given {len(given)}")
    values: list[Array | Scalar] = []
    for position, (parameter, value) in enumerate(zip(plan.parameters, given)):
        try:
            values.append((checked_scalar if parameter.shape is None else _array)(parameter, value))
        except ArgumentError as error:
            raise ArgumentError(f"{plan.name}: {name_of(plan, position)} {error}") from None
    arrays = {position: value for position, value in enumerate(values) if isinstance(value, Array)}
    device = _common_device(plan, arrays)
    _check_overlaps(plan, values)
    return Arguments(values, list(arrays.values()), device)


def _spelled(parameter: Parameter) -> str:
    dtype = FORMATS[parameter.format].numpy
    if parameter.shape is None:
        return dtype
    return f"{dtype}[{', '.join('?' if extent is None else str(extent) for extent in parameter.shape)}]"


def checked_scalar(parameter: Parameter, value: Any) -> Scalar:
    format = FORMATS[parameter.format]
    if type(value) is float and format.is_float:
        return scalar(value, format)
    if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, (int, float) if format.is_float else int):
        wanted = {"float": "a number", "bool": "a bool"}.get(format.kind, "a whole number")
        raise ArgumentError(f"must be {wanted}, not {type(value).__name__}")
    try:
        number = float(value) if format.is_float else int(value)
    except OverflowError:
        number = None
    if number is None or (isinstance(number, int) and format.wrap(number) != number):
        raise ArgumentError(f"is {value}, which does not fit {format.numpy}")
    return scalar(number, format)


def _array(parameter: Parameter, value: Any) -> Array:
    array = describe(np.asarray(value) if isinstance(value, np.generic) else value)
    if array is None:
        raise ArgumentError(
            f"must be an array of {_spelled(parameter)}, not {type(value).__name__}; "
            "pass a NumPy, CuPy, torch or DLPack array"
        )
    _check_layout(parameter, array.format, array.shape, array.strides)
    if parameter.written and (not array.writable or array.value is not value):
        raise ArgumentError("is written by the program, but is read-only; pass a writable array")
    return array


@lru_cache(CAPACITY)
def _check_layout(
    parameter: Parameter, format: str, shape: tuple[int, ...], strides: tuple[int, ...]
) -> None:
    assert parameter.shape is not None
    same_format = FORMATS[format].numpy == FORMATS[parameter.format].numpy
    same_shape = len(shape) == len(parameter.shape) and all(
        wanted in (None, extent) for wanted, extent in zip(parameter.shape, shape)
    )
    if not (same_format and same_shape):
        found = _spelled(parameter._replace(format=format, shape=shape))
        raise ArgumentError(f"must be {_spelled(parameter)}, not {found}")
    if max(shape, default=0) > MAX_EXTENT:
        raise ArgumentError(f"has the shape {shape}, but extents stop at {MAX_EXTENT}; give it more axes")
    if parameter.written and _overlaps_itself(shape, strides):
        raise ArgumentError(
            f"is written by the program, but its elements overlap (shape {shape}, strides {strides}); "
            "pass an array that is not broadcast"
        )


def _common_device(plan: Plan, arrays: dict[int, Array]) -> int | None:
    first = next(iter(arrays), None)
    if first is None:
        return None
    for position, array in arrays.items():
        if array.device != arrays[first].device:
            here, there = (
                "the CPU" if x.device is None else f"GPU {x.device}" for x in (array, arrays[first])
            )
            raise ArgumentError(
                f"{plan.name}: {name_of(plan, position)} is on {here}, but {name_of(plan, first)} is on "
                f"{there}; put all the arrays on one device"
            )
    return arrays[first].device


def clashes(plan: Plan, values: Sequence[Array | Scalar]) -> list[tuple[int, int, range]]:
    """Each written array and each other one, with the differences of address at which their spans meet."""
    arrays = {position: x for position, x in enumerate(values) if isinstance(x, Array)}
    outputs = [position for position in arrays if plan.parameters[position].written]
    spans = {position: x.reach for position, x in arrays.items()} if outputs else {}
    return [
        (output, other, range(span.start - spans[output].stop + 1, span.stop - spans[output].start))
        for output in outputs
        for other, span in spans.items()
        if other != output
    ]


def _check_overlaps(plan: Plan, values: Sequence[Any]) -> None:
    for output, other, distances in clashes(plan, values):
        first, second = values[output], values[other]
        if first.address - second.address in distances and _share(as_numpy(first), as_numpy(second)):
            raise ArgumentError(
                f"{plan.name}: {name_of(plan, output)} is written by the program, but overlaps "
                f"{name_of(plan, other)}; pass a copy of one, or update a single argument in place"
            )


def _share(first: np.ndarray, second: np.ndarray) -> bool:
    try:
        return np.shares_memory(first, second, max_work=OVERLAP_WORK)  # pyright: ignore[reportArgumentType]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    if 0 in shape:
        return False
    # Two elements at one address first differ along some axis, and shifting both makes one index there 0.
    whole = strided(np.empty(1, np.uint8), 0, shape, strides)  # Its elements are never touched.
    parts = (whole[(0,) * axis] for axis in range(whole.ndim))
    return any(_share(part[:1], part[1:]) for part in parts)
