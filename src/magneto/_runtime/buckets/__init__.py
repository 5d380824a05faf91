"""Graphs under `DistributedDataParallel`, cut so that all-reduce overlaps the backward.

A compiled graph gives all its gradients at once. Each piece fills about one bucket.
"""
