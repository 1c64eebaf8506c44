"""Running those jobs of a batch whose outputs are not in its folder yet."""

import contextlib
import dataclasses
import functools
import hashlib
import sys
import time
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
from diffattn.jobs.batch.jobs import Job
from diffattn.jobs.batch.output_folder import Folder
from diffattn.jobs.batch.resuming import State
from diffattn.jobs.batch.workers import Workers
from diffattn.jobs.outputs import manifest
from diffattn.jobs.outputs.result import Result
from diffattn.loading import devices, offloading
from diffattn.loading.pipeline_interface import PipelineInterface, interface_of
from diffattn.recipe.model import Recipe
from diffattn.workflows.sizes import size_hint

PICTURES_AT_ONCE, VIDEOS_AT_ONCE = 4, 1
_MOST_REPEATS = 3  # of one reason for failing on the screen; the file of failures has them all


class BatchSummary(NamedTuple):
    """How many of a batch's jobs were made, failed, or were there already."""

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
    suffix: str = ".png",
    warms_up: bool = False,
) -> BatchSummary:
    """Run the jobs whose outputs are not yet in the folder `out`, split among the `workers`.

    Every worker process calls this. Each gets back the counts of the whole batch. With `warms_up`,
    each kind of job gets a short untimed run first, so that set-up stays out of its seconds.
    """
    folder = Folder(out, suffix)
    with contextlib.ExitStack() as finish:
        workers.check_same(jobs)
        devices.choose_device(device := workers.device(device), offload)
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
        # Alike jobs are put in a row, so that every worker gets as many of each kind.
        alike = _grouped(to_do, lambda job: job.setup.identity.digest())
        share = [job for group in alike for job in group][workers.index :: workers.count]
        bar = tqdm(
            total=len(share),
            unit="job",
            desc=f"worker {workers.index}" if workers.count > 1 else None,
            position=workers.local_index,
            disable=not share,
            smoothing=0.05,
        )
        worker = _Worker(folder, name_taken, checks, batch_size, bar, workers.count == 1, warms_up)
        try:
            with bar:
                for job in (job for job in share if job.name in faulty):
                    worker.fail(job, faulty[job.name])
                valid = (job for job in share if job.name not in faulty)
                for group in _grouped(valid, lambda job: preparing.pipeline_key(job.setup.recipe)):
                    worker.run(group, device, offload, compile)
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


def _grouped(jobs: Iterable[Job], key: Callable[[Job], Hashable]) -> Iterable[list[Job]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[key(job)].append(job)
    return groups.values()


@dataclasses.dataclass
class _Worker:
    """Makes and saves one process's share of the jobs, and records their failures."""

    folder: Folder
    name_taken: set[str]  # jobs whose file name belongs to another output
    checks: Checks
    batch_size: int | None
    bar: tqdm
    shows_steps: bool
    warms_up: bool
    made: int = 0
    failed: int = 0
    _pipe: Any = None
    _reasons: Counter[str] = dataclasses.field(default_factory=Counter)

    def run(self, jobs: list[Job], device: str | None, offload: str | None, compile: bool) -> None:
        """Load the pipeline that these jobs share, and run them in batches."""
        if not (jobs := self._load_for(deque(jobs), device, offload, compile)):
            return
        interface = interface_of(self._pipe)
        for owner in progress_owners(self._pipe):
            # tqdm reads None as: on a terminal only.
            owner.set_progress_bar_config(leave=False, disable=None if self.shows_steps else True)
        usual = VIDEOS_AT_ONCE if interface.makes_video else PICTURES_AT_ONCE
        self._size = self.batch_size or usual
        self._warm: set[Hashable] = set()
        for alike in _grouped(jobs, lambda job: job.setup.recipe.size):
            # All their processors count, or the baselines of HighResolution would be told of it.
            used = (each for job in alike for each in job.setup.recipe.processors)
            if (size := alike[0].setup.recipe.size) and (hint := size_hint(self._pipe, size, used)):
                self._print(hint)
        groups = _grouped(jobs, functools.partial(_call_key, interface))
        self.bar.unpause()  # loading says nothing about the time left
        for group in groups:
            self._run_compatible(group)

    def _load_for(self, jobs: deque[Job], *machine: Any) -> list[Job]:
        """Load the pipeline that the jobs share, and return the jobs that can still be tried.

        Jobs that fail their check or their loading on the way are recorded as failures and dropped.
        """
        while jobs:
            if isinstance(checked := self.checks.check(jobs[0]), str):
                self.fail(jobs.popleft(), checked)
                continue
            if self._pipe is not None:
                self._pipe = None
                devices.free_memory()
            try:
                self._pipe = preparing.load_for(checked, *machine)
                break
            except Exception as error:  # weights can be damaged in many ways
                reason = reason_for(error)
            devices.free_memory()
            alike, *others = _grouped(jobs, _workflow_models)
            for job in alike:
                self.fail(job, reason)
            jobs = deque(job for group in others for job in group)
        return list(jobs)

    def _run_compatible(self, jobs: list[Job]) -> None:
        start, size = 0, min(self._size, len(jobs))
        if size > 1 and not self.batch_size:
            size = offloading.most_rows(self._pipe, jobs[0].setup.recipe, size)
        while batch := jobs[start : start + size]:
            error = self._attempt(batch)
            if error is generate.OutOfMemory:
                size = len(batch) // 2
                self._print(f"Out of memory with {len(batch)} at once; going on with {size}.")
            elif error is generate.SharedNoise:
                size = self._size = 1
                self._print("This sampler draws one noise for a batch; going on one by one.")
            else:
                for job in batch if error else ():  # to find whose fault it is
                    self._attempt([job])
                start += len(batch)

    def _attempt(self, batch: list[Job]) -> type[Exception] | None:
        """Generate the jobs in one pipeline call, save their outputs, and return None.

        If a call with several jobs fails, return the exception's class, so that the caller can
        retry. If a call with one job fails, record that failure and return None.
        """
        try:
            self._warm_up(recipes := [job.recipe for job in batch])
            start = time.perf_counter()
            results = generate.generate_together(self._pipe, recipes)
        except Exception as error:  # whatever a row does to the pipeline, the others go on
            kind, reason = type(error), reason_for(error)
        else:
            seconds = (time.perf_counter() - start) / len(batch)
            for job, result in zip(batch, results, strict=True):
                self._save(job, result, {"seconds": round(seconds, 4), "batch_size": len(batch)})
            return None
        interrupts.check()
        # Only here has the traceback let go of the tensors.
        interface_of(self._pipe).release()
        if kind is generate.OutOfMemory:
            devices.free_memory()
        if len(batch) > 1:
            return kind
        self.fail(batch[0], reason)
        return None

    def _warm_up(self, recipes: list[Recipe]) -> None:
        first = recipes[0]
        kind = (*map(type, first.methods), first.size, first.frames, len(recipes))
        if self.warms_up and kind not in self._warm:
            self._warm.add(kind)
            with contextlib.suppress(Exception):  # the real run will meet it again and record it
                generate.warm_up(self._pipe, recipes)
            interrupts.check()

    def _save(self, job: Job, result: Result, timing: manifest.Line) -> None:
        try:
            self.folder.save(job, result, job.name in self.name_taken, timing)
        except OSError as error:
            raise DiffAttnError(
                f"Cannot write to {self.folder.path}: {error.strerror or error}. What "
                f"{manifest.NAME} lists is safe. Make room, then run the same command to finish."
            ) from error
        except Exception as error:  # this output's own, and not the disk's
            self.fail(job, reason_for(error))
            return
        self.made += 1
        self.bar.update()

    def fail(self, job: Job, reason: str) -> None:
        interrupts.check()
        self.folder.record_failure(job, reason)
        self._reasons[reason] += 1
        if self._reasons[reason] <= _MOST_REPEATS:
            self._print(f"{job.place} failed: {reason}")
        self.failed += 1
        self.bar.update()

    def _print(self, text: str) -> None:
        self.bar.write(text, file=sys.stderr)


def _workflow_models(job: Job) -> Hashable:
    workflow = job.setup.recipe.workflow
    return tuple(workflow.models().values()) if workflow else ()


def _call_key(interface: PipelineInterface, job: Job) -> Hashable:
    with contextlib.suppress(Exception):  # run alone, the job will meet it again and record it
        if not generate.runs_alone(interface, recipe := job.recipe):
            return hashlib.sha256(repr(generate.call_key(recipe)).encode()).digest()
    return job.name
