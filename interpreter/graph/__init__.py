"""Runs the graph level on NumPy. It is the reference that every other level is compared with.

Each op rounds to its result's type, except that a sum accumulates in a wider type until it is complete.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import MemRefType, ModuleOp, TensorType

from ...dialects.levels import entry_of
from . import composites, control, nests, scalars, scatter, shaped  # noqa: F401 (they register the ops' meanings)
from .machine import Machine, numpy_dtype_of

__all__ = ["run_graph"]


def run_graph(module: ModuleOp, arguments: Sequence[Any], entry: str | None = None) -> list[Any]:
    """The entry function's results: new arrays, and NumPy scalars. Its memref arguments change in place."""
    function = entry_of(module, entry)
    values = [
        argument
        if isinstance(type, TensorType | MemRefType)
        else np.asarray(argument, numpy_dtype_of(type, function))
        for argument, type in zip(arguments, function.function_type.inputs, strict=True)
    ]
    with np.errstate(all="ignore"):
        results = Machine().run(function.body.block, values)
    return [
        np.array(result, order="C") if isinstance(type, TensorType | MemRefType) else np.asarray(result)[()]
        for result, type in zip(results, function.function_type.outputs)
    ]
