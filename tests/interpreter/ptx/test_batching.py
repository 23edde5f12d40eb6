"""Batching like instructions changes no result, and hides no fault."""

import random

import numpy as np
import pytest

from warploom.errors import CheckError, RaceError
from warploom.interpreter.ptx import execution

from ...support.ptx_text import kernel_text, lane_results, simulate

STATEMENTS = [
    "add.s32 {r}, {r}, {r};",
    "add.s32 {r}, {r}, {n};",
    "xor.b32 {r}, {r}, {r};",
    "bfe.u32 {r}, {r}, {n}, 9;",
    "setp.lt.s32 {p}, {r}, {r};",
    "@{p} add.s32 {r}, {r}, {r};",
    "@!{p} add.s32 {r}, {r}, {r};",
    "ld.shared.b32 {r}, [%r40+{n}];",
    "@{p} ld.shared.b32 {r}, [%r40+{n}];",
    "st.shared.b32 [%r40+{n}], {r};",
    "@{p} st.shared.b32 [%r40+{n}], {r};",
]


class Dice(random.Random):
    def __getitem__(self, kind):
        return {"r": f"%r{self.randrange(24)}", "p": f"%p{self.randrange(4)}", "n": 4 * self.randrange(3)}[
            kind
        ]


def tangle(seed):
    """Straight-line code, dense with every kind of dependence, the last of which only some lanes run."""
    dice = Dice(seed)
    lines = ["mad.lo.u32 %r40, %lane, 16, %smem; st.shared.v4.b32 [%r40], {%lane, %lane, %lane, %lane};"]
    lines += [f"mad.lo.u32 %r{i}, %lane, {dice.getrandbits(31)}, {i};" for i in range(24)]
    lines += [dice.choice(STATEMENTS).format_map(dice) for _ in range(300)]
    lines.insert(200, "setp.gt.u32 %p7, %lane, 20; @%p7 bra $end;")
    return "\n".join([*lines, "$end:"])


@pytest.mark.parametrize("seed", range(8))
def test_batched_code_gives_what_one_instruction_at_a_time_gives(seed, monkeypatch):
    kernel = execution.decode(kernel_text(tangle(seed)))
    assert len(kernel.steps) < len(kernel.source.statements) - 50
    batched = lane_results(tangle(seed), 24)
    monkeypatch.setattr(execution, "form_batches", lambda stretch: [[member] for member in stretch])
    assert lane_results(tangle(seed) + " // Another text, so decoded afresh.", 24) == batched


def test_a_report_on_a_batch_gives_its_source_line_and_its_range_of_ptx():
    loads = "\n".join(f"ld.global.b32 %r{i}, [%arg0+{4 * i}];" for i in range(4))
    with pytest.raises(CheckError, match=r"byte 12 of .*\n.* at k.py:2:1 \(PTX lines 20 to 23\)"):
        simulate(
            f"// at k.py:1:1\nld.global.b32 %r9, [%arg0];\n// at k.py:2:1\n{loads}\n", np.zeros(3, np.uint32)
        )


def test_lanes_keep_their_identity_in_a_batch():
    body = """
        mad.lo.u32 %r9, %lane, 8, %smem; st.shared.b32 [%r9], 0; st.shared.b32 [%r9+4], 0;
        ld.shared.b32 %r0, [%r9+4]; ld.shared.b32 %r1, [%r9];
    """
    simulate(body)
    with pytest.raises(RaceError, match="race between lanes"):
        simulate(body.replace("%r1, [%r9]", "%r1, [%smem]"))
