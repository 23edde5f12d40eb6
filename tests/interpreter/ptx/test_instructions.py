"""Every row of the instruction table has semantics, and arithmetic agrees with the hardware's."""

from fractions import Fraction

import numpy as np
import pytest

from warploom.dialects.ptx.instructions import ROWS, SLOT_BITS, forms
from warploom.interpreter.ptx.execution import decode

from ...support.ptx_text import kernel_text, simulate


def example(form):
    """The instruction on whatever operands fit."""
    names = {"n": "16", "s": "a0" if "param" in form.opcode else "smem"}
    names |= {slot: {1: "%p0", 16: "%h0", 32: "%r0", 64: "%rd0"}[bits] for slot, bits in SLOT_BITS.items()}
    results = form.results_format.format(*[names[slot] for slot in form.results.lower()])
    sources = form.sources_format.format(*[names[slot] for slot in form.sources.lower()])
    return f"{form.opcode} {', '.join(filter(None, [results, sources]))};"


def test_every_row_has_semantics():
    lines = [example(form) for opcode in ROWS for form in forms(opcode)]
    kernel = decode(kernel_text("\n".join(lines), [0]))
    assert {statement.opcode for statement in kernel.source.statements} >= set(ROWS)


def fused(a, b, c):
    bits = 8 * a.itemsize
    x, y, z = ("%r0", "%r1", "%r2") if bits == 32 else ("%rd0", "%rd1", "%rd2")
    values = np.stack([a, b, c], axis=1)
    body = f"""
        mad.wide.u32 %rd9, %thread, {3 * a.itemsize}, %arg0;
        ld.global.b{bits} {x}, [%rd9]; ld.global.b{bits} {y}, [%rd9+{a.itemsize}];
        ld.global.b{bits} {z}, [%rd9+{2 * a.itemsize}];
        fma.rn.f{bits} {x}, {x}, {y}, {z}; st.global.b{bits} [%rd9], {x};
    """
    simulate(body, values, threads=len(a))
    return values[:, 0]


def test_an_f32_fma_rounds_once():
    # The product is 2^-24 + 2^-60, so the sum is just above a tie, by less than f64 can hold.
    a, b, c = (np.full(32, x, np.float32) for x in (1 + 2**-12, 2**-24 * (1 - 2**-12 + 2**-24), 1))
    assert (fused(a, b, c) == 1 + 2**-23).all()


@pytest.mark.parametrize("scale", [1, 1e-155, 1e150])
def test_an_f64_fma_rounds_once(scale):
    a, b, noise = np.random.default_rng(0).standard_normal((3, 256)) * scale
    c = np.where(np.arange(256) % 2, -a * b, noise * scale)
    exact = [float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in zip(a, b, c)]
    assert fused(a, b, c).tolist() == exact
