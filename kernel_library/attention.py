"""`kernels.attention`: checks the arguments, and chooses a kernel and a tile size."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ..errors import ArgumentError
from ..runtime.arrays import Array
from .attending import AttentionOptions, decode, prefill
from .dispatch import KernelChoice, LibraryFunction, array, number, target

# The numbers of queries and keys in a tile, indexed by the padded head dimension.
TILES = {64: (192, 128), 96: (128, 128), 128: (128, 128), 192: (128, 96), 256: (128, 64)}
# The same for `mma.sync`. These fit in the 99 KB of shared memory that the smallest targets give a block.
WARP_TILES = {64: (128, 64), 96: (128, 64), 128: (128, 64), 192: (64, 32), 256: (64, 32)}
# With no mask and at least this many keys, a wider tile saves more per-step overhead than its partly empty
# last step costs.
MANY_KEYS, WIDE_TILES = 8192, {(128, 128): (128, 176)}
# From this many queries on, it pays for a cluster of two blocks to share keys and values.
PAIRED_QUERIES = 1024
FEW_QUERIES = 16  # With at most this many queries, a tile of one head's queries would be nearly empty.
DECODING_TILE = 64, 64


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


def _check_arrays(q: Array, k: Array, v: Array) -> None:
    dtypes = [x.format for x in (q, k, v)]
    if set(dtypes) not in ({"f16"}, {"bf16"}):
        raise ArgumentError(f"q, k and v hold {', '.join(dtypes)}; convert them all to f16, or all to bf16")
    alike = len(q.shape) == len(k.shape) == 4 and k.shape == v.shape and q.shape[::3] == k.shape[::3]
    if not (alike and k.shape[1] and q.shape[1] % k.shape[1] == 0):
        raise ArgumentError(
            f"the shapes are {q.shape}, {k.shape}, {v.shape}; give q as [batch, heads, queries, dim], "
            "and k and v as [batch, key heads, keys, dim], with key heads dividing heads"
        )
    if not 0 < q.shape[3] <= max(TILES):
        raise ArgumentError(f"the head dimension is {q.shape[3]}; it can be from 1 to {max(TILES)}")


def _choose_tile(
    options: AttentionOptions, queries: int, keys: int, dim: int, unmasked: bool
) -> tuple[int, int, int]:
    """Return the numbers of queries and keys in a tile, and the padded head dimension."""
    width, decoding = min(size for size in TILES if size >= dim), queries <= FEW_QUERIES
    tile = DECODING_TILE if decoding else TILES[width]
    if target().multiplies_by_warp:
        needs_registers = options.dropout or options.score or options.mask  # Each needs some for every score.
        rows, step = WARP_TILES[width]
        tile = DECODING_TILE[0] if decoding or needs_registers else rows, step
    elif options.dropout:  # The random number generator's state needs registers for every score.
        tile = min(tile[0], 128), 64
    elif unmasked and keys >= MANY_KEYS:
        tile = WIDE_TILES.get(tile, tile)
    if "tcgen05" in target().features:  # Its MMA instructions reach their full rate at 128 rows.
        tile = min(tile[0], 128), tile[1]
    return tile[0], tile[1], width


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
    dropout: float = 0.0,
    seed: int | None = None,
    lse: bool = False,
) -> KernelChoice:
    """Compute `softmax(q @ k.T * scale) @ v` on f16 or bf16 arrays of shape `[batch, heads, sequence, dim]`.

    `scale` defaults to `dim ** -0.5`. `k` and `v` may have fewer heads than `q`, as in grouped-query
    attention. `window` is `(keys before, keys after)`. Both `causal` and `window` align the last query with
    the last key. `dropout` is a probability, and needs an integer `seed`.

    `score(s, batch, head, query, key)` returns new values for the scaled scores `s`, and
    `mask(batch, head, query, key)` returns true for the scores to keep. Both are written in the tile
    language. A row whose keys are all masked gives 0. With `lse=True`, the result is a pair: the output, and
    the f32 log-sum-exp of each row's scores.
    """
    arrays = array(q, "q"), array(k, "k"), array(v, "v")
    _check_arrays(*arrays)
    (_, _, queries, dim), keys = arrays[0].shape, arrays[1].shape[2]
    scale, dropout = number(dim**-0.5 if scale is None else scale, "scale"), number(dropout, "dropout")
    if not math.isfinite(scale):
        raise ArgumentError(f"`scale` is {scale}; give a finite number")
    if not 0 <= dropout < 1 or (dropout and not isinstance(seed, int)):
        raise ArgumentError(f"`dropout` is {dropout}; give a probability below 1, and an integer `seed`")
    if not all(function is None or callable(function) for function in (score, mask)):
        raise ArgumentError("`score` and `mask` must be functions of a score's indices, not arrays")

    options = _interned_options(scale, bool(causal), _window(window), score, mask, dropout, bool(lse))
    unmasked = not options.causal and window is None
    tile = _choose_tile(options, queries, keys, dim, unmasked)
    keywords = {"q": q, "k": k, "v": v, "seed": seed if dropout else None, "RULE": options, "DIM": dim}
    can_pair_blocks = not target().multiplies_by_warp and -(-queries // tile[0]) % 2 == 0
    if unmasked and can_pair_blocks and queries >= PAIRED_QUERIES:
        keywords["cluster"] = 2
    pinned = {"seed": None, "RULE": options._replace(seed=seed)} if dropout else {}
    return KernelChoice(decode if queries <= FEW_QUERIES else prefill, keywords | {"TILE": tile}, pinned)
