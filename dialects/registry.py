"""Every dialect that warploom reads. Each is imported when a program first uses it."""

from collections.abc import Callable
from functools import partial
from importlib import import_module

from xdsl.context import Context
from xdsl.ir import Dialect

from .upstream import STOCK_DIALECTS, WHOLE_DIALECTS, completed

# Our own dialects. Each lives in the module of the same name.
OWN_DIALECTS = (
    "loops",
    "tile",
    "host",
    "schedule",
    "warp",
    "channel",
    "async_copy",
    "mbarrier",
    "mma",
    "ptx",
)


def _dialect_in(module: str) -> Dialect:
    name = module.rpartition(".")[2]
    members = vars(import_module(f".{module}", __package__)).values()
    return next(member for member in members if isinstance(member, Dialect) and member.name == name)


DIALECTS: dict[str, Callable[[], Dialect]] = {
    **{name: partial(completed, name) for name in (*STOCK_DIALECTS, *WHOLE_DIALECTS)},
    **{name: partial(_dialect_in, name) for name in OWN_DIALECTS},
}


def context() -> Context:
    """A new context in which all these dialects are registered."""
    result = Context()
    for name, factory in DIALECTS.items():
        result.register_dialect(name, factory)
    result.load_registered_dialect("builtin")
    return result
