"""Everything that xDSL lacks, or gets wrong, in reading upstream MLIR.

| Module | Holds |
| --- | --- |
| `linalg`, `tm_tensor` | whole dialects |
| `extras` | single ops added to xDSL's other dialects |
| `parser`, `spellings`, `constants` | syntax: locations, resources, optional parts, dense constants |
| `normalise` | rewrites many forms into fewer, as soon as they are read |
| `sugar`, `packing`, `loop_forms`, `buffers`, `iree_linalg_ext`, `hlo` | the ops that it rewrites |
| `expansion`, `sorting` | the builder that they are rewritten with, and a sort |
| `foreign` | finding StableHLO, TOSA and what is never supported |
| `through_iree`, `iree_process` | lowering StableHLO and TOSA |
| `checks` | rules that xDSL's verifiers leave out |
| `shapes`, `syntax` | questions about types, and pieces of syntax, that many ops share |
"""

from importlib import import_module

from xdsl.ir import Dialect

# xDSL's dialects that a program may use, and what each module calls its dialect.
STOCK_DIALECTS = {
    "affine": "Affine",
    "arith": "Arith",
    "bufferization": "Bufferization",
    "builtin": "Builtin",
    "cf": "Cf",
    "func": "Func",
    "math": "Math",
    "memref": "MemRef",
    "ml_program": "MLProgram",
    "scf": "Scf",
    "tensor": "Tensor",
}
# The dialects that are written here, each in the module of its name.
WHOLE_DIALECTS = {"hlo": "Hlo", "iree_linalg_ext": "LinalgExt", "linalg": "Linalg", "tm_tensor": "TMTensor"}


def completed(name: str) -> Dialect:
    """One of those dialects, with the ops of other modules here added to it or in place of its own."""
    from . import buffers, extras, loop_forms, packing, sugar

    package = "xdsl.dialects" if name in STOCK_DIALECTS else __name__
    base: Dialect = getattr(import_module(f"{package}.{name}"), (STOCK_DIALECTS | WHOLE_DIALECTS)[name])
    added = (op for module in (buffers, extras, loop_forms, packing, sugar) for op in module.OPS)
    ours = {op.name: op for op in added if op.dialect_name() == name}
    if not ours:
        return base
    return Dialect(
        name, list(({op.name: op for op in base.operations} | ours).values()), list(base.attributes)
    )
