"""The latency table: what single instructions cost, in cycles. `cost.Rates` has the rates of a whole card.

A multiprocessor has four quarters, each with its own scheduler and tensor core, and a warp lives in one.
The figures are an H100's, and stand for the other targets too.
"""

CLOCK = 1.65e9  # Under load. The nominal clock is a fifth higher.
QUARTERS = 4
FLOAT_LANES = 128  # Of a multiprocessor, each of which does one fused multiply-add a cycle.

BANKS, BANK_BYTES = 32, 4
SECTOR_BYTES = 32  # The least that moves between L2 and a multiprocessor.

# How long one warp's instruction holds its pipe. Pipes overlap, but each instruction takes an issue slot.
PIPES = {
    "special": (8, r"(ex2|lg2|rcp|rsqrt|sqrt|tanh|sin|cos)\.|div\..*f32|cvt\.r.i\.|cvt\.rn\.f32\.[su]"),
    "logic": (2, r"(min|max|setp|selp|and|or|xor|not|shl|shr|prmt|bfe|cvt|shfl)\.|(add|sub)\.s"),
    "double": (2, r".*\.f64"),
}
# The share of the second busiest pipe that fails to overlap the busiest. Fitted to attention on an H100.
PIPE_CLASH = 0.4
DIVISION_SLOTS = 20  # An integer division, or a correctly rounded one, is a subroutine.
DEPENDENT_CYCLES = 3  # What an instruction waits for the one before it, beyond its issue slot.
DEPENDENT_CHAIN = 12  # Past this many in a row, there are independent ones to fill those gaps.

LOAD_CYCLES = 700  # From the last byte's leaving L2 to its use, with some misses.
PRODUCT_CYCLES = 60  # From the end of an asynchronous product to the end of the wait for it.
BARRIER_CYCLES = 25
CLUSTER_CYCLES = 200  # For a signal to reach another block.

MAX_RESIDENT_BLOCKS, MAX_RESIDENT_WARPS = 32, 64
RESERVED_SHARED_BYTES = 1024  # What the driver adds to each block's.
