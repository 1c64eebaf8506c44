"""What the browser can ask of the server. Each request brings all that it is about."""

import functools
import shutil
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from diffattn.errors import DiffAttnError, PromptError, SettingError
from diffattn.images.masks import DoubtfulMask, MaskPart
from diffattn.images.pictures import only_inline
from diffattn.recipe import formats, large_pictures
from diffattn.recipe.formats import VIDEO_SUFFIXES
from diffattn.recipe.model import Recipe
from diffattn.ui import results, tokens
from diffattn.ui.capture_warnings import noticing
from diffattn.ui.composing import media
from diffattn.ui.composing.advice import advice
from diffattn.ui.composing.composition import Composition, Reading, Remark
from diffattn.ui.composing.form import Form
from diffattn.ui.composing.wording import labels_of, placed, reworded, worded
from diffattn.ui.file_store import Shelf
from diffattn.ui.runner import Cancelled, Comparison, Progress, Studio, files_of
from diffattn.ui.runs import Answer, Run, Runs

REQUESTS = ("check", "tokens", "export", "generate", "follow", "drop", "maps", "take", "open")


class Desk:
    def __init__(self, studio: Studio, shelf: Shelf) -> None:
        self._studio, self._shelf, self.runs = studio, shelf, Runs()

    @property
    def form(self) -> Form:
        return Form(self._studio)  # anew, since the studio learns of bases as it loads

    def answer(self, request: dict[str, Any]) -> Answer:
        """Never an exception, which the browser could not tell from a lost connection."""
        return _mapped(self._answer(request), self._for_visitor)

    def _for_visitor(self, text: str) -> str:
        is_download = text.startswith(str(self._shelf.folder))
        return text if is_download else self._studio.without_folders(text)

    def _answer(self, request: dict[str, Any]) -> Answer:
        try:
            if (name := request.pop("ask")) not in REQUESTS:
                raise SettingError("The server has changed. Reload the page.")
            if "composition" in request:
                given = Composition.model_validate(request.pop("composition"))
                with noticing():  # a run tells of the same, and only once
                    request["reading"] = Reading(given, self.form, self._studio, self._shelf)
            return getattr(self, name)(**request)
        except DiffAttnError as error:
            return {"problems": [vars(Remark("", str(error)))]}
        except Exception as error:
            return _failed("The server", error)

    def check(self, reading: Reading) -> Answer:
        return {
            "problems": _told(reading.problems, reading),
            "notes": _told(advice(reading), reading),
            "is_checked": True,  # the next check tells whether they are mended
        }

    def tokens(self, reading: Reading) -> Answer:
        shown, problems, notes = {}, [], []
        sound = {name: x for name, x in reading.settings.items() if name in tokens.SETTINGS}
        if "model" not in sound:
            return {"tokens": {}}
        recipe = Recipe.from_settings(sound | {"processors": reading.processors})
        recipe = self._studio.with_paths(recipe)
        for name, branch in (("prompt", "positive"), ("negative", "negative")):
            if not (text := reading.settings.get(name)):
                continue
            try:
                shown[name] = tokens.describe(recipe, text, branch)
            except PromptError as error:
                problems.append(Remark(name, str(error)))
            except DiffAttnError as error:
                notes.append(Remark(name, f"Its tokens cannot be shown. {error}"))
        return {
            "tokens": shown,
            "problems": _told(problems, reading),
            "notes": _told(notes, reading),
        }

    def export(self, reading: Reading) -> Answer:
        if reading.problems:
            return self.check(reading)
        order = reading.order()
        return {"exports": results.exports(order.recipe, order, self._shelf)}

    def generate(self, ticket: str, reading: Reading) -> Answer:
        if reading.problems:
            return self.check(reading)
        try:
            self.runs.place(ticket, reading.order(), functools.partial(self._work, reading))
        except DiffAttnError as error:
            return {"problems": _told([placed(error, reading)], reading)}
        return self.follow(ticket)

    def follow(self, ticket: str) -> Answer:
        return self.runs.follow(ticket)

    def drop(self, ticket: str) -> Answer:
        self.runs.drop(ticket)
        return {}

    def maps(self, ticket: str, word: str) -> Answer:
        if not ((run := self.runs.get(ticket)) and run.comparison):
            raise SettingError("The server no longer has these maps. Generate again.")
        return {"sides": results.maps(run.comparison, word, self._shelf)}

    def take(self, path: str, kind: str, part: MaskPart | None = None) -> Answer:
        """An upload, as its control holds it."""
        found = self._shelf.find(path)
        with noticing() as warnings, media.by_bare_name(found):
            value: Any = {"name": found.name, "path": str(found)}
            if kind == "pictures":
                value = media.uploaded_picture(found, self._shelf)
            elif kind == "sketch":
                try:
                    value = media.uploaded_mask(found, part)
                except DoubtfulMask as error:
                    return {"warnings": self._tidied([error.doubt], found), "parts": error.parts}
        return {"value": value, "warnings": self._tidied(warnings, found)}

    def open(self, paths: list[str], reading: Reading) -> Answer:
        """A recipe, an earlier output or another tool's picture, as a composition."""
        path, before = self._recipe_among(paths), reading.composition.fields
        with noticing() as warnings, media.by_bare_name(path), only_inline():
            recipe = formats.read(path, finds_inputs=False)
            opened = Composition.of(self._studio.as_offered(recipe), self.form, self._shelf)
        if "model" not in recipe.model_fields_set:
            opened.fields |= {name: before[name] for name in ("model", "base")}
        # The visitor may have uploaded already what it only names.
        kept = [
            x for x in ("image", "mask") if getattr(recipe, x) in files_of(recipe) and before[x]
        ]
        opened.fields |= {name: before[name] for name in (*kept, "maps")}
        warnings += [f"It only names its `{name}`, so the one here is kept." for name in kept]
        if recipe.mask in files_of(recipe) and "mask" not in kept:
            warnings.append(f"It only names its `mask`. Upload {Path(str(recipe.mask)).name!r}.")
        after = Reading(opened, self.form, self._studio, self._shelf)
        return {
            "composition": opened.model_dump(),
            "left": _told(after.problems, after),  # for the visitor to do
            "name": path.name,
            "warnings": self._tidied(warnings, path),
        }

    def _recipe_among(self, uploads: list[str]) -> Path:
        """Each upload has a folder of its own, and a recipe needs its large pictures beside it."""
        found = [
            x for x in map(self._shelf.find, uploads) if x.suffix.lower() not in VIDEO_SUFFIXES
        ]
        pictures = [each for each in found if large_pictures.FILE_NAME.fullmatch(each.name)]
        if len(recipes := [each for each in found if each not in pictures]) != 1:
            raise SettingError("Open one recipe or picture, or the .json beside a video.")
        path = self._shelf.new_path(recipes[0].name)
        self._shelf.expire(*(Path(shutil.copy(each, path.parent)) for each in found))
        return path

    def _tidied(self, warnings: list[str], path: Path) -> list[str]:
        labels = {name: each.label for name, each in self.form.controls.items()}
        return [worded(each.replace(str(path), path.name), labels) for each in warnings]

    def _work(self, reading: Reading, run: Run, progress: Progress) -> Answer:
        in_words = functools.partial(worded, labels=labels_of(reading))
        try:
            with noticing() as warnings:
                run.comparison = comparison = self._studio.compare(run.order, progress)
                result = results.describe(comparison, run.order, self._shelf, in_words)
        except Cancelled:
            raise
        except DiffAttnError as error:
            return {"problems": _told([placed(error, reading)], reading)}
        except Exception as error:  # whatever a pipeline does, the page stays usable
            return _failed("The model", error)
        said = [in_words(each) for each in (*warnings, comparison.note) if each]
        notes = _told(_idle(comparison, reading), reading)
        return {"result": result | {"warnings": said}, "notes": notes}


def _idle(comparison: Comparison, reading: Reading) -> Iterator[Remark]:
    """Why a card did nothing."""
    entries = comparison.processed.result.report.entries
    for kind in dict.fromkeys(each.processor for each in entries):
        cards = [each for each in reading.composition.cards if each.kind == kind]
        for card, entry in zip(cards, (x for x in entries if x.processor == kind), strict=False):
            if comparison.did_nothing(entry):
                why = f": {'; '.join(entry.notes)}" if entry.notes else ""
                yield Remark(card.id, f"It did nothing in the last run{why}.")


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    """Pass every text of an answer through `change`."""
    if isinstance(value, dict):
        return {key: _mapped(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def _told(remarks: Iterable[Remark], reading: Reading) -> list[dict[str, Any]]:
    return [vars(reworded(each, reading)) for each in remarks]


def _failed(who: str, error: Exception) -> Answer:
    traceback.print_exception(error)
    text = f"{who} failed in a way that was not foreseen. The server's log says how."
    return {"problems": [vars(Remark("", text))]}
