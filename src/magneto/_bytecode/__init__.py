"""Decodes each CPython version into one instruction set: the only home of version differences."""
