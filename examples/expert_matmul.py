"""A persistent producer/consumer matmul, scheduled by hand with `warploom.expert`.

This is the schedule that the compiler finds for the tutorial's matmul. One thread loads tiles of A and B into
a ring buffer with the Tensor Memory Accelerator (TMA). Two warpgroups multiply them, and store the result
with TMA. The two blocks of a cluster take adjacent rows, so each loads half of B and multicasts it to both.

Running this file checks every warp's accesses on the CPU.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import warploom as wl
from warploom import expert

BM, BN, BK = 128, 256, 64
STAGES, CLUSTER, WARPS = 4, 2, 8
# Grouped rasterisation visits this many rows of tile pairs together, so that a wave's operands stay in L2.
RASTER_GROUP = 8
CHUNK = 64  # Columns of the result that are staged at a time.


class Cursor(NamedTuple):
    """A position in the ring buffer. It carries over from one work tile to the next."""

    slot: object
    parity: object

    def next(self):
        wraps = self.slot == STAGES - 1
        return Cursor(0 if wraps else self.slot + 1, self.parity ^ 1 if wraps else self.parity)


def corner(number, rows, columns):
    """Return the first row and column of this block's tile, in the pair of tiles with this number."""
    number, rows, columns = wl.u32(number), wl.u32(rows), wl.u32(columns)
    raster_group, within = divmod(number, RASTER_GROUP * columns)
    column, row = divmod(within, min(rows - raster_group * RASTER_GROUP, RASTER_GROUP))
    return (int(raster_group * RASTER_GROUP + row) * CLUSTER + expert.rank()) * BM, int(column) * BN


@wl.kernel
def matmul(a, b, c):
    k_size = a.shape[1]
    assert k_size == b.shape[0] and c.shape == (a.shape[0], b.shape[1]), "the shapes must agree"
    rows, columns = wl.cdiv(c.shape[0], BM * CLUSTER), wl.cdiv(c.shape[1], BN)
    pairs = rows * columns
    waves = max(wl.cdiv(pairs, expert.processors() // CLUSTER), 1)
    clusters = wl.cdiv(pairs, waves)

    with expert.launch(clusters * CLUSTER, warps=4 + WARPS, cluster=CLUSTER):
        a_ring = expert.shared("a", (BM, BK), a.dtype, slots=STAGES)
        b_ring = expert.shared("b", (BK, BN), b.dtype, slots=STAGES)
        staging = expert.shared("c", (BM, CHUNK), c.dtype, slots=4 // c.dtype.itemsize)
        full = expert.barriers("full", STAGES, arrivals=1)
        empty = expert.barriers("empty", STAGES, arrivals=WARPS * CLUSTER)
        expert.sync("cluster")
        mine = range(wl.program_id(0) // CLUSTER, pairs, clusters)

        with expert.role("load", warps=4, registers=40, single=True):
            at = Cursor(wl.i32(0), wl.i32(1))  # New barriers let parity 1 pass: the ring starts empty.
            for number in mine:
                i, j = corner(number, rows, columns)
                for k in range(0, k_size, BK):
                    empty[at.slot].wait(at.parity)
                    full[at.slot].arrive(expect=a_ring.nbytes + b_ring.nbytes)
                    expert.load(a, (i, k), a_ring[at.slot], full[at.slot])
                    expert.load(b, (k, j), b_ring[at.slot], full[at.slot], multicast=True)
                    at = at.next()
            for _ in range(STAGES):  # The block must outlive its peer's last arrivals.
                empty[at.slot].wait(at.parity)
                at = at.next()

        with expert.role("compute", warps=WARPS, registers=232):

            def multiply(at, acc):
                full[at.slot].wait(at.parity)
                expert.fence("mma")
                acc = expert.mma(a_ring[at.slot], b_ring[at.slot], acc)
                expert.commit("mma")
                return acc

            at = Cursor(wl.i32(0), wl.i32(0))
            for number in mine:
                acc = multiply(at, None)
                for _ in range(BK, k_size, BK):  # Issue each MMA before waiting for the previous one.
                    acc = multiply(at.next(), acc)
                    expert.wait("mma", pending=1)
                    empty[at.slot].arrive(per="warp", everywhere=True)
                    at = at.next()
                expert.wait("mma")
                empty[at.slot].arrive(per="warp", everywhere=True)
                at = at.next()

                i, j = corner(number, rows, columns)
                for chunk in wl.static_range(BN // CHUNK):  # Each warp stages and stores its own rows.
                    buffer = staging[chunk % staging.slots]
                    expert.wait("stores", pending=staging.slots - 1)
                    expert.sync("warp")
                    buffer.store((0, 0), acc[:, chunk * CHUNK : (chunk + 1) * CHUNK])
                    expert.fence("proxy")
                    expert.sync("warp")
                    expert.store(buffer, c, (i, j + chunk * CHUNK), rows_per_warp=BM // WARPS)
                    expert.commit("stores")
            expert.wait("stores")


if __name__ == "__main__":
    random = np.random.default_rng(0)
    a, b = (random.integers(-2, 3, shape).astype(ml_dtypes.bfloat16) for shape in [(300, 328), (328, 264)])
    c = np.zeros((300, 264), np.float32)
    matmul(a, b, c)
    assert np.array_equal(c, a.astype(np.float32) @ b.astype(np.float32))
    print("right, with no race and no deadlock")
