"""What a report is about: a program at each of its levels, and the shapes of one call.

No element of an array is ever read. Each is stood in for by untouched zeros of the same geometry, for which
the operating system finds no memory, so that a report on gigabytes costs none.
"""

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
from ..hardware.formats import FORMATS
from ..interpreter import views
from ..interpreter.elements import dtype_for
from ..interpreter.plan import HOST, Plan, allocation
from ..interpreter.routine import Function, Routine, Rules
from ..runtime.arguments import check
from ..runtime.arrays import Array
from ..runtime.device import card_name
from ..runtime.plan import Parameter
from ..runtime.plan import Plan as CompiledPlan
from ..runtime.scalars import as_numpy_scalar

# For `?` axes: the first that keeps every argument within MAX_ELEMENTS. Speed matters at large sizes.
DEFAULT_SIZES = (4096, 1024, 256, 64, 16, 4)
MAX_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Subject:
    name: str
    at: Callable[[Level], ModuleOp]
    """The module at a level, which must not be changed."""
    start: Level
    arguments: Sequence[Any]
    card: Card
    notes: Sequence[str] = ()
    """What was assumed about the call."""

    @property
    def target(self) -> Architecture:
        return architecture_of(self.at("ptx"))

    def visit(self, level: Level, kind: type[Operation], visitor: Callable[..., None]) -> None:
        """Run the host plan, but call `visitor(op, frame, *operands)` in place of each such kernel."""
        rules = Rules(HOST)

        @rules.of(host.AllocOp)
        def untouched(op: host.AllocOp) -> Function:
            return allocation(op, zeroed=True)

        @rules.of(kind)
        def kernel(op: Operation) -> Function:
            return lambda *operands: visitor(op, *operands)

        with np.errstate(all="ignore"):
            body = entry_of(self.at(level), self.name).body.block
            Routine(body, rules).run_through(Plan(None, None), arguments=self.arguments)


def card_for(name: str | None) -> Card:
    """The card of this name; or without one, the machine's own if it is known, and else the default."""
    if name is None:
        present = card_name() or ""
        return next((card for card in CARDS.values() if card.name in present), DEFAULT_CARD)
    if (card := CARDS.get(str(name).upper())) is None:
        raise ArgumentError(f"there are no rates for the card {name!r}; choose from {', '.join(CARDS)}")
    return card


def stand_ins(plan: CompiledPlan, given: Sequence[Any]) -> list[Any]:
    """For a call's own arguments, on any device: the same shapes, strides and alignment."""
    return [
        _stand_in(value) if isinstance(value, Array) else as_numpy_scalar(value, FORMATS[parameter.format])
        for parameter, value in zip(plan.parameters, check(plan, given).values)
    ]


def _stand_in(array: Array) -> np.ndarray:
    reach, size = array.byte_range, array.itemsize
    # A copy of a CPU array on a GPU would keep only the alignment that the plan looks at.
    skipped = reach.start % (VECTOR_BYTES if array.device is None else views.ALLOCATION_ALIGNMENT) // size
    memory = views.allocate([skipped + len(reach) // size], dtype_for(FORMATS[array.format]), zeroed=True)
    return views.strided(memory, skipped + (array.address - reach.start) // size, array.shape, array.strides)


def assumed(
    parameters: Sequence[Parameter], size: int | None, shapes: Mapping[int, Sequence[int]]
) -> tuple[list[Any], list[str]]:
    """Dense arguments with `size` for each `?` that `shapes` leaves, and a note on what had to be assumed."""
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
        dtype = dtype_for(FORMATS[parameter.format])
        if parameter.shape is None:
            arguments.append(dtype.type(1))
        else:
            arguments.append(views.allocate(shapes.get(number, _sized(parameter.shape, size)), dtype, True))
    return arguments, notes


def _sized(shape: Sequence[int | None], size: int) -> list[int]:
    return [size if extent is None else extent for extent in shape]
