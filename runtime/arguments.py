"""Checks a call's arguments against the program's parameters. The CPU and the GPU use the same checks."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..errors import ArgumentError
from ..hardware.architectures import MAX_EXTENT
from ..hardware.dtypes import DTYPES
from ..interpreter.views import is_nested, strided
from .arrays import Array, as_numpy, describe
from .memo import CAPACITY
from .plan import CompiledPlan, Parameter
from .scalars import Scalar, scalar
from .tensors import require_runnable

# Deciding whether two strided arrays share an element is NP-hard. This many steps settle all but contrived
# cases.
OVERLAP_WORK = 100_000


class CheckedArguments(NamedTuple):
    values: list[Array | Scalar]
    arrays: list[Array]
    device: int | None

    def tensors(self) -> dict[int, int]:
        """Map the position of each torch tensor to the number of bytes that it spans."""
        arrays = ((n, x) for n, x in enumerate(self.values) if isinstance(x, Array))
        return {n: len(x.reach) for n, x in arrays if x.library == "torch"}


def name_of(plan: CompiledPlan, position: int) -> str:
    name = plan.parameters[position].name
    return f"argument {position}" + (f" (`{name}`)" if name and name != f"arg{position}" else "")


def check(plan: CompiledPlan, given: Sequence[Any]) -> CheckedArguments:
    """Check and describe the arguments. Raise an `ArgumentError` about the first one that is wrong."""
    if len(given) != len(plan.parameters):
        wanted = ", ".join(map(_type_text, plan.parameters))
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
    return CheckedArguments(values, list(arrays.values()), device)


def check_tensor(plan: CompiledPlan, position: int, tensor: Any, reach: int) -> None:
    """Apply the checks that a torch tensor needs before a launch, in addition to `check`."""
    try:
        require_runnable(tensor, reach)
    except ArgumentError as error:
        raise ArgumentError(f"{plan.name}: {name_of(plan, position)} {error}") from None


def _type_text(parameter: Parameter) -> str:
    dtype = DTYPES[parameter.format].numpy
    if parameter.shape is None:
        return dtype
    return f"{dtype}[{', '.join('?' if extent is None else str(extent) for extent in parameter.shape)}]"


def checked_scalar(parameter: Parameter, value: Any) -> Scalar:
    dtype = DTYPES[parameter.format]
    if type(value) is float and dtype.is_float:
        return scalar(value, dtype)
    if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, (int, float) if dtype.is_float else int):
        wanted = {"float": "a number", "bool": "a bool"}.get(dtype.kind, "a whole number")
        raise ArgumentError(f"must be {wanted}, not {type(value).__name__}")
    try:
        number = float(value) if dtype.is_float else int(value)
    except OverflowError:
        number = None
    if number is None or (isinstance(number, int) and dtype.wrap(number) != number):
        raise ArgumentError(f"is {value}, which does not fit {dtype.numpy}")
    return scalar(number, dtype)


def _array(parameter: Parameter, value: Any) -> Array:
    array = describe(np.asarray(value) if isinstance(value, np.generic) else value)
    if array is None:
        raise ArgumentError(
            f"must be an array of {_type_text(parameter)}, not {type(value).__name__}; "
            "pass a NumPy, CuPy, torch or DLPack array"
        )
    _check_layout(parameter, array.format, array.shape, array.strides)
    if parameter.written and (not array.writable or array.value is not value):
        raise ArgumentError(
            "is written by the program, but is read-only; pass a writable array, or return a new one"
        )
    return array


@lru_cache(CAPACITY)
def _check_layout(parameter: Parameter, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    assert parameter.shape is not None
    same_dtype = DTYPES[dtype].numpy == DTYPES[parameter.format].numpy
    same_shape = len(shape) == len(parameter.shape) and all(
        wanted in (None, extent) for wanted, extent in zip(parameter.shape, shape)
    )
    if not (same_dtype and same_shape):
        found = _type_text(parameter._replace(format=dtype, shape=shape))
        raise ArgumentError(f"must be {_type_text(parameter)}, not {found}")
    if max(shape, default=0) > MAX_EXTENT:
        raise ArgumentError(
            f"has the shape {shape}, but no extent may exceed {MAX_EXTENT}; give it more axes"
        )
    if parameter.written and _overlaps_itself(shape, strides):
        raise ArgumentError(
            f"is written by the program, but its elements overlap (shape {shape}, strides {strides}); "
            "pass an array that is not broadcast"
        )


def _common_device(plan: CompiledPlan, arrays: dict[int, Array]) -> int | None:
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


def clashes(plan: CompiledPlan, values: Sequence[Array | Scalar]) -> list[tuple[int, int, range]]:
    """List the pairs of arrays that must not overlap: each written array with every other array.

    The third item of an entry is the range of address differences at which their byte ranges intersect.
    """
    arrays = {position: x for position, x in enumerate(values) if isinstance(x, Array)}
    outputs = [position for position in arrays if plan.parameters[position].written]
    spans = {position: x.reach for position, x in arrays.items()} if outputs else {}
    return [
        (output, other, range(span.start - spans[output].stop + 1, span.stop - spans[output].start))
        for output in outputs
        for other, span in spans.items()
        if other != output
    ]


def _check_overlaps(plan: CompiledPlan, values: Sequence[Any]) -> None:
    for output, other, distances in clashes(plan, values):
        first, second = values[output], values[other]
        if first.address - second.address in distances and _may_share_memory(
            as_numpy(first), as_numpy(second)
        ):
            raise ArgumentError(
                f"{plan.name}: {name_of(plan, output)} is written by the program, but overlaps "
                f"{name_of(plan, other)}; pass a copy of one, or update a single argument in place"
            )


def _may_share_memory(first: np.ndarray, second: np.ndarray) -> bool:
    try:
        return np.shares_memory(first, second, max_work=OVERLAP_WORK)  # pyright: ignore[reportArgumentType]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    if 0 in shape or is_nested(shape, strides):
        return False
    # Two elements at the same address first differ along some axis. Subtracting the same index from both
    # makes one of them 0 along that axis, so it is enough to compare the first slice of each axis with the
    # rest.
    whole = strided(np.empty(1, np.uint8), 0, shape, strides)  # Its elements are never touched.
    parts = (whole[(0,) * axis] for axis in range(whole.ndim))
    return any(_may_share_memory(part[:1], part[1:]) for part in parts)
