"""Running compiled programs: arrays in and out, launches, and what is kept on disk.

A call passes through four forms, each remembered for as long as it stays true:

    plan.Plan            the host plan and its kernels, as plain data         one for each program
    schedule.Schedule    the plan worked out: buffers and launches, in order  for each shape and stride
    launcher.GpuCall     a schedule with checked arguments                    for each set of addresses
    packing.Request      the very bytes that the driver takes                 for each stream and allocation
"""
