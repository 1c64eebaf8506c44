"""The queue. A run has a ticket and needs no connection, so it outlives a reload."""

import dataclasses
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from diffattn.errors import SettingError
from diffattn.ui.runner import Cancelled, Comparison, Order, Progress

MOST_WAITING = 64
MOST_KEPT = 32  # finished runs, which hold their maps
PATIENCE = 180  # seconds without a question from its page; a hidden tab asks once a minute

Answer = dict[str, Any]


@dataclasses.dataclass(eq=False)
class Run:
    order: Order
    asked_at: float = dataclasses.field(default_factory=time.monotonic)
    progress: tuple[float, str] | None = None
    comparison: Comparison | None = None
    outcome: Answer | None = None


class Runs:
    def __init__(self) -> None:
        self._runs: dict[str, Run] = {}
        self._lock, self._worker = threading.Lock(), ThreadPoolExecutor(1)

    def get(self, ticket: str) -> Run | None:
        return self._runs.get(ticket)

    def place(self, ticket: str, order: Order, work: Callable[[Run, Progress], Answer]) -> None:
        """A ticket runs once, though its page sends it again when an answer is lost."""
        with self._lock:
            if ticket in self._runs:
                return
            if len(self._unfinished()) > MOST_WAITING:
                raise SettingError(f"{MOST_WAITING} runs are waiting already. Try again later.")
            self._runs[ticket] = run = Run(order)
            for old in [key for key, each in self._runs.items() if each.outcome][:-MOST_KEPT]:
                del self._runs[old]
        self._worker.submit(self._do, run, work)

    def follow(self, ticket: str) -> Answer:
        with self._lock:
            if not (run := self._runs.get(ticket)):
                return {"is_unknown": True}
            run.asked_at = time.monotonic()
            if run.outcome:
                return run.outcome
            share, text = run.progress or (0, "Starting")
            queue = self._unfinished()
            if not run.progress and run in queue[1:]:
                text = f"In the queue, behind {queue.index(run)}"
        return {"share": share, "progress": text}

    def drop(self, ticket: str) -> None:
        """Stop it, or forget its result."""
        with self._lock:
            if run := self._runs.pop(ticket, None):
                run.order.is_cancelled = True

    def close(self) -> None:
        for ticket in list(self._runs):
            self.drop(ticket)
        self._worker.shutdown(wait=False, cancel_futures=True)

    def _unfinished(self) -> list[Run]:
        return [each for each in self._runs.values() if not each.outcome]

    def _do(self, run: Run, work: Callable[[Run, Progress], Answer]) -> None:
        def progress(share: float, text: str) -> None:
            if time.monotonic() - run.asked_at > PATIENCE:
                raise Cancelled
            run.progress = (share, text)

        try:
            run.outcome = work(run, progress)
        except Cancelled:
            run.outcome = {"is_abandoned": True}
