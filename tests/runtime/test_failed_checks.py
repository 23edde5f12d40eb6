"""A failed check stops the GPU and is shown. With `trap=False` its block only stops writing."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warploom as wl

from ..support.ptxas import assemble
from .programs import DATA, anew, compiled, in_a_process


@wl.kernel
def guarded(x, before, after, count):
    for i in wl.grid(x.shape[0], step=256):
        tile = x.load(i, 256)
        before.store(i, tile)
        assert tile >= 0, "negative input"
        after.store(i, tile)
        count.atomic_add(0, 1)


@wl.kernel
def pick(table, indices, out):
    for i in wl.grid(indices.shape[0], step=32):
        out.store(i, table.gather(indices.load(i, 32)))


@wl.kernel
def guarded_matmul(a, b, c, allowed):
    for i in wl.grid(a.shape[0], step=128):
        total = wl.zeros((128, 64), wl.f32)
        for k in range(0, a.shape[1], 64):
            assert allowed.load((i, 0), (128, 64)) > k, "not allowed"
            total = wl.dot(a.load((i, k), (128, 64)), b.load((k, 0), (64, 64)), total)
        c.store((i, 0), total)


def guarded_arguments(put, bad=None):
    x = np.ones(768, "f4")
    if bad is not None:
        x[bad] = -1
    return [put(array) for array in (x, np.full(768, 7, "f4"), np.full(768, 7, "f4"), np.zeros(1, "i4"))]


def test_a_failed_check_stops_the_gpu_and_every_later_call_says_why(fake_gpu):
    import cupy

    arguments = guarded_arguments(cupy.asarray, slice(256))
    anew(guarded).compile(*arguments)(*arguments)
    assert fake_gpu.status and (arguments[2].get() == 7).all()
    line = guarded.__wrapped__.__code__.co_firstlineno + 5
    for look in (
        wl.synchronize,
        lambda: compiled("chain")(cupy.asarray(np.ones(4, "f4")), 0),
        wl.synchronize,
    ):
        with pytest.raises(wl.CheckError, match=rf"(?s)checks\.py:{line}:\d+: negative input.*trap=False"):
            look()


@pytest.mark.parametrize("bad", [256, 400, 511])
def test_a_block_that_carries_on_writes_nothing_more(gpu_library, bad):
    x, before, after, count = arguments = guarded_arguments(gpu_library.put, bad)
    program = anew(guarded).compile(*arguments, trap=False, warps=4)
    program(*arguments)
    with pytest.raises(wl.CheckError, match=r"negative input \(in an earlier launch of \w+ on the GPU\)$"):
        wl.synchronize()
    assert_array_equal(gpu_library.get(before), gpu_library.get(x))
    assert_array_equal(gpu_library.get(after), np.repeat([1, 7, 1], 256))
    assert gpu_library.get(count) == 2
    program(*(arguments := guarded_arguments(gpu_library.put)))
    wl.synchronize()
    assert (gpu_library.get(arguments[2]) == 1).all()


def test_a_bad_index_is_reported_at_its_line_and_nothing_is_stored(gpu_library):
    table, out = gpu_library.put(np.arange(4, dtype="f4")), gpu_library.put(np.full(2, 7, "f4"))
    program = anew(pick).compile(table, indices := gpu_library.put(np.array([1, 4], "i4")), out, trap=False)
    program(table, indices, out)
    with pytest.raises(wl.CheckError, match=rf"checks\.py:{pick.__wrapped__.__code__.co_firstlineno + 3}:"):
        wl.synchronize()
    assert gpu_library.get(out).tolist() == [7, 7]


@pytest.mark.parametrize("cluster", [1, 2])
def test_roles_and_clusters_run_to_their_end_after_a_failed_check(gpu_library, cluster):
    arrays = np.ones((256, 128), "f2"), np.ones((128, 64), "f2"), np.zeros((256, 64), "f4")
    arguments = [
        gpu_library.put(x) for x in (*arrays, np.where(np.arange(256 * 64) == 4321, 1, 999).reshape(256, 64))
    ]
    anew(guarded_matmul).compile(*arguments, trap=False, cluster=cluster)(*arguments)
    with pytest.raises(wl.CheckError, match="not allowed"):
        wl.synchronize()
    assert_array_equal(gpu_library.get(arguments[2]), np.repeat([0, 128], 128)[:, None] * np.ones(64))


def test_a_block_that_failed_still_signals_those_that_wait_for_it(gpu_library):
    @wl.kernel
    def relay(x, passed, ready, out):
        for i in wl.grid(2):
            if i == 0:
                assert x.load(0, 256) >= 0, "negative input"
                passed.store(0, x.load(0, 256))
                ready.signal(0)
            else:
                ready.wait(0, 1)
                out.store(0, passed.load(0, 256) + 1)

    x, passed, out, ready = guarded_arguments(gpu_library.put, 5)
    relay(x, passed, ready, out, trap=False)
    with pytest.raises(wl.CheckError, match="negative input"):
        wl.synchronize()
    assert (gpu_library.get(out)[:256] == 8).all()


@pytest.mark.parametrize("trap", [True, False])
def test_checks_do_not_serialise_wgmma(trap):
    arrays = (
        np.ones((256, 128), "f2"),
        np.ones((128, 64), "f2"),
        np.zeros((256, 64), "f4"),
        np.ones((256, 64), "i4"),
    )
    ptx = anew(guarded_matmul).compile(*arrays, trap=trap, arch="sm_90a").ptx
    assert "wgmma" in ptx and (" trap;" in ptx) == trap
    assemble(ptx)


def test_a_saved_program_of_format_1_reports_and_carries_on(gpu_library):
    axpy = wl.load(DATA / "axpy-format-1.warploom")
    axpy(1.0, *(gpu_library.put(np.full(1, value, "f4")) for value in (np.nan, 0)))
    with pytest.raises(wl.CheckError, match="x holds a NaN"):
        wl.synchronize()
    wl.synchronize()


FAIL = """
    import atexit, os, sys, time, pytest
    atexit.register(print, "cleaned up")
    import warploom as wl
    from tests.runtime.test_failed_checks import guarded, guarded_arguments
    from tests.support.fake_gpu import FakeGpu

    library, trap, ending = sys.argv[1:]
    if library == "fake":
        installed = FakeGpu().installed(pytest.MonkeyPatch(), watching=True)
        installed.__enter__()
    if library == "torch":
        import torch
        put, wait = lambda x: torch.from_numpy(x).cuda(), torch.cuda.synchronize
    else:
        import cupy
        put, wait = cupy.asarray, lambda: cupy.cuda.Device().synchronize()
    arguments = guarded_arguments(put, 300)
    guarded(*arguments, trap=trap == "trap")
    if ending == "library":
        try:
            wait()
        except RuntimeError:
            print("the library failed")
    elif ending == "killed":
        time.sleep(1)
        os._exit(0)
    elif ending == "raised":
        for call in (wl.synchronize, lambda: guarded(*arguments), lambda: guarded(*arguments, warps=2)):
            with pytest.raises(wl.CheckError, match="negative input"):
                call()
"""
ENDINGS = [("trap", "exit", 1), ("trap", "killed", 0), ("carry on", "exit", 0)]
ON_A_GPU = [*ENDINGS, ("trap", "library", 1), ("trap", "raised", 0)]


@pytest.mark.parametrize(
    ("library", "trap", "ending", "status"),
    [("fake", *row) for row in ENDINGS]
    + [pytest.param(name, *row, marks=pytest.mark.gpu) for name in ("cupy", "torch") for row in ON_A_GPU],
)
def test_the_message_is_shown_however_the_process_ends(tmp_path, library, trap, ending, status):
    done = in_a_process(FAIL, tmp_path, library, trap, ending)
    assert done.returncode == status, done.stderr
    assert ending == "raised" or done.stderr.count("negative input") == 1
    assert ("cleaned up" in done.stdout) == (ending != "killed")
    assert ("the library failed" in done.stdout) == (ending == "library")
