"""Which nodes become one kernel: one partitioner, and a policy for each device."""
