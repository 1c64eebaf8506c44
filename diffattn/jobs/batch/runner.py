"""Running the jobs that a folder still lacks."""

import contextlib
import functools
import hashlib
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from diffattn.core.steps.modular import progress_owners
from diffattn.errors import DiffAttnError
from diffattn.jobs import generate, interrupts, preparing
from diffattn.jobs.batch import contact_sheet, resuming
from diffattn.jobs.batch.checks import Checks, reason_for
from diffattn.jobs.batch.folder import Folder
from diffattn.jobs.batch.jobs import Job
from diffattn.jobs.batch.resuming import State
from diffattn.jobs.batch.workers import Workers
from diffattn.jobs.outputs import manifest
from diffattn.jobs.outputs.result import Result
from diffattn.loading import decoding, devices
from diffattn.protocols import Pipeline

PICTURES_AT_ONCE, VIDEOS_AT_ONCE = 4, 1
_TIMES_SAID = 3  # of one reason for failing; the file of failures has them all


class BatchSummary(NamedTuple):
    made: int
    failed: int
    found: int  # finished by an earlier run


def run(
    jobs: Sequence[Job],
    out: Path,
    workers: Workers,
    batch_size: int | None = None,
    device: str | None = None,
    offload: str | None = None,
    compile: bool = False,
    picture_suffix: str = ".png",
) -> BatchSummary:
    folder = Folder(out, picture_suffix)
    with contextlib.ExitStack() as finish:
        workers.check_same(jobs)
        devices.check_offload(offload, devices.choose_device(workers.device(device)))
        states = [State.MADE] * len(jobs)
        if workers.is_first:
            finish.enter_context(folder.held())
            states = resuming.scan_outputs(folder, jobs)
        scanned = list(zip(jobs, workers.total(states), strict=True))
        to_do = [job for job, state in scanned if state != State.MADE]
        name_taken = {job.name for job, state in scanned if state == State.NAME_TAKEN}
        checks = Checks()
        faulty = checks.first_faults(to_do)
        if len(faulty) == len(jobs):  # no fault of one row, so nothing is begun
            raise DiffAttnError(f"{jobs[0].place}: {faulty[jobs[0].name]}")
        # Dealt out like cards, alike jobs first, so that all workers get as much of each kind.
        dealt = [job for group in _grouped(to_do, _identity) for job in group]
        share = dealt[workers.index :: workers.count]
        worker = _Worker(folder, name_taken, checks, batch_size, len(share), workers)
        try:
            with worker.bar:
                for job in (job for job in share if job.name in faulty):
                    worker.fail(job, faulty[job.name])
                sound = (job for job in share if job.name not in faulty)
                for group in _grouped(sound, lambda job: preparing.pipeline_key(job.setup.recipe)):
                    worker.run(group, workers.device(device), offload, compile)
            # A launcher ends all workers when one exits with a failure, so none may leave early.
            made, failed = workers.total([worker.made, worker.failed])
        except KeyboardInterrupt:
            if workers.is_first:
                contact_sheet.write(folder, jobs)
            raise
        if workers.is_first:
            contact_sheet.write(folder, jobs)
        workers.total([0])
    return BatchSummary(made, failed, len(jobs) - len(to_do))


def _identity(job: Job) -> bytes:
    return job.setup.identity.digest()


def _grouped(jobs: Iterable[Job], key: Callable[[Job], Hashable]) -> Iterable[list[Job]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[key(job)].append(job)
    return groups.values()


class _Worker:
    def __init__(
        self,
        folder: Folder,
        name_taken: set[str],
        checks: Checks,
        batch_size: int | None,
        jobs: int,
        workers: Workers,
    ) -> None:
        self._name_taken, self._checks = name_taken, checks
        self._reasons: Counter[str] = Counter()
        self._folder, self._batch_size, self._shows_steps = folder, batch_size, workers.count == 1
        self.made = self.failed = 0
        self._pipe: Any = None
        self.bar = tqdm(
            total=jobs,
            unit="job",
            desc=f"worker {workers.index}" if workers.count > 1 else None,
            position=workers.local_index,
            disable=not jobs,
            smoothing=0.05,
        )

    def run(self, jobs: list[Job], device: str | None, offload: str | None, compile: bool) -> None:
        """Jobs that share a pipeline."""
        if not (jobs := self._load_for(deque(jobs), device, offload, compile)):
            return
        pipe = self._pipe
        for owner in progress_owners(pipe):
            # tqdm reads None as: on a terminal only.
            owner.set_progress_bar_config(leave=False, disable=None if self._shows_steps else True)
        self._size = self._batch_size or (
            VIDEOS_AT_ONCE if generate.makes_video(pipe) else PICTURES_AT_ONCE
        )
        groups = _grouped(jobs, functools.partial(_call_key, pipe))
        self.bar.unpause()  # loading says nothing about the time left
        for group in groups:
            self._run_compatible(group)

    def _load_for(self, jobs: deque[Job], *machine: Any) -> list[Job]:
        """Returns the jobs that are left. One row's fault must not cost the others their model."""
        while jobs:
            if reason := self._checks.fault(jobs[0]):
                self.fail(jobs.popleft(), reason)
                continue
            if self._pipe is not None:
                self._pipe = None
                decoding.free_memory()
            try:
                self._pipe = preparing.load_for(jobs[0].recipe, *machine)
                break
            except Exception as error:  # weights can be damaged in many ways
                reason = reason_for(error)
            decoding.free_memory()
            alike, *others = _grouped(jobs, _further_models)
            for job in alike:
                self.fail(job, reason)
            jobs = deque(job for group in others for job in group)
        return list(jobs)

    def _run_compatible(self, jobs: list[Job]) -> None:
        start, size = 0, self._size
        while batch := jobs[start : start + size]:
            error = self._attempt(batch)
            if error is generate.OutOfMemory:
                size = len(batch) // 2
                self._say(f"Out of memory with {len(batch)} at once; going on with {size}.")
            elif error is generate.SharedNoise:
                size = self._size = 1
                self._say("This sampler draws one noise for a batch; going on one by one.")
            else:
                for job in batch if error else ():  # to find whose fault it is
                    self._attempt([job])
                start += len(batch)

    def _attempt(self, batch: list[Job]) -> type[Exception] | None:
        """Make and save the batch, or return the kind of error. A lone job's is recorded."""
        try:
            results = generate.generate_together(self._pipe, [job.recipe for job in batch])
        except Exception as error:  # whatever a row does to the pipeline, the others go on
            kind, reason = type(error), reason_for(error)
        else:
            for job, result in zip(batch, results, strict=True):
                self._save(job, result)
            return None
        interrupts.check()
        # Only here has the traceback let go of the tensors.
        devices.release(self._pipe)
        if kind is generate.OutOfMemory:
            decoding.free_memory()
        if len(batch) > 1:
            return kind
        self.fail(batch[0], reason)
        return None

    def _save(self, job: Job, result: Result) -> None:
        try:
            self._folder.save(job, result, job.name in self._name_taken)
        except OSError as error:
            raise DiffAttnError(
                f"Cannot write to {self._folder.path}: {error.strerror or error}. What "
                f"{manifest.NAME} lists is safe. Make room, then run the same command to finish."
            ) from error
        except Exception as error:  # this output's own, and not the disk's
            self.fail(job, reason_for(error))
            return
        self.made += 1
        self.bar.update()

    def fail(self, job: Job, reason: str) -> None:
        interrupts.check()
        self._folder.record_failure(job, reason)
        self._reasons[reason] += 1
        if self._reasons[reason] <= _TIMES_SAID:
            self._say(f"{job.place} failed: {reason}")
        self.failed += 1
        self.bar.update()

    def _say(self, text: str) -> None:
        self.bar.write(text, file=sys.stderr)


def _further_models(job: Job) -> Hashable:
    workflow = job.setup.recipe.workflow
    return tuple(workflow.models().values()) if workflow else ()


def _call_key(pipe: Pipeline, job: Job) -> Hashable:
    with contextlib.suppress(Exception):  # run alone, the job will meet it again and record it
        if not generate.runs_alone(pipe, recipe := job.recipe):
            return hashlib.sha256(repr(generate.call_key(recipe)).encode()).digest()
    return job.name
