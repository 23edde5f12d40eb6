"""Where temporaries are placed."""

from itertools import combinations, pairwise
from random import Random

import pytest

from warploom.runtime.schedule import Copy, DeviceBuffer
from warploom.runtime.workspace import place

UNIT = 256


def buffer(units):
    return DeviceBuffer("ui8", (units * UNIT,), (1,))


def chain(*units):
    """Each buffer is made from the one before. The first is an argument, and the last a result."""
    buffers = list(map(buffer, units))
    return [Copy(*pair) for pair in pairwise(buffers)], buffers[1:-1], buffers[-1:]


def test_a_small_buffer_leaves_no_hole_under_the_large_ones():
    assert place(*chain(1, 2, 3, 4, 1))[1] == 7 * UNIT


def test_a_result_holds_temporaries_until_it_is_written():
    actions, (early, late), results = chain(1, 4, 4, 4)
    assert place(actions, [early, late], results) == ({early: (0, 0), late: (1, 0)}, 4 * UNIT)


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_are_live_together_never_overlap(seed):
    random = Random(seed)
    buffers = [buffer(random.randint(1, 9)) for _ in range(16)]
    actions = [Copy(random.choice(buffers[max(k - 4, 0) : k]), buffers[k]) for k in range(1, len(buffers))]
    results = random.sample(buffers, 3)
    places, size = place(actions, set(buffers) - set(results), results)
    limits = [*(x.bytes for x in results), size]
    assert all(offset + x.bytes <= limits[number] for x, (number, offset) in places.items())
    places |= {x: (number, 0) for number, x in enumerate(results)}
    uses = {x: [k for k, action in enumerate(actions) if x in action] for x in buffers}
    lives = {x: set(range(at[0], len(actions) if x in results else at[-1] + 1)) for x, at in uses.items()}
    for a, b in combinations(buffers, 2):
        if lives[a] & lives[b] and places[a][0] == places[b][0]:
            assert places[a][1] + a.bytes <= places[b][1] or places[b][1] + b.bytes <= places[a][1]
