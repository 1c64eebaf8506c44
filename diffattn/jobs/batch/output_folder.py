"""Saving a batch's outputs in its folder, and recording them and its failures."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from diffattn import files
from diffattn.errors import SettingError
from diffattn.jobs.batch.jobs import Job, Setup
from diffattn.jobs.outputs import manifest, naming, saving
from diffattn.jobs.outputs.manifest import Line
from diffattn.jobs.outputs.result import Result
from diffattn.recipe import input_files, migrations, stored
from diffattn.recipe.formats import PICTURE_SUFFIXES, VIDEO_SUFFIXES, sidecar

FAILURES, SHEET = "failures.jsonl", "contact-sheet.html"


class Folder:
    """The folder that a batch writes to."""

    def __init__(self, path: Path, wanted_suffix: str = ".png") -> None:
        self.path, self._wanted_suffix = path, wanted_suffix
        self.outputs: dict[str, str] = {}  # each job's file, as far as this process knows
        self._digests: dict[str, str | None] = {}
        self._by_setup: dict[Setup, dict[str, str]] = {}

    def digests(self, job: Job) -> dict[str, str]:
        """Return the digest of each of the job's input files, by path, as first read this run."""
        if job.setup not in self._by_setup:
            paths = stored.paths_of(job.setup.recipe)
            for path in (each for each in paths if each not in self._digests):
                self._digests[path] = input_files.digests([path]).get(path)
            self._by_setup[job.setup] = {x: found for x in paths if (found := self._digests[x])}
        return self._by_setup[job.setup]

    def stem(self, job: Job) -> str:
        return (job.filename or job.name).removesuffix(_suffix(job))

    def suffix(self, job: Job, is_video: bool) -> str:
        """Return the suffix that the row or else the batch asks for, if it fits the output."""
        fitting = VIDEO_SUFFIXES if is_video else PICTURE_SUFFIXES
        return next(x for x in (_suffix(job), self._wanted_suffix, fitting[0]) if x in fitting)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Lock the folder against other batches. Raise if a user's file would be replaced."""
        files.check_writable(self.path / manifest.NAME)
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as release:
            try:
                release.enter_context(files.locked(self.path / ".diffattn-run.lock", False))
            except filelock.Timeout:
                raise SettingError(
                    f"Another batch is writing to {self.path}. Wait for it, or choose another "
                    "folder."
                ) from None
            present = set(os.listdir(self.path))
            if manifest.NAME not in present and (theirs := present & {FAILURES, SHEET}):
                raise SettingError(
                    f"{self.path / min(theirs)} would be replaced, and no {manifest.NAME} shows "
                    "that a batch made it. Move it, or choose another folder."
                )
            yield

    def save(self, job: Job, result: Result, is_name_taken: bool, timing: Line) -> None:
        """Save a job's result in the folder, and add it to the manifest with its `timing`.

        The file is named after the job. If that name is taken, a hash is appended.
        """
        digests, stem = self.digests(job), self.stem(job)
        if changed := [x for x in digests if digests[x] != result.inputs.get(x)]:
            raise SettingError(f"{changed[0]} was changed while the batch ran. Run it again.")
        suffix = self.suffix(job, result.is_video)
        hashed = f"{stem}-{input_files.short_digest([job.name, [*digests.values()], suffix])[:8]}"
        stems = itertools.chain([] if is_name_taken else [stem], naming.numbered(hashed))
        with saving.staged(result, self.path, suffix, job=job.name) as output:
            path, *_ = output.commit_as_new(stems)
        if line := line_for(path, output.record):
            manifest.append(self.path / manifest.NAME, line | {"metadata": job.metadata} | timing)
        self.outputs[job.name] = path.name

    def record_failure(self, job: Job, reason: str) -> None:
        names = input_files.bare_names(stored.paths_of(job.setup.recipe))
        failure = {"version": migrations.VERSION, "place": job.place, "prompt": job.prompt}
        failure |= {"seed": job.seed, "metadata": job.metadata}
        manifest.append(
            self.path / FAILURES, failure | {"error": input_files.without_folders(reason, names)}
        )

    def failures(self) -> list[Line]:
        found, path = [], self.path / FAILURES
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError):
                found.append(json.loads(line))
        return found


def line_for(path: Path, record: dict[str, Any]) -> Line | None:
    """Build the manifest entry for the output at `path` from `record`, the recipe stored in it.

    Return None if one of its files is missing, or differs from the hash in `record`.
    """
    recipe = dict(record)
    about = recipe.pop(stored.OUTPUT)
    expected = {path.stem + ending: digest for ending, digest in about["companions"].items()}
    names = [path.name, *expected]
    if "digest" in about:  # which only a sidecar holds
        names.append(sidecar(path).name)
        expected[path.name] = about["digest"]
    stamps = manifest.stamped(path.parent, names)
    if not stamps or any(stamps[name]["sha256"] != digest for name, digest in expected.items()):
        return None
    return {
        "version": migrations.VERSION,
        "file": path.name,
        **({"later": [path.stem + each for each in about["later"]]} if about["later"] else {}),
        "job": about["job"],
        "prompt": recipe["prompt"],
        "seed": recipe["seed"],
        "maps": {label: path.stem + ending for label, ending in about["maps"].items()},
        "metadata": {},
        "inputs": about["inputs"],
        "recipe": recipe,
        "files": stamps,
    }


def _suffix(job: Job) -> str:
    """Return the suffix that the job's row asks for, if any."""
    name = job.filename or ""
    return next((each for each in (*PICTURE_SUFFIXES, *VIDEO_SUFFIXES) if name.endswith(each)), "")
