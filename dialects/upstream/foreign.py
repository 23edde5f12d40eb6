"""Finds what a text holds that the parser does not know: dialects that IREE lowers, and what stays out."""

import re

THROUGH_IREE = ("stablehlo", "chlo", "sdy", "tosa")

# A pattern for each thing that is refused wherever it occurs, and the message, with the way round it.
REFUSED = {
    r"\b(?:stablehlo|tosa|iree_linalg_ext)\.r?fft(?:2d)?\b": (
        "FFTs are not supported; compute this one outside the program, or multiply by a real DFT matrix"
    ),
    r"complex<": "complex numbers are not supported; keep the real and imaginary parts in two real tensors",
    r"f8E\dM\d(?:B11)?FNUZ": (
        "the FNUZ floats are not supported, since NVIDIA's GPUs lack them; convert to f8E4M3FN or f8E5M2"
    ),
    r"!vhlo\.": (
        "StableHLO's portable artifacts (VHLO) are not read; convert this one to StableHLO's text, "
        "as `jax.export.deserialize(data).mlir_module()` or `stablehlo-translate --deserialize` does"
    ),
    r"!torch\.": (
        'the torch dialect is not supported; export with torch-mlir\'s output_type="linalg-on-tensors", '
        "or give the result of torch.export.export to wl.compile"
    ),
}
_RESULT = r'%[\w$.:-]++\s*+=\s*+"?'
_SKIPPED = r'//[^\n]*+|"(?:[^"\\\n]++|\\.)*+"'
_DIALECT = re.compile(
    rf"{_SKIPPED}|(?:{_RESULT}|^[ \t]*+(?=sdy))(?P<name>{'|'.join(THROUGH_IREE)})\.", re.MULTILINE
)
_REFUSAL = re.compile("|".join([_SKIPPED, *(f"({pattern})" for pattern in REFUSED)]))


def dialect_for_iree(text: str) -> str | None:
    """The first dialect among a program's ops that only IREE can lower."""
    if not any(f"{name}." in text for name in THROUGH_IREE):
        return None
    return next((match["name"] for match in _DIALECT.finditer(text) if match["name"]), None)


def first_refusal(text: str) -> tuple[int, str] | None:
    """The position of the first thing that is never supported, and what to say about it."""
    if not any(word in text for word in ("fft", "complex<", "FNUZ", "!torch.", "!vhlo.")):
        return None
    for match in _REFUSAL.finditer(text):
        if match.lastindex:
            return match.start(), list(REFUSED.values())[match.lastindex - 1]
    return None
