"""The handlers of the browser's requests, each of which carries the page's current entries."""

import functools
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from diffattn.errors import DiffAttnError, PromptError, SettingError
from diffattn.images.masks import DoubtfulMask, MaskPart
from diffattn.images.pictures import only_inline
from diffattn.recipe import formats, input_files
from diffattn.recipe.emphasis import without_markup
from diffattn.recipe.formats import VIDEO_SUFFIXES
from diffattn.recipe.model import Recipe
from diffattn.ui import file_cache, results, tokens
from diffattn.ui.capture_warnings import capture_warnings
from diffattn.ui.composing import advice
from diffattn.ui.composing.composition import Composition, ParsedForm
from diffattn.ui.composing.form import Form
from diffattn.ui.composing.media import inline_mask, is_at_hand
from diffattn.ui.composing.wording import Message, reword
from diffattn.ui.job_queue import Answer, Job, JobQueue, failure
from diffattn.ui.model_shape import shape_of
from diffattn.ui.runner import Request, Runner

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
        except Exception as error:  # the browser could not tell it from a lost connection
            return _as_problem(failure(error))

    def check(self, parsed: ParsedForm) -> Answer:
        """Return the mistakes and the notes on the form that can be found without a model."""
        return {
            "problems": parsed.to_browser(parsed.problems),
            "notes": parsed.to_browser(advice.before_run(parsed)),
            "is_checked": True,  # the next check tells whether they are mended
        }

    def tokens(self, parsed: ParsedForm) -> Answer:
        """Return what the model's files tell: the prompts' tokens and its own size.

        It also lists the mistakes and notes that follow from those.
        """
        if "model" not in parsed.settings:
            return {"tokens": {}}
        recipe = self._runner.with_paths(parsed.recipe_of("prompt", *tokens.SETTINGS))
        shown, problems, shape = {}, [], shape_of(recipe)
        notes = [*advice.too_few_tokens(parsed, shape)] if shape else []
        for name, branch in (("prompt", "positive"), ("negative", "negative")):
            if not (text := parsed.settings.get(name)):
                continue
            try:
                shown[name] = tokens.describe(recipe, text, branch)
            except PromptError as error:
                problems.append(Message(name, str(error)))
            except DiffAttnError as error:
                notes.append(Message(name, f"Its tokens cannot be shown. {error}"))
        if "prompt" in shown and (known := tokens.few_words(recipe)):
            typed = re.findall(r"[^\W\d]{2,}", without_markup(recipe, recipe.prompt or ""))
            if unknown := [word for word in typed if word.lower() not in known]:
                text = (
                    f"This model does not know {unknown[0]!r}. It knows only: {', '.join(known)}."
                )
                notes.append(Message("prompt", text))
        return {
            "shape": shape and shape._asdict(),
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

    def generate(self, job_id: str, parsed: ParsedForm, tab: str = "") -> Answer:
        """Queue a comparison under an id that the browser chose."""
        if parsed.problems:
            return self.check(parsed)
        try:
            self.queue.submit(job_id, functools.partial(self._work, parsed, parsed.request()))
        except DiffAttnError as error:
            return {"problems": parsed.to_browser([parsed.locate(error)])}
        return self.poll(job_id, tab)

    def poll(self, job_id: str, tab: str = "") -> Answer:
        return _as_problem(self.queue.poll(job_id, tab))

    def drop(self, job_id: str, tab: str = "") -> Answer:
        self.queue.drop(job_id, tab)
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
            value: Any
            try:
                if kind == "sketch":
                    value = inline_mask(found, part)
                else:
                    value = file_cache.upload_of(str(found), is_picture=kind == "pictures")
            except DoubtfulMask as error:
                return {"warnings": self._reworded([error.doubt], found), "parts": error.parts}
        return {"value": value, "warnings": self._reworded(warnings, found)}

    def open(self, paths: list[str], parsed: ParsedForm) -> Answer:
        """Return the form's values and cards for an uploaded recipe and the files that it names."""
        (path, *inputs), before = _recipe_first(paths), parsed.composition.fields
        at_hand = {each.name: str(each) for each in inputs}
        with capture_warnings() as warnings, file_cache.hiding_folder(path), only_inline(inputs):
            recipe = formats.read(path, finds_inputs=False)
            kept = ["maps"] if "model" in recipe.model_fields_set else ["maps", "model", "base"]
            settings = self._runner.as_offered(recipe).model_dump(mode="json")
            settings = input_files.replaced(settings, lambda x, _: at_hand.get(Path(x).name, x))
            opened = Composition.of(recipe := Recipe.from_settings(settings), Form(self._runner))
        notes = [Message("prompt", text) for text in self._reworded(warnings, path)]
        for name in ("image", "mask"):
            if (file := getattr(recipe, name)) and not is_at_hand(file):
                start = f"It only names its `{name}`"
                if before[name]:  # the visitor may have uploaded it already
                    kept.append(name)
                    notes.append(Message(name, f"{start}, so the one here is kept."))
                elif name == "mask":  # a picture's control shows the name itself
                    notes.append(Message(name, f"{start}. Upload {Path(file).name!r}."))
        opened.fields |= {name: before[name] for name in kept}
        after = ParsedForm(opened, self._runner)
        return {
            "composition": opened.model_dump(),
            "left": after.to_browser(after.problems),  # for the visitor to do
            "name": path.name,
            "notes": after.to_browser(notes),
        }

    def _reworded(self, warnings: list[str], path: Path) -> list[str]:
        labels = Form(self._runner).labels
        return [reword(each.replace(str(path), path.name), labels) for each in warnings]

    def _work(self, parsed: ParsedForm, request: Request, job: Job) -> Answer:
        try:
            with capture_warnings() as warnings:
                job.comparison = comparison = self._runner.compare(request, job.report)
                result = results.describe(comparison, request)
        except DiffAttnError as error:
            return {"problems": parsed.to_browser([parsed.locate(error)])}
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


def _as_problem(answer: Answer) -> Answer:
    return {"problems": [vars(Message("", answer["error"]))]} if "error" in answer else answer


def _recipe_first(uploads: list[str]) -> list[Path]:
    """Copy uploads into one folder, and return their paths, starting with the recipe's."""
    found = [x for x in map(file_cache.find, uploads) if x.suffix.lower() not in VIDEO_SUFFIXES]

    def is_named(file: Path) -> bool:
        names = (file.name.encode(), json.dumps(file.name)[1:-1].encode())
        return any(x in other.read_bytes() for other in found if other != file for x in names)

    if len(recipes := [each for each in found if not is_named(each)]) != 1:
        raise SettingError(
            "Open one recipe or picture, or the .json beside a video, together with the files that "
            "it names. Upload any other file at its own control."
        )
    folder = file_cache.new_path(recipes[0].name).parent
    copies = [Path(shutil.copy(each, folder)) for each in dict.fromkeys([*recipes, *found])]
    file_cache.expire(*copies)
    return copies
