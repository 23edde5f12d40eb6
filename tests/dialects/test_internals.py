"""The quick forms of xDSL's calls build what xDSL's own do."""

from dataclasses import fields

import numpy as np
import pytest
from xdsl.dialects import arith
from xdsl.dialects.builtin import IndexType, IntegerAttr, f32
from xdsl.ir import Block, Operation, OpResult, SSAValue, SSAValues
from xdsl.irdl import IRDLOperation
from xdsl.rewriter import Rewriter
from xdsl.transforms import common_subexpression_elimination
from xdsl.utils.exceptions import VerifyException

import warploom as wl
from warploom.dialects import internals, tile
from warploom.dialects.ptx import KernelOp
from warploom.dialects.reader import read
from warploom.dialects.verify import verify
from warploom.dialects.writer import write
from warploom.passes.cse import cse
from warploom.passes.rewriting import all_of


def kind(x):
    return SSAValues if isinstance(x, SSAValues) else type(x)


def links(module):
    """Every field of every op and result, with ops named by their position."""
    ops = list(module.walk())
    numbers = {op: number for number, op in enumerate(ops)}
    assert list(module.walk(reverse=True, region_first=True)) == ops[::-1]
    return [
        (
            [kind(getattr(op, field.name)) for field in fields(Operation)],
            [numbers.get(x) for x in (op.prev_op, op.next_op, op.parent_op())],
            [[type(getattr(x, field.name)) for field in fields(OpResult)] for x in op.results],
            [[(numbers[use.operation], use.index) for use in x.uses] for x in op.operands],
        )
        for op in ops
    ]


@pytest.mark.parametrize("level", ["graph", "async", "ptx"])
def test_walks_and_clones_are_those_of_xdsl(level):
    module = read(wl.compile("examples/matmul.mlir", arch="sm_90a").ir(level))
    ours, theirs = internals.clone(module), module.clone()
    verify(ours)
    assert internals.walk(module) == list(module.walk())
    assert all(list(op.walk()) == list(Operation.walk(op)) == internals.walk(op) for op in module.walk())
    assert write(ours, locations=True) == write(theirs, locations=True)
    assert links(ours) == links(theirs)
    for op in reversed(internals.walk(ours)[1:]):  # Erasing an op that is still used would raise.
        op.parent.erase_op(op)
    assert not ours.ops


def test_edits_are_those_of_xdsl():
    def edited(insert, replace, retype, erase):
        module = read(wl.compile("examples/matmul.mlir", arch="sm_90a").ir("tile"))
        for op in [op for op in module.walk() if len(op.results) == 1 and not op.regions]:
            insert(op, twin := op.clone())
            replace(op.results[0], twin.results[0])
            retype(twin.results[0], twin.results[0].type)
            erase(op)
        return write(module), links(module)

    assert edited(
        internals.insert_before, internals.replace_uses, internals.retyped, internals.erase
    ) == edited(
        lambda later, op: later.parent.insert_op_before(op, later),
        SSAValue.replace_all_uses_with,
        Rewriter.replace_value_with_new_type,
        Rewriter.erase_op,
    )


@pytest.mark.parametrize("filled", [False, True])
def test_constructors_and_accessors_are_those_of_xdsl(filled, monkeypatch):
    view, row, fill = Block(arg_types=[tile.ViewType([8, 8], f32), IndexType(), f32]).args
    column = arith.ConstantOp(IntegerAttr(0, IndexType()))
    fill = fill if filled else None

    def built():
        return tile.LoadOp(view, [row, column], [0, 1], [4, 4], fill)

    ours = built()
    monkeypatch.setattr(internals.QuickOp, "__init__", IRDLOperation.__init__)
    theirs = built()
    assert (ours.properties, ours.result_types) == (theirs.properties, theirs.result_types)
    assert list(ours.operands) == list(theirs.operands)
    assert (ours.view, ours.at, ours.fill) == (view, (row, column.result), fill)
    assert ours.result is ours.results[0]


@pytest.mark.parametrize("level", ["tile", "async"])
def test_cse_is_that_of_xdsl(level):
    module = read(wl.compile("examples/chained.mlir", arch="sm_90a").ir(level))
    for op in all_of(Operation, module):  # Give each op a twin, and that twin one of its uses.
        if op.results and op.results[0].first_use:
            op.parent.insert_op_after(twin := op.clone(), op)
            use = op.results[0].first_use
            use.operation.operands[use.index] = twin.results[0]
    ours, theirs = module.clone(), module.clone()
    cse(ours.body)
    common_subexpression_elimination.cse(theirs)
    assert write(ours) == write(theirs) != write(module)


def test_a_form_that_has_passed_excuses_no_other():
    view, row = Block(arg_types=[tile.ViewType([8], f32), IndexType()]).args
    tile.DimOp(view, 0).verify()
    with pytest.raises(VerifyException, match="asks for axis 1"):
        tile.DimOp(view, 1).verify()
    with pytest.raises(VerifyException, match=r"tile\.view"):
        tile.DimOp(row, 0).verify()


def test_a_shared_type_holds_plain_integers():
    assert tile.RegType([np.int64(37)], f32) is tile.RegType((37,), f32)
    assert type(tile.RegType([37], f32).shape[0]) is int


def test_a_kernel_may_use_no_value_from_outside():
    module = read(wl.compile("examples/matmul.mlir", arch="sm_90a").ir("ptx"))
    kernel = all_of(KernelOp, module)[0]
    user = next(op for op in kernel.walk() if op.operands)
    user.operands[0] = Block(arg_types=[user.operands[0].type]).args[0]
    with pytest.raises(VerifyException, match="out of its IsolatedFromAbove parent"):
        internals.QuickIsolation().verify(kernel)
