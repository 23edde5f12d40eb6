"""IR-to-IR rewrites and their analyses, grouped by the level that they work on.

| Module | Holds |
| --- | --- |
| `graph` | from whole tensors to kernels at the `tile` level |
| `triton` | from Triton IR to the `tile` level |
| `windows`, `tile`, `asynchronous` | from the `tile` level to a finished `async` launch |
| `registry`, `options` | the order of those passes, and what a caller may choose |
| `analysis`, `rewriting`, `cse`, `stacked` | what many passes share |
"""
