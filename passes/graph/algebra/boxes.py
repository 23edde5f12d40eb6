"""A read with zero padding as a window of one view, which TMA can load as a box.

A convolution reads `x[n, S * h + r - P, c]`, and zero where that is outside `x`. Here `h` spans a tile and
the tap `r` is a scalar. A view of every `S`th row has the same edges as `x`, so the load pads by itself:

    view[(r - P) % S, n, h + (r - P) // S, c]

Scalars that cannot leave their tensor, such as that phase, only move the view's address. If there are too
many of them for a tensor map, they share one axis. If `S` does not divide the extent, the phases end at
different places, so each has a view of its own.
"""

from collections.abc import Mapping, Sequence, Set
from math import gcd, inf
from typing import NamedTuple

from ....hardware.architectures import MAX_EXTENT, MAX_MAP_RANK, VECTOR_BYTES
from ....hardware.im2col import Im2col
from .build import conjuncts
from .integers import bounds, exact_quotient, floordiv, linear, mod, never_negative, unflatten, within
from .memo import remembered
from .nodes import ZERO, Axis, Node, Read, dense_strides, in_order, index, is_call, known, polynomial, total
from .rewrite import find
from .windows import Dimension, Window, bounds_of, window

_MAX_VIEWS = 16  # Each is a tensor map among the kernel's parameters.


def zero_padded(node: Node) -> tuple[Node, list[Node]]:
    """What a value is where some conditions hold, and those conditions. It is zero elsewhere."""
    conditions: list[Node] = []
    while is_call(node, "select") and repr(known(node.operands[2])) in ("0", "0.0"):
        conditions, node = conditions + conjuncts(node.operands[0]), node.operands[1]
    return node, conditions


def zero_padded_read(node: Node) -> tuple[Read, list[Node]] | None:
    node, conditions = zero_padded(node)
    return (node, conditions + conjuncts(node.guard)) if isinstance(node, Read) else None


@remembered
def as_unfolded(node: Node) -> tuple[Read, list[Node]] | None:
    """The same, if it reads an image's windows, whose taps and channels make up one axis."""
    if not (found := zero_padded_read(node)) or window(found[0], found[0].axes):
        return None
    indices = found[0].indices
    if any(x.tensors or not x.kinds.isdisjoint(("State", "Check")) for x in (*indices, *found[1])):
        return None
    return found if any(len(at.axes) > 1 and len(at.terms) > 1 and not linear(at) for at in indices) else None


def has_whole_vectors(unfolded: Node) -> bool:
    """Whether the channels of an unfolded image are contiguous, and fill aligned vectors."""
    (access,), run = find(Read, [unfolded]), VECTOR_BYTES // unfolded.dtype.bytes
    channels = [x for x in access.indices[-1].terms if len(x) == 1 and is_call(x[0], "mod")]
    if len(channels) != 1 or not isinstance((channel := channels[0][0]).operands[0], Axis):
        return False
    multiples = access.tensor.shape[-1], channel.operands[1], access.indices[-1] - channel
    return all(exact_quotient(x, index(run)) for x in multiples)


class Pixels(NamedTuple):
    """An unfolded image as TMA's im2col mode loads it."""

    geometry: Im2col
    at: list[Node]
    """The coordinates of an element, and then the offsets of its tap."""
    channels: int
    """Of one tap. A tile's K must divide this."""


def as_pixels(unfolded: Node, rows: Axis) -> Pixels | None:
    """If one axis numbers the windows of a channels-last image of known extents, in the order of memory."""
    if not (found := as_unfolded(unfolded)) or not has_whole_vectors(unfolded) or unfolded.dtype.bytes > 2:
        return None
    (access, conditions), shape = found, list(map(known, found[0].tensor.shape))
    *indices, channel = access.indices
    if None in shape or rows in channel.axes or not set(conditions) <= bounds_of(access):
        return None
    moving = [
        polynomial(x for x in at.terms.items() if any(rows in atom.axes for atom in x[0])) for at in indices
    ]
    steps = [gcd(*x.terms.values()) or 1 for x in moving]
    ranges = [bounds(at - own) for at, own in zip(indices, moving)]
    if not known(rows.extent) or any(abs(end) == inf for x in (*ranges, *map(bounds, moving)) for end in x):
        return None
    counts = [int(bounds(x)[1]) // step + 1 for x, step in zip(moving, steps)]
    digits = unflatten(rows, list(map(index, counts)))
    if steps[0] != 1 or any(x is not digit * step for x, digit, step in zip(moving, digits, steps)):
        return None
    lower = [int(low) for low, _ in ranges]
    upper = [low + (count - 1) * step + 1 - n for low, count, step, n in zip(lower, counts, steps, shape)]
    geometry = Im2col(tuple(lower[1:]), tuple(upper[1:]), tuple(steps[1:]))
    if not geometry.allows([int(high - low) for low, high in ranges[1:]]):
        return None
    starts = [x + low for x, low in zip(moving[1:], lower[1:])]
    (count,) = (known(x[0].operands[1]) for x in channel.terms if len(x) == 1 and is_call(x[0], "mod"))
    return Pixels(
        geometry, [indices[0], *starts, channel, *(at - x for at, x in zip(indices[1:], starts))], count
    )


def box(node: Node, tiled: Set[Axis]) -> Window | None:
    """How one load gives a value when the `tiled` axes span tiles and the others are scalars."""
    return _as_box(node, frozenset(tiled))


@remembered
def _as_box(node: Node, tiled: frozenset[Axis]) -> Window | None:
    if not (found := zero_padded_read(node)):
        return None
    access, conditions = found
    if any(x.tensors or "State" in x.kinds for x in (*access.indices, *conditions)):
        return None
    tensor = access.tensor
    own = _box(access, conditions, tiled, tensor.strides or dense_strides(tensor.shape))
    if own and len(own.dimensions) > MAX_MAP_RANK and tensor.strides:
        dense = _box(access, conditions, tiled, dense_strides(tensor.shape))
        return dense._replace(dense=True) if dense and len(dense.dimensions) <= MAX_MAP_RANK else own
    return own


def ends_with(window: Window, axis: Axis, padded: bool) -> bool:
    """Whether a load gives zeros past the end of an axis. The rows of a `padded` tensor end in zeros."""
    dimensions = [x for view in window.views for x in view.dimensions if x.at is axis]
    return bool(dimensions) and all(x.size is axis.extent or padded for x in dimensions)


def _limits(access: Read, conditions: list[Node]) -> dict[int, tuple[Node, Node]] | None:
    """The range that the conditions give each index that they restrict; None if they say anything else."""
    limits: dict[int, tuple[Node, Node]] = {}
    for condition in conditions:
        if not (is_call(condition, "ge") and condition.operands[1] is ZERO and condition.axes):
            return None
        for number, (at, size) in enumerate(zip(access.indices, access.tensor.shape)):
            low, high = limits.get(number, (ZERO, size))
            start, stop = at - condition.operands[0], at + condition.operands[0] + 1
            if not start.axes and known(start - low) is not None:
                limits[number] = start if known(start - low) > 0 else low, high
            elif not stop.axes and known(high - stop) is not None:
                limits[number] = low, stop if known(high - stop) > 0 else high
            else:
                continue
            break
        else:
            return None
    return limits if all(never_negative(high - low) for low, high in limits.values()) else None


def _split(at: Node, tiled: Set[Axis]) -> tuple[Mapping[Axis, Node], Node] | None:
    """The step of an index along each tiled axis, and the scalar that is left."""
    moving = polynomial(x for x in at.terms.items() if any(not atom.axes.isdisjoint(tiled) for atom in x[0]))
    form = linear(moving)
    return (form[0], at - moving) if form else None


def _scalar_dimension(at: Node, stride: Node) -> tuple[Dimension, Node] | None:
    """An axis of a view with just the range of a scalar index, and the offset of its first element."""
    start = polynomial(x for x in at.terms.items() if not any(atom.axes for atom in x[0]))
    scale = gcd(*(at - start).terms.values())
    at = polynomial((atoms, factor // scale) for atoms, factor in (at - start).terms.items())
    low, high = bounds(at)
    if isinstance(at, Axis) or ((form := linear(at * -1)) and list(form[0].values()) == [index(1)]):
        (axis,) = at.axes
        first, size = ZERO if at is axis else axis.extent * -1 + 1, axis.extent
    elif max(-low, high) < inf and "Symbol" not in at.kinds and all(known(axis.extent) for axis in at.axes):
        first, size = index(int(low)), index(int(high - low) + 1)
    else:
        return None
    return Dimension(size, stride * scale, at - first), (start + first * scale) * stride


def _joined(a: Dimension, b: Dimension) -> Dimension | None:
    """One axis that reaches every address that two do."""
    known_strides = known(a.stride), known(b.stride)
    for unit in (a.stride, b.stride) if None in known_strides else (index(gcd(*known_strides)),):
        if (m := exact_quotient(a.stride, unit)) and (n := exact_quotient(b.stride, unit)):
            size = (a.size - 1) * m + (b.size - 1) * n + 1
            return Dimension(size, unit, a.at * m + b.at * n) if (known(size) or 0) <= MAX_EXTENT else None
    return None


def _one_of(windows: Sequence[Window | None], choice: Node) -> Window | None:
    views = [view for x in windows if x for view in x.views]
    if not (first := windows[0]) or len(views) != len(windows) * len(first.views) or len(views) > _MAX_VIEWS:
        return None
    return first._replace(others=tuple(views[1:]), choice=choice * len(first.views) + first.choice)


def _box(
    access: Read,
    conditions: list[Node],
    tiled: Set[Axis],
    strides: tuple[Node, ...],
    phases: tuple[tuple[int, int], ...] = (),
) -> Window | None:
    """`phases` says which one to take of some indices, by their numbers."""
    tensor, limits = access.tensor, _limits(access, conditions)
    if limits is None:
        return None
    clipped, offsets, moves = list[Dimension](), list[Node](), list[tuple[Node, Node]]()
    for number, (at, size, stride) in enumerate(zip(access.indices, tensor.shape, strides)):
        if not (form := _split(at, tiled)):
            return None
        steps, rest = form
        if number not in limits:
            is_free = linear(rest) and all(x.axes.isdisjoint(at.axes) for x in conditions)
            if not (is_free or within(at, size)):
                return None
            is_padded = tensor.zero_padded and at is access.indices[-1]
            clipped += (
                Dimension(size if is_padded else axis.extent, stride * steps[axis], axis)
                for axis in in_order(steps)
            )
            moves.append((rest, stride))
            continue
        low, high = limits[number]
        step = next(iter(steps.values()), index(1))
        if len(steps) > 1 or (known(step) or 0) < 1:
            return None
        count, phase = floordiv(high - low, step), mod(rest - low, step)
        # One view serves all the phases if each has as many elements, or the last ones are never read.
        if count * step is not high - low and not never_negative(count * step + low - at - 1):
            if not known(count) or known(step) > _MAX_VIEWS:
                return None
            if (own := dict(phases).get(number, known(phase))) is None:
                each = ((*phases, (number, x)) for x in range(known(step)))
                return _one_of([_box(access, conditions, tiled, strides, x) for x in each], phase)
            count, phase = floordiv(high - low - own + step - 1, step), index(own)
        clipped.append(Dimension(count, stride * step, total(steps) + floordiv(rest - low, step)))
        moves.append((phase + low, stride))
    scalars: list[Dimension] = []
    for at, stride in moves:
        if not at.axes:
            offsets.append(at * stride)
        elif found := _scalar_dimension(at, stride):
            scalars.append(found[0])
            offsets.append(found[1])
        else:
            return None
    while (
        len(scalars) > 1 and len(scalars) + len(clipped) > MAX_MAP_RANK and (both := _joined(*scalars[-2:]))
    ):
        scalars[-2:] = [both]
    spanned = [axis for dimension in clipped for axis in dimension.at.axes & tiled]
    if len(spanned) != len(set(spanned)):
        return None
    return Window((*scalars, *clipped), total(offsets), exact=not limits)
