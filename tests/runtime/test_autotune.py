"""`wl.autotune`. On the fake GPU a launch takes as long as it has blocks."""

import numpy as np
import pytest

import warploom as wl
from warploom.frontend import parallel

CONFIGS = [{"BLOCK": 32}, {"BLOCK": 3}, {"BLOCK": 128, "warps": 1}, {"BLOCK": 64}]


@pytest.fixture(autouse=True)
def _cold_cache_and_no_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(parallel, "_processors", lambda: 1)


@wl.kernel
def increment(x, total, BLOCK: wl.Const):
    assert BLOCK % 32 == 0, "BLOCK must be whole warps"
    for i in wl.grid(x.shape[0], step=BLOCK):
        values = x.load((i,), (BLOCK,))
        assert wl.all(values < 2), "this would only happen if a timing run's changes were kept"
        x.store((i,), values + 1)
        total.atomic_add((0,), wl.sum(wl.where(i + wl.arange(BLOCK) < x.shape[0], 1, 0)))


def zeros(put, count=120):
    return put(np.zeros(count, "i4")), put(np.zeros(1, "i4"))


def test_a_kernel_that_works_in_place_is_applied_once(gpu_library, capsys):
    whole, total = zeros(gpu_library.put, 241)
    wl.autotune(CONFIGS, key=["x"])(increment)(whole[1::2], total)
    wl.synchronize()
    assert gpu_library.get(whole).tolist() == [0, 1] * 120 + [0]
    assert gpu_library.get(total) == 120
    report = capsys.readouterr().err
    assert "dropped {'BLOCK': 3}" in report and "timing 3 of 4" in report and "chose" in report


def test_the_cpu_takes_the_first_config_that_compiles():
    tuned, (x, total) = wl.autotune(CONFIGS[1:], key="x")(increment), zeros(np.asarray)
    tuned(x, total)
    assert (x == 1).all() and total == 120
    assert tuned.choice(x, total) == CONFIGS[2]
    assert tuned.compile(x, total).launches(x, total)[0].grid == (1, 1, 1)


def test_the_fastest_is_remembered_for_its_key_in_memory_and_on_disk(fake_gpu, tmp_path, capsys):
    import cupy

    def launches(tuned, count):
        fake_gpu.launched.clear()
        tuned(*zeros(cupy.asarray, count))
        return [launch.blocks for launch in fake_gpu.launched]

    configs = [CONFIGS[0], CONFIGS[2]]
    tuned = wl.autotune(configs, key=["x"], quiet=True)(increment)
    first = launches(tuned, 64)
    assert len(first) > 2 and first[-1] == 1
    assert launches(tuned, 64) == [1]
    assert launches(wl.autotune(configs, key=["x"])(increment), 64) == [1]
    assert len(launches(tuned, 32)) > 2
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:-1] + b"9")
    assert launches(wl.autotune(configs, key=["x"], quiet=True)(increment), 64) == first
    assert capsys.readouterr().err == ""


def test_a_capture_gets_a_stand_in_and_a_later_call_still_tunes(gpu_library, capsys):
    tuned, (x, total) = wl.autotune(CONFIGS[::2], key=[])(increment), zeros(gpu_library.put, 40)
    with gpu_library.capture() as replay:
        tuned(x, total)
    assert capsys.readouterr().err == ""
    replay()
    tuned(x, total)
    assert "chose" in capsys.readouterr().err
    assert gpu_library.get(total) == 80


def test_a_grid_may_depend_on_the_config(gpu_library):
    @wl.autotune([{"BLOCK": 32}, {"BLOCK": 64}], key=["count"], quiet=True)
    @wl.kernel
    def add_one(x, count, BLOCK: wl.Const):
        at = wl.program_id(0) * BLOCK
        x.store((at,), x.load((at,), (BLOCK,)) + 1)

    x = gpu_library.put(np.zeros(64, "f4"))
    for _ in range(2):
        add_one[lambda meta: wl.cdiv(meta["count"], meta["BLOCK"])](x, 64)
    assert (gpu_library.get(x) == 2).all()


def test_mistakes_are_explained():
    for arguments, message in [
        (([],), "one or more configs"),
        (({"BLOCK": 32},), "a list of configs"),
        (([{"BLOK": 32}],), "a config sets `BLOK`; choose from BLOCK, arch"),
        (([{"x": 32}],), "a config sets `x`"),
        ((CONFIGS, ["n"]), "the key names `n`; choose from x, total"),
    ]:
        with pytest.raises(wl.CompileError, match=message):
            wl.autotune(*arguments)(increment)
    with pytest.raises(wl.CompileError, match=r"above @wl\.kernel"):
        wl.autotune(CONFIGS)(len)
    with pytest.raises(wl.ArgumentError, match=r"`BLOCK` is chosen by wl\.autotune"):
        wl.autotune(CONFIGS)(increment)(*zeros(np.asarray), BLOCK=32)
    with pytest.raises(wl.CompileError, match=r"(?s)whole warps.*with \{'BLOCK': 3\}; no other config"):
        wl.autotune([{"BLOCK": 3}, {"BLOCK": 5}])(increment)(*zeros(np.asarray))
