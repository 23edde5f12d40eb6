"""Multiply f32 matrices on the bf16 tensor cores, with the accuracy of f32 arithmetic.

Each operand is stored as three bf16 parts, which together hold all its bits. Six of the nine products of
parts are large enough to matter, and the tensor cores make six in under half the time that multiply-adds
take for one. They truncate their sums, so each step of K starts from zero, and its result is scaled and added
to the accumulator in f32.
"""

from dataclasses import replace as with_fields

from ....hardware.architectures import Architecture
from ....hardware.mma_dtypes import multiplies
from ...options import Options
from ..algebra.build import constant, read, select
from ..algebra.integers import at_least_zero, floordiv, mod, points
from ..algebra.nodes import F32, Node, Times, axis, index
from ..algebra.rewrite import has_loop, reduce, replace
from ..fusion.arithmetic import BF16, in_parts
from ..fusion.axes import merge_axes, split_axes
from ..fusion.rules import k_axis, matmul_nest_of
from ..plan import Kernel
from .staging import Staged, Temporaries, packed, unfolds

PARTS, PRODUCTS = 3, 6
_STEP = 2.0**7  # Each part is scaled up by this much more than the one before, so that none underflows.
_SHORTEST_K = 16
_GROWTH = 2  # Three parts take 6 bytes, and their rows may be padded.


def in_bf16_parts(
    kernel: Kernel, temporaries: Temporaries, target: Architecture, options: Options
) -> Staged | None:
    nest = matmul_nest_of(kernel := merge_axes(kernel))
    if not nest or nest.inner or nest.others or options.exact or options.tf32 or options.tile:
        return None
    bodies = [matmul.node.body for matmul in nest.outer]
    if not multiplies(target, BF16, F32, False) or not all(isinstance(x, Times) for x in bodies):
        return None
    if any(x.dtype != F32 or has_loop(x) or unfolds(x) for body in bodies for x in body.operands):
        return None
    if any(points([k_axis(matmul.node)]) < _SHORTEST_K for matmul in nest.outer):
        return None
    # Of the nine pairs of parts in order, these are numbers 0 to 4, and 6.
    product = axis("product", index(PRODUCTS))
    pair = product + floordiv(product, index(PRODUCTS - 1))
    numbers = mod(pair, index(PARTS)), floordiv(pair, index(PARTS))
    weight = constant(1, F32)
    for level in range(1, PARTS):
        weight = select(at_least_zero(numbers[0] + numbers[1] - level), constant(_STEP**-level, F32), weight)
    sums: dict[Node, Node] = {}
    for matmul in nest.outer:
        sides: list[Node] = []
        for operand, number in zip(matmul.node.body.operands, numbers):
            part, value = in_parts(operand, "part", _STEP)
            place = packed(value, matmul, kernel, temporaries)
            sides.append(read(place.tensor, [number if at is part else at for at in place.indices]))
        # The products change fastest, so that a part is still in L2 when it is loaded again.
        sums[matmul.node] = reduce("add", [*matmul.node.bound, product], Times(F32, "times", *sides, weight))
    last = kernel.with_values(replace(kernel.values, sums))
    copies = sorted(last.inputs - kernel.inputs, key=lambda tensor: tensor.number)
    return Staged(
        [split_axes(with_fields(Kernel.storing(x), fused=kernel.fused)) for x in copies], last, _GROWTH
    )
