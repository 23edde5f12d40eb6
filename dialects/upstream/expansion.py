"""Builds the simpler ops that replace an op as it is read: tensors from formulas, and inlined regions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Self

from xdsl.dialects import arith, memref, scf, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    DenseIntOrFPElementsAttr,
    MemRefType,
    TensorType,
    i1,
)
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineExpr, AffineMap
from xdsl.irdl import IRDLOperation
from xdsl.rewriter import InsertPoint
from xdsl.utils.exceptions import VerifyException

from ..builder import INDEX, Builder, Operand, integer_of
from . import linalg
from .constants import first_element
from .shapes import element_of, listed, shape_of

Values = Sequence[SSAValue]
Replacement = tuple[list[Operation], Values]
"""The new ops, and the values that replace the old op's results."""


class Sugar(IRDLOperation, ABC):
    """An op that is expanded into others as soon as it is read, so that no pass has to know it."""

    @abstractmethod
    def expand(self) -> Replacement: ...


def dim(array: SSAValue, axis: SSAValue) -> Operation:
    return (tensor.DimOp if isinstance(array.type, TensorType) else memref.DimOp)(array, axis)


class Expansion(Builder):
    """Collects new ops in a block of its own, until `replacement` hands them over."""

    @classmethod
    def start(cls) -> Self:
        return cls(InsertPoint.at_end(Block()))

    def replacement(self, op: Operation, results: Values) -> Replacement:
        """The ops built so far, and the results as the types of `op`'s own."""
        if len(results) != len(op.results):
            raise VerifyException(f"has {len(op.results)} results, but its operands give {len(results)}")
        results = [self._as(value, type) for value, type in zip(results, op.result_types)]
        block = self.point.block
        return [block.detach_op(new) for new in list(block.ops)], results

    def _as(self, value: SSAValue, type: Attribute) -> SSAValue:
        if value.type == type:
            return value
        if not isinstance(type, TensorType) or not isinstance(value.type, TensorType):
            raise VerifyException(f"its result is {type}, but its operands give {value.type}")
        return self.value(tensor.CastOp(value, type))

    def size(self, array: SSAValue, axis: int) -> SSAValue:
        extent = shape_of(array.type)[axis]
        return (
            self.value(dim(array, self.constant(axis))) if extent == DYNAMIC_INDEX else self.constant(extent)
        )

    def sizes(self, array: SSAValue) -> list[SSAValue]:
        return [self.size(array, axis) for axis in range(len(shape_of(array.type)))]

    def mixed(self, numbers: Sequence[int], values: Values) -> list[SSAValue]:
        """A list as upstream stores it: numbers, with `DYNAMIC_INDEX` in the place of each value."""
        if numbers.count(DYNAMIC_INDEX) != len(values):
            raise VerifyException(f"has {len(values)} operands for its sizes, but needs one for each `?`")
        rest = iter(values)
        return [next(rest) if x == DYNAMIC_INDEX else self.constant(x) for x in numbers]

    def product(self, factors: Sequence[Operand]) -> SSAValue:
        return self.operand(reduce(self.mul, factors, 1))

    def unflatten(self, position: SSAValue, sizes: Sequence[Operand]) -> list[SSAValue]:
        """The indices of the element at a row-major position."""
        indices: list[SSAValue] = []
        for size in reversed(sizes[1:]):
            indices.append(self.apply("rem", position, size))
            position = self.apply("div", position, size)
        return [position, *reversed(indices)][: len(sizes)]

    def all_of(self, conditions: Values) -> SSAValue:
        return reduce(lambda a, b: self.apply("and", a, b), conditions, self.constant(True, i1))

    def below(self, index: SSAValue, limit: Operand) -> SSAValue:
        """Whether `0 <= index < limit`."""
        return self.apply("and", self.apply("ge", index, 0), self.apply("lt", index, limit))

    def select(self, condition: SSAValue, then: Operand, otherwise: Operand) -> SSAValue:
        return self.value(arith.SelectOp(condition, self.operand(then), self.operand(otherwise)))

    def choose(self, condition: SSAValue, then: Callable[[Self], SSAValue], otherwise: SSAValue) -> SSAValue:
        """Like `select`, but the first choice is computed only where the condition holds."""
        return self.branch(condition, lambda inner: [then(inner)], lambda _: [otherwise])[0]

    def cast_index(self, value: SSAValue, type: Attribute = INDEX) -> SSAValue:
        return value if value.type == type else self.value(arith.IndexCastOp(value, type))

    def extract(self, array: SSAValue, at: Sequence[Operand]) -> SSAValue:
        return self.value(tensor.ExtractOp(array, self.indices(at), element_of(array.type)))

    def empty(self, sizes: Sequence[Operand], element: Attribute) -> SSAValue:
        values = self.indices(sizes)
        shape = [DYNAMIC_INDEX if (known := integer_of(x)) is None else known for x in values]
        dynamic = [value for value, extent in zip(values, shape) if extent == DYNAMIC_INDEX]
        return self.value(tensor.EmptyOp(dynamic, TensorType(element, shape)))

    def _body(self, rank: int) -> tuple[Block, Self, list[SSAValue]]:
        inner = self.at_end(block := Block())
        return block, inner, [inner.value(linalg.IndexOp(loop)) for loop in range(rank)]

    def generate(self, sizes: Sequence[Operand], formula: Callable[[Self, Values], SSAValue]) -> SSAValue:
        """The tensor whose element at `at` is `formula(builder, at)`."""
        block, inner, at = self._body(len(sizes))
        inner.insert(linalg.YieldOp(element := formula(inner, at)))
        block.insert_arg(element.type, 0)
        maps, loops = [AffineMap.identity(len(sizes))], [linalg.Iterator.PARALLEL] * len(sizes)
        return self.value(linalg.GenericOp([], [self.empty(sizes, element.type)], Region(block), maps, loops))

    def sum(
        self,
        sizes: Sequence[Operand],
        count: Operand,
        term: Callable[[Self, Values, SSAValue], SSAValue],
    ) -> SSAValue:
        """The integer tensor whose element at `at` is the sum of `term(builder, at, j)` for `j < count`."""
        rank = len(sizes)
        block, inner, (*at, j) = self._body(rank + 1)
        value = term(inner, at, j)
        block.insert_arg(i1, 0)
        inner.insert(linalg.YieldOp(inner.add(block.insert_arg(value.type, 1), value)))
        zeros = self.generate(sizes, lambda inner, _: inner.constant(0, value.type))
        *kept, folded = map(AffineExpr.dimension, range(rank + 1))
        maps = [AffineMap(rank + 1, 0, (folded,)), AffineMap(rank + 1, 0, tuple(kept))]
        loops = [linalg.Iterator.PARALLEL] * rank + [linalg.Iterator.REDUCTION]
        return self.value(linalg.GenericOp([self.empty([count], i1)], [zeros], Region(block), maps, loops))

    def nest(
        self,
        bounds: Sequence[tuple[Operand, Operand, Operand]],
        firsts: Values,
        body: Callable[[Self, Values, Values], Values],
    ) -> Values:
        """Nested `scf.for` loops. `body` takes a builder, all their counters and the carried values."""

        def within(outer: Self, counters: Values, carried: Values) -> Values:
            if len(counters) == len(bounds):
                return body(outer, counters, carried)
            start, stop, step = bounds[len(counters)]
            return outer.loop(start, stop, step, carried, lambda b, i, more: within(b, [*counters, i], more))

        return within(self, (), firsts)

    def repeat(
        self, firsts: Values, test: Callable[..., SSAValue], step: Callable[..., Values]
    ) -> Sequence[SSAValue]:
        """An `scf.while`. Both functions take a builder and the carried values."""
        types = [value.type for value in firsts]
        before, after = Block(arg_types=types), Block(arg_types=types)
        before.add_op(scf.ConditionOp(test(self.at_end(before), *before.args), *before.args))
        after.add_op(scf.YieldOp(*step(self.at_end(after), *after.args)))
        return self.insert(scf.WhileOp(firsts, types, Region(before), Region(after))).results

    def absorb(self, block: Block, arguments: Values) -> Operation:
        """Move a block's ops here, with values for its arguments. Its terminator stays, and is returned."""
        if [value.type for value in arguments] != list(block.arg_types) or block.last_op is None:
            raise VerifyException(
                f"its body must take {listed([x.type for x in arguments])}, and end in a terminator"
            )
        for argument, value in zip(block.args, arguments):
            argument.replace_all_uses_with(value)
        *ops, end = block.ops
        for op in ops:
            self.insert(block.detach_op(op))
        return end

    def call(
        self, block: Block, arguments: Values, outer: Mapping[SSAValue, SSAValue] | None = None
    ) -> list[SSAValue]:
        """Copy a block that computes scalars, and give what it yields.

        StableHLO writes a scalar as a tensor with no axes. The copy has plain scalars in place of those.
        """
        if [value.type for value in arguments] != list(map(element_of, block.arg_types)) or not block.last_op:
            raise VerifyException(
                f"its body must take {listed([x.type for x in arguments])}, and end in a terminator"
            )
        values: dict[SSAValue, SSAValue] = {**(outer or {}), **dict(zip(block.args, arguments))}

        def scalar(value: SSAValue) -> SSAValue:
            if value in values:
                return values[value]
            return self.extract(value, ()) if is_boxed(value.type) else value

        *ops, end = block.ops
        for op in ops:
            if any(is_boxed(value.type) and value in values for value in op.operands) or any(
                map(is_boxed, op.result_types)
            ):
                values.update(zip(op.results, self._unboxed(op, scalar, values)))
            else:
                self.insert(op.clone(values))
        return [scalar(value) for value in end.operands]

    def _unboxed(
        self, op: Operation, scalar: Callable[[SSAValue], SSAValue], copies: Mapping[SSAValue, SSAValue]
    ) -> Values:
        if any(shape_of(type) or isinstance(type, MemRefType) for type in op.operand_types):
            raise VerifyException(f"its body may only compute scalars, but has {op.name} on whole arrays")
        match op:
            case tensor.EmptyOp():
                return [self.constant(0, element_of(op.tensor.type))]
            case arith.ConstantOp(value=DenseIntOrFPElementsAttr() as elements):
                return [self.value(arith.ConstantOp(first_element(elements)))]
            case tensor.ExtractOp() | tensor.FromElementsOp() | tensor.SplatOp():
                return [scalar(op.operands[0])]
            case linalg.StructuredOp():
                return self.call(op.body.block, [scalar(value) for value in op.operands], copies)
        raise VerifyException(f"its body may only compute scalars, but has {op.name}")


def is_boxed(type: Attribute) -> bool:
    """Whether it is a tensor with no axes."""
    return isinstance(type, TensorType) and not type.get_shape()


def replaced(items: Sequence[Operand], position: int, *new: Operand) -> list[Operand]:
    return [*items[:position], *new, *items[position + 1 :]]
