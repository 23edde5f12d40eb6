"""Matrix products, with leading batch axes that broadcast."""

from math import prod
from typing import Any

import numpy as np

from ..errors import ArgumentError, CompileError
from ..frontend import language as wl
from ..frontend.language.dtypes import DType, as_dtype
from ..hardware import choosing, cost
from ..hardware.formats import FORMATS, Format
from ..hardware.multiplicands import MULTIPLICANDS, PACKED_INT4, can_pair, is_fp8
from ..passes.graph.matmul_tiles import scalar_tile
from ..runtime.arrays import Array
from .shipping import Choice, Shipped, array, check_tile, given, target

COMMON_SHAPES = (128, 256), (128, 128), (64, 128), (64, 64)


def _matrix(x: Any, batch: list[Any]) -> Any:
    """The matrix of `x` at this place in the batch. An axis of extent 1 serves every place."""
    own = batch[len(batch) - (x.ndim - 2) :]
    return x[tuple(0 if extent == 1 else place for extent, place in zip(x.shape, own))]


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
    return operand.format in MULTIPLICANDS and (tf32 or operand.format != "f32")


def _problem(left: Array, right: Array, batch: int) -> cost.Problem:
    return cost.Problem(
        rows=left.shape[-2],
        columns=right.shape[-1],
        depth=left.shape[-1],
        batch=batch,
        left_bytes=left.itemsize,
        right_bytes=left.itemsize,
        left_by_depth=left.strides[-1] == 1,
        right_by_depth=right.strides[-2] == 1,
    )


def product_tile(left: Array, right: Array, batch: int = 1, tf32: bool = False) -> tuple[int, int, int]:
    """For a kernel that does more than multiply: the quickest of the few tiles that suit any of them."""
    if not on_tensor_cores(left, tf32):
        sum_bytes = FORMATS[sum_format(FORMATS[left.format])].bytes
        return scalar_tile(left.shape[-2], right.shape[-1], batch, sum_bytes, target().processors)
    problem = _problem(left, right, batch)
    shapes = [
        x for x in COMMON_SHAPES if prod(x) <= choosing.MAX_WARP_TILE or not target().multiplies_by_warp
    ]
    choices = (cost.Choice(cost.Tile(*shape, choosing.usual_depth(problem))) for shape in shapes)
    rows, columns, depth = min(choices, key=lambda x: cost.seconds(problem, x, target())).tile
    if is_fp8(FORMATS[left.format]) and columns > rows:  # Scales along K are cheapest with many rows.
        rows, columns = columns, rows
    return rows, columns, depth


def has_room_for_deep_steps(left: Array, right: Array) -> bool:
    """Whether Hopper can do with two stages of twice the usual depth: not if it turns the tiles on chip."""
    as_stored = left.itemsize == 2 or left.strides[-1] == right.strides[-2] == 1
    return "wgmma" in target().features and on_tensor_cores(left, False) and as_stored and not given().stages


def operand_format(left: Array, right: Array, names: tuple[str, str] = ("a", "b")) -> Format:
    format = FORMATS[left.format]
    if not can_pair(format, FORMATS[right.format]) or format.kind == "bool":
        raise ArgumentError(
            f"`{names[0]}` holds {format.numpy} and `{names[1]}` {FORMATS[right.format].numpy}; "
            "give them one number format"
        )
    return format


def sum_format(format: Format) -> str:
    return format.name if format.is_float or format.bytes >= 4 else "i32"


def result_dtype(out_dtype: Any, usual: str) -> DType:
    try:
        return as_dtype(usual if out_dtype is None else out_dtype)
    except CompileError as error:
        raise ArgumentError(f"`out_dtype`: {error}") from None


@Shipped
def matmul(
    a: Any,
    b: Any,
    out_dtype: Any = None,
    tf32: bool = False,
    tile: tuple[int, int, int] | None = None,
    *,
    int4: bool = False,
) -> Choice:
    """`a @ b`, summed in at least 32 bits. The result has the operands' format; narrow integers give i32.

    With `int4`, each int8 or uint8 holds two 4-bit integers that are neighbours along K.
    """
    check_tile(tile)
    left, right = array(a, "a", 2), array(b, "b", 2)
    format = operand_format(left, right)
    if int4 and format.name not in PACKED_INT4:
        raise ArgumentError(
            f"`a` and `b` hold {format.numpy}; for `int4`, pack them in pairs as int8 or uint8"
        )
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        batch = None
    if batch is None or left.shape[-1] != right.shape[-2]:
        raise ArgumentError(
            f"cannot multiply the shapes {left.shape} and {right.shape}; "
            "they must be [..., M, K] and [..., K, N], with leading axes that broadcast"
        )
    dtype = result_dtype(out_dtype, sum_format(format))
    keywords = {"a": a, "b": b, "DTYPE": dtype, "INT4": bool(int4), "tf32": tf32}
    if tile or is_fp8(format) or not on_tensor_cores(left, tf32):
        return Choice(product, keywords | {"TILE": tile or product_tile(left, right, prod(batch), tf32)})
    problem, options = _problem(left, right, prod(batch)), given()
    best = choosing.best(problem, target(), choosing.tiles(problem, target(), options.warps, options.stages))
    if int4 and "emulated int4" in target().features:  # ptxas widens each fragment, in registers.
        best = best._replace(
            tile=best.tile._replace(depth=min(best.tile.depth, choosing.usual_depth(problem) // 2))
        )
    return Choice(
        product, keywords | {"TILE": tuple(best.tile)} | choosing.overrides(best, target(), options.blocks)
    )
