"""Calls cost the same at any depth of the stack."""

import pytest

from warploom.lowering.frames import with_room_for_frames

resource = pytest.importorskip("resource")


def test_no_depth_makes_each_call_map_memory():
    def leaf():
        pass

    def descend(depth):
        for _ in range(1000):
            leaf()
        return depth and descend(depth - 1)

    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    with_room_for_frames(descend)(500)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 500
