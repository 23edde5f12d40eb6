"""Checks a call's arguments against the program's parameters, in one way for the CPU and the GPU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import ArgumentError
from ..hardware.architectures import MAX_EXTENT
from ..hardware.formats import FORMATS
from ..interpreter.views import span
from .arrays import Array, as_numpy, describe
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
            values.append(_scalar(parameter, value) if parameter.shape is None else _array(parameter, value))
        except ArgumentError as error:
            raise ArgumentError(f"{plan.name}: {name_of(plan, position)} {error}") from None
    arrays = {position: value for position, value in enumerate(values) if isinstance(value, Array)}
    device = _common_device(plan, arrays)
    _check_overlaps(plan, arrays)
    return Arguments(values, list(arrays.values()), device)


def _spelled(parameter: Parameter) -> str:
    dtype = FORMATS[parameter.format].numpy
    if parameter.shape is None:
        return dtype
    return f"{dtype}[{', '.join('?' if extent is None else str(extent) for extent in parameter.shape)}]"


def _scalar(parameter: Parameter, value: Any) -> Scalar:
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    format = FORMATS[parameter.format]
    if not isinstance(value, int | float if format.is_float else int):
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
    assert parameter.shape is not None
    array = describe(np.asarray(value) if isinstance(value, np.generic) else value)
    if array is None:
        raise ArgumentError(
            f"must be an array of {_spelled(parameter)}, not {type(value).__name__}; "
            "pass a NumPy, CuPy, torch or DLPack array"
        )
    same_format = FORMATS[array.format].numpy == FORMATS[parameter.format].numpy
    same_shape = len(array.shape) == len(parameter.shape) and all(
        wanted in (None, extent) for wanted, extent in zip(parameter.shape, array.shape)
    )
    if not (same_format and same_shape):
        found = _spelled(parameter._replace(format=array.format, shape=array.shape))
        raise ArgumentError(f"must be {_spelled(parameter)}, not {found}")
    if max(array.shape, default=0) > MAX_EXTENT:
        raise ArgumentError(
            f"has the shape {array.shape}, but extents stop at {MAX_EXTENT}; give it more axes"
        )
    if parameter.written and (not array.writable or isinstance(value, np.generic)):
        raise ArgumentError("is written by the program, but is read-only; pass a writable array")
    if parameter.written and _overlaps_itself(array):
        raise ArgumentError(
            f"is written by the program, but its elements overlap (shape {array.shape}, strides "
            f"{array.strides}); pass an array that is not broadcast"
        )
    return array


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


def _check_overlaps(plan: Plan, arrays: dict[int, Array]) -> None:
    outputs = [position for position in arrays if plan.parameters[position].written]
    spans = {position: _byte_range(array) for position, array in arrays.items()} if outputs else {}
    for output in outputs:
        start, stop = spans[output]
        for other, (low, high) in spans.items():
            near = other != output and max(start, low) < min(stop, high)
            if near and _share(as_numpy(arrays[output]), as_numpy(arrays[other])):
                raise ArgumentError(
                    f"{plan.name}: {name_of(plan, output)} is written by the program, but overlaps "
                    f"{name_of(plan, other)}; pass a copy of one, or update a single argument in place"
                )


def _byte_range(array: Array) -> tuple[int, int]:
    reach, size = span(0, array.shape, array.strides), array.itemsize
    return array.address + reach.start * size, array.address + reach.stop * size


def _share(first: np.ndarray, second: np.ndarray) -> bool:
    try:
        return np.shares_memory(first, second, max_work=OVERLAP_WORK)  # pyright: ignore[reportArgumentType]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(array: Array) -> bool:
    if 0 in array.shape or _is_nested(array):
        return False
    # Two elements at one address first differ along some axis, and shifting both makes one index there 0.
    whole = as_numpy(array)
    parts = (whole[(0,) * axis] for axis in range(whole.ndim))
    return any(_share(part[:1], part[1:]) for part in parts)


def _is_nested(array: Array) -> bool:
    """Whether each axis steps over all that the finer ones cover, as in any slice of a dense array."""
    covered = 1
    for stride, extent in sorted(zip(map(abs, array.strides), array.shape)):
        if extent > 1 and stride < covered:
            return False
        covered += stride * (extent - 1)
    return True
