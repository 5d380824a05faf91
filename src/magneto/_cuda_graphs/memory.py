"""The memory that captures hold, and the budget for it."""

from __future__ import annotations

import threading
import weakref

from magneto._config import config
from magneto._torch import cuda, cuda_capture

_DEFAULT_SHARE = 0.05  # of the device's memory
_DRIVER_BYTES_PER_LAUNCH = 8192  # on the device and the host, which no allocator of torch's sees
_WORTH_RETURNING = 16 << 20


def chosen_budget() -> int | None:
    """In bytes for each device; None if the user has set none."""
    megabytes = config.cuda_graph_mb
    return None if megabytes is None else int(megabytes * (1 << 20))


def driver_bytes(launches: int) -> int:
    return launches * _DRIVER_BYTES_PER_LAUNCH


class Pool:
    """Scratch memory that captures share. It is freed with the last of them."""

    freed_bytes = 0  # of all pools, since memory was last returned to the devices

    def __init__(self, device: int, capturer: cuda_capture.Capturer) -> None:
        self._device = device
        self._capturer = capturer
        self._memory = cuda_capture.MemoryPool(device)
        self.nbytes = 0
        self.largest_demand = 0  # the most that a graph in it allocates, all told

    def capture(self, work: cuda_capture.Work, is_random: bool) -> cuda_capture.DeviceGraph:
        def measured() -> None:
            before = cuda.allocated(self._device).reserved
            try:
                work()
            finally:
                self.nbytes += cuda.allocated(self._device).reserved - before

        return self._capturer.capture(measured, self._memory, is_random)

    def __del__(self) -> None:
        Pool.freed_bytes += self.nbytes


def return_freed_pools() -> None:
    """Until torch's cache is emptied, the memory of a pool that has gone serves nobody."""
    if Pool.freed_bytes >= _WORTH_RETURNING:
        Pool.freed_bytes = 0
        cuda.empty_cache()


class Charge:
    """Counts against the budget for as long as it lives."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class Gpu:
    """A device's captures. One runs at a time on each stream, so they can share its pool."""

    def __init__(self, index: int) -> None:
        self.index = index
        # Held from copying a call's inputs in until its results are on their way out.
        self.lock = threading.RLock()
        self.in_use = False  # a signal handler or a finaliser gets past a re-entrant lock
        self._capturers: dict[int, cuda_capture.Capturer] = {}
        self._pools: weakref.WeakValueDictionary[int, Pool] = weakref.WeakValueDictionary()
        self._holders: weakref.WeakSet[Pool | Charge] = weakref.WeakSet()

    def held(self) -> int:
        return sum(holder.nbytes for holder in list(self._holders))

    def room(self) -> int:
        """How much more captures may take. It can be negative."""
        free, total = cuda.free_and_total_memory(self.index)
        budget = chosen_budget()
        limit = int(total * _DEFAULT_SHARE) if budget is None else budget
        return min(limit - self.held(), free // 2)

    def pool(self, stream: int, demand: int, room: int) -> Pool:
        """A pool cannot shrink, so a graph that might outgrow the budget gets a new one."""
        pool = self._pools.get(stream)
        if pool is None or demand > 2 * pool.largest_demand + room:
            if stream not in self._capturers:
                self._capturers[stream] = cuda_capture.Capturer(self.index)
            pool = Pool(self.index, self._capturers[stream])
            self._holders.add(pool)
        return pool

    def admit(self, stream: int, pool: Pool, demand: int, launches: int) -> Charge:
        """Notes a capture that is kept."""
        self._pools[stream] = pool
        pool.largest_demand = max(pool.largest_demand, demand)
        self._holders.add(charge := Charge(driver_bytes(launches)))
        return charge


_gpus: dict[int, Gpu] = {}


def gpu(index: int) -> Gpu:
    return _gpus.setdefault(index, Gpu(index))
