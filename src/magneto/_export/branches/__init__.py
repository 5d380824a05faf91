"""Turns a Python branch on tensor values into a `cond`."""
