"""The table of ATen ops, and what their rules share."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

from ...interpreter.elements import is_float
from ..graph_builder.graph import GraphBuilder, Size
from ..graph_builder.tensor import Extent, SymbolicTensor, dtype_named, extent
from .symbols import tensors_of

Rule = TypeVar("Rule", bound=Callable[..., Any])
FLOAT32 = np.dtype(np.float32)
xp: Any = np  # NumPy's functions give the builder's tensors back, which their annotations do not say.
_DTYPES = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 int8 int16 int32 int64 bool"
TORCH_DTYPES = {getattr(torch, name): dtype_named(name) for name in _DTYPES.split()}
TORCH_DTYPES[torch.uint8] = np.dtype(np.int16)
"""A graph has only signed integers, so between its arguments and its results a uint8 is held in an int16."""
MUST_COMPILE = "warploom_must_compile"
"""Set in the `meta` of a node that PyTorch cannot be left to run."""


class Unsupported(Exception):
    """Why an op stays with PyTorch."""


class ResultMetadata(NamedTuple):
    """What PyTorch worked out of an op's first result. Rules take types and shapes from here."""

    graph: GraphBuilder
    dtype: np.dtype
    sizes: Sequence[Size]
    name: str
    """The op that the user called, for messages."""
    node: Node
    seed: Callable[[], tuple[SymbolicTensor, int]]
    """Gives the call's random seed, and a number that it has not given before."""

    @property
    def traced(self) -> torch.Tensor:
        return tensors_of(self.node)[0]

    @property
    def must_compile(self) -> bool:
        """Whether a rule should translate the op even where PyTorch would run it quicker."""
        return MUST_COMPILE in self.node.meta

    @property
    def shape(self) -> list[int | Extent]:
        return [extent(self.graph, size) for size in self.sizes]


RULES: dict[Any, Callable[..., Any]] = {}
"""By overload. Each takes a `ResultMetadata`, then the op's arguments. One with several results gives None
for those that it lacks, and may give a function for one that is costly and seldom used.
"""


def translates(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule for `op.overload` names; a bare name means the default overload."""

    def register(rule: Rule) -> Rule:
        for name in names:
            packet, _, overload = name.partition(".")
            RULES[getattr(getattr(torch.ops.aten, packet), overload or "default")] = rule
        return rule

    return register


def library() -> Any:
    """`warploom.kernels`. A model's graph calls it as the model itself might, and so from a layer above."""
    return import_module("warploom.kernels")


def working_dtype(dtype: np.dtype) -> np.dtype:
    """PyTorch computes on 16-bit floats in f32."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize < FLOAT32.itemsize else dtype


def widened(x: SymbolicTensor) -> SymbolicTensor:
    return x.astype(working_dtype(x.dtype))


def converted(x: SymbolicTensor, dtype: torch.dtype) -> SymbolicTensor:
    wanted = TORCH_DTYPES[dtype]
    if dtype == torch.uint8:
        return (x.astype(np.int64) if is_float(x.dtype) else x).astype(wanted) & 255
    if dtype.is_floating_point and dtype.itemsize == 1 and x.dtype != wanted:
        x, limit = x.astype(FLOAT32), torch.finfo(dtype).max
        x = x.clip(-limit, limit) if _saturates(dtype) else x
    return x.astype(wanted)


@cache
def _saturates(dtype: torch.dtype) -> bool:
    """Whether PyTorch converts a value that is too large to the largest one. Its releases differ."""
    with _disable_current_modes():
        return bool(torch.tensor(torch.inf, device="cpu").to(dtype).float().isfinite())
