"""What one warp's access costs, from its lanes' addresses: sectors of global memory, wavefronts of shared.

>>> lanes = range(32)
>>> wavefronts({lane: 128 * lane for lane in lanes}, 4)      # A column of a 32x32 tile of f32.
Cost(actual=32, ideal=1)
>>> wavefronts({lane: 132 * lane for lane in lanes}, 4)      # The same, with rows padded by one.
Cost(actual=1, ideal=1)
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ..hardware.architectures import LANES
from ..hardware.latencies import BANK_BYTES, BANKS, SECTOR_BYTES


class Cost(NamedTuple):
    actual: int
    ideal: int
    """What as many bytes would cost at the best addresses."""


def sectors(addresses: Mapping[int, int], width: int) -> Cost:
    """`addresses` are by lane, and each starts an aligned access of `width` bytes."""
    distinct = set(addresses.values())
    return Cost(len({x // SECTOR_BYTES for x in distinct}), -(-len(distinct) * width // SECTOR_BYTES))


def wavefronts(addresses: Mapping[int, int], width: int, may_pair: bool = False) -> Cost:
    """A bank serves one word a wavefront, to any number of lanes.

    Accesses wider than a word go by halves or quarters of the warp, which cannot conflict with each other.
    A load `may_pair` two of those, if its lanes ask for the same address in twos.
    """
    words = max(width // BANK_BYTES, 1)
    together = LANES // words
    if may_pair and any(all(addresses.get(n ^ bit, x) == x for n, x in addresses.items()) for bit in (1, 2)):
        together *= 2
    groups: defaultdict[int, set[int]] = defaultdict(set)
    for lane, address in addresses.items():
        groups[lane // together].add(address // (words * BANK_BYTES))
    depths = (max(Counter(x % (BANKS // words) for x in group).values()) for group in groups.values())
    return Cost(sum(depths), len(groups))
