"""The runtime: it checks arguments, launches compiled programs, and stores them on disk.

A call passes through four forms. All but the last are cached:

- `plan.CompiledPlan` is the host plan and its kernels, as plain data. There is one for each program.
- `schedule.LaunchSequence` lists the buffers and launches in order, for one set of shapes and strides.
- `packing.Packer` holds the bytes that the driver takes for a schedule, and patches the addresses in them.
- `launcher.GpuCall` is a schedule with checked arguments, for one set of addresses and scalars.

Calls on torch tensors soon bypass those forms, through the generated functions of `shortcuts`.
"""
