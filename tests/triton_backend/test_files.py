"""Triton IR as a file, which needs no Triton."""

from pathlib import Path

import numpy as np
import pytest

import warploom as wl
from warploom.dialects.reader import read
from warploom.dialects.writer import write

from ..support.commands import command

SCALE = Path(__file__).parents[2] / "examples" / "scale.ttir"


@pytest.mark.parametrize("count", [288, 290])
def test_a_file_compiles_and_its_divisibility_is_tested(count, tmp_path):
    text = SCALE.read_text(encoding="utf-8").replace("%n: i32", "%n: i32 {tt.divisibility = 16 : i32}")
    wl.compile(text).save(tmp_path / "scale.warploom")
    x = np.ones(300, np.float32)
    wl.load(tmp_path / "scale.warploom").interpret(x, 3.0, count, 3, level="ptx")
    assert x.tolist() == [3] * count + [1] * (300 - count)


def test_a_module_prints_in_both_forms_and_compiles():
    text = write(module := read(SCALE))
    assert write(read(text)) == write(read(write(module, generic=True))) == text
    assert ".entry scale" in wl.compile(module).ptx and write(module) == text


def test_the_tools_take_a_file_and_its_scalars():
    flags = [str(SCALE), "--size=256", "--scalar=in1=0.0", "--scalar=in2=256", "--scalar=in3=2"]
    assert "0 0 0 0 0 0" in command("warploom-run", *flags, "--device=cpu").stdout.replace("-", "")
    assert "2 blocks of" in command("warploom-explain", *flags).stdout
    for wrong, message in [("in0=1", "not a scalar argument"), ("in2=1.5", "does not fit int32")]:
        assert message in command("warploom-run", str(SCALE), f"--scalar={wrong}").stderr
