"""Which reads and writes are windows of a strided view, rather than gathers.

An index that is linear in some axes gives each of them an axis of a view, with the axis's own extent. Lanes
past the end then read zeros and write nothing, with no mask. A guard such as `16 <= p1` narrows the view.
"""

from collections.abc import Sequence, Set
from itertools import takewhile
from math import prod
from typing import NamedTuple

from .build import apply, conjuncts, in_range
from .integers import estimate, flatten, linear
from .memo import remembered
from .nodes import ONE, ZERO, Axis, Const, Node, Read, dense_strides, in_order, is_call, known, product, total


class Dimension(NamedTuple):
    size: Node
    stride: Node
    at: Node
    """The coordinate: a tiled axis plus scalars, or only scalars."""


class Window(NamedTuple):
    dimensions: tuple[Dimension, ...]
    offset: Node | None
    """Of the view in the tensor; None when the view is the tensor."""
    exact: bool = True
    """Whether the view ends where the axes do."""
    dense: bool = False
    """Whether it is right only for a row-major tensor."""
    others: tuple["Window", ...] = ()
    """Views that differ from this one in their sizes and offsets."""
    choice: Node = ZERO
    """The view to read: 0 for this one, and then the others."""

    @property
    def views(self) -> tuple["Window", ...]:
        return self._replace(others=(), choice=ZERO), *self.others


def innermost_first(access: Read) -> list[Axis]:
    """The axes of an access, by how far a step along each moves in a row-major tensor."""
    return list(_innermost_first(access))


@remembered
def _innermost_first(access: Read) -> list[Axis]:
    order: list[Axis] = []
    for at in reversed(access.indices):
        steps: dict[Axis, int] = {}
        for atoms, factor in at.terms.items():
            step = abs(factor) * prod(abs(estimate(atom)) for atom in atoms if not atom.axes)
            steps |= {axis: min(step, steps.get(axis, step)) for atom in atoms for axis in atom.axes}
        order += sorted(in_order(at.axes), key=steps.__getitem__)
    return list(dict.fromkeys(order))


def bounds_of(access: Read) -> set[Node]:
    """The conditions under which a read is inside its tensor."""
    return set(conjuncts(in_range(access.indices, access.tensor.shape)))


def padded_read(node: Node) -> Read | None:
    """The read in `inside ? x[i] : constant`, which is how padding is written."""
    if not is_call(node, "select"):
        return None
    condition, access, fill = node.operands
    if not isinstance(access, Read) or not isinstance(fill, Const) or any(x.tensors for x in access.indices):
        return None
    return access if set(conjuncts(condition)) == bounds_of(access) else None


def window(access: Read, tiled: Set[Axis]) -> Window | None:
    """How to reach the elements when the `tiled` axes span tiles and the others are scalars."""
    return _window(access, access.axes.intersection(tiled))


@remembered
def _window(access: Read, tiled: Set[Axis]) -> Window | None:
    tensor, indices = access.tensor, access.indices
    strides = tensor.strides or dense_strides(tensor.shape)
    own = tuple(map(Dimension, tensor.shape, strides, indices))
    moving = [dimension for dimension in own if dimension.at.axes]
    whole = all(isinstance(x.at, Axis) and (x.at.extent is x.size or tensor.zero_padded) for x in moving)
    if whole and len({x.at for x in moving}) == len(moving):
        return Window(own, None)
    if found := _by_axes(access, own, tiled):
        return found
    if _follows_tiles(indices, tiled):
        return Window(own, None, exact=False)
    # Leading indices may be irregular, if they only choose among the windows or cancel the later ones.
    irregular = len(list(takewhile(lambda at: at.axes.isdisjoint(tiled) and not linear(at), indices)))
    for lead in dict.fromkeys((irregular, 0)):
        chosen = list(map(Dimension, tensor.shape[:lead], dense_strides(tensor.shape), indices))
        rest = Dimension(product(tensor.shape[lead:]), ONE, flatten(indices[lead:], tensor.shape[lead:]))
        if flat := _by_axes(access, [*chosen, rest], access.axes.difference(*(x.at.axes for x in chosen))):
            return flat._replace(dense=tensor.strides is not None)
    return None


def _by_axes(access: Read, dimensions: Sequence[Dimension], tiled: Set[Axis]) -> Window | None:
    fixed: list[Dimension] = []
    strides: dict[Axis, Node] = {}
    offsets: list[Node] = []
    for dimension in dimensions:
        if (form := linear(dimension.at)) is None:
            if not dimension.at.axes.isdisjoint(tiled):
                return None
            fixed.append(dimension)
            continue
        offsets.append(form[1] * dimension.stride)
        for axis, step in form[0].items():
            strides[axis] = strides.get(axis, ZERO) + step * dimension.stride
    ranges = {axis: (ZERO, axis.extent) for axis in reversed(innermost_first(access)) if axis in strides}
    if (
        access.tensor.zero_padded
        and isinstance(last := access.indices[-1], Axis)
        and strides.get(last) is ONE
    ):
        ranges[last] = ZERO, access.tensor.shape[-1]  # Its rows then end on a whole vector, as TMA needs.
    for condition in conjuncts(access.guard):
        if condition.axes and condition.axes.isdisjoint(strides):
            continue  # It cannot be what keeps the view's axes in range.
        if not _narrow(ranges, condition):
            return None
    spans = [
        Dimension(
            apply("max", high - low, ZERO) if low is not ZERO or high is not axis.extent else high,
            strides[axis],
            axis - low,
        )
        for axis, (low, high) in ranges.items()
    ]
    return Window(
        (*fixed, *spans), total([*offsets, *(low * strides[axis] for axis, (low, _) in ranges.items())])
    )


def _narrow(ranges: dict[Axis, tuple[Node, Node]], condition: Node) -> bool:
    """Restrict one axis to where `step * axis + start >= 0`, if that is what the condition says."""
    form = is_call(condition, "ge") and condition.operands[1] is ZERO and linear(condition.operands[0])
    if not form or len(form[0]) != 1:
        return False
    ((axis, step),), start = form[0].items(), form[1]
    if known(step) is None:
        return False
    low, high = ranges[axis]
    if known(step) > 0:
        low = apply("max", low, apply("floordiv", step - 1 - start, step))
    else:
        high = apply("min", high, apply("floordiv", start, step * -1) + 1)
    ranges[axis] = low, high
    return True


def _follows_tiles(indices: Sequence[Node], tiled: Set[Axis]) -> bool:
    """Whether each tiled axis moves one index, in steps of one, and has it to itself."""
    seen: list[Axis] = []
    for at in indices:
        moving = list(at.axes & tiled)
        if len(moving) > 1 or (moving and (moving[0] in (at - moving[0]).axes or moving[0] in seen)):
            return False
        seen += moving
    return True
