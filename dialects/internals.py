"""Quicker forms of the xDSL calls that a compilation makes millions of times.

They build the same IR as xDSL's own, but set its private fields directly. No other module does, and
`tests/dialects/test_internals.py` compares the two, so that an upgrade of xDSL cannot break them silently.
"""

from abc import ABCMeta
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import DenseArrayBase, DenseIntOrFPElementsAttr, LocationAttr, UnknownLoc, i32
from xdsl.ir import Attribute, Block, BlockArgument, Operation, OpResult, Region, SSAValue, SSAValues, Use
from xdsl.irdl import AttrSizedOperandSegments, IRDLOperation, VarIRConstruct
from xdsl.irdl.operations import (
    BaseAccessor,
    BaseAttrAccessor,
    BeforeVariadicSingleAccessor,
    OptionalPropertyAccessor,
    PropertyAccessor,
)
from xdsl.rewriter import Rewriter
from xdsl.traits import IsolatedFromAbove, OpTrait

OpT = TypeVar("OpT", bound=Operation)
IRDLOpT = TypeVar("IRDLOpT", bound=IRDLOperation)
Kinds = type[Operation] | tuple[type[Operation], ...]

operands_of = attrgetter("_operands")
"""An op's operands, as a tuple rather than a view."""
NOWHERE = UnknownLoc()
_first_use, _type = attrgetter("first_use"), attrgetter("_type")
_new, _item = object.__new__, tuple.__getitem__
_VALUES = {VarIRConstruct.OPERAND: operands_of, VarIRConstruct.RESULT: attrgetter("results")}
_MAX_FORMS = 1024


class Concrete(ABCMeta):
    """The metaclass of classes that have no virtual subclasses.

    `isinstance` then runs in C. With xDSL's `ABCMeta` it would take a tenth of the compile time.
    """

    __instancecheck__ = type.__instancecheck__


# Passes test for these more often than for any of ours. None has subclasses.
for _kind in (Block, scf.ForOp, scf.IfOp, scf.WhileOp, scf.YieldOp, scf.ConditionOp, arith.ConstantOp):
    _kind.__class__ = Concrete  # pyright: ignore[reportAttributeAccessIssue]


class Interned(Concrete):
    """The metaclass of attributes that are made over and over from equal, hashable arguments.

    Each is then verified once, and is mostly found equal by identity.
    """

    if not TYPE_CHECKING:  # A type checker must still see each class's own constructor.
        __call__ = lru_cache(8192, typed=True)(lambda kind, *arguments: type.__call__(kind, *arguments))


class QuickResult(OpResult, metaclass=Concrete):
    """A result that is hashed and compared in C. Like any value, it equals only itself."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__  # pyright: ignore[reportAssignmentType]
    type: Any = property(attrgetter("_type"))
    owner: Any = property(attrgetter("op"))


class QuickArgument(BlockArgument, metaclass=Concrete):
    """The same for a block's argument."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__  # pyright: ignore[reportAssignmentType]
    type: Any = property(attrgetter("_type"))
    owner: Any = property(attrgetter("block"))


class QuickValues(SSAValues[Any]):
    """It is indexed with one call, and not three."""

    def __getitem__(self, index: Any) -> Any:
        found = _item(self, index)
        return QuickValues(found) if type(index) is slice else found


def create(
    kind: type[OpT],
    operands: Sequence[SSAValue],
    types: Sequence[Attribute],
    properties: dict[str, Attribute],
    location: LocationAttr,
) -> OpT:
    """`kind.create`, for an op with no regions. It keeps `properties`, and adds no defaults to them."""
    _fill(op := _new(kind), operands, types, properties, location)
    return op


def _fill(
    op: Operation,
    operands: Sequence[SSAValue],
    types: Iterable[Attribute],
    properties: dict[str, Attribute],
    location: LocationAttr,
) -> None:
    op.properties, op.attributes, op.location = properties, {}, location
    op.parent = op._next_op = op._prev_op = None
    op.regions = ()
    results, uses = [], []
    for type in types:
        result = _new(QuickResult)
        result.first_use = result._name = None
        result._type, result.op, result.index = type, op, len(results)
        results.append(result)
    for operand in operands:
        use, first = _new(Use), operand.first_use
        use._operation, use._index = op, len(uses)
        use._prev_use, use._next_use = None, first
        if first is not None:
            first._prev_use = use
        operand.first_use = use
        uses.append(use)
    op.results, op._operands, op._operand_uses = QuickValues(results), QuickValues(operands), tuple(uses)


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
        _fill(self, values, _flattened(result_types or ())[0], given, NOWHERE)
        if _has_defaults(type(self)):
            self.__post_init__()

    def parent_op(self) -> Operation | None:
        return parent_of(self)

    def walk(self, *, reverse: bool = False, region_first: bool = False) -> Iterator[Operation]:
        if reverse or region_first:
            return super().walk(reverse=reverse, region_first=region_first)
        return _walked(self)


@cache
def _has_defaults(kind: type[IRDLOperation]) -> bool:
    definition = kind.get_irdl_definition()
    fields = *definition.properties.values(), *definition.attributes.values()
    is_own = kind.__post_init__ is not IRDLOperation.__post_init__
    return is_own or any(field.default_value is not None for field in fields)


def _walked(top: Operation) -> Iterator[Operation]:
    """As in xDSL, the caller may erase the op that it was last given."""
    waiting: list[Operation | None] = []
    op = top
    while True:
        yield op
        for region in reversed(op.regions):
            waiting += [block._first_op for block in reversed(region.blocks)]
        while waiting and waiting[-1] is None:
            waiting.pop()
        if not waiting or (op := waiting[-1]) is None:
            return
        waiting[-1] = op._next_op


def top_of(op: Operation) -> Any:
    """`op.get_toplevel_object()`."""
    node: Any = op
    while (parent := node.parent) is not None:
        node = parent
    return node


def parent_of(op: Operation) -> Operation | None:
    """`op.parent_op()`."""
    block = op.parent
    return None if block is None or block.parent is None else block.parent.parent


def once_per_form(check: Callable[[Operation], None]) -> Callable[[Operation], None]:
    """Skip a check for an op whose types and properties are those of one that has passed it."""
    passed: dict[Hashable, object] = {}  # It holds on to the attributes whose identities are in its keys.

    def checked(op: Operation) -> None:
        if op.regions or op.attributes or op._successors:
            return check(op)
        parts = (*map(_type, op._operands), *map(_type, op.results), *op.properties.values())
        if (form := (type(op), len(op.results), *op.properties, *map(id, parts))) not in passed:
            check(op)
            if len(passed) >= _MAX_FORMS:
                passed.clear()
            if DenseIntOrFPElementsAttr not in map(type, parts):  # It may be a model's weights.
                passed[form] = parts

    return checked


def speed_up(kind: type[IRDLOpT]) -> type[IRDLOpT]:
    """Make each named field of an op's class take one call to read, and check its definition once a form."""
    for name, accessor in list(vars(kind).items()):
        if getter := _getter(accessor):
            setattr(kind, name, property(getter, accessor.__set__))
    definition = kind.get_irdl_definition()
    fields = once_per_form(definition.verify)
    traits = cache(lambda: [x for x in definition.traits if type(x).verify is not OpTrait.verify])

    def verify(op: Operation) -> None:
        fields(op)
        for trait in () if op.regions else traits():  # These may depend on where the op is.
            trait.verify(op)

    definition.verify = verify
    return kind


def _getter(accessor: Any) -> Callable[[Any], Any] | None:
    if isinstance(accessor, PropertyAccessor):
        name = accessor.property_name
        return lambda op: op.properties[name]
    if isinstance(accessor, OptionalPropertyAccessor):
        name, default = accessor.property_name, accessor.default_value
        return lambda op: op.properties.get(name, default)
    construct = getattr(accessor, "construct", None)
    if isinstance(accessor, BeforeVariadicSingleAccessor) and construct in _VALUES:
        values, index = _VALUES[construct], accessor.idx
        return lambda op: _item(values(op), index)
    if isinstance(accessor, BaseAccessor) and construct in _VALUES:
        values = _VALUES[construct]
        return lambda op: accessor.index(values(op))
    if isinstance(accessor, BaseAttrAccessor) and construct in _VALUES:
        values, name = _VALUES[construct], accessor.option.attribute_name
        holder = attrgetter("properties" if accessor.option.as_property else "attributes")
        return lambda op: accessor.index(_sizes(holder(op)[name].data.data), values(op))
    return None


@lru_cache(1024)
def _sizes(segments: bytes) -> tuple[int, ...]:
    return tuple(i32.iter_unpack(segments))


def block_of(types: Iterable[Attribute]) -> Block:
    """`Block(arg_types=types)`."""
    block = Block()
    block._args = tuple([QuickArgument(type, block, index, NOWHERE) for index, type in enumerate(types)])
    return block


def append(block: Block, op: Operation) -> None:
    """`block.add_op`, for a new op."""
    if (last := block._last_op) is None:
        block._first_op = op
    else:
        last._next_op, op._prev_op = op, last
    op.parent, block._last_op = block, op


def insert_before(later: Operation, op: Operation) -> None:
    """`Rewriter.insert_op`, for a new op."""
    assert later.parent is not None
    if (earlier := later._prev_op) is None:
        later.parent._first_op = op
    else:
        earlier._next_op = op
    op.parent, op._prev_op, op._next_op, later._prev_op = later.parent, earlier, later, op


def erase(op: Operation, safe: bool = True) -> None:
    """`Rewriter.erase_op`."""
    block, before, after = op.parent, op._prev_op, op._next_op
    if block is None or op.regions or op._successors or is_used(op):
        return Rewriter.erase_op(op, safe)
    if before is None:
        block._first_op = after
    else:
        before._next_op = after
    if after is None:
        block._last_op = before
    else:
        after._prev_op = before
    for operand, use in zip(op._operands, op._operand_uses):
        operand.remove_use(use)
    op.parent = op._prev_op = op._next_op = None
    op._operand_uses = ()


def retyped(value: SSAValue, type: Attribute) -> SSAValue:
    """`Rewriter.replace_value_with_new_type`."""
    if not isinstance(value, OpResult):
        return Rewriter.replace_value_with_new_type(value, type)
    new, results = QuickResult(type, value.op, value.index), list(value.op.results)
    results[value.index], new._name = new, value._name
    value.op.results = QuickValues(results)
    replace_uses(value, new)
    return new


def replace_uses(old: SSAValue, new: SSAValue) -> None:
    """`old.replace_all_uses_with(new)`."""
    if old is new:
        return
    use, old.first_use = old.first_use, None
    while use is not None:
        following, operands = use._next_use, list(use._operation._operands)
        operands[use._index] = new
        use._operation._operands = QuickValues(operands)
        new.add_use(use)
        use = following
    if new._name is None and old._name is not None:
        new.name_hint = old._name


def is_used(op: Operation) -> bool:
    return any(map(_first_use, op.results))


def users_of(value: SSAValue) -> Iterator[Operation]:
    """The op of each of a value's uses."""
    use = value.first_use
    while use is not None:
        yield use._operation
        use = use._next_use


def ops_in(block: Block) -> list[Operation]:
    """`list(block.ops)`."""
    found, op = [], block._first_op
    while op is not None:
        found.append(op)
        op = op._next_op
    return found


def walk(top: Operation, closed: Kinds = ()) -> list[Operation]:
    """`list(top.walk())`, without the contents of the `closed` ops inside it."""
    _add_inside(top, closed, found := [top])
    return found


def _add_inside(parent: Operation, closed: Kinds, found: list[Operation]) -> None:
    """This is no closure, since one that calls itself would keep `found` alive until a collection."""
    for region in parent.regions:
        block = region._first_block
        while block is not None:
            op = block._first_op
            while op is not None:
                found.append(op)
                if op.regions and not isinstance(op, closed):
                    _add_inside(op, closed, found)
                op = op._next_op
            block = block._next_block


class QuickIsolation(IsolatedFromAbove):
    """It looks each operand up in a set, and leaves only a fault for xDSL's search to describe."""

    def verify(self, op: Operation) -> None:
        ops = walk(op)[1:]
        owners = {*ops, *map(attrgetter("parent"), ops)}
        if not owners.issuperset([value.owner for x in ops for value in x._operands]):
            super().verify(op)


def clone(op: OpT, values: dict[SSAValue, SSAValue] | None = None, closed: Kinds = ()) -> OpT:
    """`op.clone(values)`, for IR with no branches, in which each value is defined before it is used.

    The copies of `closed` ops have no regions.
    """
    values = {} if values is None else values
    operands = tuple(map(values.get, op._operands, op._operands))
    _fill(copy := _new(type(op)), operands, map(_type, op.results), op.properties.copy(), op.location)
    copy.attributes.update(op.attributes)
    for old, new in zip(op.results, copy.results):
        values[old], new._name = new, old._name
    for region in op.regions if op.regions and not isinstance(op, closed) else ():
        copy.add_region(Region([_clone_block(block, values, closed) for block in region.blocks]))
    return copy


def _clone_block(block: Block, values: dict[SSAValue, SSAValue], closed: Kinds) -> Block:
    copy = block_of(map(_type, block.args))
    for old, new in zip(block.args, copy.args):
        values[old], new._name, new.location = new, old._name, old.location
    op = block._first_op
    while op is not None:
        append(copy, clone(op, values, closed))
        op = op._next_op
    return copy
