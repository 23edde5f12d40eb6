"""Everything that xDSL lacks, or gets wrong, in reading upstream MLIR.

| Module | Holds |
| --- | --- |
| `linalg`, `tm_tensor` | whole dialects |
| `extras` | single ops added to xDSL's other dialects |
| `parser`, `spellings`, `constants` | syntax: locations, resources, optional parts, dense constants |
| `sugar`, `normalise` | forms that are rewritten into others as soon as they are read |
| `checks` | rules that xDSL's verifiers leave out |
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


def completed(name: str) -> Dialect:
    """One of xDSL's dialects, with our ops added to it or in place of its own."""
    from . import extras, sugar

    stock: Dialect = getattr(import_module(f"xdsl.dialects.{name}"), STOCK_DIALECTS[name])
    ours = {op.name: op for op in (*extras.OPS, *sugar.OPS) if op.dialect_name() == name}
    if not ours:
        return stock
    return Dialect(
        name, list(({op.name: op for op in stock.operations} | ours).values()), list(stock.attributes)
    )
