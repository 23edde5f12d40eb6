"""Loads a run's inputs from an `.npz` file or generates them at random, and saves its outputs."""

import io
import math
import re
import sys
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.npyio import NpzFile
from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType, TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from ...dialects.tile import ViewType
from ...dialects.upstream import linalg
from ...interpreter import elements
from ...interpreter.graph.machine import numpy_dtype_of
from ..command import ToolError, write_whole

# The candidate extents for `?` axes. The first that keeps every input under MAX_RANDOM_ELEMENTS is used. No
# tile size divides them, so partial tiles are exercised. Most are multiples of 8, so that rows of 16-bit
# numbers have the alignment that the fast paths need.
DEFAULT_SIZES = (264, 72, 24, 8, 2)
MAX_RANDOM_ELEMENTS = 1 << 19
# Random integers stay under this, since they may be indices.
RANDOM_INTEGERS = 8


class Input(NamedTuple):
    key: str
    dtype: np.dtype
    shape: tuple[int | None, ...] | None
    """The shape, or None for a scalar. An extent of None accepts any size."""
    is_weight: bool = False

    def accepts(self, shape: Sequence[int]) -> bool:
        wanted = self.shape or ()
        return len(shape) == len(wanted) and all(a in (None, b) for a, b in zip(wanted, shape))

    def sized(self, size: int) -> list[int]:
        return [size if extent is None else extent for extent in self.shape or ()]


def spelled(dtype: np.dtype, shape: Sequence[int | None] | None) -> str:
    return f"{dtype}[{', '.join('?' if extent is None else str(extent) for extent in shape or ())}]"


def inputs_of(function: FuncOp) -> list[Input]:
    inputs = []
    for number, type in enumerate(function.function_type.inputs):
        if isinstance(type, ViewType):
            inputs.append(Input(f"in{number}", elements.numpy_dtype_of(type), type.shape))
        elif isinstance(type, TensorType | MemRefType):
            shape = tuple(None if extent == DYNAMIC_INDEX else extent for extent in type.get_shape())
            is_weight = len(shape) == 2 and _is_right_matmul_operand(function.args[number])
            inputs.append(Input(f"in{number}", numpy_dtype_of(type, function), shape, is_weight))
        else:
            inputs.append(Input(f"in{number}", numpy_dtype_of(type, function), None))
    return inputs


def _is_right_matmul_operand(value: SSAValue) -> bool:
    """Whether this is a matmul's right operand, perhaps after transposes, reshapes or conversions."""
    pending = [value]
    while pending:
        value = pending.pop()
        for op in {use.operation for use in value.uses}:
            sources = op.inputs if isinstance(op, linalg.StructuredOp) else tuple(op.operands)[:1]
            if isinstance(op, linalg.StructuredOp) and linalg.Iterator.REDUCTION in op.iterators():
                if sources[1:] == (value,):
                    return True
            elif sources == (value,):
                pending += [result for result in op.results if isinstance(result.type, TensorType)]
    return False


def _stored(dtype: np.dtype) -> np.dtype:
    """Return the dtype used in `.npz` files.

    They hold only NumPy's own types, so bf16 and fp8 become float32.
    """
    return np.dtype(np.float32) if elements.is_float(dtype) and dtype.isbuiltin != 1 else dtype


def random_arguments(
    inputs: Sequence[Input], seed: int, size: int | None, shapes: Mapping[int, Sequence[int]]
) -> list[Any]:
    for number, shape in shapes.items():
        if number >= len(inputs):
            raise ToolError(f"--shape names in{number}, but the program takes {len(inputs)} arguments")
        if not (wanted := inputs[number]).accepts(shape):
            raise ToolError(
                f"--shape makes {wanted.key} {shape}, but it is {spelled(wanted.dtype, wanted.shape)}"
            )
    if size is None:
        dynamic = [input for input in inputs if None in (input.shape or ())]
        small = (
            n for n in DEFAULT_SIZES if all(math.prod(x.sized(n)) <= MAX_RANDOM_ELEMENTS for x in dynamic)
        )
        size = next(small, DEFAULT_SIZES[-1])
    generator, arguments = np.random.default_rng(seed), []
    for number, input in enumerate(inputs):
        array = _random(generator, input, shapes.get(number, input.sized(size)))
        arguments.append(array[()] if input.shape is None else array)
    return arguments


def with_scalars(arguments: Sequence[Any], scalars: Mapping[int, float]) -> list[Any]:
    """Return the arguments with the values that `--scalar` gives."""
    arguments = list(arguments)
    for number, value in scalars.items():
        if number >= len(arguments) or not isinstance(old := arguments[number], np.generic):
            raise ToolError(f"--scalar names in{number}, which is not a scalar argument of the program")
        if not elements.is_float(old.dtype) and np.array(value).astype(old.dtype) != value:
            raise ToolError(f"--scalar makes in{number} {value}, which does not fit {old.dtype}")
        arguments[number] = old.dtype.type(value)
    return arguments


def _random(generator: np.random.Generator, input: Input, shape: Sequence[int]) -> np.ndarray:
    """Generate one input.

    Weights are scaled as in a newly initialised model, or errors would grow by layer.
    """
    dtype, scale = input.dtype, max(1, *shape) ** -0.5 if input.is_weight else 1
    try:
        if elements.is_float(dtype):
            return np.asarray(generator.standard_normal(shape, np.float32) * scale).astype(dtype, copy=False)
        return generator.integers(2 if dtype.kind == "b" else RANDOM_INTEGERS, size=shape, dtype=dtype)
    except (ValueError, MemoryError):
        raise ToolError(f"there is not enough memory for an input of {spelled(dtype, shape)}") from None


def load_arguments(path: str, inputs: Sequence[Input]) -> list[Any]:
    """Load the arguments from an `.npz` file, or from standard input for `-`."""
    name = "<stdin>" if path == "-" else path
    try:
        # An archive is read from its end, which a pipe does not allow, so it is taken into memory first.
        file = io.BytesIO(sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes())
        with NpzFile(file, allow_pickle=False) as arrays:
            wanted = [input.key for input in inputs]
            if sorted(key for key in arrays.files if re.fullmatch(r"in\d+", key)) != sorted(wanted):
                takes, holds = ", ".join(wanted) or "nothing", ", ".join(arrays.files) or "nothing"
                raise ToolError(f"{name}: the program takes {takes}, but the file holds {holds}")
            return [_converted(name, input, np.asarray(arrays[input.key])) for input in inputs]
    except OSError as error:
        raise ToolError(f"{name}: cannot read the file: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ToolError(f"{name}: not a file of arrays as numpy.savez writes them ({error})") from None


def _converted(path: str, input: Input, array: np.ndarray) -> Any:
    found, stored = array.dtype.newbyteorder("="), _stored(input.dtype)
    if input.shape is None and array.ndim == 0 and found.kind in "biuf":  # Python's numbers save as 64 bits.
        if stored.kind == "f" or array.astype(input.dtype) == array:
            return array.astype(input.dtype)[()]
        raise ToolError(f"{path}: {input.key} is {array}, which does not fit {input.dtype}")
    if found != stored or not input.accepts(array.shape):
        travels = f" (for {input.dtype})" if stored != input.dtype else ""
        raise ToolError(
            f"{path}: {input.key} is {spelled(found, array.shape)}, "
            f"but the program takes {spelled(stored, input.shape)}{travels}"
        )
    return array.astype(input.dtype, copy=False)


def save(path: str, outputs: Sequence[np.ndarray]) -> None:
    arrays: dict[str, Any] = {
        f"out{n}": x.astype(_stored(x.dtype), copy=False) for n, x in enumerate(outputs)
    }
    file = io.BytesIO()
    np.savez(file, **arrays)
    write_whole(path, file.getvalue())
