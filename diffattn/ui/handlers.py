"""The handlers of the browser's requests, each of which carries the page's current entries."""

import functools
import shutil
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from diffattn.errors import DiffAttnError, PromptError, SettingError
from diffattn.images.masks import DoubtfulMask, MaskPart
from diffattn.images.pictures import only_inline, read_rgba
from diffattn.recipe import formats, large_pictures
from diffattn.recipe.formats import VIDEO_SUFFIXES
from diffattn.recipe.model import Recipe
from diffattn.ui import file_cache, results, tokens
from diffattn.ui.capture_warnings import capture_warnings
from diffattn.ui.composing import advice
from diffattn.ui.composing.composition import Composition, ParsedForm
from diffattn.ui.composing.form import Form
from diffattn.ui.composing.media import inline_mask
from diffattn.ui.composing.wording import Message, reword
from diffattn.ui.job_queue import Answer, Job, JobQueue
from diffattn.ui.runner import Cancelled, Request, Runner, files_of

HANDLERS = ("check", "tokens", "export", "generate", "poll", "drop", "maps", "upload", "open")


class Handlers:
    """Has one method for each kind of question that the browser asks."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self.queue = runner, JobQueue()

    def answer(self, question: dict[str, Any]) -> Answer:
        """Call the handler that `question["ask"]` names, and hide the server's folders."""
        cache = str(file_cache.folder())
        return _map_texts(
            self._answer(question),
            lambda text: text if text.startswith(cache) else self._runner.without_folders(text),
        )

    def _answer(self, question: dict[str, Any]) -> Answer:
        try:
            if (name := question.pop("ask")) not in HANDLERS:
                raise SettingError("The server has changed. Reload the page.")
            if "composition" in question:
                given = Composition.model_validate(question.pop("composition"))
                with capture_warnings():  # a run gives the same ones
                    question["parsed"] = ParsedForm(given, self._runner)
            return getattr(self, name)(**question)
        except DiffAttnError as error:
            return {"problems": [vars(Message("", str(error)))]}
        except Exception as error:  # the browser could not tell it from a lost connection
            return _failed("The server", error)

    def check(self, parsed: ParsedForm) -> Answer:
        """Return the mistakes and the notes on the form that can be found without a model."""
        return {
            "problems": parsed.to_browser(parsed.problems),
            "notes": parsed.to_browser(advice.before_run(parsed)),
            "is_checked": True,  # the next check tells whether they are mended
        }

    def tokens(self, parsed: ParsedForm) -> Answer:
        """Return a dict that shows the page how the prompt and the negative prompt are tokenized.

        It also lists any errors and notes from tokenizing them.
        """
        shown, problems, notes = {}, [], []
        valid = {name: x for name, x in parsed.settings.items() if name in tokens.SETTINGS}
        if "model" not in valid:
            return {"tokens": {}}
        recipe = Recipe.from_settings(valid | {"processors": parsed.processors})
        recipe = self._runner.with_paths(recipe)
        for name, branch in (("prompt", "positive"), ("negative", "negative")):
            if not (text := parsed.settings.get(name)):
                continue
            try:
                shown[name] = tokens.describe(recipe, text, branch)
            except PromptError as error:
                problems.append(Message(name, str(error)))
            except DiffAttnError as error:
                notes.append(Message(name, f"Its tokens cannot be shown. {error}"))
        return {
            "tokens": shown,
            "problems": parsed.to_browser(problems),
            "notes": parsed.to_browser(notes),
        }

    def export(self, parsed: ParsedForm) -> Answer:
        """Return the current settings as a recipe, as Python and as a command."""
        if parsed.problems:
            return self.check(parsed)
        request = parsed.request()
        return {"exports": results.exports(request.recipe, request)}

    def generate(self, job_id: str, parsed: ParsedForm) -> Answer:
        """Queue a comparison under an id that the browser chose."""
        if parsed.problems:
            return self.check(parsed)
        try:
            self.queue.submit(job_id, functools.partial(self._work, parsed, parsed.request()))
        except DiffAttnError as error:
            return {"problems": parsed.to_browser([parsed.locate(error)])}
        return self.poll(job_id)

    def poll(self, job_id: str) -> Answer:
        return self.queue.poll(job_id)

    def drop(self, job_id: str) -> Answer:
        self.queue.drop(job_id)
        return {}

    def maps(self, job_id: str, word: str) -> Answer:
        """Return {"sides": ...}: a job's plain and processed outputs with `word`'s map overlaid."""
        if not ((job := self.queue.jobs.get(job_id)) and job.comparison):
            raise SettingError("The server no longer has these maps. Generate again.")
        return {"sides": results.maps(job.comparison, word)}

    def upload(self, path: str, kind: str, part: MaskPart | None = None) -> Answer:
        """Read an uploaded file, and return a dict of the value for its input widget and warnings.

        `kind` "pictures" adds a preview, and "sketch" reads the file's `part` as a mask. For an
        ambiguous mask, the dict has the "parts" to choose from and no value.
        """
        found = file_cache.find(path)
        with capture_warnings() as warnings, file_cache.hiding_folder(found):
            value: Any = {"name": found.name, "path": str(found)}
            if kind == "pictures":
                value["preview"] = file_cache.save_preview(read_rgba(found))
            elif kind == "sketch":
                try:
                    value = inline_mask(found, part)
                except DoubtfulMask as error:
                    return {"warnings": self._reworded([error.doubt], found), "parts": error.parts}
        return {"value": value, "warnings": self._reworded(warnings, found)}

    def open(self, paths: list[str], parsed: ParsedForm) -> Answer:
        """Return the form's values and cards that an uploaded recipe or picture specifies."""
        path, before = self._recipe_among(paths), parsed.composition.fields
        with capture_warnings() as warnings, file_cache.hiding_folder(path), only_inline():
            recipe = formats.read(path, finds_inputs=False)
            opened = Composition.of(self._runner.as_offered(recipe), Form(self._runner))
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
        after = ParsedForm(opened, self._runner)
        return {
            "composition": opened.model_dump(),
            "left": after.to_browser(after.problems),  # for the visitor to do
            "name": path.name,
            "warnings": self._reworded(warnings, path),
        }

    def _recipe_among(self, uploads: list[str]) -> Path:
        """Copy a recipe and its large pictures into one folder, and return the recipe's path."""
        found = [x for x in map(file_cache.find, uploads) if x.suffix.lower() not in VIDEO_SUFFIXES]
        pictures = [each for each in found if large_pictures.FILE_NAME.fullmatch(each.name)]
        if len(recipes := [each for each in found if each not in pictures]) != 1:
            raise SettingError("Open one recipe or picture, or the .json beside a video.")
        path = file_cache.new_path(recipes[0].name)
        file_cache.expire(*(Path(shutil.copy(each, path.parent)) for each in found))
        return path

    def _reworded(self, warnings: list[str], path: Path) -> list[str]:
        labels = Form(self._runner).labels
        return [reword(each.replace(str(path), path.name), labels) for each in warnings]

    def _work(self, parsed: ParsedForm, request: Request, job: Job) -> Answer:
        try:
            with capture_warnings() as warnings:
                job.comparison = comparison = self._runner.compare(request, job.report)
                result = results.describe(comparison, request)
        except Cancelled:
            raise
        except DiffAttnError as error:
            return {"problems": parsed.to_browser([parsed.locate(error)])}
        except Exception as error:  # whatever a pipeline does, the page stays usable
            return _failed("The model", error)
        labels = parsed.labels()
        result["report"] = reword(result["report"], labels)
        result["warnings"] = [reword(x, labels) for x in (*warnings, comparison.note) if x]
        return {"result": result, "notes": parsed.to_browser(advice.after_run(parsed, comparison))}


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Pass every text of an answer through `change`."""
    if isinstance(value, dict):
        return {key: _map_texts(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def _failed(who: str, error: Exception) -> Answer:
    traceback.print_exception(error)
    text = f"{who} failed in a way that was not foreseen. The server's log says how."
    return {"problems": [vars(Message("", text))]}
