"""Let one kernel serve both 8-bit floats, where the MMAs take their formats from an instruction descriptor.

`tile-simplify` has given each arm of a branch between matmuls a kernel of its own. If the two kernels turn
out the same but for e4m3 and e5m2, and only their MMAs look at the values, one of them does for both:

    if c { launch { mma on e5m2 } } else { launch { mma on e4m3 } }    becomes    launch { mma e5m2 c, c }

Each arm may first test the alignment of its arrays. Then the fast variants are merged, under one such test.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp, i1
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.passes import ModulePass

from ...dialects import host, tile
from ...dialects import tensor_memory as tm
from ...dialects.builder import Builder
from ...dialects.levels import architecture_of
from ...hardware.tcgen05 import FP8_FORMATS
from ..analysis.effects import is_pure
from ..analysis.flow import definer, terminator
from ..rewriting import all_of, backward_slice, body_of, erase, move

_MOVES = (tile.LoadOp, tile.ReadOp, tile.WriteOp, tile.BitcastOp, tile.TransposeOp, tile.RelayoutOp)


def _without_format(type: Attribute) -> str:
    return str(type).replace(*FP8_FORMATS)


class _Comparison:
    """Whether two blocks of ops do the same, but for the formats in which their MMAs read 8-bit floats."""

    def __init__(self) -> None:
        self.equal = set[tuple[SSAValue, SSAValue]]()

    def values(self, a: SSAValue, b: SSAValue) -> bool:
        if a is b or (a, b) in self.equal:
            return True
        x, y = a.owner, b.owner
        are_results = isinstance(x, Operation) and isinstance(y, Operation)
        return (
            are_results and is_pure(definer(a)) and self.ops(definer(a), definer(b)) and (a, b) in self.equal
        )

    def ops(self, a: Operation, b: Operation) -> bool:
        def outline(op: Operation) -> object:
            parts = len(op.operands), [len(region.blocks) for region in op.regions]
            return op.name, op.properties, list(map(_without_format, op.result_types)), parts

        if outline(a) != outline(b):
            return False
        for x, y in zip((*a.operands, *a.results), (*b.operands, *b.results)):
            in_memory = not (isinstance(x.type, tile.RegType) or str(x.type) in FP8_FORMATS)
            if x.type != y.type and not (in_memory or isinstance(a, _MOVES)):
                return False
        compared = len(a.operands) - (len(a.e5m2) if isinstance(a, tm.Tcgen05Op) else 0)
        self.equal.update(zip(a.results, b.results))
        blocks = (pair for x, y in zip(a.regions, b.regions) for pair in zip(x.blocks, y.blocks))
        operands = zip(a.operands[:compared], b.operands)
        return all(self.values(*pair) for pair in operands) and all(self.blocks(*pair) for pair in blocks)

    def blocks(self, a: Block, b: Block) -> bool:
        """Pure ops are compared only when another op needs them."""
        self.equal.update(zip(a.args, b.args))
        first, second = ([op for op in block.ops if not is_pure(op)] for block in (a, b))
        return len(first) == len(second) and all(map(self.ops, first, second))


def _matmuls(block: Block) -> list[tm.Tcgen05Op]:
    return [op for op in block.walk() if isinstance(op, tm.Tcgen05Op)]


def _formats(builder: Builder, op: tm.Tcgen05Op) -> list[SSAValue]:
    fixed = (tile.dtype_of(x.type).name == FP8_FORMATS[1] for x in (op.left, op.right))
    return list(op.e5m2) or [builder.constant(x, i1) for x in fixed]


def _merge(kept: Block, other: Block, branch: scf.IfOp) -> None:
    """Make the MMAs of one arm take the formats of the other where the branch's condition is false."""
    builder, flags = Builder.before(branch), [x for op in _matmuls(kept) + _matmuls(other) for x in op.e5m2]
    move(backward_slice(flags, branch.is_ancestor), builder)
    for a, b in zip(_matmuls(kept), _matmuls(other)):
        if a.e5m2 or (a.left.type, a.right.type) != (b.left.type, b.right.type):
            sides = zip(_formats(builder, a), _formats(builder, b))
            a.choose_formats([builder.apply("select", branch.cond, x, y) for x, y in sides])


def _alignment_test(arm: Block) -> scf.IfOp | None:
    *others, last = body_of(arm) or [None]
    is_test = isinstance(last, scf.IfOp) and not last.results and last.false_region.blocks
    return last if is_test and isinstance(last, scf.IfOp) and all(x and is_pure(x) for x in others) else None


def _merge_arms(branch: scf.IfOp) -> None:
    first, second = (region.block for region in branch.regions)
    a, b = _alignment_test(first), _alignment_test(second)
    if not (a and b):
        if _matmuls(first) and _Comparison().blocks(first, second):
            _merge(first, second, branch)
            move(body_of(first), Builder.before(branch))
            erase(branch)
        return
    fast, same = (a.true_region.block, b.true_region.block), _Comparison()
    if not (_matmuls(fast[0]) and same.values(a.cond, b.cond) and same.blocks(*fast)):
        return
    move([*body_of(first)[:-1], *body_of(second)[:-1]], Builder.before(branch))
    _merge(*fast, branch)
    move([a], Builder.before(branch))
    move(body_of(a.false_region.block), Builder.before(terminator(first)))
    move(body_of(b.false_region.block), Builder.before(b))
    erase(b)
    move([branch], Builder.before(terminator(a.false_region.block)))


@dataclass(frozen=True)
class MergeFormats(ModulePass):
    """With tensor memory, merge two kernels that differ only in the formats of their 8-bit matmuls."""

    name = "async-merge-formats"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if "tcgen05" in architecture_of(op).features:
            for branch in reversed(all_of(scf.IfOp, op)):
                if all_of(host.LaunchOp, branch) and branch.false_region.blocks and not branch.results:
                    _merge_arms(branch)
