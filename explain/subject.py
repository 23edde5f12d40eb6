"""The subject of a report: a program at each of its levels, and the shapes of one call.

No array element is ever read. Each array is replaced by untouched zero pages with the same geometry. The
operating system does not back those with memory, so a report on gigabytes of arrays needs none.
"""

import mmap
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from ..dialects import host
from ..dialects.levels import Level, architecture_of, entry_of
from ..errors import ArgumentError
from ..hardware.architectures import VECTOR_BYTES, Architecture
from ..hardware.cards import CARDS, DEFAULT_CARD, Card
from ..hardware.dtypes import DTYPES
from ..interpreter import views
from ..interpreter.elements import numpy_dtype
from ..interpreter.plan import HOST, HostFrame, allocation
from ..interpreter.routine import Function, Routine, Rules
from ..passes.graph.scheduling.decisions import Decision
from ..runtime.arguments import check
from ..runtime.arrays import Array, dense_strides, describe, library_of
from ..runtime.device import card_name
from ..runtime.plan import CompiledPlan as CompiledPlan
from ..runtime.plan import Parameter
from ..runtime.scalars import as_numpy_scalar
from ..runtime.tensors import may_lack_memory

# The candidate extents for `?` axes. The first that keeps every argument within MAX_ELEMENTS is used, since
# performance matters at large sizes.
DEFAULT_SIZES = (4096, 1024, 256, 64, 16, 4)
MAX_ELEMENTS = 1 << 26
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # Else Linux refuses more than the machine has.


@dataclass(frozen=True)
class ReportSubject:
    name: str
    at: Callable[[Level], ModuleOp]
    """The module at a level, which must not be changed."""
    decisions: Callable[[], Sequence[Decision]]
    """What the scheduler chose for each kernel, if the program starts as a graph."""
    start: Level
    arguments: Sequence[Any]
    card: Card
    notes: Sequence[str] = ()
    """What was assumed about the call."""
    merged: bool = False
    """Whether the program merges the kernels that `at` shows into one."""

    @property
    def target(self) -> Architecture:
        return architecture_of(self.at("ptx"))

    def visit(self, level: Level, kind: type[Operation], visitor: Callable[..., None]) -> list[Any]:
        """Run the host plan and return its results.

        Each op of this `kind` calls `visitor(op, frame, *operands)`.
        """
        rules = Rules(HOST)

        @rules.of(host.AllocOp)
        def alloc(op: host.AllocOp) -> Function:
            return allocation(op, lambda shape, dtype, _: untouched(shape, dtype))

        @rules.of(host.ReadOp)
        def read(op: host.ReadOp) -> Function:
            return lambda *_: np.bool_(op.assumed is not None)

        @rules.of(kind)
        def kernel(op: Operation) -> Function:
            return lambda *operands: visitor(op, *operands)

        body, plan = entry_of(self.at(level), self.name).body.block, HostFrame(None, None)
        with np.errstate(all="ignore"):
            Routine(body, rules).run_through(plan, arguments=self.arguments)
        return [plan[value] for value in body.last_op.operands] if body.last_op else []


def untouched(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Return an array of zeros that occupies address space but no memory."""
    size = prod(shape) * dtype.itemsize
    try:
        pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except (OSError, OverflowError):
        raise ArgumentError(
            f"an array of the shape {tuple(shape)} is too large; give smaller sizes"
        ) from None
    return np.frombuffer(pages, np.uint8, size).view(dtype).reshape(shape)


def card_for(name: str | None) -> Card:
    """Look a card up by name. With no name, use the installed GPU if it is known, or else the default."""
    if name is None:
        present = card_name() or ""
        return next((card for card in CARDS.values() if card.name in present), DEFAULT_CARD)
    if (card := CARDS.get(str(name).upper())) is None:
        raise ArgumentError(f"there are no rates for the card {name!r}; choose from {', '.join(CARDS)}")
    return card


def placeholders(plan: CompiledPlan, given: Sequence[Any]) -> list[Any]:
    """Replace a call's arguments with placeholders that have the same shapes, strides and alignment."""
    if any(map(_lacks_memory, given)):
        given = [_with_addresses(value) for value in given]
    return [
        _stand_in(value) if isinstance(value, Array) else as_numpy_scalar(value, DTYPES[parameter.format])
        for parameter, value in zip(plan.parameters, check(plan, given).values)
    ]


def _lacks_memory(value: Any) -> bool:
    """True for meta and fake tensors, and for any other non-array that has a shape and a dtype."""
    if library := library_of(type(value)):
        return library == "torch" and (value.is_meta or may_lack_memory(type(value)))
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic)


def _with_addresses(value: Any) -> Any:
    if not _lacks_memory(value):
        return _stand_in(array) if (array := describe(value)) else value
    name, is_tensor = str(value.dtype), library_of(type(value)) is not None
    try:
        dtype = np.dtype(name.removeprefix("torch.") if name.startswith("torch.") else value.dtype)
        shape = tuple(map(int, value.shape))
    except TypeError:
        raise ArgumentError(f"{value!r} needs a NumPy dtype, and a number for each extent") from None
    strides = tuple(map(int, value.stride())) if is_tensor else dense_strides(shape)
    return _placed(int(value.storage_offset()) if is_tensor else 0, shape, strides, dtype)


def _placed(offset: int, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype) -> np.ndarray:
    return views.strided(untouched([views.span(offset, shape, strides).stop], dtype), offset, shape, strides)


def _stand_in(array: Array) -> np.ndarray:
    start, size = array.byte_range.start, array.itemsize
    # A copy of a CPU array on a GPU would keep only the alignment that the plan looks at.
    skipped = start % (VECTOR_BYTES if array.device is None else views.ALLOCATION_ALIGNMENT)
    offset = (skipped + array.address - start) // size
    return _placed(offset, array.shape, array.strides, numpy_dtype(DTYPES[array.format]))


def assumed(
    parameters: Sequence[Parameter], size: int | None, shapes: Mapping[int, Sequence[int]]
) -> tuple[list[Any], list[str]]:
    """Make dense arguments, with `size` for each `?` that `shapes` leaves open.

    Also return what was assumed.
    """
    for number, shape in shapes.items():
        wanted = parameters[number].shape if number < len(parameters) else None
        if (
            wanted is None
            or len(wanted) != len(shape)
            or any(a not in (None, b) for a, b in zip(wanted, shape))
        ):
            raise ArgumentError(f"argument {number} of the program cannot have the shape {tuple(shape)}")
    dynamic = [x.shape for n, x in enumerate(parameters) if x.shape and None in x.shape and n not in shapes]
    notes = ["every scalar argument is taken to be 1"] * any(x.shape is None for x in parameters)
    if size is None:
        small = (n for n in DEFAULT_SIZES if all(prod(_sized(x, n)) <= MAX_ELEMENTS for x in dynamic))
        size = next(small, DEFAULT_SIZES[-1])
        notes += [f"every `?` is taken to be {size}; give a size, or shapes, for another"] * bool(dynamic)
    arguments = []
    for number, parameter in enumerate(parameters):
        dtype = numpy_dtype(DTYPES[parameter.format])
        if parameter.shape is None:
            arguments.append(dtype.type(1))
        else:
            arguments.append(untouched(shapes.get(number, _sized(parameter.shape, size)), dtype))
    return arguments, notes


def _sized(shape: Sequence[int | None], size: int) -> list[int]:
    return [size if extent is None else extent for extent in shape]
