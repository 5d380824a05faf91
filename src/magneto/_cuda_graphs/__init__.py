"""Replays a graph's kernels as one CUDA graph, wherever that is safe and pays."""

from magneto._cuda_graphs.runner import Run, replaying

__all__ = ["Run", "replaying"]
