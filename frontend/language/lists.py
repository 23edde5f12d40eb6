"""A kernel's argument that is a list of arrays or numbers. Its length is constant, but not its indices."""

from typing import Any, NoReturn

from ...dialects import tile
from .checks import require
from .functions import clip, where
from .strides import index
from .tiles import Tile, as_index
from .trace import UnlocatedError, builder, current
from .views import View


class ListArgument(tuple[Any, ...]):
    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, Tile):
            return (
                ListArgument(super().__getitem__(key)) if isinstance(key, slice) else super().__getitem__(key)
            )
        given, count = index(key, "an index into a list"), len(self)
        if len({x.base.type if isinstance(x, View) else None for x in self}) != 1:
            raise UnlocatedError(
                "a list that is indexed at run time must hold only numbers, or only arrays of one dtype and "
                "rank, and at least one; pass the others as another argument"
            )
        require((given >= -count) & (given < count), f"this index is outside a list of {count} items")
        position = clip(where(given < 0, given + count, given), 0, count - 1)
        if not isinstance(chosen := self[0], View):
            for number, item in enumerate(self[1:], 1):
                chosen = where(position == number, item, chosen)
            return chosen
        if current().axes is None:
            raise UnlocatedError(
                "only a block can choose from a list of arrays at run time; move this into the grid"
            )
        return View.of(builder().value(tile.PickOp(as_index(position, "an index"), [x.base for x in self])))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise UnlocatedError("a kernel cannot change a list that is passed to it; store to an array instead")
