"""Serialises a plan, for saved programs and for the cache. `docs/runtime.md` specifies the format.

It is a ZIP archive of JSON, PTX text and raw constants, so reading one runs no code, and its checksums find
damage. Files outlive releases: a change to `plan.py` or to what an op means needs a new FORMAT, and a
step in `unpack` that upgrades the old one.
"""

import io
import json
import struct
import zipfile
import zlib
from typing import Any

from ..hardware.dtypes import DTYPES
from .plan import CompiledPlan, KernelCode, Parameter, PlanRegion, PlanStep, steps_in
from .schedule import OPS
from .version import __version__

# Each format only adds ops, and format 3 also a model's bound weights. So none needs an upgrade.
FORMAT = 3
MODEL = "model"
"""The key of the note that only format 3 has.

A file without it and without any of `_NEWER_OPS` is written as format 2, for older releases.
"""
_NEWER_OPS = ("tf32_map", "im2col_map", "read", "reinterpret")
INDEX = "program.json"

# The errors that zipfile, json and the constructors below raise on malformed bytes.
_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, RuntimeError)
_MISMATCH = (LookupError, TypeError, ValueError, AttributeError)


class UnreadableError(Exception):
    """The bytes hold no plan that this release can run. The text says why, and what to do."""


def pack(plan: CompiledPlan, notes: dict[str, Any]) -> bytes:
    """Serialise a plan. `notes` is any other JSON data that `unpack` should return with it."""
    index = {
        "format": FORMAT if MODEL in notes or any(x.op in _NEWER_OPS for x in steps_in(plan.body)) else 2,
        "writer": f"warploom {__version__}",
        "name": plan.name,
        "arch": plan.arch,
        "parameters": [parameter._asdict() for parameter in plan.parameters],
        "kernels": [{**kernel._asdict(), "ptx": f"kernels/{i}.ptx"} for i, kernel in enumerate(plan.kernels)],
        "constants": [f"constants/{i}.bin" for i in range(len(plan.constants))],
        "body": plan.body,
        "notes": notes,
    }
    texts = {INDEX: json.dumps(index), "module.ptx": plan.ptx}
    texts |= {row["ptx"]: kernel.ptx for row, kernel in zip(index["kernels"], plan.kernels)}
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        # A ZipInfo carries a fixed date, so that one program always gives the same bytes.
        for name, text in texts.items():
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED, compresslevel=1)
        for name, constant in zip(index["constants"], plan.constants):
            archive.writestr(zipfile.ZipInfo(name), constant)
    return data.getvalue()


def unpack(data: bytes) -> tuple[CompiledPlan, dict[str, Any]]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            index = json.loads(archive.read(INDEX))
            if index["format"] > FORMAT:
                raise UnreadableError(
                    f"it was saved by {index['writer']} in format {index['format']}, and this release reads "
                    f"formats up to {FORMAT}; upgrade warploom, or compile the program again"
                )
            return _plan(archive, index), dict(index["notes"])
    except (*_DAMAGE, *_MISMATCH):
        raise UnreadableError("it is damaged, or is not a saved program; compile and save it again") from None


def _plan(archive: zipfile.ZipFile, index: dict[str, Any]) -> CompiledPlan:
    return CompiledPlan(
        index["name"],
        index["arch"],
        [_parameter(**row) for row in index["parameters"]],
        _region(*index["body"]),
        [KernelCode(**{**row, "ptx": archive.read(row["ptx"]).decode()}) for row in index["kernels"]],
        [archive.read(name) for name in index["constants"]],
        archive.read("module.ptx").decode(),
    )


def _parameter(name: str, format: str, shape: list[int | None] | None, written: bool) -> Parameter:
    return Parameter(name, DTYPES[format].name, None if shape is None else tuple(shape), written)


def _region(arguments: list[int], steps: list[Any], results: list[int]) -> PlanRegion:
    return PlanRegion(arguments, [_step(*step) for step in steps], results)


def _step(op: str, results: list[int], operands: list[int], details: Any, regions: list[Any]) -> PlanStep:
    if op not in OPS:
        raise ValueError(op)
    return PlanStep(op, results, operands, details, [_region(*region) for region in regions])
