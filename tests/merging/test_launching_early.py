"""Between separate kernels, weights load while the earlier kernel ends, but only once that is safe."""

import re
from functools import cache

import numpy as np
import pytest

import warploom as wl
from warploom import interpreter
from warploom.dialects.reader import read

from ..support.graphs import agree, from_gpu, normal, to_gpu
from ..support.ptxas import assemble

ROWS = 8192


def two_layers(x, first, second):
    return second @ np.tanh(first @ x)


@cache
def compiled(rows=ROWS, **options):
    arguments = [np.zeros(shape, np.float32) for shape in (1024, (1024, 1024), (rows, 1024))]
    return wl.compile(wl.trace(two_layers, *arguments), **{"arch": "sm_90a"} | options), arguments


def order_in(launch):
    return list(dict.fromkeys(re.findall(r"launch_dependents|(?<=control\.)wait|ld\.global", launch.ptx)))


def test_the_second_kernel_loads_its_weights_before_it_waits():
    program, arguments = compiled()
    first, second = program.launches(*arguments)
    assert order_in(first) == ["wait", "launch_dependents", "ld.global"]
    assert order_in(second) == ["ld.global", "wait"]
    assemble(second.ptx)
    program.interpret(*arguments, level="ptx", only_blocks=[0])


@pytest.mark.parametrize("place", ["tile", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_loops_and_shared_launches_load_early_too(place):
    def products(x, first, second):
        x = np.cumsum(x)
        return first @ x, second @ x

    arguments = normal(8200, (400, 8200), (416, 8200))
    source = wl.trace(products, *arguments)
    assert "tile.await_previous" in wl.compile(source, arch="sm_90a").ir("tile")
    agree(source, *arguments, place=place)


@pytest.mark.parametrize("options", [{"split": 1}, {"split": 2}])
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_thin_matmul_fills_its_ring_buffer_before_it_waits(options, on_gpu):
    def layer(x, weights):
        return np.cumsum(x, 1) @ weights.T

    arguments = [x / np.float16(8) for x in normal((8, 2048), (640, 2048), dtype=np.float16)]
    source, options = wl.trace(layer, *arguments), options | {"stages": 3}
    program = wl.compile(source, arch="sm_90a", **options)
    assert 'warp.role "weights"' in program.ir("async")
    agree(source, *arguments, place="gpu" if on_gpu else "ptx", **options)


@pytest.mark.gpu
def test_weights_that_earlier_work_writes_are_never_loaded_too_early():
    def fill(x):
        return x + 1

    program, arguments = compiled()
    update = wl.compile(wl.trace(fill, arguments[2]))
    x, first, second = (to_gpu(np.ones_like(x) * scale) for x, scale in zip(arguments, (1, 1, 0)))
    results = [program(x, first, second := update(second)) for _ in range(20)]
    assert [set(from_gpu(result)) for result in results] == [{1024 * (n + 1)} for n in range(20)]


@pytest.mark.parametrize("options", [{"rows": 64}, {"arch": "sm_80"}])
def test_small_kernels_and_older_targets_are_left_alone(options):
    program, arguments = compiled(**options)
    assert not any(re.search("launch_dependents", x.ptx) for x in program.launches(*arguments))


def test_an_early_load_is_a_race_unless_an_earlier_kernel_has_waited():
    program, arguments = compiled()
    wait, start = (rf'( *ptx\.op "griddepcontrol\.{name}".*\n)' for name in ("wait", "launch_dependents"))
    text, count = re.subn(wait + start, r"\2\1", program.ir("ptx"))
    with pytest.raises(wl.RaceError, match="kernel before this one may still be running"):
        assert count and interpreter.run(read(text), arguments, only_blocks=[0])


def test_an_early_load_of_what_the_previous_kernel_writes_is_a_race():
    program, arguments = compiled()
    text, count = re.subn(
        r"( *tile\.await_previous\n)((?:.*\n)*?)( *tile\.store)", r"\2\1\3", program.ir("tile")
    )
    with pytest.raises(wl.RaceError, match="kernel before this one may still be running"):
        assert count and wl.compile(text).interpret(*arguments, level="ptx", only_blocks=[0])
