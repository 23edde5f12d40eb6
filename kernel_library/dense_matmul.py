"""Dense matmuls, with leading batch axes that broadcast."""

from math import prod
from typing import Any

import numpy as np

from ..errors import ArgumentError, CompileError
from ..frontend import language as wl
from ..frontend.language.dtypes import KernelDType, as_dtype
from ..hardware import cost, tile_selection
from ..hardware.dtypes import DTYPES, DType
from ..hardware.mma_dtypes import MMA_DTYPES, PACKED_INT4, can_pair, is_fp8
from ..passes.graph.scheduling.matmul_tiles import scalar_tile
from ..runtime.arrays import Array
from .dispatch import KernelChoice, LibraryFunction, array, check_tile, given, target
from .heights import choice_for

COMMON_SHAPES = (128, 256), (128, 128), (64, 128), (64, 64)


def _matrix(x: Any, batch: list[Any]) -> Any:
    """Return the matrix of `x` at the index `batch`. An axis of extent 1 is broadcast."""
    own = batch[len(batch) - (x.ndim - 2) :]
    return x[tuple(0 if extent == 1 else index for extent, index in zip(x.shape, own))]


@wl.kernel
def product(a: Any, b: Any, DTYPE: wl.Const, TILE: wl.Const, INT4: wl.Const = False) -> Any:
    (BM, BN, BK), shape = TILE, [1] * (max(a.ndim, b.ndim) - 2)
    assert a.shape[-1] == b.shape[-2], "the columns of `a` must be as many as the rows of `b`"
    for x in (a, b):
        for axis, extent in zip(range(2 - x.ndim, 0), x.shape):
            assert extent in (1, shape[axis]) or shape[axis] == 1, "the batch axes must broadcast"
            shape[axis] = extent if shape[axis] == 1 else shape[axis]
    c = wl.empty((*shape, a.shape[-2], b.shape[-1]), DTYPE)

    for *batch, i, j in wl.grid(c.shape, step=[1] * len(shape) + [BM, BN]):
        left, right, acc = _matrix(a, batch), _matrix(b, batch), 0
        for k in range(0, a.shape[-1], BK):
            acc += wl.dot(left.load((i, k), (BM, BK)), right.load((k, j), (BK, BN)), int4=INT4)
        c[*batch].store((i, j), acc)
    return c


def on_tensor_cores(operand: Array, tf32: bool) -> bool:
    return operand.format in MMA_DTYPES and (tf32 or operand.format != "f32")


def _problem(left: Array, right: Array, batch: int) -> cost.MatmulProblem:
    return cost.MatmulProblem(
        rows=left.shape[-2],
        columns=right.shape[-1],
        k=left.shape[-1],
        batch=batch,
        left_bytes=left.itemsize,
        right_bytes=left.itemsize,
        left_k_major=left.strides[-1] == 1,
        right_k_major=right.strides[-2] == 1,
    )


def matmul_tile(left: Array, right: Array, batch: int = 1, tf32: bool = False) -> tuple[int, int, int]:
    """Choose the fastest of a few common tile shapes, for a kernel that does more than a plain matmul."""
    if not on_tensor_cores(left, tf32):
        accumulator_bytes = DTYPES[accumulator_dtype(DTYPES[left.format])].bytes
        return scalar_tile(left.shape[-2], right.shape[-1], batch, accumulator_bytes, target().processors)
    problem = _problem(left, right, batch)
    shapes = [
        x for x in COMMON_SHAPES if prod(x) <= tile_selection.MAX_WARP_TILE or not target().multiplies_by_warp
    ]
    choices = (
        cost.MatmulConfig(cost.TileShape(*shape, tile_selection.default_tile_k(problem))) for shape in shapes
    )
    rows, columns, k_size = min(choices, key=lambda x: cost.seconds(problem, x, target())).tile
    # Scales that vary along K are cheapest to apply with many rows.
    if is_fp8(DTYPES[left.format]) and columns > rows:
        rows, columns = columns, rows
    return rows, columns, k_size


def has_room_for_large_k(left: Array, right: Array) -> bool:
    """Whether two stages with twice the usual K suit Hopper. They do not if tiles are transposed on chip."""
    as_stored = left.itemsize == 2 or left.strides[-1] == right.strides[-2] == 1
    return "wgmma" in target().features and on_tensor_cores(left, False) and as_stored and not given().stages


def operand_dtype(left: Array, right: Array, names: tuple[str, str] = ("a", "b")) -> DType:
    dtype = DTYPES[left.format]
    if not can_pair(dtype, DTYPES[right.format]) or dtype.kind == "bool":
        raise ArgumentError(
            f"`{names[0]}` holds {dtype.numpy} and `{names[1]}` {DTYPES[right.format].numpy}; "
            "convert them to the same numeric dtype"
        )
    return dtype


def accumulator_dtype(dtype: DType) -> str:
    return dtype.name if dtype.is_float or dtype.bytes >= 4 else "i32"


def result_dtype(out_dtype: Any, usual: str) -> KernelDType:
    try:
        return as_dtype(usual if out_dtype is None else out_dtype)
    except CompileError as error:
        raise ArgumentError(f"`out_dtype`: {error}") from None


@LibraryFunction
def matmul(
    a: Any,
    b: Any,
    out_dtype: Any = None,
    tf32: bool = False,
    tile: tuple[int, int, int] | None = None,
    *,
    int4: bool = False,
) -> KernelChoice:
    """Compute `a @ b`, accumulating in at least 32 bits. Leading batch axes broadcast.

    Unless `out_dtype` is given, the result has the operands' dtype, or i32 for narrower integers. `tf32=True`
    lets f32 operands use the tensor cores, at TF32 precision. `tile` overrides the tile's extents (M, N, K).
    With `int4=True`, each int8 or uint8 element holds two 4-bit integers that are adjacent along K.
    """
    check_tile(tile)
    left, right = array(a, "a", 2), array(b, "b", 2)
    element_type = operand_dtype(left, right)
    if int4 and element_type.name not in PACKED_INT4:
        raise ArgumentError(
            f"`a` and `b` hold {element_type.numpy}; for `int4`, pack them in pairs as int8 or uint8"
        )
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2]) if right.shape[2:] else left.shape[:-2]
    except ValueError:
        batch = None
    if batch is None or left.shape[-1] != right.shape[-2]:
        raise ArgumentError(
            f"cannot multiply the shapes {left.shape} and {right.shape}; "
            "they must be [..., M, K] and [..., K, N], with leading axes that broadcast"
        )
    dtype = result_dtype(out_dtype, accumulator_dtype(element_type))
    keywords = {"a": a, "b": b, "DTYPE": dtype, "INT4": bool(int4), "tf32": tf32}
    if tile or is_fp8(element_type) or not on_tensor_cores(left, tf32):
        return KernelChoice(product, keywords | {"TILE": tile or matmul_tile(left, right, prod(batch), tf32)})
    problem, options = _problem(left, right, prod(batch)), given()
    best = choice_for(problem, target(), options.warps, options.stages)
    # ptxas widens each fragment in registers, so use a smaller K.
    if int4 and "emulated int4" in target().features:
        best = best._replace(
            tile=best.tile._replace(k=min(best.tile.k, tile_selection.default_tile_k(problem) // 2))
        )
    return KernelChoice(
        product,
        keywords | {"TILE": tuple(best.tile)} | tile_selection.overrides(best, target(), options.blocks),
    )
