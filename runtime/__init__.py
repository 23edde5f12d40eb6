"""Arrays in and out, loading and launching on a GPU, the cache and the autotuner."""
