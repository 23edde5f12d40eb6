"""Counter-based random numbers: a pure function of a seed and up to four coordinates.

An element's number depends neither on the tiling nor on the device. The generator is Philox4x32-10, with
the seed as its key and the low 32 bits of each coordinate as its counter.
"""

import math

from . import shapes
from .dtypes import f32, u32, u64
from .functions import cos, log, sin, sqrt, stack
from .tiles import Number, Tile, cast, kind_of
from .trace import UnlocatedError

_ROUNDS = 10
_WORDS = 4
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_MANTISSA_BITS = 24


def _philox(seed: Number, coordinates: tuple[Number, ...]) -> list[Tile]:
    whole = all(kind_of(x).dtype.is_integer for x in (seed, *coordinates))
    if not (whole and 0 < len(coordinates) <= _WORDS):
        raise UnlocatedError(
            f"random numbers take an integer seed and 1 to {_WORDS} integer coordinates, "
            "as in wl.rand(seed, start + wl.arange(N))"
        )
    key = [cast(seed, u32), cast(cast(seed, u64) >> 32, u32)]
    a, b, c, d = (cast(x, u32) for x in (*coordinates, *[0] * (_WORDS - len(coordinates))))
    first, second = _MULTIPLIERS
    for _ in range(_ROUNDS):
        products = cast(c, u64) * second, cast(a, u64) * first  # One instruction gives both halves.
        high, low = [cast(x >> 32, u32) for x in products], [cast(x, u32) for x in products]
        a, b, c, d = high[0] ^ b ^ key[0], low[0], high[1] ^ d ^ key[1], low[1]
        key = [word + step for word, step in zip(key, _KEY_STEPS)]
    return [a, b, c, d]


def _uniform(bits: Tile) -> Tile:
    return (bits >> (32 - _MANTISSA_BITS)).astype(f32) * 2.0**-_MANTISSA_BITS


def _first(numbers: list[Tile], count: int | None) -> Tile:
    if count is None:
        return numbers[0]
    if not 1 <= shapes.fixed(count, "`count`") <= _WORDS:
        raise UnlocatedError(
            f"`count` is {count}, but Philox gives 1 to {_WORDS} numbers for each coordinate"
        )
    return stack(numbers[:count], axis=-1)


def randint(seed: Number, *coordinates: Number, count: int | None = None) -> Tile:
    """Return 32 random bits, as u32, for each element of the broadcast coordinates.

    With `count`, a new last axis holds up to four numbers for each, at the cost of one.
    """
    return _first(_philox(seed, coordinates), count)


def rand(seed: Number, *coordinates: Number, count: int | None = None) -> Tile:
    """Return uniform random f32 numbers in [0, 1), in the shape that `randint` gives."""
    return _uniform(randint(seed, *coordinates, count=count))


def randn(seed: Number, *coordinates: Number, count: int | None = None) -> Tile:
    """Return standard normal f32 numbers, computed by the Box-Muller transform."""
    uniform = list(map(_uniform, _philox(seed, coordinates)))
    polar = [(sqrt(-2 * log(1 - r)), math.tau * angle - math.pi) for r, angle in (uniform[:2], uniform[2:])]
    return _first([radius * wave(angle) for radius, angle in polar for wave in (cos, sin)], count)
