"""Races, edges and waits between blocks, in kernels of the tile language at every level."""

import numpy as np
import pytest

import warploom as wl

LEVELS = ["tile", "async", "ptx"]
at_every_level = pytest.mark.parametrize("level", LEVELS)


def ints(*shape, fill=0):
    return np.full(shape, fill, np.int32)


def run(kernel, level, *arguments, **options):
    kernel.compile(*arguments, arch="sm_90a").interpret(*arguments, level=level, **options)


def line_of(kernel, offset):
    """A pattern for the line that lies `offset` below a kernel's decorator."""
    return rf"test_between_blocks\.py:{kernel.__wrapped__.__code__.co_firstlineno + offset}:"


@wl.kernel
def shifted(x, shift):
    for i in wl.grid(x.shape[0], step=256):
        moved = x.load(i + shift, 256)
        x.store(i, moved + 1)


@at_every_level
@pytest.mark.parametrize("shift", [256, -256, 1])
def test_a_read_races_with_a_write_whichever_comes_first(level, shift):
    run(shifted, level, x := ints(1024), 0)
    assert (x == 1).all()
    lines = {"read": line_of(shifted, 3), "write": line_of(shifted, 4)}
    first, second = ("read", "write") if shift > 0 else ("write", "read")
    pattern = rf"{first}: .*{lines[first]}.*block 0.*\n  {second}, .*{lines[second]}.*block 1.*\n.*signal"
    with pytest.raises(wl.RaceError, match=pattern):
        run(shifted, level, x, shift)


@at_every_level
def test_views_conflict_only_where_they_overlap(level):
    @wl.kernel
    def interleaved(x, shift):
        pairs = x.reshape(-1, 2)
        for i in wl.grid(pairs.shape[0], step=256):
            pairs[:, 1].store(i, x[shift::2].load(i + 256, 256, fill=5) + 1)

    run(interleaved, level, x := ints(1024), 0)
    assert x.tolist() == [0, 1] * 256 + [0, 6] * 256
    with pytest.raises(wl.RaceError, match=r"read: .*block 0.*\n  write, .*block 1"):
        run(interleaved, level, x, 1)


@at_every_level
@pytest.mark.parametrize("plain", ["load", "store"])
@pytest.mark.parametrize("block", [0, 2])
def test_an_atomic_races_with_a_plain_access(level, plain, block):
    @wl.kernel
    def mixed(total, out):
        for g in wl.grid(3):
            total.atomic_add(0, 1)
            if g == block:
                if plain == "load":
                    out[0] = total[0]
                else:
                    total[0] = 0

    with pytest.raises(wl.RaceError, match="atomic"):
        run(mixed, level, ints(1), ints(1))


@wl.kernel
def last_block_adds(x, parts, counter, out, turn):
    for g in wl.grid(parts.shape[0]):
        parts[g].store(0, x[g].load(0, 512))
        if counter.atomic_add(0, 1) == turn:
            out.store(0, parts.load((0, 0), (4, 512)).sum(axis=0))
            if turn == parts.shape[0] - 1:
                counter[0] = 0


@at_every_level
def test_only_the_last_block_may_add_up_the_parts(level):
    arrays = ints(4, 512, fill=1), ints(4, 512), ints(1), ints(512)
    run(last_block_adds, level, *arrays, 3)
    assert (arrays[3] == 4).all()
    with pytest.raises(wl.RaceError, match=r"read: .*block 2.*\n  write, .*block 3"):
        run(last_block_adds, level, *arrays, 2)


@at_every_level
def test_a_lock_orders_its_holders_and_nothing_after_them(level):
    @wl.kernel
    def locked(lock, total, out, reader):
        for g in wl.grid(5):
            while lock.atomic_cas(0, 0, 1) != 0:
                pass
            total.store(0, total.load(0, 512) + g)
            lock.atomic("exchange", 0, 0)
            if g == reader:
                out[0] = total[0]

    run(locked, level, ints(1), total := ints(512), ints(1), -1)
    assert (total == 10).all()
    for reader in (0, 4):
        with pytest.raises(wl.RaceError, match=r"read: .*\n  write, "):
            run(locked, level, ints(1), total, ints(1), reader)


@at_every_level
def test_a_scan_that_looks_back_is_clean(level):
    @wl.kernel
    def scan(x, sums, states, ticket):
        for _ in wl.grid(x.shape[0], step=128):
            g = ticket.atomic_add(0, 1)
            own = x.load(g * 128, 128)
            sums[g, 0] = own.sum()
            states.atomic("exchange", g, 1)
            total, back = 0, g - 1
            while back >= 0:
                state = states.atomic_add(back, 0)
                if state > 0:
                    total += sums[back, state - 1]
                    back = -1 if state == 2 else back - 1
            sums[g, 1] = total + own.sum()
            states.atomic("exchange", g, 2)
            x.store(g * 128, own.cumsum(0) + total)

    run(scan, level, x := ints(600, fill=1), ints(5, 2), ints(5), ints(1))
    assert np.array_equal(x, np.arange(1, 601))


@at_every_level
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("how", ["wait", "atomic", "load"])
def test_a_block_may_wait_for_an_earlier_or_a_later_one(level, step, how):
    @wl.kernel
    def chain(rows, ready, trips):
        for g in wl.grid(4):
            before, count = g - step, 0
            if before >= 0 and before < 4:
                if how == "wait":
                    ready.wait(before, 1)
                elif how == "atomic":
                    while ready.atomic_add(before, 0) == 0:
                        count += 1
                else:
                    while ready[before] == 0:
                        count += 1
            earlier = (
                rows.load((0, 0), (4, 256)) if g == (3 if step > 0 else 0) else wl.zeros((4, 256), wl.i32)
            )
            rows[g].store(0, earlier.sum(axis=0) + 1)
            trips[g] = count
            ready.signal(g)

    run(chain, level, rows := ints(4, 256), ints(4), ints(4))
    assert rows[::step, 0].tolist() == [1, 1, 1, 4]


@pytest.mark.parametrize("level", ["tile", "async"])
@pytest.mark.parametrize("waiter", [0, 3])
@pytest.mark.parametrize(("count", "part"), [(1, 0), (2, 0), (2, 2)])
def test_a_wait_for_too_few_signals_orders_too_little(level, waiter, count, part):
    @wl.kernel
    def gather(parts, counter, out, count):
        for g in wl.grid(4):
            if g == waiter:
                counter.wait(0, count)
                out[0] = parts[part]
            else:
                parts[g - (g > waiter)] = 7
                counter.signal(0)

    run(gather, level, ints(3), ints(1), out := ints(1), 3)
    assert out[0] == 7
    with pytest.raises(wl.RaceError):
        run(gather, level, ints(3), ints(1), out, count)


@wl.kernel
def waits(flag, out):
    for g in wl.grid(2):
        flag.wait(0, 1)
        out[g] = 1


@wl.kernel
def counts_its_trips(flag, out):
    for g in wl.grid(2):
        while flag.atomic_add(0, 0) == 0:
            out[g] += 1
            flag.atomic_add(1, 1)


@wl.kernel
def carries_state(flag, out):
    for g in wl.grid(2):
        at, trips, tile = 0, 0, wl.zeros(256)
        while flag[at] == 0:
            at, trips, tile = (at + 1) % 3, trips + 1, tile + 1
            if trips % 5 == 0:
                out[g] = tile.max().to(wl.i32)
        out[g] = tile.sum().to(wl.i32)


@at_every_level
@pytest.mark.parametrize(("kernel", "line"), [(waits, 3), (counts_its_trips, 3), (carries_state, 4)])
def test_a_wait_that_nothing_ends_is_a_deadlock(level, kernel, line):
    with pytest.raises(wl.DeadlockError, match=rf"{line_of(kernel, line)}.*block 0(.|\n)*block 1"):
        run(kernel, level, ints(3), ints(2))


@at_every_level
def test_a_plain_store_is_no_signal(level):
    @wl.kernel
    def flagged(flag):
        for g in wl.grid(2):
            if g == 1:
                flag[0] = 1
            while flag[0] == 0:
                pass

    with pytest.raises(wl.RaceError, match="with `signal` or an atomic"):
        run(flagged, level, ints(1))


@at_every_level
def test_a_long_loop_that_ends_is_no_deadlock(level):
    @wl.kernel
    def patient(flags, out):
        for g in wl.grid(4):
            trips = 0
            if g == 0:
                while flags.atomic_add(0, 0) == 0 and trips < 100:
                    trips += 1
            elif g == 1:
                while flags.atomic_add(1, 0) == 0:
                    trips += 1
                    if trips == 100:
                        flags.signal(2)
            elif g == 2:
                flags.wait(2, 1)
                flags.signal(1)
            else:
                hidden = wl.arange(256)
                while (hidden < 100).any():
                    hidden, trips = hidden + 1, trips + 1
            out[g] = trips

    run(patient, level, ints(3), out := ints(4))
    assert (out[0], out[1] >= 100, out[3]) == (100, True, 100)


@at_every_level
def test_a_wait_for_a_block_that_is_left_out_says_so(level):
    @wl.kernel
    def pairs(ready, out):
        for g in wl.grid(4):
            ready.signal(g)
            ready.wait(g ^ 1, 1)
            out[g] = 1

    run(pairs, level, ints(4), out := ints(4), only_blocks=[2, 3])
    assert out.tolist() == [0, 0, 1, 1]
    with pytest.raises(wl.DeadlockError, match="`only_blocks` leaves out"):
        run(pairs, level, ints(4), out, only_blocks=[0])


@at_every_level
def test_stores_that_combine_do_not_race(level):
    @wl.kernel
    def spread(sums, greatest):
        for g in wl.grid(3):
            sums.store((0, 0), wl.zeros((16, 64)) + g, combine="add")
            greatest.store(g, wl.arange(64) - g, combine="max")

    run(spread, level, sums := np.zeros((16, 64), np.float32), greatest := ints(64, fill=5))
    assert (sums == 3).all()
    assert np.array_equal(greatest, np.maximum(np.arange(64), 5))
