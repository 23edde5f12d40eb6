"""Multiply f32 matrices on the bf16 tensor cores, with the accuracy of f32 arithmetic.

Three bf16 parts hold all the bits of an f32, and two those of an f16. Of two f32 operands' nine products of
parts, six are large enough to matter, and the tensor cores make six in under half the time that multiply-adds
take for one. They truncate their sums, so each step of K starts from zero, and its result is scaled and added
to the accumulator in f32. If an operand and all the results have 16 bits, that is not needed.
"""

from ....hardware.architectures import Architecture
from ....hardware.dtypes import DTYPES
from ....hardware.mma_dtypes import multiplies
from ...options import Options
from ..algebra.build import apply, bitcast, constant, convert, read, select, unwidened
from ..algebra.integers import at_least_zero, floordiv, mod, points
from ..algebra.matmuls import Matmul
from ..algebra.nodes import F32, Node, Read, Times, axis, index
from ..algebra.rewrite import has_loop, reduce, replace, substitute
from ..fusion.arithmetic import BF16, byte_in, is_half
from ..fusion.axes import merge_axes, split_axes
from ..fusion.rules import k_axis, matmul_nest_of
from ..plan import Kernel
from .staging import Staged, Temporaries, growth_for, packed, unfolds
from .workload import Sample, suits_tma

PARTS, PRODUCTS = 3, 6
_STEP = 2.0**7  # Each part is scaled up by this much more than the one before, so that none underflows.
_SHORTEST_K = 16
_GROWTH = 2  # Three parts take 6 bytes, and their rows may be padded.


def _count(side: Node) -> int:
    """Each part holds 8 bits of a significand."""
    dtype = (byte_in(side) or unwidened(side)).dtype
    return 1 if dtype == BF16 or dtype.bytes == 1 else 2 if is_half(dtype) else PARTS


def products_in(term: Times) -> int:
    """How many pairs of parts are large enough to matter."""
    left, right = map(_count, term.sides)
    return sum(i + j < PARTS for i in range(left) for j in range(right))


def in_parts(side: Node, name: str, step: float = 1) -> tuple[Node, Node]:
    """An axis, and bf16 values along it whose sum is the operand. Only bf16 has the range of f32.

    Part `n` is multiplied by `step ** n`.
    """
    if (count := _count(side)) == 1:
        return index(0), convert(side, BF16)
    part, word = axis(name, index(count)), DTYPES["ui32"]
    rest = whole = convert(side, F32)
    parts: list[Node] = []
    for _ in range(count):
        parts.append(bitcast(apply("and", bitcast(rest, word), constant(0xFFFF0000, word)), F32))
        rest = apply("sub", rest, parts[-1])
        rest = rest if step == 1 else apply("mul", rest, constant(step, F32))
    low = parts[1] if count == 2 else select(at_least_zero(part - 2), parts[2], parts[1])
    # A low part keeps the operand's sign and is not zero, so that its product with an infinity is no NaN.
    low = select(
        apply("gt", apply("abs", low), constant(0, F32)), low, apply("mul", whole, constant(2**-40, F32))
    )
    return part, convert(select(at_least_zero(part - 1), low, parts[0]), BF16)


def _pairs(term: Times) -> tuple[Node, list[Node]]:
    """An axis of the products, and for each side the number of the part that it gives to one."""
    product, (left, right) = axis("product", index(products_in(term))), map(_count, term.sides)
    # Of the nine pairs of parts in order, these are numbers 0 to 4, and 6.
    pair, most = product + floordiv(product, index(PRODUCTS - 1)), index(max(left, right))
    numbers = [mod(pair, most), floordiv(pair, most)]
    return product, numbers if left >= right else numbers[::-1]


def _truncating(matmul: Matmul) -> Node:
    """The sum with all its products in the tensor cores' own accumulator."""
    (product, numbers), sides = _pairs(matmul.term), list[Node]()
    for side, number in zip(matmul.term.sides, numbers):
        part, value = in_parts(side, "part")
        sides += substitute([value], dict.fromkeys(part.axes, number))
    return reduce("add", [product, *matmul.node.bound], Times(F32, "times", *sides))


def _promoted(matmul: Matmul, kernel: Kernel, temporaries: Temporaries) -> Node:
    """The sum of products of stored parts, each scaled back outside the tensor cores."""
    (product, numbers), sides, scale = _pairs(matmul.term), list[Node](), constant(1, F32)
    for level in range(1, PARTS):
        scale = select(at_least_zero(numbers[0] + numbers[1] - level), constant(_STEP**-level, F32), scale)
    for side, number in zip(matmul.term.sides, numbers):
        part, value = in_parts(side, "part", _STEP)
        if not (isinstance(value, Read) and suits_tma(value, matmul.batch, Sample())):
            place = packed(value, matmul, kernel, temporaries)
            value = read(place.tensor, [number if at is part else at for at in place.indices])
        sides.append(value)
    # The products change fastest, so that a part is still in L2 when it is loaded again.
    return reduce("add", [*matmul.node.bound, product], Times(F32, "times", *sides, scale))


def _in_f32(kernel: Kernel, target: Architecture, options: Options) -> list[Matmul]:
    """The kernel's matmuls that have f32 operands, if they may be emulated."""
    nest = not options.exact and multiplies(target, BF16, F32, False) and matmul_nest_of(kernel)
    if not nest or nest.inner or nest.others:
        return []
    if not all(isinstance(x.node.body, Times) and not has_loop(x.term) for x in nest.outer):
        return []
    return [x for x in nest.outer if x.term.dtype == x.term.sides[0].dtype == F32]


def with_mixed_operands_split(kernel: Kernel, target: Architecture, options: Options) -> Kernel:
    """Split operands in the kernel itself, which is always quicker, if no result would show truncation."""
    found = _in_f32(kernel, target, options) if all(is_half(x.dtype) for x in kernel.values) else []
    sums: dict[Node, Node] = {x.node: _truncating(x) for x in found if products_in(x.term) < PRODUCTS}
    return kernel.with_values(replace(kernel.values, sums)) if sums else kernel


def in_bf16_parts(
    kernel: Kernel, temporaries: Temporaries, target: Architecture, options: Options
) -> Staged | None:
    if options.tf32 or options.tile or not (found := _in_f32(kernel := merge_axes(kernel), target, options)):
        return None
    if any(unfolds(x.term) or points([k_axis(x.node)]) < _SHORTEST_K for x in found):
        return None
    sums: dict[Node, Node] = {x.node: _promoted(x, kernel, temporaries) for x in found}
    last = kernel.with_values(replace(kernel.values, sums))
    copies = sorted(last.inputs - kernel.inputs, key=lambda tensor: tensor.number)
    growth = _GROWTH * growth_for(side for x in found for side in x.term.sides)
    return Staged([split_axes(kernel.helper(x)) for x in copies], last, growth)
