"""Which jobs a folder has already made, from the inputs as they are now."""

import contextlib
import enum
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from diffattn.errors import SettingError
from diffattn.jobs.batch.folder import Entry, Folder
from diffattn.jobs.batch.jobs import FIRST_SETTINGS, SWITCHES, Job
from diffattn.jobs.batch.rows import columns
from diffattn.jobs.recipe import Recipe
from diffattn.jobs.recipes.formats import PICTURE_SUFFIXES, VIDEO_SUFFIXES

# CLIP makes at least one token of each. Without its tokenizer, this many may be over its 75.
_PIECE, _MANY_PIECES = re.compile(r"[a-zA-Z]{1,8}|\S"), 55
_KEPT_AS_GIVEN = ("model", "negative", "steps", "guidance", "scheduler", "strength", "loras")
_CHANGED = (
    "{count} made again under a new name, since {what} changed. The earlier outputs stay, such as "
    "{file}."
)
_KEPT = " Nothing is made twice: to have them anew, delete them, or choose another folder."
_TOUCHED = "{count} older than {what}, which may have changed since, such as {file}." + _KEPT
_IGNORED = "{count} from a version that ignored {what}, such as {file}." + _KEPT
_CUT = "{count} from a version in which CLIP read only 75 tokens of {what}, such as {file}." + _KEPT


class State(enum.IntEnum):
    MADE = 0
    TO_MAKE = 1
    TO_MAKE_APART = 2  # since another output has its name


def take_stock(folder: Folder, jobs: Sequence[Job]) -> list[State]:
    """Mend whatever an interrupted run left behind, and say which jobs are still to do."""
    stock = _Stock(folder)
    states = [stock.state_of(job) for job in jobs]
    folder.start_from(stock.entries.values())
    for template, (outputs, causes) in stock.notes.items():
        count = "1 output is" if len(outputs) == 1 else f"{len(outputs):,} outputs are"
        what = ", ".join([*causes][:5]) + " and more" * (len(causes) > 5)
        warnings.warn(template.format(count=count, what=what, file=outputs[0]), stacklevel=2)
    return states


class _Stock:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._present = folder, folder.listing()
        listed = folder.entries()
        self.entries = {each["file"]: each for each in listed if each["file"] in self._present}
        self._by_job: defaultdict[str | None, list[Entry]] = defaultdict(list)
        for each in listed:
            self._by_job[each.get("job") or Path(each["file"]).stem].append(each)
        # Some file systems take a name in any letter case.
        self._taken = {Path(name).stem.casefold() for name in self._present}
        self.notes: dict[str, tuple[list[str], dict[str, None]]] = {}

    def state_of(self, job: Job) -> State:
        others = []
        for entry in self._candidates(job):
            if changed := self._changes(job, entry):
                others.append((entry, changed))
            elif entry["file"] in self._present:
                self._accept(job, entry)
                return State.MADE
        for entry, changed in others[-1:]:
            self._note(_CHANGED, entry, changed)
        stem = self._folder.stem(job).casefold()
        # Even a deleted output's name is not for other inputs: its maps may still lie there.
        is_taken = any(Path(entry["file"]).stem.casefold() == stem for entry, _ in others)
        if job.filename:
            is_taken |= stem in self._taken
            self._taken.add(stem)
        return State.TO_MAKE_APART if is_taken else State.TO_MAKE

    def _candidates(self, job: Job) -> Iterator[Entry]:
        yield from self._by_job.get(job.name, ())
        if job.first_name != job.name:
            yield from filter(_ignored_columns, self._by_job.get(job.first_name, ()))
        for is_apart in (True, False):
            stem = self._folder.stem(job, is_apart)
            for name in (stem + suffix for suffix in (*PICTURE_SUFFIXES, *VIDEO_SUFFIXES)):
                is_unlisted = name in self._present and name not in self.entries
                if is_unlisted and (recipe := _recipe_in(self._folder.path / name, job)):
                    self.entries[name] = self._folder.entry(job, recipe, self._folder.path / name)
                    if not is_apart:  # its name does not tell what its files held
                        self.entries[name]["inputs"] = None
                    yield self.entries[name]

    def _changes(self, job: Job, entry: Entry) -> list[str]:
        now, then = self._folder.inputs.of(job), entry.get("inputs") or {}
        changed = []
        if _knows_its_files(entry):
            files = now.get("files", {}).items()  # one that is gone has not made its output stale
            changed += [name for name, found in files if found != then.get("files", {}).get(name)]
        if _is_early(entry):
            return changed
        if not _knows_its_files(entry):
            return ["`chunks`"] * (entry["recipe"]["chunks"] != job.setup.recipe.chunks)
        return changed + [f"`{x}`" for x in (*SWITCHES, "filename") if now.get(x) != then.get(x)]

    def _accept(self, job: Job, entry: Entry) -> None:
        entry = self.entries[entry["file"]]
        self._folder.outputs[job.name] = entry["file"]
        if not _knows_its_files(entry):
            if touched := self._folder.inputs.touched_after(job, self._folder.path / entry["file"]):
                self._note(_TOUCHED, entry, touched)
            elif inputs := self._folder.inputs.of(job):
                entry["inputs"] = inputs
            else:
                entry.pop("inputs", None)
        if ignored := _ignored_columns(entry):
            self._note(_IGNORED, entry, [f"the column {name!r}" for name in ignored])
        elif _is_early(entry) and job.filename:
            self._note(_IGNORED, entry, ["the column 'filename'"])
        if _is_early(entry) and job.setup.recipe.chunks:
            texts = (job.prompt, job.negative or "")
            if any(len(_PIECE.findall(text)) > _MANY_PIECES for text in texts):
                self._note(_CUT, entry, ["a long prompt"])

    def _note(self, template: str, entry: Entry, causes: list[str]) -> None:
        outputs, known = self.notes.setdefault(template, ([], {}))
        outputs.append(entry["file"])
        known.update(dict.fromkeys(causes))


def _is_early(entry: Entry) -> bool:
    """Whether it was made before manifests recorded inputs."""
    return "chunks" not in entry["recipe"]


def _knows_its_files(entry: Entry) -> bool:
    return entry.get("inputs", None if _is_early(entry) else {}) is not None


def _ignored_columns(entry: Entry) -> list[str]:
    """Those that were metadata then, and act now."""
    names = entry.get("metadata", ()) if _is_early(entry) else ()
    return [x for x in names if columns.setting_of(x) not in (None, "metadata", *FIRST_SETTINGS)]


def _recipe_in(file: Path, job: Job) -> Recipe | None:
    """None for a stranger's file."""
    with contextlib.suppress(SettingError), warnings.catch_warnings(action="ignore"):
        recipe, wanted = Recipe.read(file), job.recipe
        # A name of the user's choosing says nothing about the settings.
        given = [x for x in _KEPT_AS_GIVEN if job.filename and getattr(wanted, x) is not None]
        if all(getattr(recipe, x) == getattr(wanted, x) for x in ("prompt", "seed", *given)):
            return recipe
    return None
