"""Keeps the speed of a compilation from depending on how deep its caller's stack is.

CPython keeps its frames in chunks of 16 kB. It maps a new chunk whenever a call does not fit, and unmaps it
when that call returns. So each call that a loop makes across the end of a chunk costs two system calls and a
page fault. Under `torch.compile`, whose stack is deep, that can double the time to compile.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# A chunk's size is a power of two, so a frame of just over this many words leaves as many for its callees.
# The frame's own pages are never touched.
_WORDS = 2**16


def with_room_for_frames(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Run a function at the start of a chunk that has room for thousands of frames."""

    def in_large_frame(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        return function(*arguments, **keywords)

    in_large_frame.__code__ = in_large_frame.__code__.replace(co_stacksize=_WORDS)
    return functools.update_wrapper(in_large_frame, function)
