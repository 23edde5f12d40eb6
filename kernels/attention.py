"""`kernels.attention`: its arguments, and the choice of a kernel and a tile."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ..errors import ArgumentError
from .attending import Rule, decode, prefill
from .shipping import Choice, Shipped, array, number, target

# Queries and keys to a tile, by the head dimension that the tile is padded to.
TILES = {64: (192, 128), 96: (128, 128), 128: (128, 128), 192: (128, 96), 256: (128, 64)}
# For `mma.sync`. They fit the 99 KB of shared memory that the smallest targets give a block.
WARP_TILES = {64: (128, 64), 96: (128, 64), 128: (128, 64), 192: (64, 32), 256: (64, 32)}
# With no mask and this many keys, the wider tile's spreading of fixed costs outweighs its ragged last step.
MANY_KEYS, WIDE_TILES = 8192, {(128, 128): (128, 176)}
PAIRED_QUERIES = 1024  # From here on, two blocks that share their keys and values are worth a cluster.
FEW_QUERIES = 16  # Up to this many leave a tile of one head's queries all but empty.
DECODING_TILE = 64, 64


@functools.lru_cache(maxsize=256)
def _rule(*fields: Any) -> Rule:
    """The same object for the same request, which lets a repeated call find its launch at once."""
    return Rule(*fields)


def _window(window: Any) -> tuple[int | None, int | None]:
    sides = (None, None) if window is None else window
    valid = isinstance(sides, tuple | list) and len(sides) == 2
    if not valid or not all(side is None or (isinstance(side, int) and 0 <= side < 2**30) for side in sides):
        raise ArgumentError(f"`window` is {window!r}; give (keys before, keys after), each a count or None")
    return sides[0], sides[1]


@Shipped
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
) -> Choice:
    """`softmax(q @ k.T * scale) @ v` on f16 or bf16 arrays of `[batch, heads, sequence, dim]`.

    `k` and `v` may have fewer heads than `q`. `causal` and `window` align the last query with the last key.
    `score(s, batch, head, query, key)` changes the scaled scores and `mask(batch, head, query, key)` says
    which are kept; both are functions in the tile language. A row with no key left gives 0. With `lse`, the
    f32 log-sum-exp of each row's scores comes back too.
    """
    arrays = [array(x, name) for x, name in ((q, "q"), (k, "k"), (v, "v"))]
    shapes, formats = [x.shape for x in arrays], [x.format for x in arrays]
    if set(formats) not in ({"f16"}, {"bf16"}):
        raise ArgumentError(f"q, k and v hold {', '.join(formats)}; convert them all to f16, or all to bf16")
    ours, theirs, _ = shapes
    alike = len(ours) == len(theirs) == 4 and theirs == shapes[2] and ours[::3] == theirs[::3]
    if not (alike and theirs[1] and ours[1] % theirs[1] == 0):
        raise ArgumentError(
            f"the shapes are {', '.join(map(str, shapes))}; give q as [batch, heads, queries, dim], "
            "and k and v as [batch, key heads, keys, dim], with key heads dividing heads"
        )
    dim = ours[3]
    if not 0 < dim <= max(TILES):
        raise ArgumentError(f"the head dimension is {dim}; it can be from 1 to {max(TILES)}")
    scale, dropout = number(dim**-0.5 if scale is None else scale, "scale"), number(dropout, "dropout")
    if not math.isfinite(scale):
        raise ArgumentError(f"`scale` is {scale}; give a finite number")
    if not 0 <= dropout < 1 or (dropout and not isinstance(seed, int)):
        raise ArgumentError(f"`dropout` is {dropout}; give a probability below 1, and an integer `seed`")
    if not all(function is None or callable(function) for function in (score, mask)):
        raise ArgumentError("`score` and `mask` are functions of a score's place, not arrays")

    rule = _rule(scale, bool(causal), _window(window), score, mask, dropout, bool(lse))
    width, few = min(size for size in TILES if size >= dim), ours[2] <= FEW_QUERIES
    tile, even_work = DECODING_TILE if few else TILES[width], not rule.causal and window is None
    if by_warp := target().multiplies_by_warp:
        crowded = dropout or score or mask  # Each takes registers for every score.
        rows, step = WARP_TILES[width]
        tile = DECODING_TILE[0] if few or crowded else rows, step
    elif dropout:  # The generator's state takes registers for every score.
        tile = min(tile[0], 128), 64
    elif even_work and theirs[2] >= MANY_KEYS:
        tile = WIDE_TILES.get(tile, tile)
    if "tcgen05" in target().features:  # Its instructions have their full rate at 128 rows.
        tile = min(tile[0], 128), tile[1]
    keywords = {"q": q, "k": k, "v": v, "seed": seed if dropout else None, "RULE": rule, "DIM": dim}
    if even_work and not by_warp and ours[2] >= PAIRED_QUERIES and -(-ours[2] // tile[0]) % 2 == 0:
        keywords["cluster"] = 2
    pinned = {"seed": None, "RULE": rule._replace(seed=seed)} if dropout else {}
    return Choice(decode if few else prefill, keywords | {"TILE": (*tile, width)}, pinned)
