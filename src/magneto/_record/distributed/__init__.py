"""The entries of the registry for `torch.distributed`. They load once there is a process group."""
