"""The cost of one warp's memory access: sectors for global memory, and wavefronts for shared memory.

>>> lanes = range(32)
>>> wavefronts({lane: 128 * lane for lane in lanes}, 4)      # A column of a 32x32 tile of f32.
AccessCost(actual=32, ideal=1)
>>> wavefronts({lane: 132 * lane for lane in lanes}, 4)      # The same, with rows padded by one.
AccessCost(actual=1, ideal=1)
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ..hardware.architectures import LANES
from ..hardware.latencies import BANK_BYTES, BANKS, SECTOR_BYTES


class AccessCost(NamedTuple):
    actual: int
    ideal: int
    """The cost of the same number of bytes at the best possible addresses."""


def sectors(addresses: Mapping[int, int], width: int) -> AccessCost:
    """Count the sectors touched. `addresses` maps each lane to an aligned access of `width` bytes."""
    distinct = set(addresses.values())
    return AccessCost(len({x // SECTOR_BYTES for x in distinct}), -(-len(distinct) * width // SECTOR_BYTES))


def wavefronts(addresses: Mapping[int, int], width: int, may_pair: bool = False) -> AccessCost:
    """Count the wavefronts of an access. In one wavefront, a bank serves one word to any number of lanes.

    Accesses wider than a word are served by half or quarter warps, which cannot conflict with each other.
    With `may_pair`, a load serves two of those together if pairs of lanes read the same address.
    """
    words = max(width // BANK_BYTES, 1)
    together = LANES // words
    if may_pair and any(all(addresses.get(n ^ bit, x) == x for n, x in addresses.items()) for bit in (1, 2)):
        together *= 2
    groups: defaultdict[int, set[int]] = defaultdict(set)
    for lane, address in addresses.items():
        groups[lane // together].add(address // (words * BANK_BYTES))
    conflict_ways = (max(Counter(x % (BANKS // words) for x in group).values()) for group in groups.values())
    return AccessCost(sum(conflict_ways), len(groups))
