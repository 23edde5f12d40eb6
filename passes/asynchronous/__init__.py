"""The passes that make a kernel asynchronous, by adding its roles, channels, barriers and shared memory."""
