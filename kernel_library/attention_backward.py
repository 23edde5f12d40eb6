"""`kernels.attention_backward`: checks the arguments, and chooses the tiles."""

from collections.abc import Callable
from typing import Any

from ..errors import ArgumentError
from ..passes.options import are_extents
from .attending_backward import backward
from .attention import FP8, PAIRED_QUERIES, checked_call, padded_width
from .dispatch import KernelChoice, LibraryFunction, array, target

# The numbers of queries and keys in a tile, indexed by the padded head dimension.
TILES = {64: (128, 128), 96: (64, 128), 128: (64, 128), 192: (64, 64), 256: (32, 64)}
# The same for the kernel that computes dQ alone.
QUERY_TILES = {64: (128, 128), 96: (128, 64), 128: (128, 64), 192: (128, 32), 256: (64, 32)}
# Both for `mma.sync`. These fit in the 99 KB of shared memory that the smallest targets give a block.
WARP_TILES = {64: (64, 64), 96: (32, 64), 128: (32, 64), 192: (32, 32), 256: (16, 32)}
WARP_QUERY_TILES = {64: (64, 64), 96: (64, 32), 128: (64, 32), 192: (64, 16), 256: (64, 16)}
CROWDED_STEP = 64  # The most that a step covers if dropout or a function needs registers for every score.
WIDEST_IN_ONE_KERNEL = 128  # With wider heads, a kernel of its own computes dQ sooner.
# With fewer work tiles than this for each SM, the heads that share keys do not share a work tile.
FEW_WAVES = 2


def _check_like(value: Any, name: str, shape: tuple[int, ...], dtype: str) -> None:
    found = array(value, name)
    if (found.shape, found.format) != (shape, dtype):
        raise ArgumentError(
            f"`{name}` holds {found.format} in the shape {found.shape}; give {dtype} in the shape {shape}"
        )


def _choose_tiles(width: int, needs_registers: bool) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the tile of the kernel for dK and dV, and that of the kernel for dQ alone."""
    if target().multiplies_by_warp:
        return WARP_TILES[width], WARP_QUERY_TILES[width]
    (height, step), (rows, keys) = TILES[width], QUERY_TILES[width]
    most = CROWDED_STEP if needs_registers else max(height, keys)
    return (min(height, most), step), (rows, min(keys, most))


@LibraryFunction
def attention_backward(
    grad: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    causal: bool = False,
    scale: float | None = None,
    *,
    window: tuple[int | None, int | None] | None = None,
    score: Callable[..., Any] | None = None,
    mask: Callable[..., Any] | None = None,
    bias: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    fast_dropout: bool = False,
    grad_lse: Any = None,
    bias_gradient: bool = False,
    deterministic: bool = False,
    tile: tuple[int, int] | None = None,
) -> KernelChoice:
    """Compute the gradients of `attention` by `q`, `k` and `v`, given the gradient `grad` of its output.

    `out` and `lse` are what `attention(..., lse=True)` returned, and the arguments that it also takes must be
    the same here. `grad_lse` is the gradient of `lse`, if that was used too. The gradient by `q` is a sum
    whose order varies from run to run, unless `deterministic` is true. `tile` overrides the numbers of
    queries and keys in one step.

    With `bias_gradient`, a fourth result has the shape `[batch, heads, queries, keys]`. Summed to the shape
    of `bias`, it is the gradient by that. It may have been summed over some of those axes already.
    """
    keywords, pinned = checked_call(
        q, k, v, causal, scale, window, score, mask, bias, dropout, seed, fast_dropout
    )
    queries, (batch, key_heads, keys, dim) = array(q, "q"), array(k, "k").shape
    if queries.format == FP8:
        raise ArgumentError("attention on 8-bit floats has no backward pass; use f16 or bf16 for training")
    for name, value in ("grad", grad), ("out", out):
        _check_like(value, name, queries.shape, queries.format)
    for name, value in ("lse", lse), ("grad_lse", lse if grad_lse is None else grad_lse):
        _check_like(value, name, queries.shape[:3], "f32")
    if tile is not None and not are_extents(tile, (2,)):
        raise ArgumentError(f"`tile` is {tile!r}; give the numbers of queries and keys, such as (64, 128)")

    by_bias = None
    if bias_gradient:
        if bias is None:
            raise ArgumentError(
                "`bias_gradient` is set, but there is no `bias`; pass that of the forward pass"
            )
        shape = (1, 1, 1, 1, *array(bias, "bias", floats=True).shape)[-4:]
        is_summed = shape[:2] != queries.shape[:2] and not deterministic
        by_bias = "keys" if shape[2] == 1 else "summed" if is_summed else "each"

    width = padded_width(dim)
    biased = bias is not None and not keywords["RULE"].packs_mask
    usual, query_tile = _choose_tiles(width, bool(dropout or score or mask or biased))
    if dropout and not fast_dropout and width == 128:  # A generator for each score would spill.
        usual = min(usual[0], CROWDED_STEP // 2), usual[1]
    height, step = tile or usual
    few = batch * key_heads * -(-keys // step) < FEW_WAVES * target().processors
    # With these tiles shared memory and L2 limit the kernel. Narrower heads wait for their exponentials.
    is_starved = "wgmma" in target().features and width == 128
    unmasked = not (causal or mask) and window is None and bias is None
    is_paired = is_starved and unmasked and -(-keys // step) % 2 == 0 and queries.shape[2] >= PAIRED_QUERIES
    constants = {
        "TILE": (height, step, width),
        "QUERY_TILE": (*query_tile, width) if deterministic or width > WIDEST_IN_ONE_KERNEL else None,
        "SPLIT_HEADS": few and queries.shape[1] > key_heads,
        "BY_BIAS": by_bias,
        "TRANSPOSED": is_starved,
        "CLUSTER": 2 if is_paired else None,
    }
    arrays = {"grad": grad, "out": out, "lse": lse, "grad_lse": grad_lse}
    return KernelChoice(backward, keywords | arrays | constants, pinned)
