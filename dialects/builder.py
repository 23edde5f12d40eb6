"""An IR builder that tracks an insertion point and a source location, and folds integer arithmetic."""

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Self, TypeVar

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, LocationAttr, UnknownLoc, i1, i64
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from . import tile
from .internals import NOWHERE, append, block_of, create, insert_before
from .tile.functions import COMPARISONS
from .tile.types import INDEX as INDEX

OpT = TypeVar("OpT", bound=Operation)
Operand = SSAValue | float
"""A value, or a Python number that takes the type of the other operands."""


def _truncating(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


FOLDS: dict[str, Callable[[int, int], int]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "floordiv", "mod", "xor", *COMPARISONS)
    },
    "and": operator.and_,
    "or": operator.or_,
    "min": min,
    "max": max,
    "div": _truncating,
    "rem": lambda a, b: a - b * _truncating(a, b),
}
_DIVISIONS = ("div", "rem", "floordiv", "mod")
_RIGHT_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "div": 1, "floordiv": 1, "or": 0, "xor": 0}
_ARITH = {
    "add": arith.AddiOp,
    "sub": arith.SubiOp,
    "mul": arith.MuliOp,
    "div": arith.DivSIOp,
    "rem": arith.RemSIOp,
    "min": arith.MinSIOp,
    "max": arith.MaxSIOp,
    "and": arith.AndIOp,
    "or": arith.OrIOp,
    "xor": arith.XOrIOp,
}


def _wrapped(value: int, type: Attribute) -> int:
    return tile.dtype_of(type).wrap(value)


@lru_cache(1024)
def _integer_constant(value: int, type: Attribute) -> tuple[Attribute, str | None]:
    """A constant's attribute, which takes longer to make than its op, and its name."""
    whole = _wrapped(value, type)
    return IntegerAttr(whole, type), f"c{whole}" if whole >= 0 and type != i1 else None  # pyright: ignore


def constant_of(value: SSAValue) -> float | None:
    """The constant value of a scalar or a splat, or None if it is unknown. True is 1."""
    if type(op := value.owner) is arith.ConstantOp:
        if type(attribute := op.properties["value"]) is IntegerAttr:
            return _wrapped(attribute.value.data, value.type)
        return attribute.value.data if type(attribute) is FloatAttr else None
    match op:
        case tile.SplatOp():
            return constant_of(op.source)
        case tile.ConvertOp() if not tile.dtype_of(value.type).is_float:
            source = integer_of(op.source)
            return None if source is None else _wrapped(source, value.type)
    return None


def integer_of(value: SSAValue) -> int | None:
    known = constant_of(value)
    return known if isinstance(known, int) else None


class Builder:
    """Inserts ops at one point, giving its location to those that have none."""

    def __init__(self, point: InsertPoint, location: LocationAttr | None = None) -> None:
        self.point, self.location = point, location or NOWHERE

    @classmethod
    def before(cls, op: Operation) -> Self:
        return cls(InsertPoint.before(op), op.location)

    @classmethod
    def after(cls, op: Operation) -> Self:
        return cls(InsertPoint.after(op), op.location)

    def at_end(self, block: Block) -> Self:
        return type(self)(InsertPoint.at_end(block), self.location)

    def at_start(self, block: Block) -> Self:
        return type(self)(InsertPoint.at_start(block), self.location)

    def insert(self, op: OpT) -> OpT:
        if type(op.location) is UnknownLoc:
            op.location = self.location
        later, block = self.point.insert_before, self.point.block
        if op.parent or op.regions or (later is not None and later.parent is not block):
            Rewriter.insert_op(op, self.point)
        elif later is None:
            append(block, op)
        else:
            insert_before(later, op)
        return op

    def value(self, op: Operation, name: str | None = None) -> SSAValue:
        """Insert an op that has one result, and return the result."""
        (result,) = self.insert(op).results
        if name:
            result.name_hint = name
        return result

    def constant(self, value: float, type: Attribute = INDEX) -> SSAValue:
        """A scalar, or a splat if `type` is a register tile."""
        if isinstance(type, tile.RegType):
            return self.value(tile.SplatOp(self.constant(value, type.element), type))
        dtype = tile.dtype_of(type)
        if dtype.is_float:
            return self.value(arith.ConstantOp(FloatAttr(float(value), type)))  # pyright: ignore
        if dtype.kind == "unsigned":  # `arith.constant` takes only signless integers.
            return self.value(tile.ConvertOp(self.constant(value, i64), type))
        attribute, name = _integer_constant(int(value), type)
        return self.value(create(arith.ConstantOp, (), [type], {"value": attribute}, self.location), name)

    def operand(self, value: Operand, type: Attribute = INDEX) -> SSAValue:
        return value if isinstance(value, SSAValue) else self.constant(value, type)

    def indices(self, values: Sequence[Operand]) -> list[SSAValue]:
        return [self.operand(value) for value in values]

    def apply(self, function: str, *operands: Operand) -> SSAValue:
        """Apply a function of `tile.elementwise`. Signed scalars use `arith` ops, and are constant-folded."""
        values = [x for x in operands[function == "select" :] if isinstance(x, SSAValue)]
        element = tile.element_of(values[0].type) if values else INDEX
        on_tiles = any(isinstance(x, SSAValue) and isinstance(x.type, tile.RegType) for x in operands)
        kind = tile.dtype_of(element).kind
        logical = kind == "bool" and function in ("and", "or", "xor")
        if not on_tiles and (kind == "signed" or logical) and function in FOLDS:
            left, right = operands
            return self._integer(function, left, right, element)
        return self.value(tile.ElementwiseOp(function, *(self.operand(x, element) for x in operands)))

    def _integer(self, function: str, left: Operand, right: Operand, type: Attribute) -> SSAValue:
        a, b = (integer_of(x) if isinstance(x, SSAValue) else int(x) for x in (left, right))
        if a is not None and b is not None and (b or function not in _DIVISIONS):
            return self.constant(FOLDS[function](a, b), i1 if function in COMPARISONS else type)
        if a is not None and b is None and function in ("add", "mul", "and", "or", "xor"):
            left, right, b = right, left, a
        if b is not None and b == (1 if (function, type) == ("and", i1) else _RIGHT_IDENTITIES.get(function)):
            return self.operand(left, type)
        if (function, b) in (("mul", 0), ("and", 0), ("rem", 1), ("mod", 1)):
            return self.constant(0, type)
        left, right = self.operand(left, type), self.operand(right, type)
        if function in COMPARISONS:
            properties = {"predicate": _integer_constant(COMPARISONS.index(function), i64)[0]}
            return self.value(create(arith.CmpiOp, (left, right), [i1], properties, self.location))
        if function not in _ARITH:
            return self.value(tile.ElementwiseOp(function, left, right))
        op = create(_ARITH[function], (left, right), [left.type], {}, self.location)
        op.__post_init__()  # This sets its default flags.
        return self.value(op)

    def add(self, left: Operand, right: Operand) -> SSAValue:
        return self.apply("add", left, right)

    def sub(self, left: Operand, right: Operand) -> SSAValue:
        return self.apply("sub", left, right)

    def mul(self, left: Operand, right: Operand) -> SSAValue:
        return self.apply("mul", left, right)

    def ceil_div(self, left: Operand, right: Operand) -> SSAValue:
        """Divide, rounding up. The dividend must not be negative, and the divisor must be positive."""
        return self.apply(
            "div", self.add(left, self.sub(right, 1) if isinstance(right, SSAValue) else right - 1), right
        )

    def convert(self, value: SSAValue, element: Attribute) -> SSAValue:
        if tile.element_of(value.type) == element:
            return value
        known = integer_of(value)
        if known is not None and tile.is_scalar(value.type) and tile.dtype_of(element).kind == "signed":
            return self.constant(known, element)
        return self.value(tile.ConvertOp(value, tile.with_element(value.type, element)))

    def broadcast(self, value: SSAValue, shape: Sequence[int]) -> SSAValue:
        """Broadcast a scalar, or a tile of the same rank, to `shape`."""
        if tile.shape_of(value.type) == tuple(shape):
            return value
        kind = tile.BroadcastOp if isinstance(value.type, tile.RegType) else tile.SplatOp
        return self.value(kind(value, tile.RegType(shape, tile.element_of(value.type))))

    def reshape(self, value: SSAValue, shape: Sequence[int]) -> SSAValue:
        if tile.shape_of(value.type) == tuple(shape):
            return value
        return self.value(tile.ReshapeOp(value, tile.RegType(shape, tile.element_of(value.type))))

    def dim(self, view: SSAValue, axis: int) -> SSAValue:
        if (extent := tile.ViewType.of(view).shape[axis]) is not None:
            return self.constant(extent)
        return self.value(tile.DimOp(view, axis))

    def stride(self, view: SSAValue, axis: int) -> SSAValue:
        return self.value(tile.StrideOp(view, axis))

    def view(
        self, base: SSAValue, offset: Operand, sizes: Sequence[Operand], strides: Sequence[Operand]
    ) -> SSAValue:
        extents = self.indices(sizes)
        shape = [integer_of(extent) for extent in extents]
        return self.value(tile.ViewOp(base, self.operand(offset), extents, self.indices(strides), shape))

    def permute(self, view: SSAValue, order: Sequence[int]) -> SSAValue:
        """The view whose axis i is axis `order[i]` of `view`."""
        if list(order) == list(range(tile.ViewType.of(view).rank)):
            return view
        return self.view(view, 0, [self.dim(view, a) for a in order], [self.stride(view, a) for a in order])

    def loop(
        self,
        start: Operand,
        stop: Operand,
        step: Operand,
        carried: Sequence[SSAValue],
        body: Callable[[Self, SSAValue, Sequence[SSAValue]], Sequence[SSAValue]],
    ) -> Sequence[SSAValue]:
        """An `scf.for` whose body is built by `body(builder, counter, carried values)`."""
        type = next((x.type for x in (start, stop, step) if isinstance(x, SSAValue)), INDEX)
        block = block_of([type, *(value.type for value in carried)])
        start, stop, step = (self.operand(x, type) for x in (start, stop, step))
        loop = self.insert(scf.ForOp(start, stop, step, carried, block))
        inner = self.at_end(block)
        inner.insert(scf.YieldOp(*body(inner, block.args[0], block.args[1:])))
        return loop.results

    def branch(
        self,
        condition: SSAValue,
        then: Callable[[Self], Sequence[SSAValue]],
        otherwise: Callable[[Self], Sequence[SSAValue]] = lambda _: (),
    ) -> Sequence[SSAValue]:
        """An `scf.if` whose branches are built by two functions, each of which returns its results."""
        blocks = Block(), Block()
        results: Sequence[SSAValue] = ()
        for block, side in zip(blocks, (then, otherwise)):
            inner = self.at_end(block)
            results = side(inner)
            inner.insert(scf.YieldOp(*results))
        second = Region(blocks[1]) if results or len(blocks[1].ops) > 1 else Region()
        return self.insert(scf.IfOp(condition, [x.type for x in results], Region(blocks[0]), second)).results
