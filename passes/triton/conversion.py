"""The walk that converts the body of a Triton kernel, op by op, into the body of a `tile.grid`.

A tensor whose elements are all equal stays a scalar until an op needs a tile. Integers are signed, and an op
that reads them as unsigned converts them first.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from xdsl.dialects.builtin import IntegerType, Signedness
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from ...dialects import tile
from ...dialects.builder import Builder
from ...dialects.location import refuse
from ...dialects.triton.types import shape_of
from ..analysis.effects import is_pure
from ..analysis.flow import is_inside, is_tile, terminator
from ..rewriting import backward_slice, body_of, move
from .storages import Storage


class Pointer(NamedTuple):
    """A pointer, or a tensor of them: the element `start + offsets` of the storage numbered `which`.

    `start` is a scalar and `offsets` a tile, so a loop that moves all the pointers alike adds only scalars.
    """

    storages: tuple[Storage, ...]
    which: SSAValue
    start: SSAValue
    offsets: SSAValue | None = None


class Descriptor(NamedTuple):
    view: SSAValue
    fill: SSAValue


Value = SSAValue | Pointer | Descriptor
Rule = Callable[["Conversion", Any], Value | list[Value] | None]
RuleT = TypeVar("RuleT", bound=Rule)
RULES: dict[str, Rule] = {}


def converts(*kinds: type[Operation] | str) -> Callable[[RuleT], RuleT]:
    """Register a rule. It returns what the op's only result becomes, or a list for any other number."""

    def register(rule: RuleT) -> RuleT:
        RULES.update({kind if isinstance(kind, str) else kind.name: rule for kind in kinds})
        return rule

    return register


class Conversion:
    def __init__(
        self,
        builder: Builder,
        grid: tile.GridOp,
        storages: dict[SSAValue, set[Storage]],
        one_device: bool,
    ) -> None:
        self.builder, self.grid, self.storages, self.one_device = builder, grid, storages, one_device
        self.values: dict[SSAValue, Value] = {}

    def __getitem__(self, value: SSAValue) -> SSAValue:
        """The scalar or tile that a number or a tensor of numbers has become."""
        if not isinstance(converted := self.values[value], SSAValue):
            raise VerifyException(f"needs numbers, not {value.type}")
        return converted

    def optional(self, value: SSAValue | None) -> SSAValue | None:
        return None if value is None else self[value]

    def tile(self, value: SSAValue) -> SSAValue:
        """The same, with all the elements of a tensor present."""
        return self.builder.broadcast(self[value], shape_of(value.type))

    def pointer(self, value: SSAValue) -> Pointer:
        if not isinstance(converted := self.values[value], Pointer):
            raise VerifyException(f"needs pointers, not {value.type}")
        return converted

    def define(self, originals: Sequence[SSAValue], converted: Sequence[Value]) -> None:
        for original, value in zip(originals, converted, strict=True):
            if isinstance(value, SSAValue) and not value.name_hint:
                value.name_hint = original.name_hint
            self.values[original] = value

    def block(self, block: Block, arguments: Sequence[Value] = ()) -> Sequence[SSAValue]:
        """Convert a block's ops, and return the operands of its terminator, which are not yet looked up."""
        self.define(block.args, arguments)
        outer = self.builder.location
        for op in body_of(block):
            if (rule := RULES.get(op.name)) is None:
                raise refuse(op, f"{op.name} is not supported in a Triton kernel")
            self.builder.location = op.location
            try:
                results = rule(self, op)
            except VerifyException as error:
                raise refuse(op, f"{op.name} {error}") from None
            self.define(op.results, results if isinstance(results, list) else [results] if results else [])
        self.builder.location = outer
        return terminator(block).operands

    @contextmanager
    def inside(self, block: Block) -> Iterator[Builder]:
        outer, self.builder = self.builder, self.builder.at_end(block)
        yield self.builder
        self.builder = outer


def hoist(value: SSAValue, grid: tile.GridOp) -> bool:
    """Move a value's computation to the host plan if that is possible, and return whether it is there."""
    ops = backward_slice([value], lambda op: is_pure(op) and grid.is_ancestor(op))
    made = {result for op in ops for result in op.results}
    read = {value, *(x for op in ops for x in op.operands)} - made
    if any(map(is_tile, made)) or any(is_inside(x, grid) for x in read):
        return False
    move(ops, Builder.before(grid))
    return True


def unsigned(builder: Builder, value: SSAValue) -> SSAValue:
    """The same bits, as an unsigned integer. A bool already counts as one."""
    element = tile.element_of(value.type)
    if not isinstance(element, IntegerType) or element.width.data == 1:
        return value
    return builder.convert(value, IntegerType(element.width.data, Signedness.UNSIGNED))


def bitcast(builder: Builder, value: SSAValue, element: Attribute) -> SSAValue:
    if tile.element_of(value.type) == element:
        return value
    return builder.value(tile.BitcastOp(value, tile.with_element(value.type, element)))
