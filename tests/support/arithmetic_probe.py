"""One kernel that runs every register-only row of the instruction table on awkward values.

On a Hopper GPU, `python -m tests.support.arithmetic_probe FILE.npz` records what the hardware gives.
"""

import re
import sys

import numpy as np

from warploom.dialects.ptx.instructions import ROWS, SLOT_BITS, Effect, forms

from .ptx_text import kernel_text

CASES = 512
THREADS = 128  # Each runs an instruction four times, which the simulator makes one batch.
SOURCES = 3

_INTEGERS = [0, 1, 2, 3, 7, 8, 31, 32, 33, 63, 64, 65, -1, -2, -7, 2**24 + 1, 2**31 - 1, -(2**31), 0x12345678]
_LONGS = [2**63 - 1, -(2**63), 2**53 + 2**29 + 1]
_REALS = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    1.5,
    -2.5,
    0.1,
    -1 / 3,
    3.0,
    127.5,
    -140.25,
    2.0**31,
    np.inf,
    -np.inf,
    np.nan,
]
_HALVES = [
    0,
    0x8000,
    1,
    0x8001,
    0x3C00,
    0x3F80,
    0xBF81,
    0x3555,
    0x4049,
    0x7BFF,
    0x7C00,
    0xFC00,
    0x7E01,
    0x7F7F,
]
_HALVES += [0x7F80, 0xFF80, 0xFFC1, 0x0400, 0x0080, 0x1001, 0xC2F7, 0x3C01]
# The literal operands that each kind of instruction is tried with.
_LITERALS = {
    "bfe": [(4, 8), (24, 16), (0, 0)],
    "lop3": [(0xEA,), (0x96,)],
    "prmt": [(0x5410,), (0x7531,), (0x9A8F,)],
    "shfl": [(31, -1), (0x181F, -1)],
}


def _pools():
    """22 values of each kind, as 64-bit words, so that 512 cases cover all their pairs."""
    single, double = np.finfo(np.float32), np.finfo(np.float64)
    halves = np.array(_HALVES, np.uint64)
    reals = {
        kind: np.array(
            [*_REALS, 1 + x.eps, x.max, -x.smallest_subnormal, x.smallest_normal, -1e19, -1e-30], x.dtype
        )
        for kind, x in (("f", single), ("d", double))
    }
    return {
        "integer": np.array([value % 2**64 for value in _INTEGERS + _LONGS], np.uint64),
        "half": halves | halves[::-1] << 16,
        "f": reals["f"].view(np.uint32).astype(np.uint64),
        "d": reals["d"].view(np.uint64),
    }


POOLS = list(_pools())


def inputs():
    """`uint64[pool, source, case]`."""
    cases, size = np.arange(CASES), len(_HALVES)
    choices = np.array([cases, cases // size, 5 * cases + 3 * (cases // size) + 1]) % size
    return np.array([pool[choices] for pool in _pools().values()])


def probes():
    """Each probe's name, its instruction and its literals."""
    for opcode in ROWS:
        if not opcode.startswith(("wgmma", "mapa", "createpolicy", "ld.param")) and not opcode.endswith(
            "b128"
        ):
            for form in forms(opcode):
                if (form.effect is Effect.PURE or opcode.startswith("shfl")) and "s" not in form.sources:
                    for literals in _LITERALS.get(opcode.partition(".")[0], [()]):
                        yield (
                            " ".join([opcode, form.results, form.sources, *map(str, literals)]),
                            form,
                            literals,
                        )


def _register(slot, number):
    return {1: "%p", 16: "%h", 32: "%r", 64: "%rd"}[SLOT_BITS[slot]] + str(number)


def _probe_text(row, form, literals):
    computations, stores = zip(
        *[_case_text(row, form, literals, first) for first in range(0, CASES, THREADS)]
    )
    return "\n".join(computations + stores)


def _case_text(row, form, literals, first):
    """Load the sources and run the instruction; then store its results side by side in a 64-bit word."""
    lines, stores, sources, literals = [], [], [], iter(literals)
    base = 16 + 8 * first // THREADS
    for number, slot in enumerate(form.sources.lower()):
        if slot == "n":
            sources.append(next(literals))
            continue
        pool = slot if slot in "fd" else "half" if re.search("f16|e4m3|e5m2", form.opcode) else "integer"
        address = f"[%rd14+{8 * (first + CASES * (SOURCES * POOLS.index(pool) + number))}]"
        sources.append(_register(slot, base + number))
        if slot == "p":
            lines.append(f"ld.global.b32 %r9, {address}; setp.gt.s32 {sources[-1]}, %r9, 7;")
        else:
            lines.append(f"ld.global.b{SLOT_BITS[slot]} {sources[-1]}, {address};")
    results = [_register(slot, base + SOURCES + number) for number, slot in enumerate(form.results.lower())]
    lines.append(
        f"{form.opcode} {form.results_format.format(*results)}, {form.sources_format.format(*sources)};"
    )
    for number, (slot, result) in enumerate(zip(form.results.lower(), results)):
        address = f"[%rd15+{8 * (first + CASES * row) + 4 * number}]"
        if slot == "p":
            stores.append(f"selp.b32 %r9, 1, 0, {result}; st.global.b32 {address}, %r9;")
        else:
            stores.append(f"st.global.b{SLOT_BITS[slot]} {address}, {result};")
    return "\n".join(lines), "\n".join(stores)


def run_probes(launch):
    """Each probe's `uint64[case]`. `launch(ptx, inputs, outputs)` runs one block and fills `outputs`."""
    names, rows, literals = zip(*probes())
    arguments = inputs(), np.zeros((len(names), CASES), np.uint64)
    body = ["mad.wide.u32 %rd14, %thread, 8, %arg0; mad.wide.u32 %rd15, %thread, 8, %arg1;"]
    body += map(_probe_text, range(len(names)), rows, literals)
    launch(kernel_text("\n".join(body), arguments, THREADS), *arguments)
    return dict(zip(names, arguments[1]))


def launch_on_gpu(ptx, values, outputs):
    import cupy

    module, results = cupy.cuda.Module(), cupy.asarray(outputs)
    module.load(ptx.encode())
    module.get_function("test")((1,), (THREADS,), (cupy.asarray(values), results))
    outputs[...] = results.get()


if __name__ == "__main__":
    np.savez_compressed(sys.argv[1], **run_probes(launch_on_gpu))
