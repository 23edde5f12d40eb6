"""PyTorch's OpInfo samples give eager's results.

They run in a process of their own, since importing PyTorch's test library changes its global settings.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

HERE = Path(__file__).parent


def sweep(*arguments):
    environment = os.environ | {"PYTHONPATH": str(HERE.parents[1] / "tests" / "checkout")}
    command = [sys.executable, HERE / "opinfo.py", *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return int(re.search(r"(\d+) of \d+ ops compile whole", done.stdout)[1])


def test_a_slice():
    assert sweep("--slice", 12, "--first", 2, "--variants", "f32", "bf16", "dynamic", "f32-gradients") >= 6


@pytest.mark.gpu
def test_every_sample():
    assert sweep("--device", "cuda", "--workers", min(os.cpu_count(), 14)) >= 400
