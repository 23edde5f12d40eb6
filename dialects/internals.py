"""Quicker forms of the xDSL calls that a compilation makes millions of times: create, append, walk and clone.

They build the same IR as xDSL's own, but set its private fields directly. No other module does, and
`tests/dialects/test_internals.py` compares the two, so that an upgrade of xDSL cannot break them silently.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, TypeVar

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, Block, Operation, OpResult, Region, SSAValue, SSAValues, Use

from .definition import Concrete

OpT = TypeVar("OpT", bound=Operation)
Kinds = type[Operation] | tuple[type[Operation], ...]

operands_of = attrgetter("_operands")
"""An op's operands, as a tuple rather than a view."""


class QuickResult(OpResult, metaclass=Concrete):
    """A result that is hashed and compared in C. Like any value, it equals only itself."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__  # pyright: ignore[reportAssignmentType]
    type: Any = property(attrgetter("_type"))
    owner: Any = property(attrgetter("op"))


def create(
    kind: type[OpT],
    operands: Sequence[SSAValue],
    types: Sequence[Attribute],
    properties: dict[str, Attribute],
    location: LocationAttr,
) -> OpT:
    """`kind.create`, for an op with no regions. It keeps `properties`, and adds no defaults to them."""
    op = object.__new__(kind)
    op.properties, op.attributes, op.location = properties, {}, location
    op.parent = op._next_op = op._prev_op = None
    op.regions = ()
    op.results = SSAValues([QuickResult(type, op, index) for index, type in enumerate(types)])
    _use(op, operands)
    return op


def _use(op: Operation, operands: Sequence[SSAValue]) -> None:
    uses = []
    for index, operand in enumerate(operands):
        uses.append(use := Use(op, index, None, first := operand.first_use))
        if first is not None:
            first._prev_use = use
        operand.first_use = use
    op._operands, op._operand_uses = SSAValues(operands), tuple(uses)


def append(block: Block, op: Operation) -> None:
    """`block.add_op`, for a new op."""
    if (last := block._last_op) is None:
        block._first_op = op
    else:
        last._next_op, op._prev_op = op, last
    op.parent, block._last_op = block, op


def walk(top: Operation, closed: Kinds = ()) -> list[Operation]:
    """`list(top.walk())`, without the contents of the `closed` ops inside it."""
    found = [top]

    def add_inside(parent: Operation) -> None:
        for region in parent.regions:
            block = region._first_block
            while block is not None:
                op = block._first_op
                while op is not None:
                    found.append(op)
                    if op.regions and not isinstance(op, closed):
                        add_inside(op)
                    op = op._next_op
                block = block._next_block

    add_inside(top)
    return found


def clone(op: OpT, values: dict[SSAValue, SSAValue] | None = None, closed: Kinds = ()) -> OpT:
    """`op.clone(values)`, for IR with no branches, in which each value is defined before it is used.

    The copies of `closed` ops have no regions.
    """
    values = {} if values is None else values
    operands = [values.get(x, x) for x in op._operands]
    copy = create(type(op), operands, [x._type for x in op.results], op.properties.copy(), op.location)
    copy.attributes.update(op.attributes)
    for old, new in zip(op.results, copy.results):
        values[old], new._name = new, old._name
    for region in op.regions if op.regions and not isinstance(op, closed) else ():
        copy.add_region(Region([_clone_block(block, values, closed) for block in region.blocks]))
    return copy


def _clone_block(block: Block, values: dict[SSAValue, SSAValue], closed: Kinds) -> Block:
    copy = Block(arg_types=[x._type for x in block.args])
    for old, new in zip(block.args, copy.args):
        values[old], new._name, new.location = new, old._name, old.location
    op = block._first_op
    while op is not None:
        append(copy, clone(op, values, closed))
        op = op._next_op
    return copy
