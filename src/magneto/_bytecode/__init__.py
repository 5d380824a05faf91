"""Decodes the bytecode of each CPython version into one instruction set."""
