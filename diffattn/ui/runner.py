"""Checks a visitor's request against what the page offers, and runs it plain and processed."""

import contextlib
import dataclasses
import itertools
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from tqdm import tqdm

from diffattn.core.steps.modular import progress_owners
from diffattn.errors import ModelError, SettingError, suggest
from diffattn.extend import Settings, Workflow
from diffattn.extend.report import Entry
from diffattn.images.pictures import is_inline, only_inline
from diffattn.jobs import preparing
from diffattn.jobs.compare import timed_run
from diffattn.jobs.outputs.result import Result
from diffattn.jobs.plain import acting_in, plain_of
from diffattn.loading import devices, sources
from diffattn.loading.pipeline_interface import interface_of
from diffattn.loading.pipeline_spec import NO_PART
from diffattn.processors.analysis.maps import Maps
from diffattn.processors.analysis.observer import Observer
from diffattn.processors.words.emphasis import Emphasis
from diffattn.prompts.words import Word
from diffattn.protocols import Pipeline
from diffattn.recipe import input_files, registry, stored
from diffattn.recipe.emphasis import prompts_of, texts_of, unweighted, without_markup
from diffattn.recipe.model import OPTIONS, Recipe
from diffattn.ui.sparse_pattern import PatternRecorder

MOST_WORDS = 100
# The settings that may only name what was given at launch, and what messages call each.
_OFFERED = {
    "model": "model",
    "loras": "LoRA",
    "embeddings": "embedding",
    "parts": "part",
    "base": "base",
    "ip_adapter": "IP-Adapter",
}

Progress = Callable[[float, str], object]  # takes the share that is done, and a text


class Cancelled(Exception):
    """A progress callback raises this to stop a comparison."""


class Request(NamedTuple):
    """Holds what a visitor asks to have run."""

    recipe: Recipe
    uploads: frozenset[Path] = frozenset()  # the only files that the recipe may name
    wants_maps: bool = True
    wants_plain: bool = True


class Side(NamedTuple):
    """Holds the plain or the processed half of a comparison."""

    result: Result
    seconds: float
    maps: dict[str, tuple[Observer, str]]  # by what the page calls each


class Comparison(NamedTuple):
    """Holds the plain and the processed result of one seed."""

    plain: Side
    processed: Side  # the same, if nothing in the recipe acts or no plain run is wanted
    pattern: PatternRecorder
    note: str

    def labels(self) -> list[str]:
        """List the labels of the attention maps that both runs recorded."""
        return [label for label in self.processed.maps if label in self.plain.maps]

    def did_nothing(self, entry: Entry) -> bool:
        """Return whether the processor of this report entry had no effect in any step.

        Emphasis has an effect whenever a prompt has markup, even if it edited no attention.
        """
        recipe = self.processed.result.recipe
        has_markup = any(without_markup(recipe, text) != text for text in texts_of(recipe))
        return not (entry.steps or (entry.processor == Emphasis.__name__ and has_markup))


class WordMaps(Maps):
    """Records maps like `Maps`, but accepts words that do not reach the model."""

    def required_words(self) -> Sequence[Word]:
        return ()


class Runner:
    """Runs the web page's generation requests one at a time, and keeps the last pipeline loaded."""

    def __init__(
        self,
        models: Sequence[str] = (),
        loras: Sequence[str] = (),
        embeddings: Sequence[str] = (),
        parts: Sequence[str] = (),
        bases: Sequence[str] = (),
        ip_adapters: Sequence[str] = (),
        device: str | None = None,
        dtype: str | None = None,
        offload: str | None = None,
        compile: bool = False,
    ) -> None:
        bundled = [f"demo:{folder.name}" for folder in sorted(sources.DEMOS.iterdir())]
        models = [*dict.fromkeys([*models, *bundled])]
        parts = [re.sub(r"^\w+=", "", each) for each in parts]
        self._names: dict[str, str] = {}  # by path, what visitors call each local file on offer
        given = (models, loras, embeddings, parts, bases, ip_adapters)
        self.offers = dict(zip(_OFFERED, map(self._offer, given), strict=True))
        model = self.offers["model"][0]
        is_file = Path(model).suffix.lower() in sources.WEIGHTS
        base = self.offers["base"][0] if bases and is_file else None
        self.default = Recipe(model=model, base=base, dtype=dtype, seed=0)
        self._machine = (device, offload, compile)
        self._lock = threading.Lock()
        self._loaded: dict[Hashable, Any] = {}

    def _offer(self, sources: Sequence[str]) -> list[str]:
        """Return the names that the page shows for these paths or hub ids, and remember them.

        A local path is shown without its folders.
        """
        self._names = input_files.bare_names(
            [*self._names, *input_files.paths_in({"model": [*sources]})]
        )
        return [self._names.get(each, each) for each in sources]

    def with_paths(self, recipe: Recipe) -> Recipe:
        """Return the recipe with the bare names of offered files replaced by their paths."""
        return _renamed(recipe, {name: path for path, name in self._names.items()})

    def without_folders(self, text: str) -> str:
        """Rewrite a message for a visitor, so that it shows no path of a file on offer."""
        return input_files.without_folders(text, self._names)

    def check_access(self, request: Request) -> None:
        """Refuse whatever would make the server read something that it was not given."""
        for settings in (request.recipe, *request.recipe.methods):
            for _, reason in self.not_offered(settings):
                raise SettingError(reason)
        # An output would hold the digest of a file that any text of its recipe happens to name.
        found = input_files.paths_in(request.recipe.model_dump(mode="json"))
        offered = {*self._names, *itertools.chain(*self.offers.values())}
        named = [*_files_of(request.recipe), *(each for each in found if each not in offered)]
        if any(Path(each) not in request.uploads for each in named):
            raise SettingError("This page reads no files that a recipe names. Upload them.")

    def not_offered(self, settings: Settings) -> Iterator[tuple[str, str]]:
        """Yield each setting that names something not given at launch, with a message for it."""
        for setting, kind, name in _sources_in(settings):
            if self._names.get(name, name) not in self.offers[kind]:
                reason = (
                    f"This page does not offer the {_OFFERED[kind]} {name!r}; it would have to be "
                    f"named with --{OPTIONS[kind].flag} at launch."
                )
                yield setting, f"{reason} {suggest(name, self.offers[kind])}"

    def as_offered(self, recipe: Recipe) -> Recipe:
        """Replace the paths of files on offer in a recipe with the names that the page shows."""
        return _renamed(recipe, self._names)

    def pipeline(self, recipe: Recipe) -> Any:
        """Return a recipe's pipeline. Only the latest is kept, since two real models seldom fit."""
        recipe = self.with_paths(recipe)
        if (key := preparing.pipeline_key(recipe)) not in self._loaded:
            checked = preparing.check(recipe)  # a mistake must not cost the model that is loaded
            self._loaded.clear()
            devices.free_memory()
            self._loaded[key] = preparing.load_for(checked, *self._machine)
            input_files.digests(stored.paths_of(recipe))  # so that no run's time includes that
            if base := preparing.base_of(self._loaded[key]):  # the outputs name it
                self.offers["base"] = [*dict.fromkeys(self.offers["base"] + self._offer([base]))]
        return self._loaded[key]

    def compare(self, request: Request, progress: Progress) -> Comparison:
        """Run a request with its methods and without them, and call `progress` at each step."""
        self.check_access(request)
        with self._lock, only_inline(request.uploads):
            progress(0, f"Loading {request.recipe.model}")
            pipe = self.pipeline(request.recipe)
            try:
                return _compare(
                    pipe, request._replace(recipe=self.with_paths(request.recipe)), progress
                )
            except BaseException:
                interface_of(pipe).release()
                raise


def _renamed(recipe: Recipe, names: Mapping[str, str]) -> Recipe:
    """Return the recipe with its models, adapters and components renamed as `names` maps them."""
    keys = {key for key, _, name in _sources_in(recipe) if name in names}
    changes = input_files.replaced(
        recipe.model_dump(mode="json", include=keys), lambda x, _: names.get(x, x)
    )
    if recipe.workflow:
        models = {key: names.get(name, name) for key, name in recipe.workflow.models().items()}
        changes["workflow"] = recipe.workflow.model_copy(update=models)
    return recipe.changed(**changes)


def _sources_in(settings: Settings) -> Iterator[tuple[str, str, str]]:
    """Yield (setting, kind, name) for each model or file that `settings` would load.

    `kind` is a key of `_OFFERED`, such as "model" or "loras".
    """
    if isinstance(settings, Workflow):
        yield from ((key, "model", name) for key, name in settings.models().items())
    if isinstance(settings, Recipe):
        names: dict[str, Sequence[str | None]] = {
            "model": [settings.model],
            "loras": [each.name for each in settings.loras],
            "embeddings": settings.embeddings,
            "parts": [name for name in settings.parts.values() if name != NO_PART],
            "base": [settings.base or None],
            "ip_adapter": [settings.ip_adapter or None],
        }
        yield from ((key, key, name) for key in names for name in names[key] if name is not None)


def _files_of(recipe: Recipe) -> list[str]:
    """List the files that a recipe names, for pictures or anything else."""
    pictures: list[Any] = [recipe.image, recipe.mask]
    pictures += [each.image for each in (recipe.control, recipe.reference) if each]
    pictures += [getattr(x, name) for x in recipe.methods for name in registry.picture_settings(x)]
    others = input_files.leaves([method.model_dump() for method in recipe.methods])
    return [
        *(each for each in input_files.leaves(pictures) if each and not is_inline(each)),
        *(str(each) for each in others if isinstance(each, PurePath)),
    ]


def _with_named_upload(result: Result, recipe: Recipe) -> Result:
    """Return the result with its embedded starting picture replaced by a name and a digest."""
    if not (recipe.image and is_inline(recipe.image)):
        return result
    return dataclasses.replace(
        result,
        recipe=result.recipe.changed(image=stored.START_NAME),
        inputs=result.inputs | {stored.START_NAME: stored.pixel_digest(recipe.image)},
        later=tuple(_with_named_upload(each, recipe) for each in result.later),
    )


def _words_of(recipe: Recipe) -> list[str]:
    text = " ".join(prompts_of(unweighted(recipe)))
    return [*dict.fromkeys(re.findall(r"\w+", text.lower()))][:MOST_WORDS]


def _has_map(result: Result, observer: Observer, label: str) -> bool:
    """Tell whether any output has a non-zero map for `label`. A truncated word has none."""
    places = {each.place_in(observer) for each in result.outputs} - {None}
    return any(observer[label][place].any() for place in places)


def _compare(pipe: Pipeline, request: Request, progress: Progress) -> Comparison:
    recipe, _, wants_maps, wants_plain = request
    titles = ["Processed", "Plain"][: 1 + wants_plain] if acting_in(recipe) else ["Plain"]

    def side(number: int, recipe: Recipe, words: list[str]) -> Side:
        def on_step(step: int, steps: int) -> None:
            progress((number + step / steps) / len(titles), f"{titles[number]}: {step} of {steps}")

        with _reporting_steps(pipe, on_step):
            return _generate(pipe, recipe, words)

    words, note, pattern = _words_of(recipe) if wants_maps else [], "", PatternRecorder()
    is_sparse = any(each.required_kernel() == "own" for each in recipe.processors)
    # The processed one goes first, so that a mistake shows at once.
    with pattern if is_sparse and wants_plain else contextlib.nullcontext():
        try:
            processed = side(0, recipe, words)
        except (ModelError, SettingError) as error:
            if not words:
                raise
            words, note = [], f"There are no word maps. {error}"
            processed = side(0, recipe, words)
    if len(titles) == 1:
        return Comparison(processed, processed, pattern, note)
    plain = plain_of(recipe)
    # Observers of its own, since each holds only its latest generation.
    watching = [each.from_settings(dict(each)) for each in plain.processors]
    plain = plain.changed(seed=processed.result.recipe.seed, processors=watching)
    return Comparison(side(1, plain, words), processed, pattern, note)


def _generate(pipe: Pipeline, recipe: Recipe, words: list[str]) -> Side:
    own = [WordMaps(words=tuple(words))] if words else []
    result, seconds = timed_run(pipe, recipe, own)
    # A workflow reports on every processor that it was given.
    entries = tuple(x for x in result.report.entries if x.processor != WordMaps.__name__)
    result = dataclasses.replace(result, report=dataclasses.replace(result.report, entries=entries))
    maps = {
        label if each in own else f"{type(each).__name__}: {label}": (each, label)
        for each in (*own, *recipe.processors)
        if isinstance(each, Observer) and each.has_maps
        for label in each.labels
        if _has_map(result, each, label)
    }
    return Side(_with_named_upload(result, recipe), seconds, maps)


@contextlib.contextmanager
def _reporting_steps(pipe: Pipeline, on_step: Callable[[int, int], None]) -> Iterator[None]:
    """Call `on_step` from the progress bar, which every pipeline has, unlike a step callback."""
    with contextlib.ExitStack() as undo:
        for owner in progress_owners(pipe):
            owner.progress_bar = lambda iterable=None, total=None: _Bar(on_step, iterable, total)
            undo.callback(delattr, owner, "progress_bar")
        yield


class _Bar(tqdm):
    def __init__(self, on_step: Callable[[int, int], None], iterable: Any, total: Any) -> None:
        super().__init__(iterable, total=total, disable=True)
        self._on_step, self._steps = on_step, total or len(iterable)
        self.update(0)

    def __iter__(self) -> Iterator[Any]:
        for item in self.iterable:
            yield item
            self.update()

    def update(self, n: int = 1) -> None:
        self.n += n
        self._on_step(min(self.n, self._steps), max(1, self._steps))
