"""The adapter for the private names of torch, and for the faults of its compilers."""
