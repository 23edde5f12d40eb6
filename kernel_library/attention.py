"""`kernels.attention` and `kernels.paged_attention`: each checks its arguments, and chooses a kernel."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ..errors import ArgumentError
from ..hardware.architectures import VECTOR_BYTES
from ..hardware.dtypes import DTYPES
from ..runtime.arrays import Array
from .attending import AttentionOptions, prefill
from .decoding import decode, paged_decode
from .dispatch import KernelChoice, LibraryFunction, array, given, number, target

# The numbers of queries and keys in a tile, indexed by the padded head dimension.
TILES = {64: (192, 128), 96: (128, 128), 128: (128, 128), 192: (128, 96), 256: (128, 64)}
# The same for `mma.sync`. These fit in the 99 KB of shared memory that the smallest targets give a block.
WARP_TILES = {64: (128, 64), 96: (128, 64), 128: (128, 64), 192: (64, 32), 256: (64, 32)}
# With no mask and at least this many keys, a wider tile saves more per-step overhead than its partly empty
# last step costs.
MANY_KEYS, WIDE_TILES = 8192, {(128, 128): (128, 176)}
# From this many queries on, it pays for a cluster of two blocks to share keys and values.
PAIRED_QUERIES = 1024
SHORT_CAUSAL = 2048  # Up to this many queries, a taller tile would waste too much along the diagonal.
FEW_QUERIES = 16  # With at most this many queries, a tile of one head's queries would be nearly empty.
DECODING_TILE = 64, 64
FP8 = "f8E4M3FN"


@functools.lru_cache(maxsize=256)
def _interned_options(*fields: Any) -> AttentionOptions:
    """Return the same object for equal options, so that a repeated call finds its cached launch quickly."""
    return AttentionOptions(*fields)


def _window(window: Any) -> tuple[int | None, int | None]:
    sides = (None, None) if window is None else window
    valid = isinstance(sides, tuple | list) and len(sides) == 2
    if not valid or not all(side is None or (isinstance(side, int) and 0 <= side < 2**30) for side in sides):
        raise ArgumentError(f"`window` is {window!r}; give (keys before, keys after), each a count or None")
    return sides[0], sides[1]


def _check_dtypes(*arrays: Array) -> None:
    dtypes = [x.format for x in arrays]
    if set(dtypes) not in ({"f16"}, {"bf16"}, {FP8}):
        raise ArgumentError(
            f"q, k and v hold {', '.join(dtypes)}; convert them all to f16, all to bf16, or all to {FP8}"
        )


def _check_arrays(q: Array, k: Array, v: Array) -> None:
    _check_dtypes(q, k, v)
    alike = len(q.shape) == len(k.shape) == 4 and k.shape == v.shape and q.shape[::3] == k.shape[::3]
    if not (alike and k.shape[1] and q.shape[1] % k.shape[1] == 0):
        raise ArgumentError(
            f"the shapes are {q.shape}, {k.shape}, {v.shape}; give q as [batch, heads, queries, dim], "
            "and k and v as [batch, key heads, keys, dim], with key heads dividing heads"
        )


def _check_bias(bias: Array, shape: tuple[int, ...]) -> None:
    if not (DTYPES[bias.format].is_float or DTYPES[bias.format].kind == "bool"):
        raise ArgumentError(f"`bias` holds {bias.format}; give floats to add, or bools that are true to keep")
    if len(bias.shape) > 4 or any(x not in (1, y) for x, y in zip(bias.shape[::-1], shape[::-1])):
        raise ArgumentError(f"`bias` has the shape {bias.shape}; it must broadcast to the scores' {shape}")


def _is_seed(seed: Any) -> bool:
    if seed is None or isinstance(seed, int | float):
        return isinstance(seed, int)
    held = array(seed, "seed")
    return math.prod(held.shape) == 1 and DTYPES[held.format].kind in ("signed", "unsigned")


def _is_interleaved(x: Array) -> bool:
    """Whether an array is a transposed `[batch, sequence, heads, dim]`, as a model's projections give."""
    return min(x.shape[1:3]) > 1 and 0 < x.strides[1] < x.strides[2]


def _loads_in_tiles(bias: Array, dim: int) -> bool:
    """Whether each query has its own row of whole vectors, and shared memory has room for a tile of them."""
    if bias.itemsize > 4 or (dim > 128 and target().multiplies_by_warp):
        return False
    if len(bias.shape) < 2 or bias.shape[-2] == 1 or not bias.strides[-2] or bias.strides[-1] != 1:
        return False
    return all(n * bias.itemsize % VECTOR_BYTES == 0 for n in (bias.shape[-1], *bias.strides[:-1]))


def _scale(scale: float | None, dim: int) -> float:
    if not 0 < dim <= max(TILES):
        raise ArgumentError(f"the head dimension is {dim}; it can be from 1 to {max(TILES)}")
    scale = number(dim**-0.5 if scale is None else scale, "scale")
    if not math.isfinite(scale):
        raise ArgumentError(f"`scale` is {scale}; give a finite number")
    return scale


def _check_functions(*functions: Any) -> None:
    if not all(function is None or callable(function) for function in functions):
        raise ArgumentError("`score` and `mask` must be functions of a score's indices, not arrays")


def checked_call(
    q: Any,
    k: Any,
    v: Any,
    causal: bool,
    scale: float | None,
    window: Any,
    score: Any,
    mask: Any,
    bias: Any,
    dropout: float,
    seed: Any,
    fast_dropout: bool,
    lse: bool = False,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Check the arguments that both directions take. Return the kernel's keywords, and the pinned ones."""
    arrays = array(q, "q"), array(k, "k"), array(v, "v")
    _check_arrays(*arrays)
    dim = arrays[0].shape[3]
    scale, dropout = _scale(scale, dim), number(dropout, "dropout")
    if not 0 <= dropout < 1 or (dropout and not _is_seed(seed)):
        raise ArgumentError(
            f"`dropout` is {dropout}; give a probability below 1, and an integer `seed` or an array of one"
        )
    _check_functions(score, mask)
    if bias is not None:
        _check_bias(array(bias, "bias"), (*arrays[0].shape[:3], arrays[1].shape[2]))
    interleaved = tuple(map(_is_interleaved, arrays))
    holds_bools = bias is not None and DTYPES[array(bias, "bias").format].kind == "bool"
    packs_mask = holds_bools and arrays[0].shape[2] > FEW_QUERIES and not given().exact
    loads_bias = bias is not None and not holds_bools and _loads_in_tiles(array(bias, "bias"), dim)
    options = _interned_options(
        scale,
        bool(causal),
        _window(window),
        score,
        mask,
        dropout,
        bool(lse),
        interleaved,
        packs_mask,
        loads_bias,
        bool(fast_dropout),
    )
    keywords = {"q": q, "k": k, "v": v, "bias": bias, "seed": seed if dropout else None}
    is_constant = dropout and isinstance(seed, int)
    pinned = {"seed": None, "RULE": options._replace(seed=seed)} if is_constant else {}
    return keywords | {"RULE": options, "DIM": dim}, pinned


def padded_width(dim: int) -> int:
    return min(size for size in TILES if size >= dim)


def _choose_tile(
    options: AttentionOptions, queries: int, keys: int, dim: int, unmasked: bool, biased: bool
) -> tuple[int, int, int]:
    """Return the numbers of queries and keys in a tile, and the padded head dimension."""
    width, decoding = padded_width(dim), queries <= FEW_QUERIES
    tile = DECODING_TILE if decoding else TILES[width]
    if target().multiplies_by_warp:
        # Each of these needs registers for every score.
        needs_registers = options.dropout or options.score or options.mask or biased
        rows, step = WARP_TILES[width]
        tile = DECODING_TILE[0] if decoding or needs_registers else rows, step
    elif options.dropout or (biased and not options.packs_mask):  # Each needs registers for every score.
        tile = min(tile[0], 128), 64
    elif options.packs_mask or (options.causal and queries <= SHORT_CAUSAL):
        tile = min(tile[0], 128), tile[1]
    elif unmasked and keys >= MANY_KEYS:
        tile = WIDE_TILES.get(tile, tile)
    if "tcgen05" in target().features:  # Its MMA instructions reach their full rate at 128 rows.
        tile = min(tile[0], 128), tile[1]
    return tile[0], tile[1], width


def _narrowed(tile: tuple[int, int, int]) -> tuple[int, int, int]:
    """A tile for decoding in which threads gather or convert the values. Wide heads then take fewer keys."""
    return tile if tile[2] <= 128 else (tile[0], 32, tile[2])


@LibraryFunction
def attention(
    q: Any,
    k: Any,
    v: Any,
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
    lse: bool = False,
) -> KernelChoice:
    """Compute `softmax(q @ k.T * scale) @ v` on arrays of shape `[batch, heads, sequence, dim]`.

    They hold f16, bf16 or 8-bit floats in the e4m3 format. The last give a result in bf16.

    `scale` defaults to `dim ** -0.5`. `k` and `v` may have fewer heads than `q`, as in grouped-query
    attention. `window` is `(keys before, keys after)`. Both `causal` and `window` align the last query with
    the last key. `dropout` is a probability, and needs a `seed`: an integer, or an array of one integer.
    `fast_dropout` drops other scores, far more cheaply, and rounds `dropout` to a multiple of 2^-16.
    `bias` broadcasts to `[batch, heads, queries, keys]`. Floats are added to the scaled scores, and bools are
    true for the scores to keep.

    `score(s, batch, head, query, key)` returns new values for the scaled scores `s`, and
    `mask(batch, head, query, key)` returns true for the scores to keep. Both are written in the tile
    language. A row whose keys are all masked gives 0. With `lse=True`, the result is a pair: the output, and
    the f32 log-sum-exp of each row's scores.
    """
    keywords, pinned = checked_call(
        q, k, v, causal, scale, window, score, mask, bias, dropout, seed, fast_dropout, lse
    )
    (_, _, queries, dim), keys = array(q, "q").shape, array(k, "k").shape[2]
    # With 8 bits the softmax takes longer than the matmuls, so neither wider tiles nor shared loads pay.
    is_fp8 = array(q, "q").format == FP8
    unmasked = not (causal or is_fp8) and window is None and not keywords["RULE"].packs_mask
    tile = _choose_tile(keywords["RULE"], queries, keys, dim, unmasked, bias is not None)
    if is_fp8:  # An 8-bit MMA reads 32 keys at a time.
        tile = tile[0], max(tile[1] // 32 * 32, 32), tile[2]
        tile = _narrowed(tile) if queries <= FEW_QUERIES else tile
    can_pair_blocks = not target().multiplies_by_warp and -(-queries // tile[0]) % 2 == 0
    if unmasked and can_pair_blocks and queries >= PAIRED_QUERIES:
        keywords["cluster"] = 2
    return KernelChoice(decode if queries <= FEW_QUERIES else prefill, keywords | {"TILE": tile}, pinned)


@LibraryFunction
def paged_attention(
    q: Any,
    k: Any,
    v: Any,
    table: Any,
    lengths: Any,
    scale: float | None = None,
    *,
    window: int | None = None,
    score: Callable[..., Any] | None = None,
    mask: Callable[..., Any] | None = None,
    lse: bool = False,
) -> KernelChoice:
    """Compute causal attention for the last few tokens of each sequence, with keys and values in pages.

    `q` is `[batch, heads, queries, dim]`, and `k` and `v` are `[pages, page size, key heads, dim]`.
    Sequence b has `lengths[b]` tokens, of which the queries are the last. Its token t lies in the page
    `table[b, t // page size]`. `window` is how many keys before its own a query sees. The other arguments are
    those of `attention`.
    """
    queries, keys, values = array(q, "q"), array(k, "k"), array(v, "v")
    _check_dtypes(queries, keys, values)
    alike = len(queries.shape) == len(keys.shape) == 4 and keys.shape == values.shape
    alike = alike and queries.shape[3] == keys.shape[3]
    if not (alike and all(keys.shape[1:3]) and queries.shape[1] % keys.shape[2] == 0):
        raise ArgumentError(
            f"the shapes are {queries.shape}, {keys.shape}, {values.shape}; give q as [batch, heads, "
            "queries, dim], and k and v as [pages, page size, key heads, dim], with key heads dividing heads"
        )
    batch, _, count, dim = queries.shape
    for name, value, rank in ("table", table, 2), ("lengths", lengths, 1):
        found = array(value, name)
        if found.format not in ("i32", "i64") or len(found.shape) != rank or found.shape[0] != batch:
            raise ArgumentError(
                f"`{name}` holds {found.format} in the shape {found.shape}; give i32 or i64, with "
                f"{'a row' if rank == 2 else 'one number'} for each of the {batch} sequences"
            )
    if not (window is None or (isinstance(window, int) and 0 <= window < 2**30)):
        raise ArgumentError(f"`window` is {window!r}; give the number of earlier keys that a query sees")
    _check_functions(score, mask)
    layout = _is_interleaved(queries), False, False
    options = _interned_options(_scale(scale, dim), True, (window, None), score, mask, 0.0, bool(lse), layout)
    tile = _choose_tile(options, min(count, FEW_QUERIES), 0, dim, unmasked=False, biased=False)
    tile = _narrowed(tile)
    arrays = {"q": q, "k": k, "v": v, "table": table, "lengths": lengths}
    return KernelChoice(
        paged_decode, arrays | {"RULE": options, "DIM": dim, "PAGE": keys.shape[1], "TILE": tile}
    )
