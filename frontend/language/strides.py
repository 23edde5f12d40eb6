"""The extents and strides of slices, broadcasts and reshapes, by NumPy's rules.

Each number here is a Python integer or a run-time scalar, and the same arithmetic works on both. With
`trap=False` a kernel continues after a failed check, so a view that fails one is made empty.
"""

import math
from collections.abc import Sequence
from typing import Any

from ...dialects import tile
from ...hardware.architectures import MAX_EXTENT
from .checks import require
from .tiles import Tile, apply, as_index, wrap
from .trace import UnlocatedError, current

Numbers = Sequence[Any]


def index(value: Any, what: str) -> Any:
    return wrap(as_index(value, what))


def is_same(a: Any, b: Any) -> bool:
    """Whether two numbers are equal whatever the arguments."""
    if isinstance(a, Tile) and isinstance(b, Tile):
        return a.value is b.value
    return not isinstance(a, Tile) and not isinstance(b, Tile) and a == b


def _where(condition: Any, a: Any, b: Any) -> Any:
    return apply("select", condition, a, b) if isinstance(condition, Tile) else a if condition else b


def _empty_unless(valid: Any, sizes: Numbers) -> list[Any]:
    return list(sizes) if current().axes is None else [_where(valid, size, 0) for size in sizes]


def require_extent(extent: Any) -> Any:
    if isinstance(extent, Tile) and isinstance(extent.value.owner, tile.DimOp):
        return True
    return require((extent >= 0) & (extent <= MAX_EXTENT), f"an array's extents are from 0 to {MAX_EXTENT}")


def sliced(item: slice, extent: Any) -> tuple[Any, Any, Any]:
    """The start, length and step of a slice, with Python's rules for negative and overlong bounds."""
    step = 1 if item.step is None else index(item.step, "a slice's step")
    valid = require(step != 0, "a slice's step cannot be 0")
    upwards, distance = step > 0, apply("max", abs(step), 1)
    low, high = _where(upwards, 0, -1), _where(upwards, extent, extent - 1)

    def bound(given: Any, default: Any) -> Any:
        if given is None:
            return default
        given = index(given, "a slice's bound")
        return _where(given < 0, apply("max", given + extent, low), apply("min", given, high))

    start, stop = bound(item.start, _where(upwards, low, high)), bound(item.stop, _where(upwards, high, low))
    span = apply("max", _where(upwards, stop - start, start - stop), 0)
    return start, _where(valid, (span + (distance - 1)) // distance, 0), step


def broadcast(old: Numbers, strides: Numbers, sizes: Numbers) -> tuple[list[Any], list[Any]]:
    if (added := len(sizes) - len(old)) < 0:
        raise UnlocatedError(f"cannot broadcast an array of {len(old)} axes to {len(sizes)}")
    steps, valid = [0] * added, True
    for before, after, stride in zip(old, sizes[added:], strides):
        same = is_same(before, after) or before == after
        valid &= require(same | (before == 1), "an array can be broadcast only along its axes of extent 1")
        steps.append(_where(same, stride, 0))
    for size in sizes:
        valid &= require_extent(size)
    return _empty_unless(valid, sizes), steps


def reshaped(old: Numbers, strides: Numbers, shape: Numbers, dense: bool) -> tuple[list[Any], list[Any]]:
    """Leading and trailing axes that keep their extents keep their strides. Those between are regrouped.

    `dense` says that the last axis has stride 1 and is not of extent 1. The new strides then show their
    alignment, which a view that differs from block to block has no other way to prove.
    """
    sizes = [index(extent, "an extent") for extent in shape]
    shortest = min(len(old), len(sizes))
    front = next((n for n in range(shortest) if not is_same(old[n], sizes[n])), shortest)
    back = next((n for n in range(shortest - front) if not is_same(old[~n], sizes[~n])), shortest - front)
    before, after = slice(front, len(old) - back), slice(front, len(sizes) - back)
    parts, total = sizes[after], math.prod(old[before])
    if unknown := [n for n, part in enumerate(parts) if is_same(part, -1)]:
        parts[unknown[0]] = total // apply("max", -math.prod(parts), 1)
    valid = require(math.prod(parts) == total, "a reshape must keep the number of elements")
    for part in parts:
        valid &= require_extent(part)

    # A new axis steps over `span` elements, so its stride is the offset of the element at that flat index.
    spans = [math.prod(parts[n + 1 :]) for n in range(len(parts))]
    steps, inner, reach, even = [0] * len(parts), 1, 0, True
    for extent, stride in reversed(list(zip(old[before], strides[before]))):
        extent = extent if dense and is_same(extent, old[-1]) else apply("max", extent, 1)
        steps = [step + span // inner % extent * stride for step, span in zip(steps, spans)]
        joins = (extent == 1) | (inner == 1) | (stride == reach)
        for span in spans:  # A boundary between old axes is harmless if it is also one between new axes.
            joins |= span == inner
        even &= joins
        inner, reach = inner * extent, _where(extent == 1, reach, stride * extent)
    valid &= require(
        even | (math.prod(old) == 0),
        "this reshape needs a copy, as its axes are not evenly spaced; pass a contiguous array",
    )
    if dense and parts and not back:
        steps[-1] = 1
    sizes[after] = _empty_unless(valid, parts)
    return sizes, [*strides[: before.start], *steps, *strides[before.stop :]]
