"""Tensors as formulas: what one element is, in terms of its indices.

    C[p0, p1] = convert(sum over r0 of convert(A[p0, r0]) * convert(B[r0, p1]))

In this form a reshape is index arithmetic, fusion is substitution, and a matmul is a kind of sum.

| Module | Holds |
| --- | --- |
| `nodes` | the nodes of a formula, and tensors |
| `memo` | the cache of pure functions of those |
| `integers`, `coordinates` | ranges, proofs and division for indices; indices that are computed in floats |
| `ranges` | bounds on the magnitude of a float |
| `build` | constructors that simplify |
| `rewrite` | walks, substitution and reductions |
| `windows`, `boxes` | which accesses are windows of a strided view; the same with zero padding |
| `matmuls`, `convolutions` | which sums are matmuls, and which of those are convolutions |
"""
