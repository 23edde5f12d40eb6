"""Rewrites that take a concatenation apart, so that no element computes more than its own part."""

from collections.abc import Iterator
from dataclasses import replace as with_fields
from math import gcd

from ..algebra.nodes import ZERO, Axis, Scan, axis, index, is_call, known
from ..algebra.rewrite import find, has_loop, walk
from ..plan import Kernel
from .staging import Staged

_MOST_STORES = 32  # Each is stored as soon as it is computed, so they need not fit the registers together.


def _borders(kernel: Kernel) -> Iterator[tuple[Axis, int]]:
    """The places along the kernel's axes at which it stops choosing one value and chooses another."""
    free = set(kernel.axes) - {scan.axis for scan in find(Scan, kernel.values)}
    for node in reversed(list(walk(kernel.values, lambda node: "select" in node.kinds))):
        if not is_call(node, "select") or not all(x.tensors for x in node.operands[1:]):
            continue
        test = node.operands[0]
        for along in test.axes & free if is_call(test, "ge") and test.operands[1] is ZERO else ():
            if (start := known(test.operands[0] - along)) is not None and known(along.extent):
                yield along, -start


def _part(kernel: Kernel, old: Axis, start: int, length: int) -> Kernel:
    new = axis(old.name, index(length))
    return kernel.over([new if x is old else x for x in kernel.axes], {old: new + start})


def taken_apart(kernel: Kernel) -> Iterator[Staged]:
    """One kernel in which each point stores an element of every part; and then two kernels.

    The first needs parts of about equal widths. It reads a source that they share only once, and fills whole
    memory sectors however narrow they are.
    """
    if kernel.writes_in_place or not (borders := list(dict.fromkeys(_borders(kernel)))):
        return
    (old, border), extent = borders[0], known(borders[0][0].extent)
    places = [place for along, place in borders if along is old]
    count = extent // (width := gcd(extent, *places))
    is_whole = all(old in x.place.axes for x in kernel.stores) and not any(map(has_loop, kernel.values))
    if is_whole and 1 < count <= min(2 * len(places) + 1, _MOST_STORES // len(kernel.stores)):
        parts = [_part(kernel, old, number * width, width) for number in range(count)]
        yield Staged([], with_fields(parts[0], stores=tuple(x for part in parts for x in part.stores)))
    yield Staged([_part(kernel, old, 0, border)], _part(kernel, old, border, extent - border))
