"""Replays a graph's kernels as one CUDA graph, wherever that is safe and pays."""

from magneto._cuda_graphs.runner import Run, preparations, replaying

__all__ = ["Run", "preparations", "replaying"]
