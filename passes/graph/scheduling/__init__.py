"""From kernels to launches: each kernel gets the candidate schedule that the cost model finds quickest.

| Module | Holds |
| --- | --- |
| `workload` | a kernel's arithmetic and memory accesses, as numbers |
| `plain`, `plain_cost`, `plain_bound` | the tilings without tensor cores, and the time that each takes |
| `matmul`, `matmul_tiles` | the same with tensor cores |
| `convolution`, `repacking` | a convolution as an implicit GEMM, and the copies that it may need first |
| `gathering` | a convolution that gathers its image in place instead |
| `groups`, `repairs` | narrow groups joined into wide ones, and the NaNs that filler weights can spread |
| `patches` | the schedule for sliding windows, in which each thread computes a patch of the result |
| `flat` | the schedule for elementwise work on short or odd rows, which walks the results as one axis |
| `staging`, `splitting`, `parts`, `vectors` | rewrites of a kernel into others that may be quicker |
| `emulation`, `padding` | f32 matmuls from bf16 parts; rows that are padded for TMA as they are written |
| `search`, `steps`, `duplicates` | the choice among all of those, which equal kernels share |
| `floor` | the least time that a kernel or a whole graph could take |
| `decisions` | what was chosen, and the runners-up |
| `variants` | the same for `?` extents, where the host plan makes the last choice |
| `joining`, `siblings`, `columns` | kernels that become one, to share their loads or to save a store |
| `grouping` | independent kernels that share only a launch |
| `chains`, `stages` | whether to merge all the kernels into one, and what suits them there |
| `peaks` | changes that lower the peak memory |
| `schedule` | all of these in order |
"""

from .schedule import schedule

__all__ = ["schedule"]
