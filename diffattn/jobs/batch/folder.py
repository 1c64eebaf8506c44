"""A batch's folder. Its files are the truth, and the manifest is brought in line with them."""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from diffattn.core.vocabulary.settings import as_given
from diffattn.errors import SettingError
from diffattn.jobs import files
from diffattn.jobs.batch.inputs import Inputs, digest
from diffattn.jobs.batch.jobs import Job
from diffattn.jobs.outputs import saving
from diffattn.jobs.recipes.formats import PICTURE_SUFFIXES, VIDEO_SUFFIXES
from diffattn.jobs.recipes.settings import RecipeSettings

VERSION = 1
MANIFEST, FAILURES, SHEET = "manifest.jsonl", "failures.jsonl", "contact-sheet.html"
_LINE_START = b'{"version": %d, "file": ' % VERSION

Entry = dict[str, Any]


class Folder:
    def __init__(self, path: Path, picture_suffix: str = ".png") -> None:
        self.path, self.picture_suffix = path, picture_suffix
        self.outputs: dict[str, str] = {}  # each job's file, as far as this process knows

    @functools.cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.path / ".diffattn-digests.json")

    def stem(self, job: Job, is_apart: bool = False) -> str:
        """Its output's name without the suffix. Apart, no other job or inputs have the same."""
        stem = (job.filename or job.name).removesuffix(_suffix(job))
        return f"{stem}-{digest([job.name, self.inputs.of(job)])[:8]}" if is_apart else stem

    def destination(self, job: Job, is_apart: bool, is_video: bool) -> Path:
        fitting, usual = (
            (VIDEO_SUFFIXES, ".mp4") if is_video else (PICTURE_SUFFIXES, self.picture_suffix)
        )
        suffix = _suffix(job) if _suffix(job) in fitting else usual
        return self.path / f"{self.stem(job, is_apart)}{suffix}"

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep other batches out. The system releases the lock if this process is killed."""
        files.check_writable(self.path / MANIFEST)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".diffattn-run.lock").acquire(blocking=False)
        except filelock.Timeout:
            raise SettingError(
                f"Another batch is writing to {self.path}. Wait for it, or choose another folder."
            ) from None
        with lock:
            yield

    def listing(self) -> set[str]:
        present = set(os.listdir(self.path))
        if MANIFEST not in present and (theirs := present & {FAILURES, SHEET}):
            raise SettingError(
                f"{self.path / min(theirs)} would be replaced, and no {MANIFEST} shows that a "
                "batch made it. Move it, or choose another folder."
            )
        return present

    def start_from(self, entries: Iterable[Entry]) -> None:
        """Leave nothing of an earlier run but these outputs."""
        for partial in self.path.glob(files.PARTIAL):
            partial.unlink()
        text = "".join(map(_line, entries))
        if (
            not (manifest := self.path / MANIFEST).exists()
            or manifest.read_bytes() != text.encode()
        ):
            files.write_text(manifest, text)
        (self.path / FAILURES).unlink(missing_ok=True)
        self.inputs.remember()

    def entries(self) -> list[Entry]:
        manifest, found = self.path / MANIFEST, []
        for number, line in enumerate(_lines(manifest), 1):
            try:
                entry = json.loads(line)
            except (ValueError, RecursionError):
                if _LINE_START.startswith(line.strip(b"\0")[: len(_LINE_START)]):
                    continue  # cut short by a kill or a full disk
                entry = None
            version = entry.get("version") if isinstance(entry, dict) else None
            if version != VERSION or not {"file", "prompt", "seed", "recipe"} <= entry.keys():
                is_later = isinstance(version, int) and version > VERSION
                raise SettingError(
                    f"Line {number} of {manifest} is not as this diffattn writes it. "
                    f"{'Upgrade diffattn' if is_later else 'Move the file'}, or choose another "
                    "folder."
                )
            found.append(entry)
        return found

    def failures(self) -> list[Entry]:
        found = []
        for line in _lines(self.path / FAILURES):
            with contextlib.suppress(ValueError):
                found.append(json.loads(line))
        return found

    def record(self, job: Job, recipe: RecipeSettings, file: Path) -> None:
        self._append(MANIFEST, self.entry(job, recipe, file))
        self.outputs[job.name] = file.name

    def entry(self, job: Job, recipe: RecipeSettings, file: Path) -> Entry:
        overlays = saving.overlay_paths(recipe, file)
        numbered = (file.with_stem(f"{file.stem}.{number}") for number in itertools.count(2))
        later = [each.name for each in itertools.takewhile(Path.exists, numbered)]
        return {
            "version": VERSION,
            "file": file.name,
            **({"later": later} if recipe.workflow and later else {}),
            **({"job": job.name} if job.name != file.stem else {}),
            "prompt": job.prompt,
            "seed": job.seed,
            "maps": {label: path.name for path, _, label in overlays if path.exists()},
            "metadata": job.metadata,
            **({"inputs": inputs} if (inputs := self.inputs.of(job)) else {}),
            "recipe": recipe.model_dump(mode="json", include=set(as_given(recipe))),
        }

    def record_failure(self, job: Job, reason: str) -> None:
        failure = {"version": VERSION, "place": job.place, "error": reason}
        self._append(FAILURES, failure | json.loads(job.as_json()))

    def _append(self, name: str, entry: Entry) -> None:
        # On a network file system, appends from two machines can land on one another.
        with (
            filelock.FileLock(self.path / ".diffattn-append.lock"),
            (self.path / name).open("ab") as file,
        ):
            file.write(_line(entry).encode())


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines() if path.exists() else []


def _line(entry: Entry) -> str:
    return json.dumps(entry, default=str) + "\n"


def _suffix(job: Job) -> str:
    """The one that its row asks for, if any."""
    name = job.filename or ""
    return next((each for each in (*PICTURE_SUFFIXES, *VIDEO_SUFFIXES) if name.endswith(each)), "")
