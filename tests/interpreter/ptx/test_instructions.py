"""Every row of the instruction table has semantics, and arithmetic agrees with the hardware's."""

from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from warploom.dialects.ptx.instructions import ROWS, SLOT_BITS, forms
from warploom.interpreter.ptx import launch
from warploom.interpreter.ptx.execution import decode

from ...support.arithmetic_probe import launch_on_gpu, run_probes
from ...support.ptx_text import kernel_text, simulate


def example(form):
    """The instruction on whatever operands fit."""
    names = {
        "n": "16",
        "s": "a0" if "param" in form.opcode else "%clock64" if "64" in form.opcode else "smem",
    }
    names |= {
        slot: {1: "%p0", 16: "%h0", 32: "%r0", 64: "%rd0", 128: "%q0"}[bits]
        for slot, bits in SLOT_BITS.items()
    }
    results = form.results_format.format(*[names[slot] for slot in form.results.lower()])
    sources = form.sources_format.format(*[names[slot] for slot in form.sources.lower()])
    return f"{form.opcode} {', '.join(filter(None, [results, sources]))};"


def test_every_row_has_semantics():
    lines = [example(form) for opcode in ROWS for form in forms(opcode)]
    kernel = decode(kernel_text("\n".join([".reg .b128 %q0;", *lines]), [0]))
    assert {statement.opcode for statement in kernel.source.statements} >= set(ROWS)


def assert_simulator_gives(hardware):
    simulated = run_probes(lambda ptx, *arguments: launch(ptx, 1, 0, arguments))
    for name, expected in hardware.items():
        if "approx" not in name and "div.full" not in name:
            np.testing.assert_array_equal(simulated[name], expected, err_msg=name)
            continue
        # PTX allows these two units in the last place, and a logarithm as much in absolute terms.
        actual, expected = (x.astype(np.uint32).view(np.float32) for x in (simulated[name], expected))
        slack = 2**-22 if name.startswith("lg2") else 2**-148
        np.testing.assert_allclose(actual, expected, rtol=2**-22, atol=slack, err_msg=name)


def test_arithmetic_gives_the_bits_that_an_h100_gave():
    with np.load(Path(__file__).parents[2] / "data" / "recordings" / "arithmetic.npz") as recorded:
        assert len(recorded) > 200
        assert_simulator_gives(recorded)


@pytest.mark.gpu
def test_arithmetic_gives_the_bits_that_this_gpu_gives():
    assert_simulator_gives(run_probes(launch_on_gpu))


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
