"""The checker's rules for tensor memory, each broken once in a small PTX kernel that ptxas would accept."""

import numpy as np
import pytest

import warploom as wl

from ..support.ptx_text import simulate, wait

BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
ALLOCATE = "@%p0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%smem+16], 32;"
RELINQUISH = "@%p0 tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"
COMMIT = "@%first tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%smem];"
FREE = "@%p0 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r0, 32;"
OWN_LANES = "shl.b32 %r1, %warp, 21;"

# Each thread stores its number in the accumulator. A 128x8 MMA of ones adds 16, and each loads its row.
KERNEL = f"""
    setp.eq.u32 %p0, %warp, 0;
    {ALLOCATE} {RELINQUISH}
    @%first mbarrier.init.shared::cta.b64 [%smem], 1;
    mov.b32 %r2, 0x3C003C00; mad.lo.s32 %r3, %thread, 16, %smem;
    st.shared.v4.b32 [%r3+1024], {{%r2, %r2, %r2, %r2}};
    fence.proxy.async; bar.sync 0;
    ld.shared.b32 %r0, [%smem+16]; {OWN_LANES} add.s32 %r1, %r1, %r0;
    cvt.rn.f32.u32 %r4, %thread;
    tcgen05.st.sync.aligned.32x32b.x8.b32 [%r1], {{%r4, %r4, %r4, %r4, %r4, %r4, %r4, %r4}};
    tcgen05.wait::st.sync.aligned; {BEFORE} bar.sync 1; {AFTER}
    shr.u32 %r5, %smem, 4; add.s32 %r5, %r5, 64; mov.b64 %rd0, {{%r5, 0x4008}};
    @%first tcgen05.mma.cta_group::1.kind::f16 [%r0], %rd0, %rd0, 0x08020010, 1;
    {COMMIT}
    {wait(0, 0)} {AFTER}
    tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r6}}, [%r1];
    mad.wide.u32 %rd1, %thread, 4, %arg0; st.global.b32 [%rd1], %r6;
    tcgen05.wait::ld.sync.aligned; {BEFORE} bar.sync 2; {AFTER}
    {FREE}
"""


def run(text):
    out = np.zeros(128, np.float32)
    simulate(text, out, threads=128)
    return out


def test_the_kernel_is_right():
    np.testing.assert_array_equal(run(KERNEL), np.arange(128) + 16)


@pytest.mark.parametrize(
    ("old", "new", "report"),
    [
        (OWN_LANES, "mov.b32 %r1, 0;", "out of reach(?s:.*)only lanes"),
        ("add.s32 %r1, %r1, %r0;", "", "columns 0 to 7 of tensor memory are not allocated"),
        ("tcgen05.wait::st.sync.aligned;", "", "race on column(?s:.*)complete the load or store"),
        (f"{BEFORE} bar.sync 1;", "bar.sync 1;", "race on column(?s:.*)before_thread_sync"),
        (f"bar.sync 1; {AFTER}", "bar.sync 1;", "race on column(?s:.*)after_thread_sync"),
        (wait(0, 0), "bar.sync 3;", "race on column(?s:.*)MMA may still be running"),
        (f"{wait(0, 0)} {AFTER}", wait(0, 0), "race on column(?s:.*)after_thread_sync"),
        (COMMIT, "", "deadlock"),
        (
            COMMIT,
            "setp.eq.u32 %p1, %thread, 1;" + COMMIT.replace("%first", "%p1"),
            "leave both to one thread",
        ),
        ("@%first tcgen05.mma", "@%p0 tcgen05.mma", "leave both to one thread"),
        ("tcgen05.wait::ld.sync.aligned;", "", "read: tcgen05.ld(?s:.*)deallocation"),
        (FREE, "", "exits without freeing"),
        (FREE, FREE * 2, "freed but not allocated"),
        (RELINQUISH, RELINQUISH + ALLOCATE, "cannot be allocated"),
        ("[%smem+16], 32", "[%smem+16], 48", "cannot be allocated"),
        ("fence.proxy.async;", "", "missing proxy fence"),
        ("0x08020010, 1", "0x08040010, 1", "nothing has written"),
        ("0x4008", "0x0008", "cannot follow the descriptor"),
        ("mma.cta_group::1", "mma.cta_group::2", "group of 2 does not suit"),
    ],
)
def test_a_broken_rule_is_reported(old, new, report):
    assert KERNEL.count(old) == 1
    with pytest.raises(wl.CheckError, match=report):
        run(KERNEL.replace(old, new))


CLAIM = "@%first clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128"
CLAIM += " [%smem+16], [%smem];"
CANCELLING = f"""
    .reg .b128 %q;
    @%first mbarrier.init.shared::cta.b64 [%smem], 1; bar.sync 0;
    @%first mbarrier.arrive.expect_tx.shared::cta.b64 _, [%smem], 16;
    {CLAIM} {wait(0, 0)}
    ld.shared.v4.b32 {{%r0, %r1, %r2, %r3}}, [%smem+16];
    mov.b64 %rd0, {{%r0, %r1}}; mov.b64 %rd1, {{%r2, %r3}}; mov.b128 %q, {{%rd0, %rd1}};
    clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p0, %q; mov.b32 %r4, -1;
    @%p0 clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %r4, %q;
    mad.wide.u32 %rd2, %block, 4, %arg0; @%first st.global.b32 [%rd2], %r4;
"""


def test_a_cancelled_block_never_starts():
    claimed = np.zeros(3, np.int32)
    simulate(CANCELLING, claimed, blocks=3)
    assert claimed.tolist() == [2, -1, 0]


@pytest.mark.parametrize(
    ("text", "report"),
    [
        (CANCELLING.replace("@%p0 ", ""), "refused cancellation is queried"),
        (CANCELLING + CLAIM, "claimed after a refusal"),
        (CANCELLING.replace(wait(0, 0), ""), "race on"),
    ],
    ids=["block of a refusal", "claim after a refusal", "no wait"],
)
def test_a_broken_rule_of_launch_control_is_reported(text, report):
    with pytest.raises(wl.CheckError, match=report):
        simulate(text, np.zeros(1, np.int32))
