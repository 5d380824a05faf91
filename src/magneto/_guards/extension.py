"""Loads the C extension, if it was built and works with this Python and this torch."""

from __future__ import annotations

import functools

from magneto._config import config
from magneto._torch import memory_layout

try:
    from magneto._guards import _native as native
except ImportError:
    native = None  # type: ignore[assignment]


def is_usable() -> bool:
    return config.extension and _works()


@functools.cache
def _works() -> bool:
    if native is None or not _notices_attribute_stores():
        return False
    if layout := memory_layout.find_layout():
        native.set_tensor_layout(*layout)
        if not memory_layout.tells_tensors_apart(lambda ask: native.TensorCheck(ask, 0).matches):
            native.set_tensor_layout(*layout._replace(requires_grad=0))  # Python checks them
    return True


def _notices_attribute_stores() -> bool:
    """CPython 3.13.0 does not tell a dict's watchers of them."""

    class Probe:
        value = 0

    probe = Probe()
    for value in range(1, 20):  # often enough for the store to be specialised
        snapshot = native.Snapshot(None, [])
        snapshot.watch_dict(vars(probe))
        probe.value = value
        if snapshot.holds(None):
            return False
    return True
