"""A queue of requests, and the workers that serve it. A thread here attends to each worker."""

from __future__ import annotations

import atexit
import enum
import os
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable

from magneto._workers.process import CannotStart, Died, Launch, Worker

IDLE_SECONDS = 60.0
_TRIES = 2
_MOST_WORKERS = 4
_CORES_FOR_A_WORKER = 4


class Outcome(enum.Enum):
    REPLIED = enum.auto()
    DIED = enum.auto()  # each worker that took the request
    NO_WORKER = enum.auto()  # none can be started
    DROPPED = enum.auto()  # it was cancelled, or belongs to the process that this is a fork of


class Ticket:
    """A request. `keep` is given the reply, on the pool's thread, before `outcome` is set."""

    def __init__(self, launch: Launch, request: bytes, keep: Callable[[bytes], None]) -> None:
        self.launch = launch
        self.request = request
        self.keep = keep
        self.reply = b""
        self.outcome: Outcome | None = None
        self.answered_at: float | None = None  # as `time.time()` has it


class Pool:
    def __init__(self) -> None:
        self._begin()
        atexit.register(self._close)
        if hasattr(os, "register_at_fork"):
            # A fork in the middle of a worker's start would hold pipes whose closing we wait for.
            os.register_at_fork(
                before=lambda: self._changed.acquire(),
                after_in_parent=lambda: self._changed.release(),
                after_in_child=self._leave_to_parent,
            )

    def _begin(self) -> None:
        self._changed = threading.Condition()
        self._pending: dict[Hashable, Ticket] = {}
        self._queue: deque[Hashable] = deque()
        self.workers: set[Worker] = set()
        self._threads = 0
        self._is_closed = False

    @property
    def pending(self) -> int:
        return len(self._pending)

    @property
    def is_staffed(self) -> bool:
        return self._threads > 0

    def start_early(self, launch: Launch) -> None:
        with self._changed:
            if not self._threads:
                self._add_thread(launch)

    def find(self, name: Hashable) -> Ticket | None:
        return self._pending.get(name)

    def submit(self, name: Hashable, ticket: Ticket) -> Ticket:
        """Gives the ticket that is already pending under this name, if there is one."""
        with self._changed:
            if name in self._pending:
                return self._pending[name]
            if self._threads < min(len(self._pending) + 1, _most_workers()):
                self._add_thread(ticket.launch)
            if not self._threads:
                ticket.outcome = Outcome.NO_WORKER
                return ticket
            self._pending[name] = ticket
            self._queue.append(name)
            self._changed.notify_all()
        return ticket

    def wait_for(self, ticket: Ticket) -> None:
        with self._changed:
            self._changed.wait_for(lambda: ticket.outcome)

    def wait_for_change(self, pending: int, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not pending or self.pending != pending, seconds)

    def drop_queued(self) -> None:
        with self._changed:
            while self._queue:
                self._pending.pop(self._queue.pop()).outcome = Outcome.DROPPED
            self._changed.notify_all()

    def _add_thread(self, launch: Launch) -> None:
        thread = threading.Thread(target=self._attend, args=(launch,), name="magneto", daemon=True)
        self._threads += 1  # first, as `start` waits for the thread and can be interrupted
        try:
            thread.start()
        except RuntimeError:  # the interpreter is shutting down, or has too many threads
            self._threads -= 1

    def _attend(self, launch: Launch) -> None:
        if hasattr(signal, "pthread_sigmask"):  # the user may have made a broken pipe fatal
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        worker = None
        try:
            worker = self._start(launch)
            worker.await_greeting()  # until then, requests are left to workers that are ready
        except Exception:  # a request will try again, and have an outcome
            self._retire(worker)
            worker = None
        while (name := self._take()) is not None:
            ticket, outcome = self._pending[name], Outcome.NO_WORKER
            try:
                worker, outcome = self._serve(worker, ticket)
                if outcome is Outcome.REPLIED:
                    ticket.keep(ticket.reply)
            except Exception:  # whoever waits for the ticket must still be woken
                traceback.print_exc()
            with self._changed:
                ticket.answered_at = time.time()
                ticket.request, ticket.outcome = b"", outcome
                del self._pending[name]
                self._changed.notify_all()
        self._retire(worker)

    def _take(self) -> Hashable | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._queue, IDLE_SECONDS):
                self._threads -= 1
                return None
            return self._queue.popleft()

    def _serve(self, worker: Worker | None, ticket: Ticket) -> tuple[Worker | None, Outcome]:
        if worker is not None and (worker.has_ended or not worker.launch.suits(ticket.launch)):
            self._retire(worker)
            worker = None
        for _ in range(_TRIES):
            try:
                worker = worker or self._start(ticket.launch)
                ticket.reply, fit_for_more = worker.ask(ticket.request)
            except (CannotStart, Died) as failure:
                self._retire(worker)
                worker = None
                if isinstance(failure, CannotStart):
                    return None, Outcome.NO_WORKER
            else:
                if not fit_for_more:
                    self._retire(worker)
                return (worker if fit_for_more else None), Outcome.REPLIED
        return None, Outcome.DIED

    def _start(self, launch: Launch) -> Worker:
        with self._changed:
            if self._is_closed:
                raise CannotStart
            self.workers.add(worker := Worker(launch))
        return worker

    def _retire(self, worker: Worker | None) -> None:
        if worker is not None:
            worker.close()
            self.workers.discard(worker)

    def _close(self) -> None:
        with self._changed:
            self._is_closed = True
        for worker in list(self.workers):
            worker.end()

    def _leave_to_parent(self) -> None:
        for worker in self.workers:
            worker.disown()
        for ticket in self._pending.values():
            ticket.outcome = Outcome.DROPPED
        self._begin()


def _most_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(_MOST_WORKERS, (cores or 1) // _CORES_FOR_A_WORKER))


pool = Pool()
