"""What is kept on disk: the cache, and saved programs."""

import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import warploom as wl
from warploom.frontend import parallel
from warploom.frontend.compile import compile_all
from warploom.frontend.levels import Levels
from warploom.runtime import cache

from .programs import DATA, compiled

TEXT = (DATA / "programs.mlir").read_text()
X = np.arange(4, dtype="f4")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(folder, monkeypatch):
    """The entry of each program that is really compiled in this process."""
    seen, plan = [], Levels.plan
    monkeypatch.setattr(Levels, "plan", lambda self: seen.append(self.options.entry) or plan(self))
    return seen


def test_only_a_change_of_meaning_or_of_options_compiles_again(compilations):
    first = wl.compile(TEXT, entry="chain")
    respelled = "// A comment.\r\n" + TEXT.replace("%bias", "%other").replace("\n", "\r\n\t")
    again = wl.compile(respelled, entry="chain")
    assert (len(compilations), again.ptx) == (1, first.ptx)
    assert again(X, 1).tolist() == [1, 4, 7, 10] and "%other" in again.ir("ptx")
    assert wl.compile(TEXT.replace("[1.0, 2.0", "[9.0, 2.0"), entry="chain")(X, 1)[0] == 9
    wl.compile(TEXT, entry="chain", watchdog=True)
    wl.compile(TEXT, entry="axpy")
    assert len(compilations) == 4


def test_a_hit_reports_errors_at_the_new_sources_lines(compilations, tmp_path):
    line = TEXT[: TEXT.index("host.assert")].count("\n") + 1
    for name, blank_lines in [("a.mlir", 0), ("b.mlir", 7), ("a.mlir", 1)]:
        (tmp_path / name).write_text("\n" * blank_lines + TEXT)
        with pytest.raises(wl.ArgumentError, match=f"{name}:{line + blank_lines}:3: x and y"):
            wl.compile(tmp_path / name, entry="axpy")(1.0, X, np.ones(5, "f4"))
    assert len(compilations) == 1


def test_an_edit_of_the_compiler_changes_its_version(tmp_path):
    (tmp_path / "passes" / "tile").mkdir(parents=True)
    digests = set()
    for text in ("STAGES = 3", "STAGES = 4", "STAGES = 3"):
        (tmp_path / "passes" / "tile" / "rings.py").write_text(text)
        digests.add(cache.compiler_digest(tmp_path))
    assert len(digests) == 2


def test_a_damaged_entry_is_made_again(folder, compilations):
    compiled("axpy")
    (other,) = folder.iterdir()
    compiled("chain")
    (entry,) = set(folder.iterdir()) - {other}
    whole = entry.read_bytes()
    flipped = whole[:200] + bytes([whole[200] ^ 1]) + whole[201:]
    for damage in (b"", whole[: len(whole) // 2], flipped, other.read_bytes()):
        entry.write_bytes(damage)
        assert compiled("chain")(X, 0).tolist() == [1, 3, 5, 7]
        assert entry.read_bytes() == whole
    assert compilations.count("chain") == 5


def test_the_least_recently_used_entries_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("WARPLOOM_CACHE_MB", "0.003")
    keys = [cache.key(str(number)) for number in range(4)]
    for age, key in enumerate(keys[:3]):
        cache.store(key, bytes(1000))
        os.utime(folder / f"{key}.warploom", (age, age))
    for name in ("notes.txt", ".warploom-killed", ".warploom-being-written"):
        (folder / name).write_bytes(bytes(5000))
    for name in ("notes.txt", ".warploom-killed"):
        os.utime(folder / name, (0, 0))
    cache.fetch(keys[0])
    cache.store(keys[3], bytes(1000))
    assert [cache.fetch(key) is not None for key in keys] == [True, False, True, True]
    assert {x.name for x in folder.iterdir() if x.stem not in keys} == {
        "notes.txt",
        ".warploom-being-written",
    }


def test_readers_never_see_half_an_entry(folder):
    def churn(byte):
        for _ in range(20):
            cache.store(cache.key("shared"), bytes([byte]) * 200_000)
            data = cache.fetch(cache.key("shared"))
            assert data == data[:1] * 200_000

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    assert len(list(folder.iterdir())) == 1


def test_a_writer_killed_before_its_rename_leaves_the_old_entry(folder):
    cache.store(cache.key("entry"), b"old")
    script = f"""
import os, pathlib
from warploom.runtime import cache
pathlib.Path.replace = lambda *_: os._exit(9)
cache.store({cache.key("entry")!r}, b"new")"""
    command, environment = parallel.python_running(script)
    assert subprocess.run(command, env=environment).returncode == 9
    assert cache.fetch(cache.key("entry")) == b"old" and len(list(folder.iterdir())) == 2


def test_the_cache_can_be_off_or_unusable(folder, compilations, monkeypatch):
    folder.write_text("a file where the folder should be")
    compiled("axpy"), compiled("axpy")
    folder.unlink()
    monkeypatch.setenv("WARPLOOM_CACHE_MB", "0")
    compiled("axpy"), compiled("axpy")
    assert len(compilations) == 4 and not folder.exists()
    monkeypatch.setenv("WARPLOOM_CACHE_MB", "lots")
    with pytest.raises(wl.CompileError, match="WARPLOOM_CACHE_MB is 'lots'"):
        compiled("axpy")


def test_a_saved_program_loads_without_compiling(tmp_path, compilations, gpu_library):
    original = compiled("chain")
    original.save(tmp_path / "chain.warploom")
    loaded = wl.load(tmp_path / "chain.warploom")
    assert gpu_library.get(loaded(gpu_library.put(X), 2)).tolist() == loaded(X, 2).tolist() == [1, 6, 11, 16]
    assert (loaded.ptx, loaded.ir("ptx"), compilations) == (original.ptx, original.ir("ptx"), ["chain"])
    loaded.save(tmp_path / "again.warploom")
    assert (tmp_path / "again.warploom").read_bytes() == (tmp_path / "chain.warploom").read_bytes()


def test_files_of_format_1_still_run(gpu_library):
    """These files stand for those that users hold. Never write them again."""
    x, y = gpu_library.put(X), gpu_library.put(np.ones(4, "f4"))
    assert gpu_library.get(wl.load(DATA / "chain-format-1.warploom")(x, 2)).tolist() == [1, 6, 11, 16]
    wl.load(DATA / "axpy-format-1.warploom")(2.0, x, y)
    assert gpu_library.get(y).tolist() == [1, 3, 5, 7]
    x, y = gpu_library.put(np.ones((3, 64), "f2")), gpu_library.put(np.zeros((3, 64), "f2"))
    wl.load(DATA / "copy-format-1.warploom")(x, y)
    assert gpu_library.get(y).all()
    assert wl.load(DATA / "chain-format-1.warploom")(X, 2).tolist() == [1, 6, 11, 16]


def test_files_of_format_2_still_run(gpu_library):
    """This one multiplies runs of rows through cut maps. Never write it again."""
    a, b, c = np.ones((9, 32), "f2"), np.ones((32, 64), "f2"), np.zeros((9, 64), "f4")
    arguments = [gpu_library.put(x) for x in (a, b, c, np.array([[1, 3], [6, 7]], "i4"))]
    wl.load(DATA / "runs-format-2.warploom")(*arguments)
    assert gpu_library.get(arguments[2])[:, 0].tolist() == [0, 32, 32, 0, 0, 0, 32, 0, 0]


def test_files_that_cannot_be_loaded_say_why(tmp_path):
    future = io.BytesIO()
    with zipfile.ZipFile(future, "w") as archive:
        archive.writestr("program.json", json.dumps({"format": 99, "writer": "warploom 9.0"}))
    with pytest.raises(wl.CompileError, match=r"p\.warploom: cannot load the program: No such file"):
        wl.load(tmp_path / "p.warploom")
    for data, message in [
        (future.getvalue(), "saved by warploom 9.0 in format 99"),
        (TEXT.encode(), "damaged"),
    ]:
        (tmp_path / "p.warploom").write_bytes(data)
        with pytest.raises(wl.CompileError, match=message):
            wl.load(tmp_path / "p.warploom")


def test_no_flipped_byte_loads_as_another_program(tmp_path):
    whole = (DATA / "axpy-format-1.warploom").read_bytes()
    right = wl.load(DATA / "axpy-format-1.warploom")._plan
    for position in [*range(0, len(whole), 37), *range(len(whole) - 220, len(whole))]:
        (tmp_path / "p").write_bytes(
            whole[:position] + bytes([whole[position] ^ 0x0C]) + whole[position + 1 :]
        )
        try:
            assert wl.load(tmp_path / "p")._plan == right
        except wl.CompileError as error:
            assert "damaged" in str(error)


def test_workers_compile_refuse_and_fill_the_cache(compilations, monkeypatch):
    monkeypatch.setattr(parallel, "_processors", lambda: 3)
    jobs = [(DATA / "programs.mlir", {"entry": entry}) for entry in ("axpy", "absent", "chain")] + [("{", {})]
    steps = []
    axpy, absent, chain, unparsed = compile_all(jobs, lambda *step: steps.append(step))
    assert "no function named 'absent'" in str(absent) and isinstance(unparsed, wl.CompileError)
    assert chain(X, 0).tolist() == [1, 3, 5, 7] and axpy.ptx == compiled("axpy").ptx
    with pytest.raises(wl.ArgumentError, match=r"programs\.mlir:\d+:3: x and y"):
        axpy(1.0, X, np.ones(5, "f4"))
    assert len(compilations) <= 1 and steps == [(1, 3), (2, 3), (3, 3)]


def test_the_caller_compiles_what_a_dead_worker_did_not(compilations, monkeypatch):
    monkeypatch.setattr(parallel, "_processors", lambda: 2)
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    programs = compile_all([(TEXT, {"entry": entry}) for entry in ("axpy", "copy", "chain")])
    assert programs[2](X, 0).tolist() == [1, 3, 5, 7] and len(compilations) == 3
