"""Recognises bodies that reduce with an associative op, so that NumPy can run the whole reduction at once."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Operation, SSAValue

from ..elements import widened
from .scalars import ON_FLOATS, ON_SIGNED, ON_UNSIGNED, signed, unsigned

_ASSOCIATIVE = "addf mulf maximumf minimumf maxnumf minnumf addi muli maxsi minsi maxui minui andi ori xori"
COMBINERS = frozenset(f"arith.{name}" for name in _ASSOCIATIVE.split())
_PRODUCT_UNDER = {"arith.addf": "arith.mulf", "arith.addi": "arith.muli"}
EXACT_IN_FLOAT64 = 2**53


class ReductionUpdate(NamedTuple):
    """An output's update, `old = combiner(old, term)`, where the term is one value or a product of two."""

    combiner: Operation
    factors: tuple[SSAValue, ...]

    @staticmethod
    def of(old: SSAValue, new: SSAValue) -> "ReductionUpdate | None":
        op = new.owner
        if not (isinstance(op, Operation) and op.name in COMBINERS and old in op.operands):
            return None
        term = op.operands[op.operands[0] is old]
        if isinstance(term.owner, Operation) and term.owner.name == _PRODUCT_UNDER.get(op.name):
            return ReductionUpdate(op, tuple(term.owner.operands))
        return ReductionUpdate(op, (term,))

    def start(self, initial: np.ndarray) -> np.ndarray:
        """A new array that holds the initial values as the combiner reads them."""
        return np.array(self._read(initial), order="C")

    def add(
        self, total: np.ndarray, factors: Sequence[Any], shape: Sequence[int], axes: Sequence[int]
    ) -> None:
        """Reduce the terms of a box of iterations along `axes`, into `total`."""
        combine = (ON_FLOATS | ON_SIGNED | ON_UNSIGNED)[self.combiner.name]
        assert isinstance(combine, np.ufunc)
        arrays = [self._read(np.asarray(factor)) for factor in factors]
        if len(arrays) == 2:
            part = _sum_of_products(arrays[0], arrays[1], shape, axes)
        else:
            dtype = np.float64 if self.combiner.name == "arith.addf" else total.dtype
            part = combine.reduce(np.broadcast_to(arrays[0], shape), tuple(axes), dtype, keepdims=True)
        combine(total, part, out=total, casting="unsafe")

    def _read(self, x: np.ndarray) -> np.ndarray:
        name = self.combiner.name
        return widened(x) if name in ON_FLOATS else signed(x) if name in ON_SIGNED else unsigned(x)


def _sum_of_products(a: np.ndarray, b: np.ndarray, shape: Sequence[int], axes: Sequence[int]) -> np.ndarray:
    """`(a * b).sum(axes, keepdims=True)` over a box of this shape, as one batched matmul."""
    a, b = (_spanning(x, shape, axes) for x in (a, b))
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    rows = [axis for axis in kept if a.shape[axis] > b.shape[axis]]
    columns = [axis for axis in kept if a.shape[axis] < b.shape[axis]]
    batch = [axis for axis in kept if a.shape[axis] == b.shape[axis]]
    left, right = _grouped(a, batch, rows + columns, axes), _grouped(b, batch, axes, rows + columns)
    if a.dtype.kind == "i" and _largest(left) * _largest(right) * left.shape[-1] < EXACT_IN_FLOAT64:
        # BLAS has no integer matmul.
        product = (left.astype(np.float64) @ right.astype(np.float64)).astype(np.int64)
    else:
        product = left @ right
    order = [*batch, *rows, *columns, *axes]
    extents = [1 if axis in axes else max(a.shape[axis], b.shape[axis]) for axis in order]
    return product.reshape(extents).transpose(np.argsort(order))


def _spanning(x: np.ndarray, shape: Sequence[int], axes: Sequence[int]) -> np.ndarray:
    """`x` with an axis for each loop, and the whole extent along each of `axes`."""
    own = x.shape or (1,) * len(shape)
    return np.broadcast_to(x, [shape[axis] if axis in axes else own[axis] for axis in range(len(shape))])


def _grouped(x: np.ndarray, *groups: Sequence[int]) -> np.ndarray:
    order = [axis for group in groups for axis in group]
    return x.transpose(order).reshape([math.prod(x.shape[axis] for axis in group) for group in groups])


def _largest(x: np.ndarray) -> int:
    return max(int(x.max()), -int(x.min()))
