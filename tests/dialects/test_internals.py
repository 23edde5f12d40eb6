"""The quick forms of xDSL's calls build what xDSL's own do."""

from dataclasses import fields

import pytest
from xdsl.ir import Operation, OpResult

import warploom as wl
from warploom.dialects import internals
from warploom.dialects.reader import read
from warploom.dialects.verify import verify
from warploom.dialects.writer import write


def links(module):
    """Every field of every op and result, with ops named by their position."""
    ops = list(module.walk())
    numbers = {op: number for number, op in enumerate(ops)}
    assert list(module.walk(reverse=True, region_first=True)) == ops[::-1]
    return [
        (
            [type(getattr(op, field.name)) for field in fields(Operation)],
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
    assert write(ours, locations=True) == write(theirs, locations=True)
    assert links(ours) == links(theirs)
    for op in reversed(internals.walk(ours)[1:]):  # Erasing an op that is still used would raise.
        op.parent.erase_op(op)
    assert not ours.ops
