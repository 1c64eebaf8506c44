"""Saving an output: one set of files that is named, written and replaced together.

The main file is the picture or the clip. Its companions are later scenes, maps, by-products and
sidecars, and their names are the main file's stem with an ending, such as `.2.png`. The main file's
stored recipe has the digest of each companion. That tells them from the user's own files.
"""

import contextlib
import glob
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from diffattn import files
from diffattn.errors import SettingError
from diffattn.jobs.outputs import manifest, naming
from diffattn.recipe import formats, large_pictures, stored
from diffattn.recipe.formats import PICTURE_SUFFIXES, VIDEO_SUFFIXES, sidecar
from diffattn.recipe.model import Recipe

_STEM = "output"  # of the files while they are staged
_NUMBER = re.compile(r"^(\.[^.]+)-\d+(?=\.)")  # of a companion whose name was taken


class Savable(Protocol):
    """What this module needs of a `Result` to save it: a recipe, a suffix, and two writers."""

    @property
    def recipe(self) -> Recipe: ...

    @property
    def suffix(self) -> str: ...

    def write_companions(self, main: Path) -> dict[str, Any]: ...

    def write_main(self, path: Path, about: Mapping[str, Any]) -> dict[str, Any]: ...


def check_destination(
    path: Path | None, is_video: bool | None = None, inputs: Sequence[Path] = ()
) -> None:
    """Refuse a path that cannot be written, before any work goes into what it would hold."""
    if path is None:  # a new name in the working folder
        files.check_writable(Path(_STEM))
        return
    kinds: dict[bool, tuple[str, ...]] = {True: VIDEO_SUFFIXES, False: PICTURE_SUFFIXES}
    suffixes = kinds[False] + kinds[True] if is_video is None else kinds[is_video]
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise SettingError(
            f"Cannot save this output as {path}. Name a file that ends in {' or '.join(suffixes)}."
        )
    files.check_writable(path, inputs)
    if path.suffix.lower() in VIDEO_SUFFIXES:
        _check_sidecar(path, _set_of(path, inputs))


def save(
    result: Savable,
    path: Path | None = None,
    recipe_path: Path | None = None,
    inputs: Sequence[Path] = (),
    stem: str | None = None,
) -> list[Path]:
    """Save a result, and return the paths of its files, with the picture or clip first.

    It replaces the output at `path`. Without `path`, it gets an unused name based on `stem`. If
    `recipe_path` is given, the recipe is also written there. Files that the recipe reads and
    `inputs` are never overwritten.
    """
    inputs = [*inputs, *stored.files_read(result.recipe)]
    main = path or Path((stem or naming.stem_of(result.recipe)) + result.suffix)
    check_destination(path, result.suffix in VIDEO_SUFFIXES, inputs)
    with staged(result, main.parent, main.suffix) as output, contextlib.ExitStack() as undo:
        further = {}
        if recipe_path:
            formats.check_recipe_path(recipe_path, inputs)
            stage = undo.enter_context(files.staging(recipe_path.parent))
            text = formats.stored_text(output.record, recipe_path.suffix.lower())
            further = formats.stage_text(text, recipe_path, stage)
        if path:
            return output.commit_as(path, inputs, further)
        return output.commit_as_new(naming.numbered(main.stem), further)


@contextlib.contextmanager
def staged(result: Savable, folder: Path, suffix: str, **notes: Any) -> Iterator["StagedOutput"]:
    """Write a result to a temporary hidden folder in `folder`, and yield a StagedOutput for it.

    `notes` are stored in the output's metadata, beside its recipe.
    """
    with files.staging(folder) as stage:
        about = notes | result.write_companions(main := stage / f"{_STEM}{suffix}")
        about["companions"] = {ending: files.digest(x) for ending, x in _by_ending(stage).items()}
        yield StagedOutput(main, result.write_main(main, about))


@dataclass(frozen=True)
class StagedOutput:
    """An output whose files are written to a hidden folder, and wait for their final names."""

    main: Path
    record: dict[str, Any]  # the recipe as the main file stores it

    def commit_as_new(self, stems: Iterable[str], further: Mapping[Path, Path] = {}) -> list[Path]:
        """Move the files out of the hidden folder, named after the first stem that is not in use.

        `further` maps final paths to other files to move with them. Returns the output's new paths.
        """
        folder, staged = self.main.parents[1], _by_ending(self.main.parent)
        job = self.record[stored.OUTPUT].get("job")
        with files.locked(folder / files.FOLDER_LOCK):
            for stem in stems:
                path = folder / f"{stem}{self.main.suffix}"
                moves = {folder / f"{stem}{ending}": file for ending, file in staged.items()}
                mains = (folder / f"{stem}{each}" for each in PICTURE_SUFFIXES + VIDEO_SUFFIXES)
                # A batch may complete a job's own set, of which a kill or its user left a part.
                if any(os.path.lexists(x) for x in mains if not (job and x == path)):
                    continue
                is_own = job and not path.exists() and _about(path).get("job") == job
                own = _set_of(path) if is_own else []
                if all(x in own or _is_free(x, file) for x, file in moves.items()):
                    return self._commit(path, moves, further, own)
        raise AssertionError("The stems must not run out.")

    def commit_as(
        self, path: Path, inputs: Sequence[Path], further: Mapping[Path, Path]
    ) -> list[Path]:
        """Move the files out of the hidden folder to replace the output at `path`; return them.

        A map or scene gets a number if an unrelated file has its name. `inputs` are never replaced.
        `further` maps final paths to other files to move with them.
        """
        staged = _by_ending(self.main.parent)
        with files.locked(path.with_name(files.FOLDER_LOCK)):
            old, moves = _set_of(path, inputs), {path: staged.pop(path.suffix)}
            if file := staged.pop(f"{path.suffix}.json", None):
                _check_sidecar(path, old)
                moves[sidecar(path)] = file
            for label in dict.fromkeys(ending.split(".")[1] for ending in staged):
                rests = {
                    k[len(label) + 1 :]: x for k, x in staged.items() if k.split(".")[1] == label
                }
                for name in naming.numbered(label):
                    group = {path.with_name(f"{path.stem}.{name}{k}"): x for k, x in rests.items()}
                    if all(x not in moves and (x in old or _is_free(x, group[x])) for x in group):
                        break
                if name != label:
                    warnings.warn(
                        f"{path.stem}.{label}{min(rests)} is no part of {path.name}, and stays. "
                        f"The new one is {min(group).name}.",
                        stacklevel=2,
                    )
                moves |= group
            replaced = {each.name for each in (path, *old) if each.exists()}
            saved = self._commit(path, moves, further, old)
            manifest.forget(path.parent, replaced)
            return saved

    def _commit(
        self, path: Path, moves: Mapping[Path, Path], further: Mapping[Path, Path], old: list[Path]
    ) -> list[Path]:
        others = {**large_pictures.to_commit(self.main.parent, path.parent), **further, **moves}
        main = others.pop(path)
        # A file that is there already stays untouched, and a batch's main file may be that one.
        new = {x: file for x, file in others.items() if x in old or not _is_same(x, file)}
        # The main file comes last, so that where it exists all its companions do.
        files.commit(new | {path: main}, old)
        return [path, *(x for x in moves if x != path), *(x for x in others if x not in moves)]


def _by_ending(stage: Path) -> dict[str, Path]:
    return {each.name.removeprefix(_STEM): each for each in sorted(stage.glob(f"{_STEM}.*"))}


def _about(path: Path) -> dict[str, Any]:
    about = formats.stored_in(path).get(stored.OUTPUT)
    return about if isinstance(about, dict) else {}


def _set_of(path: Path, inputs: Sequence[Path] = ()) -> list[Path]:
    """List the unchanged files that were saved beside the output at `path`, except `inputs`."""
    about, found = _about(path), []
    near = path.parent.glob(f"{glob.escape(path.stem)}.*.*") if about.get("companions") else ()
    for file in filter(Path.is_file, near):
        ending = file.name.removeprefix(path.stem)
        digests = [about["companions"].get(x) for x in (ending, _NUMBER.sub(r"\1", ending))]
        found += [file] * (any(digests) and files.digest(file) in digests)
    has_sidecar = path.suffix.lower() in VIDEO_SUFFIXES or "digest" in about
    if has_sidecar and formats.stored_in(path):
        found.append(sidecar(path))
    return [each for each in found if not files.is_among(each, inputs)]


def _check_sidecar(path: Path, old: Sequence[Path]) -> None:
    if os.path.lexists(file := sidecar(path)) and file not in old:
        raise SettingError(
            f"The recipe of {path.name} would replace {file}. Move that, or name another file."
        )


def _is_same(path: Path, staged: Path) -> bool:
    return path.is_file() and files.digest(path) == files.digest(staged)


def _is_free(path: Path, staged: Path) -> bool:
    return not os.path.lexists(path) or _is_same(path, staged)
