"""The rewriting utilities that passes share: for launches, patterns, control flow and dead code."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import (
    GreedyRewritePatternApplier,
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
)
from xdsl.rewriter import Rewriter
from xdsl.traits import IsTerminator

from ..dialects import host, internals
from ..dialects.builder import Builder
from ..dialects.internals import erase as erase
from .analysis.effects import has_effects
from .analysis.flow import CONTROL, controls, definer, flows, ops_of, terminator

OpT = TypeVar("OpT", bound=Operation)

_is_subclass = cache(issubclass)


@cache
def _is_terminator(kind: type[Operation]) -> bool:
    return kind.has_trait(IsTerminator)


def all_of(kind: type[OpT], top: Operation) -> list[OpT]:
    """The ops of this kind in `top`. The result is a list, so the caller can rewrite while it iterates."""
    ops = ops_of(top)
    wanted = {own for own in set(map(type, ops)) if _is_subclass(own, kind)}
    return [op for op in ops if type(op) in wanted] if wanted else []  # pyright: ignore[reportReturnType]


class LaunchPass(ModulePass):
    """A pass that rewrites each `host.launch` independently."""

    @abstractmethod
    def rewrite(self, launch: host.LaunchOp) -> None: ...

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for launch in [x for x in internals.walk(op, closed=host.LaunchOp) if type(x) is host.LaunchOp]:
            self.rewrite(launch)


def apply_patterns(top: Operation, *patterns: RewritePattern, repeat: bool = True) -> None:
    """Rewrite the ops inside `top` with the first pattern that matches each.

    With `repeat`, go on until no pattern matches. Dead ops are left for `remove_dead_code`.
    """
    applier = GreedyRewritePatternApplier(list(patterns), dce_enabled=False)
    for region in top.regions:
        PatternRewriteWalker(applier, apply_recursively=repeat).rewrite_region(region)


def replace_matched(rewriter: PatternRewriter, op: Operation, value: SSAValue) -> None:
    """Replace the matched op by a value from a `Builder`, and try the patterns on its op next."""
    rewriter.replace(op, [], [value])
    if isinstance(value.owner, Operation):
        rewriter.handle_operation_insertion(value.owner)


def replace(op: Operation, *values: SSAValue) -> None:
    """Erase `op`, and use `values` in place of its results."""
    for result, value in zip(op.results, values, strict=True):
        internals.replace_uses(result, value)
    erase(op)


def replace_later_uses(old: SSAValue, new: SSAValue, keep: Iterable[Operation]) -> None:
    """Replace the uses of `old` by `new`, except in the ops of `keep`, which compute `new` from `old`."""
    kept = set(keep)
    old.replace_uses_with_if(new, lambda use: use.operation not in kept)


def retype(value: SSAValue, type: Attribute) -> SSAValue:
    return value if value.type == type else internals.retyped(value, type)


def move(ops: Iterable[Operation], builder: Builder) -> None:
    for op in list(ops):
        op.detach()
        builder.insert(op)


def guard(ops: Sequence[Operation], condition: SSAValue) -> None:
    """Move consecutive ops into an `scf.if`. No op after them may use their results."""
    if ops:
        branch = Builder.before(ops[0]).insert(scf.IfOp(condition, [], [scf.YieldOp()]))
        move(ops, Builder.before(branch).at_start(branch.true_region.block))


def clone(ops: Iterable[Operation], builder: Builder, values: dict[SSAValue, SSAValue]) -> None:
    """Clone ops. `values` maps their operands, and gains an entry for each of their results."""
    for op in list(ops):
        builder.insert(internals.clone(op, values))


def body_of(block: Block) -> list[Operation]:
    """The ops of a block, without its terminator."""
    return [op for op in internals.ops_in(block) if not _is_terminator(type(op))]


def backward_slice(values: Iterable[SSAValue], follow: Callable[[Operation], bool]) -> list[Operation]:
    """The ops that compute `values`, in dependence order. The search stops at ops that `follow` rejects."""
    done: dict[Any, None] = {}
    pending: list[tuple[Any, bool]] = [(value.owner, False) for value in reversed(list(values))]
    while pending:
        op, expanded = pending.pop()
        if expanded:
            done[op] = None
        elif type(op) is not Block and op not in done and follow(op):
            pending.append((op, True))
            pending += [(operand.owner, False) for operand in internals.operands_of(op)][::-1]
    return list(done)


def copy_iteration(
    builder: Builder, loop: scf.ForOp, counter: SSAValue, carried: Sequence[SSAValue]
) -> list[SSAValue]:
    """Insert a copy of a loop's body for these values of its variables, and return their next values."""
    block = loop.body.block
    values = dict[SSAValue, SSAValue](zip(block.args, [counter, *carried]))
    clone(body_of(block), builder, values)
    return [values.get(x, x) for x in terminator(block).operands]


def take_arm(branch: scf.IfOp, side: int) -> None:
    """Replace a branch by the ops of one of its regions."""
    blocks = list(branch.regions[side].blocks)
    move([op for block in blocks for op in body_of(block)], Builder.before(branch))
    replace(branch, *(x for block in blocks for x in terminator(block).operands))


def rebuild(
    op: OpT, operands: Sequence[SSAValue], kept: Sequence[int], added: Sequence[Attribute] = ()
) -> OpT:
    """Replace a control-flow op by one with the same regions, the results in `kept`, and `added` new ones."""
    new = op.create(
        operands=operands,
        result_types=[*(op.results[index].type for index in kept), *added],
        attributes=op.attributes,
        regions=[op.detach_region(region) for region in list(op.regions)],
    )
    Builder.before(op).insert(new)
    for index, result in zip(kept, new.results):
        result.name_hint = op.results[index].name_hint
        op.results[index].replace_all_uses_with(result)
    Rewriter.erase_op(op, safe_erase=False)
    return new


def add_carried_values(
    op: Operation,
    state: Sequence[SSAValue],
    through: Callable[[Block, Sequence[SSAValue]], Sequence[SSAValue]],
) -> Sequence[SSAValue]:
    """Carry more values through a control-flow op, starting from `state`, and return its new results.

    `through(block, values)` rewrites one of the op's blocks, and returns the carried values at its end.
    """
    types, is_loop = [value.type for value in state], not isinstance(op, scf.IfOp)
    for region in op.regions:
        if not region.blocks:
            region.add_block(Block([scf.YieldOp()]))
        block, inner = region.block, list(state)
        if is_loop:
            inner = [block.insert_arg(type, len(block.args)) for type in types]
            for value, argument in zip(state, inner):
                argument.name_hint = value.name_hint
        ending = through(block, inner)
        terminator(block).operands = [*terminator(block).operands, *ending]
    count = len(op.results)
    return rebuild(op, [*op.operands, *state] if is_loop else op.operands, range(count), types).results[
        count:
    ]


def _find_live(
    top: Operation, ops: list[Operation], matters: Callable[[Operation], bool]
) -> tuple[set[Operation], set[SSAValue]]:
    """The ops that matter, together with the ops and values inside `top` that they depend on."""
    live_ops, live, pending = {top}, set[SSAValue](), list[SSAValue]()

    def keep(op: Operation | None) -> None:
        while op is not None and op not in live_ops:
            live_ops.add(op)
            pending.extend(controls(op) if type(op) in CONTROL else internals.operands_of(op))
            op = internals.parent_of(op)

    inside = set(ops)
    sources = {x: flow.sources for op in ops if op.regions for flow in flows(op) for x in flow.targets}
    for op in filter(matters, ops):
        keep(op)
    while pending:
        if (value := pending.pop()) not in live and (op := definer(value)) in inside:
            live.add(value)
            keep(op)
            pending += sources.get(value, ())
    return live_ops, live


def remove_dead_code(top: Operation, matters: Callable[[Operation], bool] = has_effects) -> None:
    """Erase all in `top` but the ops that matter and what they need. Unused carried values are erased too."""
    ops = ops_of(top)[1:]
    live_ops, live = _find_live(top, ops, matters)
    # Carried values are dropped before the ops that compute them, so that nothing is erased while in use.
    pruned = [(op, _drop_assignments(op, live)) for op in ops if type(op) in CONTROL and op in live_ops]
    for op in reversed(ops):
        if op not in live_ops and internals.parent_of(op) in live_ops and not _is_terminator(type(op)):
            erase(op, safe=False)
    for op, dead in pruned:
        if dead:
            for region in op.regions:
                for argument in [x for x in region.block.args if x in dead]:
                    region.block.erase_arg(argument, safe_erase=False)
            rebuild(op, op.operands, [result.index for result in op.results if result not in dead])


def _drop_assignments(op: Operation, live: set[SSAValue]) -> set[SSAValue]:
    """Remove the operands that set the dead carried values of `op`, and return those values."""
    dead = {target for flow in flows(op) if live.isdisjoint(flow.targets) for target in flow.targets}

    def assignments() -> Iterator[tuple[Operation, Sequence[SSAValue]]]:
        """Each op that sets carried values, with the values that its last operands set."""
        yield terminator(op.regions[0].block), op.results
        if isinstance(op, scf.WhileOp):
            yield from ((x, op.regions[0].block.args) for x in (op, terminator(op.regions[1].block)))
        else:
            yield op if isinstance(op, scf.ForOp) else terminator(op.regions[1].block), op.results

    for assigner, targets in assignments() if dead else ():
        fixed = len(assigner.operands) - len(targets)
        kept = [source for source, target in zip(assigner.operands[fixed:], targets) if target not in dead]
        assigner.operands = [*assigner.operands[:fixed], *kept]
    return dead


def needed_between(op: Operation, earlier: Operation) -> list[Operation]:
    """The ops that compute the operands of `op`, and that lie in its block at or after `earlier`."""
    return backward_slice(
        op.operands, lambda other: other.parent is earlier.parent and not other.is_before_in_block(earlier)
    )


def hoist(op: Operation, before: Operation) -> None:
    """Move `op` up before an earlier op of its block, with the ops between them that compute its operands."""
    move([*needed_between(op, before), op], Builder.before(before))
