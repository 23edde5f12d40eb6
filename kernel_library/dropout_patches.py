"""The random numbers of attention's `fast_dropout`: one call of Philox2x32-10 for each four scores.

The four are those whose query and key differ only in bit 3. A thread holds all of them in an accumulator,
whether its rows are queries, as in the forward pass, or keys, as in the backward pass. Each gets 16 bits.
"""

from typing import Any

from ..frontend import language as wl

PATCH = 16
_ROUNDS, _MULTIPLIER, _KEY_STEP = 10, 0xD256D193, 0x9E3779B9
_LEVELS = 2**16


def _philox(secret: Any, query: Any, key: Any) -> tuple[Any, Any]:
    left, right = query.astype(wl.u32), key.astype(wl.u32)
    for _ in wl.static_range(_ROUNDS):
        product = left.astype(wl.u64) * _MULTIPLIER
        left, right = (product >> 32).astype(wl.u32) ^ secret ^ right, product.astype(wl.u32)
        secret = secret + _KEY_STEP
    return left, right


def survivors(seed: Any, dropout: float, indices: tuple[Any, ...], corner: Any) -> Any:
    """Which scores of a tile are kept. `corner` has its first query and key, or is None."""
    batch, head, query, key = indices
    secret, least = wl.randint(seed, batch, head), round(dropout * _LEVELS)
    height, width = (query + key).shape
    if corner is None or height % PATCH or width % PATCH:
        left, right = _philox(secret, query & ~8, key & ~8)
        word = wl.where(query & 8 == 0, left, right)
        return wl.where(key & 8 == 0, word >> 16, word & 0xFFFF) >= least
    # The axes are (patch, bit 3, low bits) for the rows, and the same for the columns.
    rows = (wl.arange(height // PATCH)[:, None] * PATCH + wl.arange(8)[None, :])[:, :, None, None]
    columns = (wl.arange(width // PATCH)[:, None] * PATCH + wl.arange(8)[None, :])[None, None]
    is_transposed = query.shape[0] == 1
    words = _philox(
        secret,
        corner[0] + (columns if is_transposed else rows),
        corner[1] + (rows if is_transposed else columns),
    )
    kept = [[word >> 16 >= least, word & 0xFFFF >= least] for word in words]
    pairs = zip(*kept) if is_transposed else kept
    return wl.stack([wl.stack(list(pair), axis=3) for pair in pairs], axis=1).reshape(height, width)
