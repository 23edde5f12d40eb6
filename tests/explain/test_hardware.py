"""The report against a GPU: Nsight Compute's counters, and the profile from in-kernel clocks."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import warploom as wl
from warploom.frontend.parallel import python_running

from ..support.commands import command

pytestmark = pytest.mark.gpu

EXAMPLES = Path(__file__).parents[2] / "examples"
COUNTERS = {
    ("sectors", False): "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
    ("sectors", True): "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
    ("wavefronts", None): "memory_l1_wavefronts_shared",
    ("ideal_wavefronts", None): "memory_l1_wavefronts_shared_ideal",
}
# The counts for each instruction, unlike the l1tex totals, leave out wavefronts lost to other warps.

RUN = """
import sys, cupy, numpy, warploom as wl
for path in sys.argv[1:]:
    arrays = numpy.load(path + ".npz")
    wl.load(path)(*(cupy.asarray(arrays[name]) for name in arrays.files))
wl.synchronize()
"""


def programs():
    square, wide = np.zeros((1024, 1024), np.float32), np.zeros((256, 4096), np.float32)
    for entry in ("plain", "padded", "swizzled"):
        yield wl.compile(EXAMPLES / "transposes.mlir", entry=entry), [square]
    yield wl.kernels.transpose.compile(square.astype(np.float16)), [square.astype(np.float16)]
    yield wl.kernels.softmax.compile(wide), [wide]
    yield wl.kernels.add.compile(square, square), [square, square]


def test_sectors_and_conflicts_are_nsight_computes(tmp_path):
    if not (ncu := shutil.which("ncu")):
        pytest.skip("Nsight Compute's ncu is not on PATH")
    paths, expected = [], {}
    for number, (program, arrays) in enumerate(programs()):
        paths.append(str(tmp_path / f"{number}.warploom"))
        program.save(paths[-1])
        np.savez(paths[-1] + ".npz", *arrays)
        (kernel,) = program.explain(*arrays).data["kernels"]
        expected[kernel["name"]] = [
            sum(x[name] for x in kernel["accesses"] if writes in (None, x["writes"]))
            for name, writes in COUNTERS
        ]
    python, environment = python_running(RUN)
    flags = ["--csv", "--page", "raw", "--print-units", "base", "--clock-control", "none"]
    done = subprocess.run(
        [ncu, *flags, "--metrics", ",".join(COUNTERS.values()), *python, *paths],
        env=environment, capture_output=True, text=True, timeout=300,
    )  # fmt: skip
    if "ERR_NVGPUCTRPERM" in done.stdout + done.stderr:
        pytest.skip("this user may not read the GPU's counters")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = csv.DictReader(line for line in done.stdout.splitlines() if line.startswith('"'))
    measured = {
        row["Kernel Name"]: [float(row[name].replace(",", "").split()[0]) for name in COUNTERS.values()]
        for row in rows
        if row["Kernel Name"] in expected
    }
    print(measured, file=sys.stderr)
    assert measured == expected


def test_a_profile_has_each_roles_waits(tmp_path):
    trace = tmp_path / "trace.json"
    outcome = command("warploom-run", EXAMPLES / "async_matmul.mlir", "--check", "--profile", trace)
    assert outcome.status == 0, outcome.stderr
    events = [x for x in json.loads(trace.read_text())["traceEvents"] if x["pid"] == 1 and x["ph"] != "M"]
    names = [x["name"] for x in events]
    assert names.count("TMA load") == 8 * 3  # Eight steps, of one box of A and two of B.
    assert names.count("MMAs issued") == 8 * 8  # By each of eight warps.
    assert "wait for an mbarrier" in names
    assert all(-1 < x["ts"] < 1000 and 0 <= x.get("dur", 0) < 1000 for x in events)
