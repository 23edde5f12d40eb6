"""The backward ops that PyTorch does not decompose, or decomposes into scatters.

Here each element of a gradient collects its own terms. That needs no atomics and no array of zeros, so it
fuses with its readers and gives the same bits every time.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.functional import pad

from ...interpreter.elements import is_float
from ..graph_builder.convolutions import Geometry, input_gradient, weight_gradient
from ..graph_builder.tensor import SymbolicTensor
from .pooling import each
from .table import ResultMetadata, Unsupported, translates, widened

aten = torch.ops.aten
_FEW_ROWS, _FEW_ELEMENTS = 64, 4096  # Of a tiny embedding table.
_MEAN = 1  # ATen's number for this reduction of a loss.


def geometries_of(rank: int, *parts: Sequence[int]) -> list[Geometry]:
    return list(map(Geometry, *(each(part, rank) for part in parts)))


def rounds(convolution: ResultMetadata) -> bool:
    """Whether PyTorch would let cuDNN round the operands to tf32, as it does by default."""
    traced, precision = convolution.traced, torch.backends.cudnn.conv.fp32_precision  # pyright: ignore
    return (
        traced.is_cuda
        and traced.dtype == torch.float32
        and precision == "tf32"
        and torch.backends.cudnn.enabled
    )


def require_fixed_taps(weight: SymbolicTensor) -> None:
    if not is_float(weight.dtype) or not all(isinstance(size, int) for size in weight.sizes[2:]):
        raise Unsupported("it is on integers, or the size of its window is known only at run time")


@translates("convolution_backward")
def _convolution(
    result: ResultMetadata,
    gradient: SymbolicTensor,
    x: SymbolicTensor,
    weight: SymbolicTensor,
    _: Any,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    transposed: bool,
    __: Sequence[int],
    groups: int,
    ___: Any,
) -> tuple[Callable[[], SymbolicTensor] | None, ...]:
    require_fixed_taps(weight)
    geometries = geometries_of(x.ndim - 2, strides, padding, dilations)
    outputs, images = (x, gradient) if transposed else (gradient, x)
    return (
        None
        if transposed
        else partial(
            input_gradient, gradient, weight, x.shape[2:], geometries, groups, x.dtype, rounds(result)
        ),
        partial(weight_gradient, outputs, images, weight.shape[2:], geometries, groups, rounds(result)),
        lambda: widened(gradient).sum((0, *range(2, x.ndim))),
    )


def _convolution_parts(gradient: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    """A transposed convolution's input gradient is an ordinary convolution."""
    bias, strides, padding, dilations, transposed, extra, groups, (wanted, *others) = rest
    if not (transposed and wanted):
        return NotImplemented
    whole = aten.convolution(gradient, weight, None, strides, padding, dilations, False, [0], groups)
    arguments = gradient, x, weight, bias, strides, padding, dilations, True, extra, groups, [False, *others]
    others = aten.convolution_backward(*arguments)[1:] if any(others) else (None, None)
    return whole[tuple(map(slice, x.shape))], *others


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class _Readers:
    """For each element of a pooling's input, the windows that may hold it.

    Position `stride * i + phase` lies in some of the windows `i + shift`. Along each pooled axis, the tensors
    here have an axis for `i` and one for the phase. The shifts are the last axes.
    """

    def __init__(self, x: Tensor, rank: int, *geometry: Sequence[int]) -> None:
        shape, strides, padding, dilations = geometry
        self.x, self.rank, self.taps = x, rank, [int(n) for n in each(shape, rank)]
        self.geometries = geometries_of(
            rank, *([*map(int, x)] for x in (strides or shape, padding, dilations))
        )
        self.extents = x.shape[-rank:]
        self.counts = [(n + x.stride - 1) // x.stride for n, x in zip(self.extents, self.geometries)]
        self.shifts = [
            range(-((dilation * (taps - 1) - padding) // stride), (stride - 1 + padding) // stride + 1)
            for taps, (stride, padding, dilation) in zip(self.taps, self.geometries)
        ]

    def _along(self, count: Any, axis: int) -> Tensor:
        """0, 1, 2 and so on, along one of the last `3 * rank` axes."""
        return torch.arange(count, device=self.x.device).view(-1, *[1] * (3 * self.rank - 1 - axis))

    def of(self, values: Tensor) -> Tensor:
        """Each window's value, or 0 where there is no such window."""
        first = values.ndim - self.rank
        ends = zip(self.shifts, self.counts, values.shape[first:])
        widths = [(-shifts[0], count + shifts[-1] - windows) for shifts, count, windows in ends]
        values = pad(values, [width for pair in reversed(widths) for width in pair])
        for k, shifts in enumerate(self.shifts):
            values = values.unfold(first + k, len(shifts), 1)
        for k in range(self.rank):
            values = values.unsqueeze(first + 2 * k + 1)
        return values

    def holds(self) -> Tensor:
        """Whether the window has a tap at the position."""
        tests = []
        for k, ((stride, padding, dilation), shifts) in enumerate(zip(self.geometries, self.shifts)):
            shift = self._along(len(shifts), 2 * self.rank + k) + shifts[0]
            offset = self._along(stride, 2 * k + 1) + padding - stride * shift
            tests.append((offset >= 0) & (offset < dilation * self.taps[k]) & (offset % dilation == 0))
        return math.prod(tests[1:], start=tests[0])

    def positions(self) -> Tensor:
        """Flattened, as the indices of a max pooling are."""
        flat: Any = 0
        for k, (extent, count, (stride, _, _)) in enumerate(zip(self.extents, self.counts, self.geometries)):
            flat = flat * extent + self._along(count, 2 * k) * stride + self._along(stride, 2 * k + 1)
        return flat

    def narrowest_index(self) -> torch.dtype:
        """A dtype in which the flattened positions within one window differ, though they may wrap."""
        if not all(isinstance(extent, int) for extent in self.extents[1:]):
            return torch.int64
        steps = [math.prod(self.extents[k + 1 :]) * x.dilation for k, x in enumerate(self.geometries)]
        places = {*map(sum, product(*(range(0, n * step, step) for n, step in zip(self.taps, steps))))}
        dtypes = torch.int8, torch.int16, torch.int32, torch.int64
        return next(x for x in dtypes if len({n % 256**x.itemsize for n in places}) == len(places))

    def total(self, gradient: Tensor, counts: Tensor) -> Tensor:
        terms = torch.where(counts, _wide(self.of(gradient)), 0).sum(list(range(-self.rank, 0)))
        whole = [count * x.stride for count, x in zip(self.counts, self.geometries)]
        terms = terms.reshape(*self.x.shape[: -self.rank], *whole)
        return terms[(..., *map(slice, self.extents))].to(self.x.dtype)


def _max_pool(rank: int, gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    """Only the low bits of the indices are read, so the forward graph saves no more than those."""
    *geometry, _, indices = rest
    readers = _Readers(x, rank, *geometry)
    dtype = readers.narrowest_index()
    chosen = readers.of(indices.to(dtype)) == readers.positions().to(dtype)
    return readers.total(gradient, chosen & readers.holds())


def _average_pool(rank: int, gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    shape, strides, padding, _, counts_padding, divisor = rest
    readers, gradient = _Readers(x, rank, shape, strides, padding, [1]), _wide(gradient)
    for k, (stride, border, _) in enumerate(() if divisor else readers.geometries):
        starts = torch.arange(gradient.shape[k - rank], device=x.device) * stride - border
        margin = border * counts_padding
        sizes = (starts + readers.taps[k]).clamp(max=readers.extents[k] + margin) - starts.clamp(min=-margin)
        gradient = gradient / sizes.view(-1, *[1] * (rank - 1 - k))
    return readers.total(gradient / divisor if divisor else gradient, readers.holds())


def _adaptive_average_pool(rank: int, gradient: Tensor, x: Tensor) -> Tensor:
    """Along each axis, a position lies in the windows from `first` to `last`."""
    gradient = _wide(gradient)
    for axis in range(x.ndim - rank, x.ndim):
        size, count, inner = x.shape[axis], gradient.shape[axis], [1] * (x.ndim - 1 - axis)
        at = torch.arange(size, device=x.device)[:, None]
        first, last = at * count // size, ((at + 1) * count - 1) // size
        windows = first + torch.arange((count + size - 1) // size + 1, device=x.device)
        lengths = ((windows + 1) * size + count - 1) // count - windows * size // count
        terms = gradient[(*[slice(None)] * axis, windows.minimum(last))] / lengths.view(
            *lengths.shape, *inner
        )
        gradient = torch.where((windows <= last).view(*windows.shape, *inner), terms, 0).sum(axis + 1)
    return gradient.to(x.dtype)


def _adaptive_max_pool(rank: int, gradient: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    """Its windows have no common size, so this one does scatter."""
    zeros = x.new_zeros(x.shape).flatten(-rank)
    return zeros.scatter_add(-1, indices.flatten(-rank), gradient.flatten(-rank)).view(x.shape)


def _negative_log_likelihood(
    gradient: Tensor,
    x: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    axis, counts = min(x.ndim - 1, 1), labels != ignored
    labels = labels.view([]) if x.ndim == 1 else labels
    gradient = _wide(gradient) / total if reduction == _MEAN else gradient
    if weight is not None:
        gradient = gradient * weight[torch.where(counts, labels, 0).long().flatten()].view(labels.shape)
    gradient = torch.where(counts, -gradient, 0).view(labels.shape)
    classes = torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (x.ndim - 1 - axis))
    return torch.where(classes == labels.unsqueeze(axis), gradient.unsqueeze(axis), 0).to(x.dtype)


def _silu(gradient: Tensor, x: Tensor) -> Tensor:
    """PyTorch spells the sigmoid out here, so that a gated MLP's gradients would not share it."""
    gate = _wide(x).sigmoid()
    return (_wide(gradient) * gate * (1 + _wide(x) * (1 - gate))).to(torch.result_type(gradient, x))


def _embedding(gradient: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    """Atomics on a tiny table would all wait for one another, so each of its rows collects its own terms."""
    is_tiny = map(statically_known_true, (rows <= _FEW_ROWS, rows * gradient.shape[-1] <= _FEW_ELEMENTS))
    if by_frequency or not all(is_tiny):
        return decompositions.embedding_dense_backward(gradient, indices, rows, padding, by_frequency)
    row = torch.arange(rows, device=gradient.device)[:, None, None]
    terms = gradient.reshape(indices.numel(), gradient.shape[-1])
    return torch.where((indices.reshape(indices.numel(), 1) == row) & (row != padding), terms, 0).sum(1)


DEFINITIONS: dict[Any, Callable[..., Any]] = {
    aten.embedding_dense_backward.default: _embedding,
    aten.convolution_backward.default: _convolution_parts,
    aten.silu_backward.default: _silu,
    aten.nll_loss_backward.default: _negative_log_likelihood,
    aten.nll_loss2d_backward.default: _negative_log_likelihood,
} | {
    getattr(aten, name.format(rank)).default: partial(definition, rank)
    for rank in (2, 3)
    for name, definition in {
        "max_pool{}d_with_indices_backward": _max_pool,
        "avg_pool{}d_backward": _average_pool,
        "_adaptive_avg_pool{}d_backward": _adaptive_average_pool,
        "adaptive_max_pool{}d_backward": _adaptive_max_pool,
    }.items()
}
"""Decompositions, which take the place of PyTorch's."""
