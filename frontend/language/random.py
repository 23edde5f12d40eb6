"""Counter-based random numbers: a pure function of a seed and up to four coordinates.

An element's number depends neither on the tiling nor on the device. The generator is Philox4x32-10, with
the seed as its key and the low 32 bits of each coordinate as its counter.
"""

import math

from .dtypes import f32, u32, u64
from .functions import cos, log, sqrt
from .tiles import Number, Tile, apply, cast, kind_of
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
        high = apply("mulhi", c, second), apply("mulhi", a, first)
        a, b, c, d = high[0] ^ b ^ key[0], c * second, high[1] ^ d ^ key[1], a * first
        key = [word + step for word, step in zip(key, _KEY_STEPS)]
    return [a, b, c, d]


def _uniform(bits: Tile) -> Tile:
    return (bits >> (32 - _MANTISSA_BITS)).astype(f32) * 2.0**-_MANTISSA_BITS


def randint(seed: Number, *coordinates: Number) -> Tile:
    """Return 32 random bits, as u32, for each element of the broadcast coordinates."""
    return _philox(seed, coordinates)[0]


def rand(seed: Number, *coordinates: Number) -> Tile:
    """Return uniform random f32 numbers in [0, 1), one for each element of the broadcast coordinates."""
    return _uniform(randint(seed, *coordinates))


def randn(seed: Number, *coordinates: Number) -> Tile:
    """Return standard normal f32 numbers, computed by the Box-Muller transform."""
    radius, angle, *_ = map(_uniform, _philox(seed, coordinates))
    return sqrt(-2 * log(1 - radius)) * cos(math.tau * angle - math.pi)
