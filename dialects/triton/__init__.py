"""Triton IR, as Triton prints it in a `.ttir` file.

| Module | Holds |
| --- | --- |
| `types`, `ops`, `memory`, `definition` | the `tt` dialect, and helpers for defining its ops |
| `borrowed` | the ops that Triton takes from other dialects, such as `arith` on whole tensors |
| `parser` | the dialects that such a file may use, and its locations |
| `branches` | the rewrite of `cf` branches into `scf.if`, which is done as soon as a file is read |

`passes/triton/` lowers it to the `tile` level.
"""
