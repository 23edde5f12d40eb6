"""The table of ATen ops, and what their rules share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from ...interpreter.elements import is_float
from ..graph_builder.graph import Graph, Size
from ..graph_builder.tensor import Extent, Tensor, dtype_named, extent

Rule = TypeVar("Rule", bound=Callable[..., Any])
FLOAT32 = np.dtype(np.float32)
xp: Any = np  # NumPy's functions give the builder's tensors back, which their annotations do not say.
DTYPES = {
    getattr(torch, name): dtype_named(name)
    for name in ("float64", "float32", "float16", "bfloat16", "int8", "int16", "int32", "int64", "bool")
}


class Unsupported(Exception):
    """Why an op stays with PyTorch."""


class Result(NamedTuple):
    """What PyTorch worked out of an op's first result. Rules take types and shapes from here."""

    graph: Graph
    dtype: np.dtype
    sizes: Sequence[Size]

    @property
    def shape(self) -> list[int | Extent]:
        return [extent(self.graph, size) for size in self.sizes]


RULES: dict[Any, Callable[..., Any]] = {}
"""By overload. Each takes a `Result`, then the op's arguments. One with several results gives None for those
that it lacks."""


def translates(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule for `op.overload` names; a bare name means the default overload."""

    def register(rule: Rule) -> Rule:
        for name in names:
            packet, _, overload = name.partition(".")
            RULES[getattr(getattr(torch.ops.aten, packet), overload or "default")] = rule
        return rule

    return register


def working_dtype(dtype: np.dtype) -> np.dtype:
    """PyTorch computes on 16-bit floats in f32."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize < FLOAT32.itemsize else dtype


def widened(x: Tensor) -> Tensor:
    return x.astype(working_dtype(x.dtype))
