"""Quicker forms of the xDSL calls that a compilation makes millions of times.

They build the same IR as xDSL's own, but set its private fields directly. No other module does, and
`tests/dialects/test_internals.py` compares the two, so that an upgrade of xDSL cannot break them silently.
"""

from abc import ABCMeta
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any, TypeVar

from xdsl.dialects.builtin import DenseArrayBase, LocationAttr, UnknownLoc, i32
from xdsl.ir import Attribute, Block, Operation, OpResult, Region, SSAValue, SSAValues, Use
from xdsl.irdl import AttrSizedOperandSegments, IRDLOperation, VarIRConstruct
from xdsl.irdl.operations import BaseAttrAccessor, BeforeVariadicSingleAccessor
from xdsl.traits import IsolatedFromAbove

OpT = TypeVar("OpT", bound=Operation)
Kinds = type[Operation] | tuple[type[Operation], ...]

operands_of = attrgetter("_operands")
"""An op's operands, as a tuple rather than a view."""
_NOWHERE = UnknownLoc()


class Concrete(ABCMeta):
    """The metaclass of classes that have no virtual subclasses.

    `isinstance` then runs in C. With xDSL's `ABCMeta` it would take a tenth of the compile time.
    """

    __instancecheck__ = type.__instancecheck__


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
    _fill(op := object.__new__(kind), operands, types, properties, location)
    return op


def _fill(
    op: Operation,
    operands: Sequence[SSAValue],
    types: Sequence[Attribute],
    properties: dict[str, Attribute],
    location: LocationAttr,
) -> None:
    op.properties, op.attributes, op.location = properties, {}, location
    op.parent = op._next_op = op._prev_op = None
    op.regions = ()
    op.results = SSAValues([QuickResult(type, op, index) for index, type in enumerate(types)])
    uses = []
    for index, operand in enumerate(operands):
        uses.append(use := Use(op, index, None, first := operand.first_use))
        if first is not None:
            first._prev_use = use
        operand.first_use = use
    op._operands, op._operand_uses = SSAValues(operands), tuple(uses)


def _flattened(groups: Sequence[Any]) -> tuple[list[Any], tuple[int, ...]]:
    """The members of an op's groups of operands or results, and the size of each group."""
    members, sizes = [], []
    for group in groups:
        own = () if group is None else tuple(group) if hasattr(group, "__iter__") else (group,)
        members += own
        sizes.append(len(own))
    return members, tuple(sizes)


@lru_cache(1024)
def _segments(sizes: tuple[int, ...]) -> DenseArrayBase:
    return DenseArrayBase.from_list(i32, sizes)


@cache
def _is_segmented(kind: type[IRDLOperation]) -> bool | None:
    """Whether a property holds the sizes of its groups of operands. None if it has other options."""
    options = list(kind.get_irdl_definition().options)
    return bool(options) if options in ([], [AttrSizedOperandSegments(as_property=True)]) else None


class QuickOp(IRDLOperation, metaclass=Concrete):
    """An op that is hashed in C, and whose constructor leaves it to the verifier to count its operands."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__  # pyright: ignore[reportAssignmentType]

    def __init__(
        self,
        *,
        operands: Sequence[SSAValue | Operation | Sequence[SSAValue | Operation] | None] | None = None,
        result_types: Sequence[Attribute | Sequence[Attribute] | None] | None = None,
        properties: Mapping[str, Attribute | None] | None = None,
        **rest: Any,
    ) -> None:
        if rest or (segmented := _is_segmented(type(self))) is None:
            super().__init__(operands=operands, result_types=result_types, properties=properties, **rest)
            return
        values, sizes = _flattened(operands or ())
        values = [SSAValue.get(x) if hasattr(x, "results") else x for x in values]
        given = {name: x for name, x in (properties or {}).items() if x is not None}
        if segmented:
            given[AttrSizedOperandSegments.attribute_name] = _segments(sizes)
        _fill(self, values, _flattened(result_types or ())[0], given, _NOWHERE)
        self.__post_init__()


def speed_up_accessors(kind: type[OpT]) -> type[OpT]:
    """Make each named operand and result of an op's class take one call to read, and not five."""

    def quicker(accessor: BaseAttrAccessor | BeforeVariadicSingleAccessor) -> property:
        values = operands_of if accessor.construct is VarIRConstruct.OPERAND else attrgetter("results")
        if isinstance(accessor, BeforeVariadicSingleAccessor):
            return property(lambda op: tuple.__getitem__(values(op), accessor.idx))
        name = accessor.option.attribute_name
        holder: Any = accessor.option.container
        return property(lambda op: accessor.index(_sizes(holder(op)[name].data.data), values(op)))

    for name, accessor in list(vars(kind).items()):
        is_common = isinstance(accessor, BaseAttrAccessor | BeforeVariadicSingleAccessor)
        if is_common and accessor.construct in (VarIRConstruct.OPERAND, VarIRConstruct.RESULT):
            setattr(kind, name, quicker(accessor))
    return kind


@lru_cache(1024)
def _sizes(segments: bytes) -> tuple[int, ...]:
    return tuple(i32.iter_unpack(segments))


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


class QuickIsolation(IsolatedFromAbove):
    """It looks each operand up in a set, and leaves only a fault for xDSL's search to describe."""

    def verify(self, op: Operation) -> None:
        ops = walk(op)[1:]
        owners = {*ops, *(x.parent for x in ops)}
        if not owners.issuperset([value.owner for x in ops for value in x._operands]):
            super().verify(op)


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
