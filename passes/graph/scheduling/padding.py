"""Have the kernel that makes a matmul's operand pad its rows with zeros, so that TMA can load them.

The gradient of a language model's logits is the usual case: its rows are as long as the vocabulary, which is
often odd. The matmuls would otherwise need a padded copy, which takes as long as the kernel itself.
"""

from dataclasses import replace as with_fields

from ....hardware.architectures import VECTOR_BYTES
from ....hardware.cost import LINE_BYTES
from ..algebra.build import constant, select
from ..algebra.integers import at_least_zero
from ..algebra.matmuls import matmuls_in
from ..algebra.nodes import INT, Axis, Node, Read, Tensor, axes_among, index, known
from ..algebra.rewrite import can_fail, find, guarded, reads_of, replace, substitute
from ..fusion.layouts import renamed
from ..plan import Kernel, place_in

_LEAST_LINES = 8  # Padding a shorter row to whole lines would waste too much.


def _is_whole(access: Read) -> bool:
    """Whether it runs along entire axes. The zeros must follow the last element that is read."""
    pairs = zip(access.indices, access.tensor.shape)
    return isinstance(access.indices[-1], Axis) and all(
        at.extent is n for at, n in pairs if isinstance(at, Axis)
    )


def _padded(kernel: Kernel) -> Kernel | None:
    """The kernel with longer rows, if it makes one tensor of long, unaligned rows, and has no matmul."""
    (place, value, combiner), *others = kernel.stores
    tensor = place.tensor
    if others or combiner or tensor.body is None or len(kernel.axes) < 2:
        return None
    if place is not place_in(tensor, tensor.indices) or kernel.axes != axes_among(tensor.indices):
        return None
    length, size, along = known(tensor.shape[-1]) or 0, tensor.dtype.bytes, kernel.axes[-1]
    if size > 2 or length * size <= _LEAST_LINES * LINE_BYTES or length * size % VECTOR_BYTES == 0:
        return None
    if matmuls_in([value]) or can_fail(value) or not value.kinds.isdisjoint(("Scan", "Fold")):
        return None
    longer = Axis(INT, along.name, index(length + -length % (LINE_BYTES // size)))
    (value,), exists = substitute([value], {along: longer}), at_least_zero(along.extent - longer - 1)
    reads = [x for x in find(Read, [value]) if longer in x.axes]
    if any(at.tensors for x in reads for at in x.operands):
        return None
    (value,) = replace([value], {x: guarded(x, exists) for x in reads})
    value = select(exists, value, constant(0, value.dtype))
    new = with_fields(tensor, shape=(*tensor.shape[:-1], longer.extent), body=value, zero_padded=True)
    return with_fields(Kernel.storing(new), op=kernel.op, fused=kernel.fused)


def _is_operand(tensor: Tensor, kernel: Kernel) -> bool:
    sides = (side for matmul in matmuls_in(kernel.values) for side in matmul.node.body.operands)
    return any(isinstance(side, Read) and side.tensor is tensor for side in sides)


def with_operands_padded(kernels: list[Kernel], needed: set[Tensor | Node]) -> list[Kernel]:
    """`needed` has the tensors that something other than these kernels uses."""
    for position in range(len(kernels)):
        old = kernels[position].stores[0].place.tensor
        if old in needed or not (producer := _padded(kernels[position])):
            continue
        readers, (new,) = [x for x in kernels if old in x.inputs], producer.outputs
        is_safe = all(_is_whole(access) for x in readers for access in reads_of(old, x.values))
        if (
            is_safe
            and sum(old in x.outputs for x in kernels) == 1
            and any(_is_operand(old, x) for x in readers)
        ):
            kernels = [producer if k == position else renamed(x, old, new) for k, x in enumerate(kernels)]
    return kernels
