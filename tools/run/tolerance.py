"""The default tolerance of `--check`, for each result of a program.

Different levels round at different places. A result may therefore differ by a few roundings in its own dtype,
and in each narrower dtype that the program rounds to while computing it. A narrow dtype that is only read
adds no error.
"""

import re
from collections.abc import Iterable

import ml_dtypes
from xdsl.dialects import func
from xdsl.dialects.builtin import MemRefType, ModuleOp
from xdsl.ir import Operation, SSAValue

from ...dialects import tile
from ...dialects.levels import entry_of, level_of, uses_loops
from ...dialects.upstream import linalg, shapes
from ...hardware.dtypes import DTYPES, DType
from ...interpreter.elements import numpy_dtype
from ...passes.options import Options

ROUNDINGS = 4  # The error allowed, in units in the last place (ULPs).
WIDE_TOLERANCES = {"f32": 1e-4, "f64": 1e-10}  # For these, summation order matters more than one rounding.
# Four ULPs of fp8 would be half of the result or all of it. But levels that round to fp8 mostly get the same
# value, and the few elements that round to an adjacent value stay within this cap.
LOOSEST = 2**-5

_MATMULS = re.compile(r"matmul|mma|attention|^ptx\.|^loops\.multiply")


def default_tolerance(module: ModuleOp, options: Options, dtype: DType, result: int | None) -> float:
    """Return the tolerance for the result with this number, or for a written argument if it is None."""
    ops = list(_contributors(module, options, result))
    rounded = {dtype}.union(*map(_rounded_by, ops))
    tolerances = [WIDE_TOLERANCES.get(x.name, ROUNDINGS * _epsilon(x)) for x in rounded if x.is_float]
    if any(map(_is_matmul, ops)):
        # The other operand may be rounded once to a 16-bit operand's dtype. Tensor cores accumulate fp8, and
        # multiply tf32, with about the precision of f16.
        read = _floats(value for op in ops for value in op.operands)
        tolerances += [_epsilon(x) for x in read if x.bytes == 2]
        if options.tf32 or any(x.bytes == 1 for x in read):
            tolerances.append(ROUNDINGS * _epsilon(DTYPES["f16"]))
    return min(max(tolerances, default=0.0), LOOSEST)


def _contributors(module: ModuleOp, options: Options, result: int | None) -> Iterable[Operation]:
    """Return the backward slice of a result, or every op if values can pass through memory."""
    last = entry_of(module, options.entry).body.block.last_op
    if result is None or last is None or level_of(module) != "graph" or uses_loops(module):
        return module.walk()
    functions = {op.sym_name.data: op for op in module.ops if isinstance(op, func.FuncOp)}
    found: set[Operation] = set()
    pending = [last.operands[result].owner]
    while pending:
        if isinstance(op := pending.pop(), Operation) and op not in found:
            for inner in op.walk():
                found.add(inner)
                pending += [value.owner for value in inner.operands]
                if isinstance(inner, func.CallOp):
                    pending.append(functions[inner.callee.string_value()])
    in_memory = any(isinstance(value.type, MemRefType) for op in found for value in op.operands)
    return module.walk() if in_memory else found


def _floats(values: Iterable[SSAValue]) -> set[DType]:
    names = {str(tile.element_of(shapes.element_of(value.type))) for value in values}
    return {dtype for name, dtype in DTYPES.items() if name in names and dtype.is_float}


def _rounded_by(op: Operation) -> set[DType]:
    """Return the float dtypes that an op rounds its results to. Ops that only move data round nothing."""
    arithmetic = op.dialect_name() in ("arith", "math", "ptx") or tile.function_of(op) is not None
    computes = arithmetic or _is_matmul(op) or isinstance(op, (*tile.REDUCTIONS, *tile.SCANS, tile.AtomicOp))
    exact = not op.operands or op.name in ("arith.extf", "arith.select", "arith.bitcast")
    return _floats(op.results) if computes and not exact else set()


def _is_matmul(op: Operation) -> bool:
    if isinstance(op, linalg.StructuredOp):
        return len(op.inputs) > 1 and linalg.Iterator.REDUCTION in op.iterators()
    return _MATMULS.search(op.name) is not None


def _epsilon(dtype: DType) -> float:
    return float(ml_dtypes.finfo(numpy_dtype(dtype)).eps)
