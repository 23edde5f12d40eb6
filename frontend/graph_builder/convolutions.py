"""A convolution and its gradients, as contractions that multiply no inserted zeros.

Images are [N, C, *positions] and a weight is [O, C / groups, *taps], as in PyTorch. With `tf32`, tensor
cores may round f32 operands.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineExpr

from ...dialects.builder import Builder
from ...dialects.levels import ROUNDS
from ...interpreter.elements import is_float
from .graph import Axes, Output, Size
from .scalars import cast, op
from .tensor import SymbolicTensor, extent, size_of

xp: Any = np
_loop = AffineExpr.dimension


class Geometry(NamedTuple):
    """How the window moves along one axis."""

    stride: int
    padding: int
    dilation: int


class _Phases(NamedTuple):
    """Neighbouring remainders of the input's position by the stride, which the same outputs read.

    Position `stride * i + phase` is read by the outputs `i + shift`, for each of the `shifts`.
    """

    phases: range
    shifts: range


def _phases(geometry: Geometry, taps: int) -> list[_Phases]:
    """The stride or the dilation must be 1. With stride 2 and 3 taps, the phases have 1 tap and 2."""
    stride, padding, dilation = geometry

    def shifts(phase: int) -> range:
        last = (phase + padding) // stride
        return range(-((dilation * (taps - 1) - phase - padding) // stride), last + 1, dilation)

    runs = [(list(run), own) for own, run in groupby(range(stride), shifts)]
    return [_Phases(range(run[0], run[-1] + 1), own) for run, own in runs]


def _contracted(
    sizes: Sequence[Size], kept: int, tf32: bool, *operands: tuple[SymbolicTensor, Axes]
) -> SymbolicTensor:
    """The sum of two operands' products over all loops but the first `kept`, in at least 32 bits."""
    graph, own = operands[0][0].graph, operands[0][0].dtype
    kind = "f" if is_float(own) else "i"
    dtype = own if own.itemsize >= 4 else np.dtype(f"{kind}4")

    def body(builder: Builder, *elements: SSAValue) -> list[SSAValue]:
        *_, a, b, old = elements
        product = op(f"arith.mul{kind}")(builder, cast(builder, a, old.type), cast(builder, b, old.type))
        if tf32 and isinstance(product.owner, Operation):
            product.owner.attributes[ROUNDS] = UnitAttr()
        return [op(f"arith.add{kind}")(builder, old, product)]

    # A loop takes its extent from an operand that it indexes by itself.
    bounds = graph.filled(sizes[kept:], Output(dtype)), range(kept, len(sizes))
    inputs = [bounds, *((x.value, axes) for x, axes in operands)]
    (value,) = graph.nest(sizes, inputs, [Output(dtype, 0)], body, range(kept))
    return SymbolicTensor(graph, value, sizes[:kept], dtype)


def _in_groups(x: SymbolicTensor, axis: int, groups: int) -> SymbolicTensor:
    return x.reshape([*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]])


def _padded(images: SymbolicTensor, geometries: Sequence[Geometry]) -> SymbolicTensor:
    widths = [(x.padding, x.padding) for x in geometries]
    return xp.pad(images, [(0, 0), (0, 0), *widths]) if any(x.padding for x in geometries) else images


def _part(x: SymbolicTensor, axis: int, start: int, count: Any, most: int) -> SymbolicTensor:
    """`count` elements from `start`, with zeros outside the axis: at most `most` past its end."""
    before, ends = max(-start, 0), (start + count, x.shape[axis])
    after = ends[0] - ends[1] if all(isinstance(end, int) for end in ends) else most
    if before or after > 0:
        x = xp.pad(x, [(before, max(after, 0)) if k == axis else (0, 0) for k in range(x.ndim)])
    stop = extent(x.graph, x.graph.size("max", size_of(start + before + count), 0))
    x = x[(*[slice(None)] * axis, slice(start + before, stop))]
    return x.reshape([*x.shape[:axis], count, *x.shape[axis + 1 :]])


def _spaced(x: SymbolicTensor, axis: int, stride: int) -> SymbolicTensor:
    """With `stride - 1` zeros after each element."""
    x = xp.expand_dims(x, axis + 1)
    x = xp.pad(x, [(0, stride - 1) if k == axis + 1 else (0, 0) for k in range(x.ndim)])
    return x.reshape([*x.shape[:axis], x.shape[axis] * stride, *x.shape[axis + 2 :]])


def convolution(
    images: SymbolicTensor,
    weight: SymbolicTensor,
    extents: Sequence[Size],
    geometries: Sequence[Geometry],
    groups: int,
    tf32: bool = False,
) -> SymbolicTensor:
    """In at least f32. The loops: batch, group, filter, the `extents`; then channel and tap."""
    images = _padded(images, geometries)
    images = images.reshape([images.shape[0], groups, weight.shape[1], *images.shape[2:]])
    filters, weight, kept = weight.shape[0], _in_groups(weight, 0, groups), 3 + len(extents)
    sizes = [images.sizes[0], *weight.sizes[:2], *extents, *weight.sizes[2:]]
    read = [_loop(3 + k) * x.stride + _loop(kept + 1 + k) * x.dilation for k, x in enumerate(geometries)]
    total = _contracted(
        sizes, kept, tf32, (images, [0, 1, kept, *read]), (weight, [1, 2, *range(kept, len(sizes))])
    )
    return total.reshape([total.shape[0], filters, *total.shape[3:]])


def input_gradient(
    gradient: SymbolicTensor,
    weight: SymbolicTensor,
    extents: Sequence[Any],
    geometries: Sequence[Geometry],
    groups: int,
    dtype: np.dtype,
    tf32: bool = False,
) -> SymbolicTensor:
    """The gradient of images with these `extents` along their positions. It is a transposed convolution.

    Each class of phases is a convolution of stride 1 with some of the taps. Their results are interleaved.
    """
    rank, geometries = len(extents), list(geometries)
    for k, geometry in enumerate(geometries):
        if geometry.stride > 1 and geometry.dilation > 1:
            gradient, geometries[k] = _spaced(gradient, 2 + k, geometry.stride), geometry._replace(stride=1)
    gradient, weight = _in_groups(gradient, 1, groups), _in_groups(weight, 0, groups)
    taps: list[Any] = list(weight.shape[3:])
    counts = [(length + (x.stride - 1)) // x.stride for length, x in zip(extents, geometries)]

    def convolved(chosen: Sequence[_Phases]) -> SymbolicTensor:
        """The loops: batch, each position and its phase, group, channel; then the shifts and the filter."""
        places = [n for count, own in zip(counts, chosen) for n in (size_of(count), len(own.phases))]
        sizes = [gradient.sizes[0], *places, groups, weight.sizes[2]]
        kept, window = len(sizes), gradient
        if not all(own.shifts for own in chosen):
            return SymbolicTensor(weight.graph, weight.graph.filled(sizes, Output(dtype, 0)), sizes, dtype)
        read, tap = [], []
        for k, ((stride, padding, dilation), (phases, shifts)) in enumerate(zip(geometries, chosen)):
            reach = shifts[-1] - shifts[0]
            window = _part(window, 3 + k, shifts[0], counts[k] + reach, dilation * taps[k] + stride + padding)
            read.append(_loop(1 + 2 * k) + _loop(kept + k) * dilation)
            first = (phases[0] + padding - stride * shifts[0]) // dilation
            tap.append(_loop(2 + 2 * k) + _loop(kept + k) * -stride + first)
        loops = [*sizes, *(len(own.shifts) for own in chosen), weight.sizes[1]]
        group, filter = kept - 2, len(loops) - 1
        operands = (window, [0, group, filter, *read]), (weight, [group, filter, kept - 1, *tap])
        return _contracted(loops, kept, tf32, *operands).astype(dtype)

    def joined(chosen: Sequence[_Phases]) -> SymbolicTensor:
        if (k := len(chosen)) == rank:
            return convolved(chosen)
        parts = [joined([*chosen, own]) for own in _phases(geometries[k], taps[k])]
        return parts[0] if len(parts) == 1 else xp.concatenate(parts, 2 + 2 * k)

    whole = [count * x.stride for count, x in zip(counts, geometries)]
    images = joined([]).reshape([gradient.shape[0], *whole, groups * weight.shape[2]])
    for k, length in enumerate(extents):
        images = _part(images, 1 + k, 0, length, 0)
    return images.transpose([0, rank + 1, *range(1, rank + 1)])


def weight_gradient(
    gradient: SymbolicTensor,
    images: SymbolicTensor,
    taps: Sequence[Any],
    geometries: Sequence[Geometry],
    groups: int,
    tf32: bool = False,
) -> SymbolicTensor:
    """In at least f32. The loops: group, filter, tap, channel; then batch and position."""
    rank, images = len(taps), _padded(images, geometries)
    gradient, images = _in_groups(gradient, 1, groups), _in_groups(images, 1, groups)
    kept = 3 + rank
    sizes = [
        *gradient.sizes[1:3],
        *map(size_of, taps),
        images.sizes[2],
        gradient.sizes[0],
        *gradient.sizes[3:],
    ]
    read = [_loop(kept + 1 + k) * x.stride + _loop(2 + k) * x.dilation for k, x in enumerate(geometries)]
    total = _contracted(
        sizes,
        kept,
        tf32,
        (gradient, [kept, 0, 1, *range(kept + 1, len(sizes))]),
        (images, [kept, 0, kept - 1, *read]),
    )
    total = total.reshape([groups * gradient.shape[2], *total.shape[2:]])
    return total.transpose([0, rank + 1, *range(1, rank + 1)])
