"""Between separate kernels, weights are prefetched while the earlier kernel ends, and nothing is loaded."""

import re
from functools import cache

import numpy as np
import pytest

import warploom as wl
from warploom import interpreter
from warploom.dialects.reader import read

from ..support.ptxas import assemble

ROWS = 8192


def two_layers(x, first, second):
    return second @ np.tanh(first @ x)


@cache
def compiled(rows=ROWS, **options):
    arguments = [np.zeros(shape, np.float32) for shape in (1024, (1024, 1024), (rows, 1024))]
    return wl.compile(wl.trace(two_layers, *arguments), **{"arch": "sm_90a"} | options), arguments


def hints(launch):
    return list(dict.fromkeys(re.findall(r"griddepcontrol\.\w+|prefetch\.global|ld\.global", launch.ptx)))


def test_the_second_kernel_starts_early_and_only_prefetches_before_it_waits():
    program, arguments = compiled()
    first, second = program.launches(*arguments)
    assert hints(first) == ["griddepcontrol.launch_dependents", "griddepcontrol.wait", "ld.global"]
    assert hints(second) == ["prefetch.global", "griddepcontrol.wait", "ld.global"]
    assemble(second.ptx)
    program.interpret(*arguments, level="ptx", only_blocks=[0])


@pytest.mark.parametrize("options", [{}, {"split": 2}])
def test_a_thin_matmul_prefetches_before_its_roles_begin(options):
    def layer(x, weights):
        return np.cumsum(x, 1) @ weights.T

    arguments = [np.ones(shape, np.float16) for shape in ((8, 1024), (ROWS, 1024))]
    program = wl.compile(wl.trace(layer, *arguments), arch="sm_90a", **options)
    launches = program.launches(*arguments)
    (position,) = (n for n, launch in enumerate(launches) if "wgmma" in launch.ptx)
    assert hints(launches[position - 1])[0] == "griddepcontrol.launch_dependents"
    assert hints(launches[position]) == ["prefetch.global", "griddepcontrol.wait"]
    program.interpret(*arguments, level="ptx", only_blocks=[0])


@pytest.mark.parametrize("options", [{"rows": 64}, {"arch": "sm_80"}])
def test_small_kernels_and_older_targets_are_left_alone(options):
    program, arguments = compiled(**options)
    assert not any(re.search("launch_dependents|prefetch", x.ptx) for x in program.launches(*arguments))


def test_a_load_in_place_of_the_prefetch_is_a_race():
    program, arguments = compiled()
    text, count = re.subn(
        r'ptx\.op "prefetch\.global\.L2" (\[\S+\]).*',
        r'%early = ptx.op "ld.global.b32" \1 : i32',
        program.ir("ptx"),
        count=1,
    )
    with pytest.raises(wl.RaceError, match="kernel before this one may still be running"):
        assert count and interpreter.run(read(text), arguments, only_blocks=[0])
