"""Control flow, what lanes exchange, launches, and text that the simulator refuses."""

import numpy as np
import pytest

from warploom.errors import ArgumentError, CheckError, CompileError
from warploom.interpreter.ptx import launch
from warploom.interpreter.tensor_map import TensorMap

from ...support.ptx_text import kernel_text, lane_results, simulate

LANES = range(32)


def test_lanes_leave_a_loop_one_by_one_and_meet_again():
    body = """
        mov.u32 %r1, 0; mov.u32 %r2, 0;
    $loop: setp.ge.u32 %p0, %r2, %lane; @%p0 bra $done;
        and.b32 %r3, %r2, 1; setp.eq.u32 %p1, %r3, 0; @%p1 bra $even;
        add.u32 %r1, %r1, 100; bra $join;
    $even: add.u32 %r1, %r1, %r2;
    $join: add.u32 %r2, %r2, 1; bra $loop;
    $done: shfl.sync.bfly.b32 %r0, %r1, 1, 31, -1;
    """
    assert lane_results(body) == [sum(100 if i % 2 else i for i in range(lane ^ 1)) for lane in LANES]


def test_a_loop_that_tests_at_its_end_diverges_backwards():
    body = """
        mov.u32 %r0, 0;
    $again: add.u32 %r0, %r0, 3; setp.lt.u32 %p0, %r0, %lane; @%p0 bra $again;
        bar.sync 0;
    """
    assert lane_results(body) == [max(3, lane + -lane % 3) for lane in LANES]


def test_lanes_that_have_exited_are_not_waited_for():
    body = "setp.ge.u32 %p0, %thread, 5; @%p0 ret; bar.sync 0; mov.u32 %r0, 9;"
    assert lane_results(body, threads=64) == [9] * 5 + [0] * 59


def test_a_guard_leaves_other_lanes_and_their_copies_alone():
    body = "mov.u32 %r0, 7; mov.u32 %r1, %r0; @!%leader add.u32 %r0, %r0, %lane;"
    assert lane_results(body, 2) == [[7 + lane for lane in LANES], [7] * 32]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("shfl.sync.idx.b32 %r0, %lane, 3, 0x181f, -1;", [lane // 8 * 8 + 3 for lane in LANES]),
        ("shfl.sync.down.b32 %r0, %lane, 4, 31, -1;", [lane + 4 * (lane < 28) for lane in LANES]),
        ("shfl.sync.up.b32 %r0, %lane, 4, 0, -1;", [lane - 4 * (lane >= 4) for lane in LANES]),
        ("setp.lt.u32 %p0, %lane, 5; vote.sync.ballot.b32 %r0, %p0, -1;", [31] * 32),
        ("vote.sync.any.pred %p0, %leader, -1; selp.b32 %r0, 1, 0, %p0;", [1] * 32),
        ("vote.sync.all.pred %p0, %leader, -1; selp.b32 %r0, 1, 0, %p0;", [0] * 32),
        ("elect.sync _|%p0, -1; selp.b32 %r0, 1, 0, %p0;", [1] + [0] * 31),
        ("mov.u32 %r1, %clock; mov.u32 %r2, %clock; sub.u32 %r0, %r2, %r1;", [1] * 32),
    ],
)
def test_what_lanes_exchange(body, expected):
    assert lane_results(body) == expected


def test_a_shuffle_in_a_divergent_branch_is_reported():
    with pytest.raises(CheckError, match="needs the whole warp"):
        simulate("@%leader bra $skip; shfl.sync.idx.b32 %r0, %lane, 0, 31, -1; $skip:")


def test_atomics_count_every_lane_of_every_block():
    totals, tickets = np.zeros(2, np.uint32), np.zeros(96, np.uint32)
    body = """
        red.global.add.f32 [%arg0+4], 0f3F000000; atom.global.add.u32 %r0, [%arg0], 1;
        mad.wide.u32 %rd0, %r0, 4, %arg1; atom.global.cas.b32 %r1, [%rd0], 0, %block;
    """
    simulate(body, totals, tickets, blocks=3)
    assert (totals[0], totals.view(np.float32)[1]) == (96, 48.0)
    assert tickets.tolist() == [0] * 32 + [1] * 32 + [2] * 32


def test_only_the_chosen_blocks_run_with_their_clusters():
    out, calls = np.zeros(8, np.uint32), []
    body = "mad.wide.u32 %rd0, %block, 4, %arg0; mov.u32 %r0, %nclusterid.x; st.global.b32 [%rd0], %r0;"
    simulate(body, out, cluster=2, blocks=8, only_blocks=[3, 7, 6], progress=lambda *call: calls.append(call))
    assert out.tolist() == [0, 0, 4, 4, 0, 0, 4, 4]
    assert calls == [(2, 4), (4, 4)]


@pytest.mark.parametrize(("value", "bits"), [(-2, 2**64 - 2), (0.5, 0x3FE << 52), (np.int64(7), 7)])
def test_scalars_pass_by_value(value, bits):
    out = np.zeros(1, np.uint64)
    simulate("st.global.b64 [%arg0], %arg1;", out, value)
    assert out.tolist() == [bits]


def test_arguments_must_fit_the_parameters():
    text = kernel_text("", [0])
    with pytest.raises(ArgumentError, match="takes 1 arguments, not 0"):
        launch(text, 1, 0, [])
    with pytest.raises(ArgumentError, match="a0 has 8 bytes, but its argument has 4"):
        launch(text, 1, 0, [np.int32(1)])


def test_a_read_only_array_is_not_written():
    array = np.zeros(1, np.uint32)
    array.flags.writeable = False
    with pytest.raises(CheckError, match="writable"):
        simulate("st.global.b32 [%arg0], 1;", array)


def test_printing(capsys):
    data = b"lane %lld: %.3g%%\n\0"
    body = """
        .local .align 8 .b8 printed[16];
        cvt.u64.u32 %rd0, %lane; neg.s64 %rd0, %rd0; mov.b64 %rd1, 0d3FD5555555555555;
        st.local.b64 [printed+0], %rd0; st.local.b64 [printed+8], %rd1;
        cvta.global.u64 %rd2, text; cvta.local.u64 %rd3, printed;
        setp.lt.u32 %p0, %lane, 2; @%p0 call (%r0), vprintf, (%rd2, %rd3);
    """
    string = f".global .align 1 .b8 text[{len(data)}] = {{{', '.join(map(str, data))}}};\n.visible"
    launch(kernel_text(body).replace(".visible", string), 1, 0, [])
    assert capsys.readouterr().out == "lane 0: 0.333%\nlane -1: 0.333%\n"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("add.sat.s32 %r0, %r1, %r2;", "no semantics"),
        ("add.s32 %r0, %r1;", "needs more than 2 operands"),
        ("add.s32 %r0, %r1, %r2, %r3;", "takes 3 operands, not 4"),
        ("add.s32 %r0, %rd1, 1;", "%rd1 is not a value of 32 bits"),
        ("add.s32 1, %r1, 1;", "1 is not a register"),
        ("ld.global.v2.b32 {%r0}, [%rd0];", "must have 2 elements"),
        ("ld.global.b32 %r0, [%rd0*2];", "is not an address"),
        ("bra $nowhere;", "no label"),
        (".shared .b8 more[4];", "does not know the declaration"),
    ],
)
def test_text_without_a_meaning_is_refused(body, message):
    with pytest.raises(CompileError, match=rf"PTX line \d+: .*{message}"):
        simulate(body)


@pytest.mark.parametrize(
    ("view", "box", "swizzle", "rule"),
    [
        (np.s_[:, 1:], (8, 8), 0, "start at a multiple of 16"),
        (np.s_[:, ::2], (8, 8), 0, "unit stride"),
        (np.s_[::-1], (8, 8), 0, "outer strides"),
        (np.s_[:0], (8, 8), 0, "empty"),
        (np.s_[:], (8,), 0, "same rank"),
        (np.s_[:], (257, 8), 0, "from 1 to 256"),
        (np.s_[:], (8, 4), 0, "multiple of 16 bytes"),
        (np.s_[:], (8, 32), 32, "no wider than the swizzle"),
        (np.s_[:], (8, 8), 16, "swizzle must be"),
    ],
)
def test_the_rules_of_the_tensor_map_encoder(view, box, swizzle, rule):
    with pytest.raises(CheckError, match=rule):
        TensorMap(np.zeros((8, 64), np.float16)[view], box, swizzle)
