"""Compilers behind one interface: a graph and a description of its inputs in, a callable out."""

from magneto._backends.attempt import NeedsConcreteValues
from magneto._backends.backend import Backend, resolve
from magneto._backends.inputs import GraphInput
from magneto._backends.registry import list_backends, lookup_backend, register_backend

__all__ = [
    "Backend",
    "GraphInput",
    "NeedsConcreteValues",
    "list_backends",
    "lookup_backend",
    "register_backend",
    "resolve",
]
