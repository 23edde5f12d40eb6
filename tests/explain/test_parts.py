"""The counting of banks and sectors, and the profile's stamps."""

from pathlib import Path

import numpy as np
import pytest

import warploom as wl
from warploom.dialects import ptx
from warploom.dialects.reader import read
from warploom.explain import banks, profiling
from warploom.lowering.printer import print_kernel

from ..support.commands import command
from ..support.ptxas import assemble

MATMUL = Path(__file__).parents[2] / "examples" / "async_matmul.mlir"


def strided(step, start=0):
    return {lane: start + step * lane for lane in range(32)}


@pytest.mark.parametrize(
    ("step", "width", "cost"),
    [(4, 4, (1, 1)), (0, 4, (1, 1)), (2, 2, (1, 1)), (8, 4, (2, 1)), (128, 4, (32, 1)), (132, 4, (1, 1)),
     (8, 8, (2, 2)), (16, 16, (4, 4)), (32, 16, (8, 4)), (144, 16, (4, 4))],
)  # fmt: skip
def test_wavefronts(step, width, cost):
    assert banks.wavefronts(strided(step), width) == cost


def test_sectors():
    assert banks.sectors(strided(4), 4) == (4, 4)
    assert banks.sectors(strided(4, start=4), 4) == (5, 4)
    assert banks.sectors(strided(64), 4) == (32, 4)
    assert banks.sectors(strided(0), 4) == (1, 1)


@pytest.mark.parametrize("watchdog", [False, True])
def test_stamps_assemble_and_become_slices(watchdog):
    program = wl.compile(MATMUL, watchdog=watchdog)
    assert "stamp" not in program.ptx
    (kernel,) = (op for op in read(program.ir("ptx")).ops if isinstance(op, ptx.KernelOp))
    stamped = profiling.instrument(print_kernel(kernel, annotated=True), 2**40)
    assemble(stamped.text)
    assert all(after.startswith(";\n$ready") for after in stamped.text.split("trap")[1:])

    begin = next(n for n, stamp in enumerate(stamped.stamps, 1) if stamp.name == "wait for an mbarrier")
    logs = np.zeros((2, 1, 8, 2), np.uint32)
    start = 2**32 - 1000  # The clock wraps. It runs at 2 GHz.
    logs[0, 0, :4] = [(start, 5000), (199_000, 105_000), (1000, begin), (7000, begin + 1)]
    slices = [x for x in profiling.events("matmul", stamped, logs, 5000, 1) if x["ph"] == "X"]
    assert [(x["name"], x["ts"], x["dur"]) for x in slices] == [
        ("load", 0, 100),
        ("wait for an mbarrier", 1, 3),
    ]


def test_a_profile_needs_a_gpu(tmp_path):
    outcome = command("warploom-run", MATMUL, "--device", "cpu", "--profile", tmp_path / "trace.json")
    assert outcome.status == 2 and "reads a GPU's clocks" in outcome.stderr
