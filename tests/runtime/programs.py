"""The programs of tests/data/runtime/programs.mlir."""

from pathlib import Path

import warploom as wl

DATA = Path(__file__).parents[1] / "data" / "runtime"


def compiled(entry):
    return wl.compile(DATA / "programs.mlir", entry=entry)


class Foreign:
    """An array of some other library, which speaks only DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()
