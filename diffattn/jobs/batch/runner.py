"""Running the jobs that a folder still lacks."""

import contextlib
import functools
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from diffattn.core.steps.modular import progress_owners
from diffattn.errors import DiffAttnError
from diffattn.jobs import generate, preparing
from diffattn.jobs.batch import contact_sheet
from diffattn.jobs.batch.folder import MANIFEST, Folder
from diffattn.jobs.batch.plan import Job
from diffattn.jobs.batch.workers import Workers
from diffattn.jobs.models import decoding, devices
from diffattn.jobs.outputs.result import Result, save
from diffattn.protocols import Pipeline

PICTURES_AT_ONCE, VIDEOS_AT_ONCE = 4, 1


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
        missing = [False] * len(jobs)
        if workers.is_first:
            finish.enter_context(folder.held())
            missing = folder.take_stock(jobs)
        to_do = [job for job, lacks in zip(jobs, workers.total(missing), strict=True) if lacks]
        _check(to_do)
        # Dealt out like cards, alike jobs first, so that all workers get as much of each kind.
        dealt = [job for group in _grouped(to_do, lambda job: job.setup.identity) for job in group]
        share = dealt[workers.index :: workers.count]
        worker = _Worker(folder, batch_size, len(share), workers)
        try:
            with worker.bar:
                for group in _grouped(share, lambda job: preparing.pipeline_key(job.setup.recipe)):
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


def _check(jobs: Sequence[Job]) -> None:
    """One job of each kind, so that a mistake far down the file does not wait for its turn."""

    def kind(job: Job) -> Hashable:
        recipe = job.setup.recipe
        named = (recipe.scheduler, recipe.guider, recipe.cache, recipe.attention, *recipe.args)
        return preparing.pipeline_key(recipe), named

    for job, *_ in _grouped(jobs, kind):
        try:
            preparing.check(job.recipe)
        except DiffAttnError as error:
            raise type(error)(f"{job.place}: {error}") from error


def _grouped(jobs: Iterable[Job], key: Callable[[Job], Hashable]) -> Iterable[list[Job]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[key(job)].append(job)
    return groups.values()


class _Worker:
    def __init__(self, folder: Folder, batch_size: int | None, jobs: int, workers: Workers) -> None:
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
        if self._pipe is not None:
            self._pipe = None
            decoding.free_memory()
        self._pipe = pipe = preparing.load_for(jobs[0].recipe, device, offload, compile)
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
            kind = type(error)
            reason = str(error) if isinstance(error, DiffAttnError) else f"{kind.__name__}: {error}"
        else:
            for job, result in zip(batch, results, strict=True):
                self._save(job, result)
            return None
        # Only here has the traceback let go of the tensors.
        devices.release(self._pipe)
        if kind is generate.OutOfMemory:
            decoding.free_memory()
        if len(batch) > 1:
            return kind
        self._fail(batch[0], " ".join(reason.split()))
        return None

    def _save(self, job: Job, result: Result) -> None:
        suffix = result.suffix if result.is_video else self._folder.picture_suffix
        path = self._folder.path / f"{job.name}{suffix}"
        if os.path.lexists(path):
            self._fail(job, f"Another file has the name {path.name}. Move it away.")
            return
        try:
            save(result, path, replace=False)
            self._folder.record(job, result.recipe, path)
        except OSError as error:
            raise DiffAttnError(
                f"Cannot write to {self._folder.path}: {error.strerror or error}. What {MANIFEST} "
                "lists is safe. Make room, then run the same command to finish."
            ) from error
        self.made += 1
        self.bar.update()

    def _fail(self, job: Job, reason: str) -> None:
        self._folder.record_failure(job, reason)
        self._say(f"{job.place} failed: {reason}")
        self.failed += 1
        self.bar.update()

    def _say(self, text: str) -> None:
        self.bar.write(text, file=sys.stderr)


def _call_key(pipe: Pipeline, job: Job) -> Hashable:
    recipe = job.recipe
    return job.name if generate.runs_alone(pipe, recipe) else generate.call_key(recipe)
