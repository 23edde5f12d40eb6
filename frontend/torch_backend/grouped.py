"""ATen's grouped matmul: by the library's kernels, or in an exported model as a batched matmul."""

from typing import Any

import torch
from torch import Tensor

from ..graph_builder.tensor import SymbolicTensor, size_of
from .shaping import INT64, positions
from .table import ResultMetadata, Unsupported, library, translates, xp

_ROW_UNIT = 64  # The rows of one MMA.


@translates("_grouped_mm")
def _grouped(
    result: ResultMetadata,
    a: SymbolicTensor,
    b: SymbolicTensor,
    offs: SymbolicTensor | None = None,
    bias: Any = None,
    out_dtype: Any = None,
) -> SymbolicTensor:
    """Each group is padded to whole batches, of about half a mean group's rows. Rows in no group are zero."""
    if bias is not None or b.ndim != 3 or (a.ndim == 3) != (offs is None):
        raise Unsupported("it has a bias, or its groups lie along K or the columns")
    if offs is None:
        return xp.matmul(a, b, dtype=result.dtype)
    if not result.must_compile:
        raise Unsupported("PyTorch is quicker, since it pads no group")
    graph, rows, groups = result.graph, a.shape[0], b.shape[0]
    height = (rows // (2 * _ROW_UNIT * groups) + 1) * _ROW_UNIT
    batches = rows // height + groups
    ends, group = offs.astype(INT64), positions(graph, b.sizes[0])
    starts = xp.where(group > 0, ends[xp.maximum(group - 1, 0)], 0)
    counts = (ends - starts + (height - 1)) // height
    last = counts.cumsum()
    shifts = (last - counts) * height - starts  # From a group's rows to their places among the batches' rows.

    def group_of(places: SymbolicTensor, bounds: SymbolicTensor) -> SymbolicTensor:
        return xp.minimum((places[:, None] >= bounds).sum(1), groups - 1)

    batch, row, inside = (positions(graph, size_of(n)) for n in (batches, rows, height))
    owner = group_of(batch, last)
    sources = ((batch * height - shifts[owner])[:, None] + inside).clip(0, rows - 1)
    products = xp.matmul(a[sources], b[owner], dtype=result.dtype).reshape([batches * height, b.shape[2]])
    places = (row + shifts[group_of(row, ends)]).clip(0, batches * height - 1)
    return xp.where((row < ends[-1])[:, None], products[places], 0)


def grouped_by_kernel(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """The decomposition under `torch.compile`. The library's kernels pad no group."""
    if offs is None or bias is not None or out_dtype not in (None, a.dtype) or a.dtype != b.dtype:
        return NotImplemented
    offsets = torch.nn.functional.pad(offs, [1, 0])
    with torch.no_grad():
        if b.ndim == 3:
            return library().grouped_matmul(a, b, offsets)
        if a.ndim == 3:
            return library().grouped_matmul(b.mT, a.mT, offsets).mT
        return library().grouped.grouped_outer_products(a.mT, b, offsets)
