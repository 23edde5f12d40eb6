"""Each kind of report, on a small correct kernel and on the same kernel with one thing wrong."""

import numpy as np
import pytest

from warploom.errors import CheckError, DeadlockError, RaceError
from warploom.interpreter.tensor_map import TensorMap

from ...support.ptx_text import shuffle_warps, simulate, wait

INIT = "mbarrier.init.shared::cta.b64"
ARRIVE = "mbarrier.arrive.shared::cta.b64 _,"
LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
MMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
DESCRIPTOR = "0x4000004000000040"  # K-major, swizzled by 128 bytes, at the start of shared memory.
WORD = "mad.lo.u32 %r1, %lane, 4, %smem;"


def tile_map(rows=64):
    return TensorMap(np.ones((256, 64), np.float16), (rows, 64), 128)


def hand_over(body):
    """Warp 0 writes a word a lane, and warp 1 reads them."""
    simulate(body, threads=64)


HAND_OVER = f"""
    // shared words 0 128
    // role writer 0 1
    // role reader 1 1
    {WORD} setp.eq.u32 %p0, %warp, 0;
    // at kernel.py:3:5
    @%p0 st.shared.b32 [%r1], %lane;
    bar.sync 1, 64; // written
    // at kernel.py:7:5
    @!%p0 ld.shared.b32 %r0, [%r1];
    bar.sync 2, 64; // read
    @%p0 st.shared.b32 [%r1], 0;
"""


def ring(body):
    """Warp 4 loads four tiles through two slots, and a warpgroup multiplies each by itself."""
    out = np.zeros(128, np.float32)
    simulate(body, tile_map(), out, threads=160)
    return out


RING = f"""
    // shared tiles 0 16384
    // shared full 16384 16
    // shared empty 16400 16
    // role consumer 0 4
    // role producer 4 1
    @%first {INIT} [%smem+16384], 1; @%first {INIT} [%smem+16392], 1;
    @%first {INIT} [%smem+16400], 4; @%first {INIT} [%smem+16408], 4;
    bar.sync 0; // initialised
    mov.u32 %r10, 0; setp.lt.u32 %p0, %warp, 4;
$step:
    and.b32 %r11, %r10, 1; shr.u32 %r12, %r10, 1; mad.lo.u32 %r13, %r11, 8, %smem;
    @%p0 bra $consume;
    @!%leader bra $next;
    xor.b32 %r12, %r12, 1; // start at parity 1
    mbarrier.try_wait.parity.shared::cta.b64 %ready, [%r13+16400], %r12; // empty
    mbarrier.arrive.expect_tx.shared::cta.b64 _, [%r13+16384], 8192;
    mad.lo.u32 %r14, %r11, 8192, %smem; shl.b32 %r15, %r10, 6;
    {LOAD} [%r14], [%arg0, {{0, %r15}}], [%r13+16384];
    bra $next;
$consume:
    mbarrier.try_wait.parity.shared::cta.b64 %ready, [%r13+16384], %r12; // full
    mad.wide.u32 %rd0, %r11, 512, {DESCRIPTOR}; setp.ne.u32 %p1, %r10, 0;
    wgmma.fence.sync.aligned;
    {MMA} {{%r0, %r1, %r2, %r3}}, %rd0, %rd0, %p1, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 0;
    @%leader {ARRIVE} [%r13+16400];
$next:
    add.u32 %r10, %r10, 1; setp.lt.u32 %p1, %r10, 4; @%p1 bra $step;
    mad.wide.u32 %rd1, %thread, 4, %arg1; @%p0 st.global.b32 [%rd1], %r0;
"""


def registers(body):
    simulate(body, tile_map(), threads=128)


REGISTERS = f"""
    @%first {INIT} [%smem+8192], 1;
    @%first mbarrier.expect_tx.shared::cta.b64 [%smem+8192], 8192;
    @%first {ARRIVE} [%smem+8192];
    @%first {LOAD} [%smem], [%arg0, {{0, 0}}], [%smem+8192];
    bar.sync 0; {wait(8192, 0)}
    mov.u32 %r0, 0; mov.u32 %r4, 0;
    wgmma.fence.sync.aligned; // fence
    {MMA} {{%r0, %r1, %r2, %r3}}, {{%r4, %r4, %r4, %r4}}, {DESCRIPTOR}, 1, 1, 1, 0;
    wgmma.commit_group.sync.aligned; mov.u32 %r9, %r4; // in flight
    wgmma.wait_group.sync.aligned 0;
    mov.u32 %r9, %r0; mov.u32 %r4, 1;
"""


def store(body):
    """Two warps fill a tile with 5s, and a third stores it by TMA."""
    out = np.zeros((2, 32), np.uint32)
    simulate(body, TensorMap(out, (2, 32)), threads=96)
    return out


STORE = """
    mad.lo.u32 %r1, %thread, 4, %smem; setp.lt.u32 %p0, %warp, 2; setp.eq.u32 %p1, %thread, 64;
    @%p0 st.shared.b32 [%r1], 5;
    fence.proxy.async.shared::cta; // writers' fence
    bar.sync 0; // filled
    @%p1 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%arg0, {0, 0}], [%smem];
    @%p1 cp.async.bulk.commit_group;
    @%p1 cp.async.bulk.wait_group.read 0;
    bar.sync 0; @%p0 st.shared.b32 [%r1], 6; // reuse
"""


def copy(body):
    out = np.zeros(32, np.uint32)
    simulate(body, np.arange(30, dtype=np.uint32), out, threads=64)
    return out


COPY = f"""
    @%first {INIT} [%smem+128], 32;
    bar.sync 0; {WORD} setp.eq.u32 %p0, %warp, 0;
    mad.wide.u32 %rd0, %lane, 4, %arg0; setp.lt.u32 %p1, %lane, 30; selp.b32 %r2, 4, 0, %p1;
    @%p0 cp.async.ca.shared.global [%r1], [%rd0], 4, %r2;
    @%p0 cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%smem+128];
    @%p0 ret;
    {wait(128, 0)} ld.shared.b32 %r0, [%r1];
    mad.wide.u32 %rd0, %lane, 4, %arg1; st.global.b32 [%rd0], %r0;
"""


def peers(body):
    """Block 0 puts 42 in its shared memory, and block 1 reads it."""
    out = np.zeros(1, np.uint32)
    simulate(body, out, cluster=2)
    return out


PEERS = f"""
    setp.eq.u32 %p0, %rank, 0; and.pred %p1, %p0, %first; @%p1 st.shared.b32 [%smem], 42;
    barrier.cluster.arrive; barrier.cluster.wait; // published
    mapa.shared::cluster.u32 %r1, %smem, 0; @!%p0 ld.shared::cluster.b32 %r0, [%r1];
    {CLUSTER_SYNC} // done
    @!%p0 st.global.b32 [%arg0], %r0;
"""


def multicast(body):
    simulate(body, tile_map(8), cluster=2)


MULTICAST = f"""
    @%first {INIT} [%smem+2048], 1;
    fence.mbarrier_init.release.cluster;
    barrier.cluster.arrive.relaxed; barrier.cluster.wait;
    @%first mbarrier.arrive.expect_tx.shared::cta.b64 _, [%smem+2048], 2048;
    mad.lo.u32 %r1, %rank, 1024, %smem;
    @%first {LOAD}.multicast::cluster [%r1], [%arg0, {{0, 0}}], [%smem+2048], 3;
    {wait(2048, 0)} ld.shared.b32 %r0, [%smem+1024]; // landed
"""


def lanes(body):
    simulate(body)


LANES = f"""
    {WORD} xor.b32 %r2, %r1, 4; st.shared.b32 [%r1], %lane; ld.shared.b32 %r0, [%r1];
    bar.warp.sync -1; // written
    ld.shared.b32 %r0, [%r2];
    bar.warp.sync -1; // read
    st.shared.b32 [%r1], 0;
"""


def elected(body):
    """One lane of warp 0 stores and announces what all its lanes wrote."""
    simulate(body, TensorMap(np.zeros((1, 32), np.uint32), (1, 32)), threads=64)


ELECTED = f"""
    @%first {INIT} [%smem+256], 1; bar.sync 0; {WORD} setp.eq.u32 %p0, %warp, 1; @%p0 bra $reader;
    st.shared.b32 [%r1], 1; fence.proxy.async;
    bar.warp.sync -1; // filled
    @%first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%arg0, {{0, 0}}], [%smem];
    cp.async.bulk.commit_group; bar.warp.sync -1; cp.async.bulk.wait_group.read 0;
    bar.warp.sync -1; // stored
    st.shared.b32 [%r1], 2;
    bar.warp.sync -1; // refilled
    @%first {ARRIVE} [%smem+256]; ret;
$reader:
    {wait(256, 0)} ld.shared.b32 %r0, [%r1];
"""


def outputs(body):
    """Two blocks each fill a row of a view, whose rows have gaps between them."""
    out = np.zeros((2, 40), np.uint32)
    simulate(body, out[:, :32], blocks=2)
    return out


OUTPUTS = """
    mad.lo.u32 %r1, %block, 40, %lane; mad.wide.u32 %rd0, %r1, 4, %arg0;
    ld.global.b32 %r0, [%rd0+0]; st.global.b32 [%rd0], 1;
"""


def budgets(body):
    simulate(body, threads=384)


BUDGETS = """
    setp.lt.u32 %p0, %warp, 8;
    @%p0 setmaxnreg.inc.sync.aligned.u32 232;
    @!%p0 setmaxnreg.dec.sync.aligned.u32 40;
"""

KERNELS = {
    hand_over: HAND_OVER,
    ring: RING,
    registers: REGISTERS,
    store: STORE,
    copy: COPY,
    peers: PEERS,
    multicast: MULTICAST,
    lanes: LANES,
    elected: ELECTED,
    outputs: OUTPUTS,
    budgets: BUDGETS,
}
EXPECTED = {
    ring: [64] * 128,
    store: [[5] * 32] * 2,
    copy: [*range(30), 0, 0],
    peers: [42],
    outputs: [[1] * 32 + [0] * 8] * 2,
}

# The kernel, a piece of its text, what replaces that, the error and its message.
FAULTS = [
    (hand_over, "bar.sync 1, 64;", "", RaceError, r"race on byte 0 of words"),
    (hand_over, "bar.sync 2, 64;", "", RaceError, r"race on .*\n.*(read|write): "),
    (hand_over, "bar.sync 1, 64;", "bar.sync 1, 96;", DeadlockError, "named barrier 1, which lacks 1 warp"),
    (hand_over, "bar.sync 1, 64;", "bar.sync 1, 32;", RaceError, "wrong arrival count on named barrier 1"),
    (hand_over, "bar.sync 1, 64;", "bar.sync 1, 48;", CheckError, "count of 48 threads"),
    (hand_over, "bar.sync 1, 64;", "bar.sync 16, 64;", CheckError, "no named barrier 16"),
    (hand_over, "bar.sync 1, 64;", "@%p0 bar.sync 1, 64; bar.sync 1, 96;", CheckError, "disagree"),
    (hand_over, "bar.sync 1, 64;", "bar.arrive 1, 64; bar.sync 1, 64;", CheckError, "arrives twice"),
    (hand_over, "bar.sync 1, 64;", "@%leader bar.sync 1, 64;", CheckError, r"only lanes \[0\] reach"),
    (hand_over, "%r0, [%r1]", "%r0, [%r1+4]", CheckError, "offset 128 of block 0, which nothing has written"),
    (hand_over, "%r0, [%r1]", "%r0, [%r1+2]", CheckError, "misaligned access of 4 bytes to byte 2 of words"),
    (hand_over, "%r0, [%r1]", "%r0, [%r1+-4]", CheckError, "out-of-bounds access to shared offset -4"),
    (hand_over, "%r0, [%r1]", "%r0, [%r1+65412]", CheckError, "out-of-bounds access to shared offset 65536"),
    (hand_over, "st.shared.b32 [%r1], %lane", "st.shared.u16 [%r1], %lane", CheckError, "byte 2 of words"),
    (ring, "bar.sync 0;", "", RaceError, "may be used before it is initialised"),
    (ring, f"@%first {INIT} [%smem+16408], 4;", "", RaceError, "as an mbarrier before it is initialised"),
    (ring, "[%smem+16400], 4", "[%smem+16400], 5", DeadlockError, r"empty\[0\].*has 4 of 5 arrivals"),
    (ring, "[%smem+16400], 4", "[%smem+16400], 3", RaceError, "wrong arrival count"),
    (ring, "[%smem+16400], 4", "[%smem+16400], 0", CheckError, "arrival count of 0"),
    (ring, f"@%leader {ARRIVE}", ARRIVE, CheckError, r"wrong arrival count(.|\n)*32 more arrivals"),
    (ring, "16384], 8192;", "16384], 8208;", DeadlockError, "8192 of 8208 expected bytes"),
    (ring, "16384], 8192;", "16384], 4096;", DeadlockError, "8192 of 4096 expected bytes"),
    (ring, "16384], 8192;", "16384], 2097152;", CheckError, "wrong byte count"),
    (ring, "xor.b32 %r12, %r12, 1;", "", DeadlockError, r"\(producer\).*parity 0 of mbarrier empty\[0\]"),
    (ring, "16384], %r12;", "16384], 0;", RaceError, "wrong .*phase"),
    (ring, "16384], %r12;", "16384], 1;", RaceError, "wrong .*phase"),
    (ring, "16400], %r12;", "16400], 1;", RaceError, r"wrong .*phase"),
    (ring, "wgmma.wait_group.sync.aligned 0;", "", RaceError, "the MMA may still be reading"),
    (ring, "wgmma.commit_group.sync.aligned;", "", RaceError, "the MMA may still be reading"),
    (
        ring,
        "bar.sync 0;",
        "@%first st.shared.b32 [%smem+16384], 0; bar.sync 0;",
        CheckError,
        "after being overwritten",
    ),
    (
        ring,
        "mad.wide.u32 %rd1",
        "@%first st.shared.b32 [%smem+16384], 0; mad.wide.u32 %rd1",
        RaceError,
        "byte 0 of full",
    ),
    (
        ring,
        "setp.lt.u32 %p0, %warp, 4;",
        "setp.lt.u32 %p0, %thread, 127;",
        CheckError,
        "needs the whole warp",
    ),
    (registers, wait(8192, 0), "", RaceError, "the TMA load may still be writing"),
    (registers, "wgmma.fence.sync.aligned;", "", RaceError, "first wgmma needs one"),
    (registers, "// fence", "mov.u32 %r1, 0;", RaceError, "missing wgmma.fence\n  %r1 is touched"),
    (registers, "// fence", "mov.u32 %r4, 0;", RaceError, "missing wgmma.fence\n  %r4 is touched"),
    (registers, "// in flight", "mov.u32 %r9, %r3;", RaceError, "accumulator register %r3 is touched"),
    (registers, "// in flight", "mov.u32 %r4, 0;", RaceError, "operand register %r4 is touched"),
    (
        registers,
        "// in flight",
        f"{MMA} {{%r5, %r6, %r7, %r8}}, {{%r0, %r1, %r2, %r3}}, {DESCRIPTOR}, 0, 1, 1, 0;",
        RaceError,
        "register %r0 is touched while an MMA is in flight",
    ),
    (
        registers,
        "// fence",
        "setp.eq.u32 %p0, %warp, 3; @%p0 ret;",
        CheckError,
        "only some warps of a warpgroup",
    ),
    (store, "fence.proxy.async.shared::cta;", "", RaceError, "missing proxy fence"),
    (store, "bar.sync 0; // filled", "", RaceError, "race on"),
    (store, "@%p1 cp.async.bulk.wait_group.read 0;", "", RaceError, "the TMA store may still be reading"),
    (store, "@%p1 cp.async.bulk.commit_group;", "", RaceError, "the TMA store may still be reading"),
    (
        store,
        "read 0;\n    bar.sync 0; @%p0 st.shared.b32 [%r1], 6;",
        "read 1;",
        RaceError,
        "may exit while an async",
    ),
    (store, "@%p1 cp.async.bulk.wait", "@!%p1 cp.async.bulk.wait", RaceError, "may still be reading"),
    (
        copy,
        "@%p0 cp.async.mbarrier.arrive.noinc.shared::cta.b64",
        f"@%p0 {ARRIVE}",
        RaceError,
        "commit the cp.async",
    ),
    (copy, ".noinc", "", DeadlockError, "0 of 32 arrivals"),
    (copy, "%lane, 30;", "%lane, 31;", CheckError, r"byte 120 of the global uint32\[30\] array"),
    (peers, f"{CLUSTER_SYNC} // done", "", RaceError, "block 0 may exit while a peer still needs"),
    (peers, f"{CLUSTER_SYNC} // published", "", RaceError, "before that block is known to have started"),
    (
        peers,
        "arrive; barrier.cluster.wait; // pub",
        "arrive.relaxed; barrier.cluster.wait; //",
        RaceError,
        "race on",
    ),
    (peers, f"{CLUSTER_SYNC} // done", "barrier.cluster.wait;", DeadlockError, "the cluster barrier"),
    (peers, "%smem, 0;", "%smem, 2;", CheckError, "no block of rank 2 in a cluster of 2"),
    (multicast, "fence.mbarrier_init.release.cluster;", "", RaceError, "before it is initialised"),
    (multicast, "2048], 2048;", "2048], 1024;", RaceError, "wrong byte count"),
    (multicast, "2048], 3;", "2048], 1;", DeadlockError, "block 1.*0 of 2048 expected bytes"),
    (multicast, f"{wait(2048, 0)} ld.shared.b32 %r0, [%smem+1024];", "", RaceError, "may exit while"),
    (lanes, "bar.warp.sync -1; // written", "", RaceError, "race between lanes.*\n  write in lane 1"),
    (lanes, "bar.warp.sync -1; // read", "", RaceError, "race between lanes.*\n  read in lane 1"),
    (elected, "bar.warp.sync -1; // filled", "", RaceError, "race between lanes.*\n.*\n.*cp.async.bulk"),
    (elected, "bar.warp.sync -1; // stored", "", RaceError, "race between lanes.*\n.*cp.async.bulk"),
    (elected, "bar.warp.sync -1; // refilled", "", RaceError, "race on shared offset 4 "),
    (outputs, "%block, 40", "%block, 0", RaceError, r"write: .*block 0\n  read, .*block 1"),
    (outputs, "%block, 40", "%block, 39", CheckError, "out-of-bounds access of 4 bytes to byte 156"),
    (outputs, "[%rd0+0]", "[%rd0+4]", CheckError, "out-of-bounds access of 4 bytes to byte 288"),
    (outputs, "[%rd0+0]", "[%rd0+1]", CheckError, "misaligned access of 4 bytes to byte 1"),
    (outputs, "st.global.b32", "griddepcontrol.wait; st.global.b32", RaceError, "may still be running"),
    (budgets, "u32 232", "u32 240", DeadlockError, "register budget of 240 cannot be met"),
    (budgets, "u32 232", "u32 160", CheckError, "cannot go from 168 to 160"),
    (budgets, "u32 40", "u32 44", CheckError, "cannot go from 168 to 44"),
]


def changed(kernel, old, new):
    assert KERNELS[kernel].count(old) == 1
    return KERNELS[kernel].replace(old, new)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_correct_kernel_draws_no_report(kernel):
    result = kernel(KERNELS[kernel])
    assert (None if result is None else result.tolist()) == EXPECTED.get(kernel)


@pytest.mark.parametrize(("kernel", "old", "new", "error", "message"), FAULTS)
def test_one_fault_is_reported(kernel, old, new, error, message):
    with pytest.raises(CheckError, match=message) as raised:
        kernel(changed(kernel, old, new))
    assert type(raised.value) is error
    assert "likely fix: " in str(raised.value)


@pytest.mark.parametrize("seed", range(3))
def test_the_verdict_does_not_depend_on_the_order_of_warps(seed, monkeypatch):
    shuffle_warps(monkeypatch, seed)
    for kernel, text in KERNELS.items():
        kernel(text)
    for kernel, old, new, _, _ in FAULTS:
        with pytest.raises(CheckError):
            kernel(changed(kernel, old, new))


def test_a_race_names_both_accesses_with_their_roles_and_lines():
    with pytest.raises(RaceError) as raised:
        hand_over(changed(hand_over, "bar.sync 1, 64;", ""))
    assert str(raised.value).splitlines() == [
        "race on byte 0 of words (shared offset 0 of block 0)",
        "  write: st.shared.b32 at kernel.py:3:5 (PTX line 23), by warp 0 (writer) of block 0",
        "  read, with nothing to order it after that: "
        "ld.shared.b32 at kernel.py:7:5 (PTX line 26), by warp 1 (reader) of block 0",
        "  likely fix: put a barrier between the two, "
        "or an mbarrier that one arrives at and the other waits on",
    ]


def test_a_race_is_found_whichever_warp_runs_first():
    swapped = changed(hand_over, "%p0, %warp, 0;", "%p0, %warp, 1;")
    hand_over(swapped)
    with pytest.raises(RaceError, match="race on byte 0 of words"):
        hand_over(swapped.replace("bar.sync 1, 64;", ""))


def test_a_proxy_fence_may_lie_anywhere_between_the_write_and_the_engine():
    late = changed(store, "fence.proxy.async.shared::cta;", "").replace(
        "// filled", "@%p1 fence.proxy.async;"
    )
    assert (store(late) == 5).all()
    beside = changed(store, "fence.proxy.async.shared::cta;", "@%p1 fence.proxy.async;")
    with pytest.raises(RaceError, match="missing proxy fence"):
        store(beside)


def test_a_phase_that_could_be_overtaken_is_reported_though_it_was_not():
    body = f"""
        @%first {INIT} [%smem], 1; bar.sync 0;
        @%first {ARRIVE} [%smem];
        {wait(0, 0)}
        bar.sync 1; setp.eq.u32 %p0, %thread, 32;
        @%p0 {ARRIVE} [%smem];
    """
    hand_over(body)
    with pytest.raises(RaceError, match="wrong or overtaken phase"):
        hand_over(body.replace("bar.sync 1;", ""))


def test_bytes_must_be_announced_before_some_arrival():
    body = f"""
        @%first {INIT} [%smem+8192], 1; setp.eq.u32 %p0, %thread, ANNOUNCER; setp.eq.u32 %p1, %thread, 64;
        bar.sync 0;
        @%p0 mbarrier.expect_tx.shared::cta.b64 [%smem+8192], 8192;
        @%p0 {LOAD} [%smem], [%arg0, {{0, 0}}], [%smem+8192];
        @%p1 {ARRIVE} [%smem+8192];
        {wait(8192, 0)}
    """
    registers(body.replace("ANNOUNCER", "64"))
    with pytest.raises(RaceError, match="may end before it is told what to wait for"):
        registers(body.replace("ANNOUNCER", "96"))
    with pytest.raises(RaceError):
        registers(body.replace("ANNOUNCER", "0").replace("%thread, 64", "%thread, 96"))


def test_blocks_of_a_cluster_may_write_one_word_in_turn():
    body = f"""
        setp.eq.u32 %p0, %rank, 0; @%p0 st.global.b32 [%arg0], 1;
        {CLUSTER_SYNC}
        @!%p0 st.global.b32 [%arg0], 2;
    """
    assert peers(body).tolist() == [2]
    with pytest.raises(RaceError, match="two blocks write it"):
        peers(body.replace(CLUSTER_SYNC, ""))


def test_a_tma_store_that_spills_past_a_view_is_out_of_bounds():
    out = np.zeros((2, 32), np.uint32)
    with pytest.raises(CheckError, match=r"out-of-bounds access of 16 bytes to byte (112|240)"):
        simulate(STORE, TensorMap(out[:, :30], (2, 32)), threads=96)
