"""The queue of the page's jobs. A job is known by an id, so it outlives a reload.

Gradio's own queue ties an event to a connection: it drops the event when that closes, and cannot
hand a result to the reloaded page.
"""

import dataclasses
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from diffattn.errors import DiffAttnError, SettingError
from diffattn.ui.runner import Cancelled, Comparison

MOST_WAITING = 64
MOST_KEPT = 32  # finished jobs, which hold their maps
TIMEOUT = 180  # seconds without a poll from its page; a hidden tab polls once a minute

Answer = dict[str, Any]


def failure(error: Exception) -> Answer:
    """Return the answer for an error. One that is not ours is logged, and not shown."""
    if isinstance(error, DiffAttnError):
        return {"error": str(error)}
    traceback.print_exception(error)
    return {"error": "The server failed in a way that was not foreseen. Its log says how."}


@dataclasses.dataclass(eq=False)
class Job:
    """Holds the state of one comparison, from waiting to finished."""

    polled_at: float = dataclasses.field(default_factory=time.monotonic)
    tabs: set[str] = dataclasses.field(default_factory=set)  # that wait for it, or show it
    is_cancelled: bool = False
    progress: Answer | None = None
    comparison: Comparison | None = None
    outcome: Answer | None = None

    def report(self, share: float, text: str) -> None:
        """Record the job's progress, or raise `Cancelled` if nobody waits for it any more."""
        if self.is_cancelled or time.monotonic() - self.polled_at > TIMEOUT:
            raise Cancelled
        self.progress = {"share": share, "progress": text}

    def run(self, work: Callable[["Job"], Answer]) -> None:
        try:
            self.outcome = work(self)
        except Cancelled:
            self.outcome = {"is_abandoned": True}
        except Exception as error:  # whatever a pipeline does, the page stays usable
            self.outcome = failure(error)


class JobQueue:
    """Runs one job at a time, and keeps the latest outcomes."""

    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        self._lock, self._worker = threading.Lock(), ThreadPoolExecutor(1)

    def submit(self, job_id: str, work: Callable[[Job], Answer]) -> None:
        """Queue a job. A known id is ignored, since a page resends when an answer is lost."""
        with self._lock:
            if job_id in self.jobs:
                return
            if sum(not each.outcome for each in self.jobs.values()) > MOST_WAITING:
                raise SettingError(f"{MOST_WAITING} runs are waiting already. Try again later.")
            self.jobs[job_id] = job = Job()
            for old in [key for key, each in self.jobs.items() if each.outcome][:-MOST_KEPT]:
                del self.jobs[old]
        self._worker.submit(job.run, work)

    def poll(self, job_id: str, tab: str = "") -> Answer:
        """Return a dict of a job's outcome, else its progress, else its place in the queue.

        It also notes that the browser's `tab` still waits for the job.
        """
        with self._lock:
            if not (job := self.jobs.get(job_id)):
                return {"is_unknown": True}
            job.polled_at = time.monotonic()
            job.tabs.add(tab)
            ahead = [x for x in self.jobs.values() if x is job or not x.outcome].index(job)
        text = f"In the queue, behind {ahead}" if ahead else "Starting"
        return job.outcome or job.progress or {"share": 0, "progress": text}

    def drop(self, job_id: str, tab: str = "") -> None:
        """Stop a job or forget its outcome, unless another tab still has it, as a copy does."""
        with self._lock:
            if job := self.jobs.get(job_id):
                job.tabs.discard(tab)
                if not job.tabs:
                    self.jobs.pop(job_id).is_cancelled = True

    def close(self) -> None:
        """Cancel every job, so that the process can exit."""
        for job in list(self.jobs.values()):
            job.is_cancelled = True
