"""The simulated Ascend: pipes, shared memory, the event engine and the task scheduler."""
