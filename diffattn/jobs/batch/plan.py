"""Turning a prompt file into a checked list of jobs, without loading a model."""

import itertools
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from diffattn.errors import DiffAttnError, PromptError, SettingError
from diffattn.extend import Processor
from diffattn.images.pictures import is_inline
from diffattn.jobs.batch.jobs import Job, Names, Setup
from diffattn.jobs.batch.rows import columns
from diffattn.jobs.batch.rows.columns import Choices
from diffattn.jobs.batch.rows.prompt_file import Row, read_prompt_file
from diffattn.prompts.words import Marked, occurrences
from diffattn.recipe import limits, registry
from diffattn.recipe.emphasis import second_prompts, without_markup
from diffattn.recipe.model import Recipe

_PROBLEMS_SHOWN = 20
_OF_A_JOB = {"prompt", "negative", "seed", "filename"}  # and not of its setup
_ADDED = {"processors", "parts", "args"}  # to those that a row inherits


def plan(
    path: Path,
    recipe: Recipe,
    options: Mapping[str, Any],
    sweeps: Sequence[str] = (),
    encoding: str | None = None,
) -> list[Job]:
    """List a file's jobs. Rows override `options`, then the file's defaults, then `recipe`."""
    swept = columns.read_sweep(list(sweeps))
    recipe.overridden(**options)  # so that a mistake here is not blamed on the file
    try:
        file = read_prompt_file(path, encoding)
        return _Planner(recipe, file.defaults, options, swept).jobs(iter(file.rows))
    except OSError as error:
        raise SettingError(f"Cannot read {path}: {error.strerror}.") from None
    except DiffAttnError as error:
        raise SettingError(f"{path}: {error}") from None


class _Entry(NamedTuple):
    place: str
    choices: Choices
    metadata: dict[str, Any]
    has_own_processors: bool


class _Planner:
    def __init__(
        self, recipe: Recipe, top: Mapping[Any, Any], options: Mapping[str, Any], swept: Choices
    ) -> None:
        choices, self._metadata = columns.read_cells(top)
        fixed = {key: x[0] for key, x in choices.items() if len(x) == 1 and key != "filename"}
        self._base = applied(recipe, fixed).overridden(**options)
        self._sweep = {
            key: values for key, values in choices.items() if key not in {*fixed, *options}
        } | swept
        self._problems: list[str] = []
        self._columns: dict[str, str] = dict.fromkeys(self._metadata, "the top")
        self._setups: dict[str, tuple[Setup, set[type[Processor]]]] = {}
        self._narrowed: dict[object, Setup] = {}
        self._names = Names()
        # By (processor, word), for the processors that rows inherit.
        self._found: set[tuple[str, str]] = set()
        self._missed: dict[tuple[str, str], list[str]] = {}

    def jobs(self, rows: Iterator[Row]) -> list[Job]:
        entries = self._entries(rows)
        self._warn_of_metadata()
        jobs: list[Job] = []
        for entry in entries:
            try:
                for values in itertools.product(*entry.choices.values()):
                    jobs.append(self._job(entry, dict(zip(entry.choices, values, strict=True))))
            except DiffAttnError as error:
                self._add_problem(entry.place, error)
        if self._problems:
            raise SettingError("\n  ".join(self._problems))
        if not jobs:
            raise SettingError("It holds no prompts.")
        self._check_missing_words(len(jobs))
        return jobs

    def _add_problem(self, place: str, error: DiffAttnError) -> None:
        self._problems.append(f"{place}: {error}")
        if len(self._problems) == _PROBLEMS_SHOWN:
            raise SettingError("\n  ".join([*self._problems, "Later rows may have more mistakes."]))

    def _entries(self, rows: Iterator[Row]) -> list[_Entry]:
        """Read every row and count its jobs, so that a huge sweep is refused before it is built."""
        entries, count, values, setups, seen = [], 0, 0, 0, set()
        for place, cells in rows:
            if cells is None or cells == "":
                continue
            try:
                if isinstance(cells, SettingError):
                    raise cells
                own, metadata = columns.read_cells(
                    cells if isinstance(cells, dict) else {"prompt": cells}
                )
            except DiffAttnError as error:
                self._add_problem(place, error)
                continue
            for name in metadata:
                self._columns.setdefault(name, place)
            choices = self._sweep | own
            count += math.prod(map(len, choices.values()))
            values += len(choices) + len(self._metadata) + len(metadata)
            shared = {key: each for key, each in own.items() if key not in _OF_A_JOB}
            if (key := hash(repr(shared))) not in seen:
                seen.add(key)
                setups += math.prod(len(x) for name, x in choices.items() if name not in _OF_A_JOB)
            try:
                columns.check_count(count)
                limits.check(setups, limits.SETUPS, "combinations of settings", "Split the file")
                limits.check(values, limits.VALUES, "values in all rows", "Split the file")
            except SettingError as error:
                raise SettingError(f"{place}: {error}") from None
            entries.append(_Entry(place, choices, self._metadata | metadata, "processors" in own))
        return entries

    def _warn_of_metadata(self) -> None:
        if not (names := [*self._columns]):
            return
        shown = ", ".join(f"{name[:40]!r}" for name in names[:_PROBLEMS_SHOWN])
        more = f" and {len(names) - _PROBLEMS_SHOWN:,} more" * (len(names) > _PROBLEMS_SHOWN)
        hints = [
            f" Did you mean {near!r} for {name!r} ({self._columns[name]})?"
            for name in names[:100]
            if name != "name" and len(name) < 40 and (near := columns.near_setting(name))
        ]
        warnings.warn(
            f"Kept as metadata, with no effect on the outputs: {shown}{more}.{''.join(hints)}",
            stacklevel=2,
        )

    def _job(self, entry: _Entry, settings: dict[str, Any]) -> Job:
        prompt = settings.pop("prompt", self._base.prompt)
        negative = settings.pop("negative", self._base.negative)
        seed = settings.pop("seed", self._base.seed)
        filename = settings.pop("filename", None)
        if not prompt:
            others = f" It has {', '.join(map(repr, entry.metadata))}." if entry.metadata else ""
            raise SettingError(f"There is no prompt.{others} Give one, or remove the row.")
        setup = self._setup_for_prompt(entry, settings, prompt, negative)
        name, seed = self._names.take(setup, prompt, negative, seed, filename)
        return Job(name, prompt, negative, seed, setup, entry.metadata, entry.place, filename)

    def _setup(self, settings: dict[str, Any]) -> tuple[Setup, set[type[Processor]]]:
        """Validate a row's settings on top of the batch's defaults, and return them as a Setup.

        Also return the classes of the processors that the row itself lists.
        """
        if (key := repr(settings)) not in self._setups:
            listed: Sequence[Processor] = ()
            if texts := settings.get("processors"):
                settings["processors"] = listed = Recipe(processors=texts).processors
            recipe = applied(self._base, settings)
            if recipe.strength == 1 and not recipe.image:  # how ComfyUI says "from noise"
                recipe = recipe.changed(strength=None)
            recipe.check_pictures()
            roles = {
                "to start from": recipe.image,
                "as a mask": recipe.mask,
                "to guide by": recipe.control and recipe.control.image,
                "to refer to": recipe.reference and recipe.reference.image,
            }
            for role, source in roles.items():
                if source and not (is_inline(source) or os.path.isfile(os.path.expanduser(source))):
                    raise SettingError(f"There is no picture {source!r} {role}.")
            self._setups[key] = Setup(recipe), set(map(type, listed))
        return self._setups[key]

    def _setup_for_prompt(
        self, entry: _Entry, settings: dict[str, Any], prompt: str, negative: str | None
    ) -> Setup:
        """Return a row's Setup, in which processors target only words that its prompts contain.

        Processors from the batch's defaults drop a missing word. If the row itself lists the
        processor, a missing word raises a PromptError.
        """
        setup, listed = self._setup(settings)
        texts = {"positive": without_markup(setup.recipe, prompt), "negative": ""}
        for text in (x for each in setup.recipe.processors for x in each.drawn_prompts()):
            texts["positive"] += f" | {without_markup(setup.recipe, text)}"
        if negative:
            texts["negative"] = without_markup(setup.recipe, negative)
        for name, text in second_prompts(setup.recipe).items() if setup.recipe.args else ():
            side = "negative" if name.startswith("negative") else "positive"
            texts[side] += f" | {without_markup(setup.recipe, str(text))}"
        absent = []
        for index, word, branch in setup.words:
            kind = type(setup.recipe.processors[index])
            if any(_has(text, word) for each, text in texts.items() if branch in (each, "both")):
                self._found.add((kind.__name__, word))
            elif entry.has_own_processors and kind in listed:
                raise PromptError(f"{kind.__name__} needs {word!r}, which is not in the prompt.")
            else:
                self._missed.setdefault((kind.__name__, word), []).append(entry.place)
                absent.append((index, word))
        if not absent:
            return setup
        if (key := (setup, *absent)) not in self._narrowed:
            kept = [
                registry.without_words(each, words) if words else each
                for index, each in enumerate(setup.recipe.processors)
                for words in [[word for at, word in absent if at == index]]
            ]
            stack = [each for each in kept if each is not None]
            self._narrowed[key] = Setup(setup.recipe.changed(processors=stack))
        return self._narrowed[key]

    def _check_missing_words(self, jobs: int) -> None:
        for (processor, word), places in self._missed.items():
            if (processor, word) not in self._found:
                raise PromptError(f"{processor} needs {word!r}, which is in none of the prompts.")
            warnings.warn(
                f"{processor} goes without {word!r} in the {len(places):,} of {jobs:,} jobs whose "
                f"prompts lack it, first at {places[0]}.",
                stacklevel=2,
            )


def applied(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    """Return the recipe with a row's settings, whose keys may be METHOD.key or args.key."""
    plain = {key: value for key, value in settings.items() if "." not in key}
    is_cleared = plain.get("processors") == []
    recipe = recipe.overridden(**plain) if plain.keys() & _ADDED else recipe.changed(**plain)
    if is_cleared:
        recipe = recipe.changed(processors=())
    for path in sorted(settings.keys() - plain.keys()):
        name, _, key = path.partition(".")
        if name == "args":
            recipe = recipe.overridden(args={key: settings[path]})
        else:
            recipe = recipe.with_setting(name, key, settings[path])
    return recipe


def _has(text: str, word: str) -> bool:
    return f" {word} " in text or bool(occurrences(word, Marked(text)))
