"""Upstream MLIR's `linalg` dialect. It replaces xDSL's, which lacks most named ops and misreads some."""

from xdsl.ir import Dialect

from .attributes import BinaryAttr, CastAttr, ElementwiseKindAttr, Iterator, IteratorAttr, UnaryAttr
from .axes import BroadcastOp, MapOp, ReduceOp, SoftmaxOp, TransposeOp
from .named import NAMED_OPS, CopyOp, ElementwiseOp, FillOp, NamedOp, named
from .structured import GenericOp, IndexOp, StructuredOp, YieldOp

__all__ = [
    "BroadcastOp",
    "CopyOp",
    "ElementwiseOp",
    "FillOp",
    "GenericOp",
    "IndexOp",
    "Iterator",
    "Linalg",
    "MapOp",
    "NamedOp",
    "ReduceOp",
    "SoftmaxOp",
    "StructuredOp",
    "TransposeOp",
    "YieldOp",
    "named",
]

Linalg = Dialect(
    "linalg",
    [GenericOp, YieldOp, IndexOp, MapOp, ReduceOp, TransposeOp, BroadcastOp, SoftmaxOp, *NAMED_OPS.values()],
    [IteratorAttr, CastAttr, ElementwiseKindAttr, UnaryAttr, BinaryAttr],
)
