"""Rewrites the branches that Triton emits for an early `return` into `scf.if`.

A conditional branch becomes an `scf.if` that ends where its two sides meet again, at its immediate
post-dominator. A block that both sides can reach before that point is copied into each.
"""

from collections.abc import Sequence
from functools import cache

from xdsl.dialects import cf, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint

from ..builder import Builder
from ..location import refuse

MAX_COPIES = 64  # Each `return` inside nested conditions can double the code that follows it.


def structure_branches(module: ModuleOp) -> None:
    for op in list(module.walk(region_first=True)):
        for region in op.regions:
            if len(region.blocks) > 1:
                _structure(op, region)


def _ending(block: Block) -> Operation:
    if block.last_op is None:
        raise refuse(block.parent_op(), "a block is empty; end it with a terminator")  # pyright: ignore
    return block.last_op


def _structure(owner: Operation, region: Region) -> None:
    old, entered, copies = list(region.blocks), set[Block](), dict.fromkeys(region.blocks, 0)

    @cache
    def post_dominators(block: Block) -> list[Block]:
        """The blocks on every path from this one to a return, nearest first."""
        if block in entered:
            raise refuse(_ending(block), "these branches form a loop; use scf.for or scf.while")
        entered.add(block)
        first, *others = [post_dominators(x) for x in _ending(block).successors] or [[]]
        return [block, *(x for x in first if all(x in other for other in others))]

    def copy(
        builder: Builder,
        block: Block | None,
        given: Sequence[SSAValue],
        stop: Block | None,
        values: dict[SSAValue, SSAValue],
    ) -> Sequence[SSAValue]:
        """Copy the code from `block` up to `stop`, and return what it passes there. None is the return."""
        while block is not None and block is not stop:
            copies[block] += 1
            if copies[block] > MAX_COPIES:
                raise refuse(owner, "too many conditional returns are nested; merge their conditions")
            values.update(zip(block.args, given))
            for op in list(block.ops)[:-1]:
                builder.insert(op.clone(values))
            ending, builder.location = _ending(block), _ending(block).location
            block = next(iter(post_dominators(block)[1:]), None)
            if isinstance(ending, cf.ConditionalBranchOp):
                given = fork(builder, ending, block, values)
            else:
                given = [values.get(x, x) for x in ending.operands]
        return given

    def fork(
        builder: Builder, op: cf.ConditionalBranchOp, join: Block | None, values: dict[SSAValue, SSAValue]
    ) -> Sequence[SSAValue]:
        sides = Block(), Block()
        for side, target, passed in zip(sides, op.successors, (op.then_arguments, op.else_arguments)):
            results = copy(
                builder.at_end(side), target, [values.get(x, x) for x in passed], join, dict(values)
            )
            builder.at_end(side).insert(scf.YieldOp(*results))
        types, (then, otherwise) = _ending(sides[0]).operand_types, map(Region, sides)
        return builder.insert(scf.IfOp(values.get(op.cond, op.cond), types, then, otherwise)).results

    returning = next(_ending(x) for x in reversed(old) if post_dominators(x) and not _ending(x).successors)
    entry = Block(arg_types=old[0].arg_types)
    for argument, original in zip(entry.args, old[0].args):
        argument.name_hint = original.name_hint
    builder = Builder(InsertPoint.at_end(entry))
    builder.insert(returning.create(operands=copy(builder, old[0], entry.args, None, {})))
    for block in old:
        region.detach_block(block).drop_all_references()
    region.add_block(entry)
