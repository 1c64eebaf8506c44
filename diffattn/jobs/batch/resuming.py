"""Finding the jobs that a folder already has outputs for, and repairing its manifest."""

import contextlib
import enum
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from diffattn import files
from diffattn.images.reading import ReadOptions
from diffattn.jobs.batch.jobs import Job
from diffattn.jobs.batch.output_folder import FAILURES, Folder, line_for
from diffattn.jobs.outputs import manifest
from diffattn.jobs.outputs.manifest import Line
from diffattn.recipe import formats, input_files, migrations
from diffattn.recipe.formats import PICTURE_SUFFIXES, VIDEO_SUFFIXES


class State(enum.IntEnum):
    MADE = 0
    TO_MAKE = 1
    NAME_TAKEN = 2  # to make, but another output has or had its name


def scan_outputs(folder: Folder, jobs: Sequence[Job]) -> list[State]:
    """Rewrite the manifest to match the folder's files, and return a State for each job.

    The State says whether the job's output exists already or must still be made.
    """
    scan = _Scan(folder)
    states = [scan.state_of(job) for job in jobs]
    files.remove_abandoned(folder.path)
    migrations.tidy_folder(folder.path)
    with files.locked(folder.path / files.FOLDER_LOCK):
        manifest.write(folder.path, scan.lines.values())
    (folder.path / FAILURES).unlink(missing_ok=True)
    if outdated := [*scan.outdated]:
        count = "1 output is" if len(outdated) == 1 else f"{len(outdated):,} outputs are"
        causes = [*dict.fromkeys(x for each in scan.outdated.values() for x in each)]
        what = ", ".join(causes[:5]) + " and more" * (len(causes) > 5)
        warnings.warn(
            f"{count} made again under a new name, since {what} changed. The earlier outputs "
            f"stay, such as {outdated[0]}.",
            stacklevel=2,
        )
    return states


class _Scan:
    def __init__(self, folder: Folder) -> None:
        self._folder, path = folder, folder.path
        present = sorted(os.listdir(path))
        # By file, the lines whose files are all as they were made.
        written = [*manifest.lines(path)]
        self.lines = {x["file"]: x for each in written if (x := manifest.verified(path, each))}
        self.outdated: dict[str, list[str]] = {}  # the inputs that have changed, by output
        listed = {name for line in self.lines.values() for name in line["files"]}
        listed |= {x["file"] for x in written if x["version"] != migrations.VERSION}
        unlisted = (
            x for x in present if x not in listed and x.endswith(PICTURE_SUFFIXES + VIDEO_SUFFIXES)
        )
        self._by_job, self._unclaimed = defaultdict(list), defaultdict(list)
        for line in (*self.lines.values(), *filter(None, map(self._recovered, unlisted))):
            self._by_job[line["job"]].append(line)
        for line in self._by_job.pop(None, ()):
            self._unclaimed[line["prompt"], line["seed"]].append(line)
        # Some file systems take a name in any letter case.
        self._names = {Path(name).stem.casefold(): Path(name).stem for name in present}

    def state_of(self, job: Job) -> State:
        digests, stem = self._folder.digests(job), self._folder.stem(job)
        names, outdated = input_files.bare_names(digests), {}
        for line in self._lines_of(job, names):
            file = Path(line["file"])
            # An input that is gone has no digest, and has not made its output stale.
            changed = [x for x in digests if digests[x] != line["inputs"].get(names[x])]
            if changed:
                outdated = {file.name: changed}
            elif file.suffix == self._folder.suffix(job, file.suffix in VIDEO_SUFFIXES):
                self.lines[file.name] = line | {"metadata": job.metadata}
                self._folder.outputs[job.name] = file.name
                return State.MADE
        self.outdated |= outdated
        is_taken = self._names.setdefault(stem.casefold(), stem) != stem
        return State.NAME_TAKEN if is_taken else State.TO_MAKE

    def _lines_of(self, job: Job, names: dict[str, str]) -> Iterator[Line]:
        stem = self._folder.stem(job)
        # A copy that its user made under another name is not the batch's.
        yield from (
            x
            for x in self._by_job.get(job.name, ())
            if x["file"] in self.lines or x["file"].startswith(stem)
        )
        if unclaimed := self._unclaimed.get((job.prompt, job.seed)):
            digests = self._folder.digests(job)
            known = {names[x]: (digest, input_files.files_at(x)) for x, digest in digests.items()}
            if line := migrations.claim(
                job.recipe, job.filename, known, unclaimed, self._folder.path
            ):
                line |= {"job": job.name, "inputs": {x: digest for x, (digest, _) in known.items()}}
                # Its pixels are what these settings give, which pairs it with a new baseline.
                line["same_as"] = job.recipe.model_dump(include={"chunks", *ReadOptions._fields})
                yield line

    def _recovered(self, name: str) -> Line | None:
        """Return a manifest entry for the file `name`, rebuilt from the recipe stored in that file.

        Return None if the file is not an intact output of a batch.
        """
        record = formats.stored_in(path := self._folder.path / name)
        with contextlib.suppress(KeyError, TypeError, AttributeError):  # then it is no job's
            if old := migrations.unlisted_line(path, record):
                return manifest.verified(self._folder.path, old)
            return line_for(path, record)
        return None
