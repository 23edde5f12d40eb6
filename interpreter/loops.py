"""The `loops` dialect, whose ops join those of the host plan.

A value of a formula is an array with one dimension for each loop around it, of extent 1 where it does not
vary. The innermost loop comes first, so that NumPy's broadcasting lines up a value from further out.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import count, product
from math import prod
from typing import Any

import numpy as np
from xdsl.dialects import arith
from xdsl.ir import Operation, SSAValue

from ..dialects import host, loops, tile
from ..dialects.builder import constant_of
from ..dialects.location import where
from ..dialects.loops import PREVIOUS, name_of
from ..dialects.tile.functions import identity
from ..errors import CheckError
from . import elements, views
from .elements import Values, numpy_dtype_of
from .plan import HOST, allocation
from .routine import Frame, Function, failure

MAX_ELEMENTS = 2**22  # A reduction with more terms than this is taken a part at a time.


class _Formula:
    """One run of a body. It has one piece of each axis that is split."""

    def __init__(self, frame: Frame, op: loops.NestOp, pieces: Mapping[SSAValue, range]) -> None:
        self.frame, self.block, self.pieces = frame, op.body.block, pieces
        self.free = loops.FreeVariables(self.block)

    def span(self, axis: SSAValue) -> range:
        return self.pieces.get(axis, range(self.frame[axis]))

    def over(self, axes: Sequence[SSAValue]) -> _AxisValues:
        return _AxisValues(self, None, {}).over({name_of(axis): self.span(axis) for axis in axes})


class _AxisValues:
    """Values for some axes and states, by name. Each result is kept by the outermost scope that can."""

    def __init__(self, formula: _Formula, outer: _AxisValues | None, bound: Mapping[str, Values]) -> None:
        self.formula, self.outer, self.bound = formula, outer, bound
        self.shape: tuple[int, ...] = outer.shape if outer else ()
        self.values: dict[SSAValue, Values] = {}

    def at(self, bound: Mapping[str, Values]) -> _AxisValues:
        return _AxisValues(self.formula, self, bound)

    def over(self, spans: Mapping[str, range]) -> _AxisValues:
        indices = np.ix_(*(np.arange(x.start, x.stop, dtype=np.int64) for x in spans.values()))
        scope = self.at(
            {name: x.reshape(x.shape + (1,) * len(self.shape)) for name, x in zip(spans, indices)}
        )
        scope.shape = (*map(len, spans.values()), *self.shape)
        return scope

    def named(self, name: str) -> Values:
        return self.bound[name] if name in self.bound or not self.outer else self.outer.named(name)

    def home(self, value: SSAValue) -> _AxisValues:
        scope, names = self, set(map(name_of, self.formula.free[value]))
        while scope.outer and names.isdisjoint(scope.bound):
            scope = scope.outer
        return scope

    def __getitem__(self, root: SSAValue) -> Values:
        """Formulas may be deeper than Python's stack, so only their loops recurse."""
        waiting = [root]
        while waiting:
            home, op = self.home(value := waiting[-1]), value.owner
            if value in home.values:
                waiting.pop()
            elif isinstance(op, loops.AxisOp):
                home.values[value] = home.named(op.label.data)
            elif not isinstance(op, Operation) or op.parent is not self.formula.block:
                home.values[value] = self.formula.frame[value]
            elif isinstance(op, loops.FoldOp):
                home.values.update(zip(op.results, home.fold(op)))
            elif isinstance(op, loops.ReduceOp | loops.ScanOp):
                home.values[value] = home.reduce(op) if isinstance(op, loops.ReduceOp) else home.scan(op)
            elif missing := [x for x in op.operands if x not in home.home(x).values]:
                waiting += missing
            else:
                home.values[value] = home.compute(op, [home.home(x).values[x] for x in op.operands])
        return self.home(root).values[root]

    def compute(self, op: Operation, operands: list[Values]) -> Values:
        dtype = numpy_dtype_of(op.results[0].type)
        match op:
            case arith.ConstantOp():
                return dtype.type(constant_of(op.result))
            case loops.IndexOp():
                return _polynomial(op, operands)
            case loops.LoadOp():
                return _load(operands[0], operands[1 : 1 + len(op.indices)])
            case loops.CheckOp():
                if not np.all(operands[1]):
                    raise CheckError(f"{where(op)}: assertion failed: {op.message.data}")
                return operands[0]
            case loops.MultiplyOp():
                return reduce(elements.function("mul", dtype), (elements.convert(x, dtype) for x in operands))
            case loops.StateOp():
                return self.named(op.label.data)
        return elements.evaluator(op)(*operands)  # pyright: ignore[reportOptionalCall]

    def reduce(self, op: loops.ReduceOp) -> Values:
        spans = {name_of(axis): self.formula.span(axis) for axis in op.axes}
        combiner, element_type, dtype = (
            op.combiner.data,
            tile.dtype_of(op.result.type),
            numpy_dtype_of(op.result.type),
        )
        if not all(spans.values()):
            return np.asarray(identity(combiner, element_type)).astype(dtype)
        if combiner == "add" and element_type.bytes >= 4 and (factors := _factors(op.value)):
            inner = self.over(spans)  # The products need not be held at once.
            return _contract(inner.shape, len(spans), *(elements.convert(inner[x], dtype) for x in factors))
        free = [np.shape(self.named(name_of(variable))) for variable in self.formula.free[op.result]]
        shape, (name, span) = np.broadcast_shapes((1,) * len(self.shape), *free), next(iter(spans.items()))
        step = max(MAX_ELEMENTS * len(span) // (prod(shape) * prod(map(len, spans.values()))), 1)
        if any(isinstance(x, loops.ScanOp) and x.axis in op.axes for x in self.formula.block.ops):
            step = len(span)  # A scan needs all the terms before each one.
        totals: list[Values] = []
        for start in range(0, len(span), step):
            inner = self.over(spans | {name: span[start : start + step]})
            terms = np.broadcast_to(inner[op.value], inner.shape[: len(spans)] + shape)
            totals.append(elements.reduce(combiner, terms, tuple(range(len(spans)))).reshape(shape))
            totals = [elements.reduce(combiner, np.stack(totals), 0)[0]]
        return totals[0]

    def scan(self, op: loops.ScanOp) -> Values:
        indices = self[op.axis]
        if not indices.ndim or indices.size == 1:
            return self.at({PREVIOUS: numpy_dtype_of(op.result.type).type(0)})[op.value]
        dimension = indices.shape.index(indices.size) - indices.ndim
        if op.combiner:
            terms, _ = np.broadcast_arrays(self[op.value], indices)
            return elements.scan(op.combiner.data, terms, dimension)
        results = [np.zeros((1,) * indices.ndim, numpy_dtype_of(op.result.type))]
        for index in indices.flat:
            value = self.at({name_of(op.axis): index, PREVIOUS: results[-1]})[op.value]
            results.append(np.broadcast_arrays(value, results[0])[0])
        return np.concatenate(np.broadcast_arrays(*results[1:]), dimension)

    def fold(self, op: loops.FoldOp) -> list[Values]:
        states, names = [self[first] for first in op.firsts], list(map(name_of, op.axes))
        for trip in zip(count()) if op.conditional else product(*map(self.formula.span, op.axes)):
            going = states[0] if op.conditional else True
            if not np.any(going):
                break
            inner = self.at(dict(zip([*names, *op.names], [*map(np.int64, trip), *states])))
            states = [np.where(going, inner[new], old) for new, old in zip(op.nexts, states)]
        return states


def _polynomial(op: loops.IndexOp, operands: Sequence[Values]) -> Values:
    values = dict(zip(op.factors, operands))
    return sum(prod((values[x] for x in factors), start=np.int64(k)) for factors, k in op.terms)


def _exists(array: np.ndarray, indices: Sequence[Values]) -> Values:
    return prod(((at >= 0) & (at < extent) for at, extent in zip(indices, array.shape)), start=np.True_)


def _load(array: np.ndarray, indices: Sequence[Values]) -> Values:
    """Out of range it gives the junk of new memory, which shows if a result depends on it."""
    if np.all(exists := _exists(array, indices)):
        return array[tuple(indices)]
    junk = views.allocate((1,), array.dtype)[0]
    return np.where(
        exists, array[tuple(np.where(exists, at, 0) for at in indices)] if array.size else junk, junk
    )


def _factors(term: SSAValue) -> Sequence[SSAValue]:
    if not isinstance(op := term.owner, Operation):
        return ()
    return op.operands if isinstance(op, loops.MultiplyOp) or tile.function_of(op) == "mul" else ()


def _contract(shape: tuple[int, ...], summed: int, *factors: Values) -> Values:
    """The sum of a product over the first few dimensions."""
    dimensions, operands = list(range(len(shape))), list[Any]()
    for factor in factors:
        own = (1,) * (len(shape) - np.ndim(factor)) + np.shape(factor)
        operands += [np.broadcast_to(factor, shape[:summed] + own[summed:]), dimensions]
    return np.einsum(*operands, dimensions[summed:], optimize=True)


@HOST.of(loops.AxisOp)
def _axis(_: loops.AxisOp) -> Function:
    return lambda _, extent: extent


@HOST.of(loops.IndexOp)
def _index(op: loops.IndexOp) -> Function:
    return lambda _, factors: _polynomial(op, factors)


@HOST.of(loops.BufferOp)
def _buffer(op: loops.BufferOp) -> Function:
    model = host.AllocOp(tile.ViewType.of(op.result))
    model.location = op.location
    return allocation(model)


@HOST.of(loops.TensorOp)
def _tensor(op: loops.TensorOp) -> Function:
    def tensor(frame: Frame, extents: list[int]) -> np.ndarray:
        result = views.allocate(list(map(int, extents)), numpy_dtype_of(op.result.type))
        if result.size:
            result[...] = _Formula(frame, op, {}).over(op.axes)[op.element]
        return result

    return tensor


def _writes(op: loops.KernelOp, formula: _Formula) -> Iterator[tuple[loops.StoreOp, Values, list[Values]]]:
    """Each store's values and indices. It runs over its own axes, which may be shorter than the kernel's."""
    scopes: dict[tuple[SSAValue, ...], _AxisValues] = {}
    for store in op.stores:
        own = {name_of(axis): axis for axis in formula.free.of(store) if isinstance(axis, SSAValue)}
        axes = tuple(own.get(name_of(axis), axis) for axis in op.axes)
        if all((scope := scopes.setdefault(axes, formula.over(axes))).shape):
            guard = np.broadcast_to(scope[store.guard] if store.guard else True, scope.shape)
            value, *indices = (
                np.broadcast_to(scope[x], scope.shape)[guard] for x in (store.value, *store.indices)
            )
            yield store, value, indices


def _run_kernel(op: loops.KernelOp, frame: Frame) -> None:
    lengths, writes = {split.axis: split.length.data for split in op.splits}, []
    for axis in op.schedule.whole if op.schedule else ():
        if (extent := lengths.get(axis, frame[axis])) > op.schedule.size(axis):  # pyright: ignore
            raise failure(op, f"takes {name_of(axis)} to fit one tile, but that axis has {extent} indices")
    for numbers in product(*(range(frame[split.piece]) for split in op.splits)):
        pieces: dict[SSAValue, range] = {}
        for split, k in zip(op.splits, numbers):
            pieces[split.piece] = range(k, k + 1)
            pieces[split.axis] = range(frame[split.axis])[k * lengths[split.axis] :][: lengths[split.axis]]
        writes += _writes(op, _Formula(frame, op, pieces))
    for store, value, indices in writes:
        array = frame[store.view]
        if not np.all(_exists(array, indices)):
            raise failure(store, f"writes outside its array, whose shape is {list(array.shape)}")
        target, at = array[None], (np.zeros(value.shape, np.int64), *indices)
        if store.combiner:
            elements.FUNCTIONS[store.combiner.data].at(target, at, value)
        else:
            target[at] = value


def _run(op: Operation, frame: Frame) -> None:
    if isinstance(op, loops.KernelOp):
        _run_kernel(op, frame)
        return
    holds = [*(frame[condition] for condition in op.operands), True]
    for inner in op.regions[holds.index(True)].ops:
        _run(inner, frame)


@HOST.of(loops.KernelOp, loops.LaunchOp, loops.VariantsOp)
def _kernels(op: Operation) -> Function:
    return lambda frame, *_: _run(op, frame)
