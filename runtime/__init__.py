"""The runtime: it checks arguments, launches compiled programs, and stores them on disk.

A call passes through four forms. Each is cached for as long as it stays valid:

- `plan.CompiledPlan` is the host plan and its kernels, as plain data. There is one for each program.
- `schedule.LaunchSequence` lists the buffers and launches in order, for one set of shapes and strides.
- `launcher.GpuCall` is a schedule with checked arguments, for one set of addresses.
- `packing.DriverCall` holds the exact bytes that the driver takes, for one stream and allocation.
"""
