"""The latency table: what single instructions cost, in cycles. `cost.Rates` has the rates of a whole card.

A multiprocessor has four quarters (sub-partitions), each with its own warp scheduler and tensor core. A warp
stays in one quarter. The figures are an H100's, and are used for the other targets too.
"""

CLOCK = 1.65e9  # The clock under load, in Hz. The nominal clock is a fifth higher.
QUARTERS = 4
FLOAT_LANES = 128  # The FP32 units of a multiprocessor. Each does one fused multiply-add per cycle.

BANKS, BANK_BYTES = 32, 4
SECTOR_BYTES = 32  # The smallest transfer between L2 and a multiprocessor.

# For each execution pipe: the cycles for which one warp's instruction occupies it, and the opcodes that use
# it. Pipes run in parallel, but every instruction also takes an issue slot.
PIPES = {
    "special": (8, r"(ex2|lg2|rcp|rsqrt|sqrt|tanh|sin|cos)\.|div\..*f32|cvt\.r.i\.|cvt\.rn\.f32\.[su]"),
    "logic": (2, r"(min|max|setp|selp|and|or|xor|not|shl|shr|prmt|bfe|cvt|shfl)\.|(add|sub)\.s"),
    "double": (2, r".*\.f64"),
}
# The fraction of the second busiest pipe's time that does not overlap the busiest pipe's. It was fitted to
# attention on an H100.
PIPE_CLASH = 0.4
DIVISION_SLOTS = 20  # An integer division, or a correctly rounded float division, is a subroutine.
DEPENDENT_CYCLES = 3  # The stall of an instruction that depends on the one before it.
DEPENDENT_CHAIN = 12  # A longer run of instructions has enough independent ones to hide those stalls.

LOAD_CYCLES = 700  # The time from a load's last byte leaving L2 to its use, with some misses.
MMA_CYCLES = 60  # The time from the end of an asynchronous MMA until the wait for it returns.
BARRIER_CYCLES = 25
CLUSTER_CYCLES = 200  # The time for a signal to reach another block of the cluster.

MAX_RESIDENT_BLOCKS, MAX_RESIDENT_WARPS = 32, 64

# The issue slots that each function takes per f32 element, for choices that are made before there is PTX.
FUNCTION_SLOTS = {
    **dict.fromkeys(("exp", "exp2", "rsqrt"), 4),
    **dict.fromkeys(("div", "rem", "floordiv", "mod", "sqrt"), 8),
    **dict.fromkeys(("tanh", "expm1", "erf", "log", "log2", "log1p"), 16),
    **dict.fromkeys(("sin", "cos", "tan"), 28),
    **dict.fromkeys(("asin", "acos", "atan", "atan2", "hypot", "cbrt", "log10"), 32),
    **dict.fromkeys(("sinh", "cosh", "asinh", "acosh", "atanh", "erfc", "erfinv"), 44),
    "pow": 60,
    "lgamma": 300,
}
