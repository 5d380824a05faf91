"""A worker: `python -m magneto._workers DESCRIPTOR PARENT MODULE`.

The module has `prepare()`, `identity()` and `work(request) -> (reply, fit_for_more)`.
"""

from __future__ import annotations

import gc
import importlib
import os
import queue
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import NoReturn

_PARENT_CHECK_SECONDS = 0.5


def _end() -> NoReturn:
    """The compilers that this process has started are in its group, and end with it."""
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGTERM)
    os._exit(0)


def _listen(connection: Connection, parent: int, requests: queue.SimpleQueue[bytes]) -> None:
    try:
        # A fork of the parent can keep the connection open after the parent has died.
        while os.getppid() == parent:
            if connection.poll(_PARENT_CHECK_SECONDS):
                requests.put(connection.recv_bytes())
    finally:
        _end()


def main(descriptor: int, parent: int, module: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    os.register_at_fork(after_in_child=connection.close)  # or the parent could miss our death
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, parent, requests), daemon=True).start()

    # Imports and compiles make millions of objects that live on, which the collector would rescan.
    gc.disable()
    service = importlib.import_module(module)
    service.prepare()
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)
    gc.enable()

    connection.send_bytes(service.identity())
    while True:
        reply, fit_for_more = service.work(requests.get())
        connection.send_bytes(bytes([fit_for_more]) + reply)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
