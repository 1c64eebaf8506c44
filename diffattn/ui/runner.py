"""What the page's visitors may run, and running it: plain and processed, one visitor at a time."""

import contextlib
import dataclasses
import re
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from tqdm import tqdm

from diffattn.core.steps.modular import progress_owners
from diffattn.errors import DiffAttnError, ModelError, SettingError, suggest
from diffattn.extend import Settings, Workflow
from diffattn.extend.report import Entry
from diffattn.images.pictures import is_inline, only_inline
from diffattn.jobs import generate, preparing
from diffattn.jobs.compare import acting_in, plain_of
from diffattn.jobs.outputs.result import Result
from diffattn.loading import devices, sources
from diffattn.loading.interface import interface_of
from diffattn.loading.spec import NO_PART
from diffattn.processors.analysis.maps import Maps
from diffattn.processors.analysis.observer import Observer
from diffattn.processors.words.emphasis import Emphasis
from diffattn.prompts.words import Word
from diffattn.protocols import Pipeline
from diffattn.recipe import catalogue, inputs, stored
from diffattn.recipe.emphasis import prompts_of, texts_of, unweighted, without_markup
from diffattn.recipe.model import Recipe
from diffattn.ui.pattern import PatternRecorder

MOST_WORDS = 100

Progress = Callable[[float, str], object]


class Cancelled(Exception):
    pass


@dataclasses.dataclass(eq=False)
class Order:
    recipe: Recipe
    uploads: frozenset[Path] = frozenset()  # the only files that it may name
    wants_maps: bool = True
    is_cancelled: bool = False
    is_over: bool = False


class Side(NamedTuple):
    result: Result
    seconds: float
    maps: dict[str, tuple[Observer, str]]  # by what the page calls each


class Comparison(NamedTuple):
    plain: Side
    processed: Side  # the same, if nothing in the recipe acts
    pattern: PatternRecorder
    note: str

    def labels(self) -> list[str]:
        """Of the maps that both sides have."""
        return [label for label in self.processed.maps if label in self.plain.maps]

    def did_nothing(self, entry: Entry) -> bool:
        """Emphasis may act on the text or its embeddings, and then edits no step."""
        recipe = self.processed.result.recipe
        has_markup = any(without_markup(recipe, text) != text for text in texts_of(recipe))
        return not (entry.steps or (entry.processor == Emphasis.__name__ and has_markup))


class _PromptMaps(Maps):
    """Maps of whichever words reach the model."""

    def required_words(self) -> Sequence[Word]:
        return ()


class Studio:
    def __init__(
        self,
        models: Sequence[str] = (),
        loras: Sequence[str] = (),
        embeddings: Sequence[str] = (),
        device: str | None = None,
        dtype: str | None = None,
        offload: str | None = None,
        compile: bool = False,
        parts: Sequence[str] = (),
        bases: Sequence[str] = (),
        ip_adapters: Sequence[str] = (),
    ) -> None:
        bundled = [f"demo:{folder.name}" for folder in sorted(sources.DEMOS.iterdir())]
        parts = [re.sub(r"^\w+=", "", each) for each in parts]
        self._names: dict[str, str] = {}  # by path, what visitors call each local file on offer
        self.models = self._offer([*dict.fromkeys([*models, *bundled])])
        self.loras, self.embeddings = self._offer(loras), self._offer(embeddings)
        self.parts, self.bases = self._offer(parts), self._offer(bases)
        self.ip_adapters = self._offer(ip_adapters)
        is_file = Path(self.models[0]).suffix.lower() in sources.WEIGHTS
        base = self.bases[0] if bases and is_file else None
        self.default = Recipe(model=self.models[0], base=base, dtype=dtype, seed=0)
        self._machine = (device, offload, compile)
        self._turn = threading.Lock()
        self._loaded: dict[Hashable, Any] = {}

    def _offer(self, sources: Sequence[str]) -> list[str]:
        """Return the names under which visitors see these sources, without any folders."""
        self._names = inputs.bare_names([*self._names, *inputs.paths_in({"model": [*sources]})])
        return [self._names.get(each, each) for each in sources]

    def with_paths(self, recipe: Recipe) -> Recipe:
        """Give a visitor's recipe the paths of the files on offer that it names."""
        return _renamed(recipe, {name: path for path, name in self._names.items()})

    def without_folders(self, text: str) -> str:
        """Rewrite a message for a visitor, so that it shows no path of a file on offer."""
        return inputs.without_folders(text, self._names)

    def vet(self, order: Order) -> None:
        """Refuse whatever would make the server read something that it was not given."""
        for settings in (order.recipe, *order.recipe.methods):
            for _, reason in self.not_offered(settings):
                raise SettingError(reason)
        if any(Path(each) not in order.uploads for each in files_of(order.recipe)):
            raise SettingError("This page reads no files that a recipe names. Upload them.")

    def not_offered(self, settings: Settings) -> Iterator[tuple[str, str]]:
        """Each setting of a recipe or a method that names what was not named at launch, and why."""
        offers = {
            "model": self.models,
            "LoRA": self.loras,
            "embedding": self.embeddings,
            "part": self.parts,
            "base": self.bases,
            "IP-Adapter": self.ip_adapters,
        }
        for setting, kind, name in _sources_in(settings):
            if self._names.get(name, name) not in offers[kind]:
                yield (
                    setting,
                    (
                        f"This page does not offer the {kind} {name!r}; it would have to be named "
                        f"with --{kind.lower()} at launch. {suggest(name, offers[kind])}"
                    ),
                )

    def as_offered(self, recipe: Recipe) -> Recipe:
        """Replace the paths of files on offer in a recipe with the names that the page shows."""
        return _renamed(recipe, self._names)

    def pipeline(self, recipe: Recipe) -> Any:
        """One is kept, since two real models seldom fit."""
        recipe = self.with_paths(recipe)
        if (key := preparing.pipeline_key(recipe)) not in self._loaded:
            checked = preparing.check(recipe)  # a mistake must not cost the model that is loaded
            self._loaded.clear()
            devices.free_memory()
            self._loaded[key] = preparing.load_for(checked, *self._machine)
            inputs.digests(stored.paths_of(recipe))  # so that no run's time includes that
            if base := preparing.base_of(self._loaded[key]):  # the outputs name it
                self.bases = [*dict.fromkeys([*self.bases, *self._offer([base])])]
        return self._loaded[key]

    def compare(self, order: Order, progress: Progress) -> Comparison:
        self.vet(order)
        recipe = order.recipe
        with self._turn, only_inline():
            if order.is_cancelled:
                raise Cancelled
            progress(0, f"Loading {recipe.model}")
            run = _Run(self.pipeline(recipe), order, progress, 2 if acting_in(recipe) else 1)
            try:
                return run.compare(self.with_paths(recipe))
            except BaseException:
                interface_of(run.pipe).release()
                raise


def _renamed(recipe: Recipe, names: Mapping[str, str]) -> Recipe:
    """Change the names of what would be loaded for a recipe."""
    keys = {key for key, _, name in _sources_in(recipe) if name in names}
    changes = inputs.replaced(
        recipe.model_dump(mode="json", include=keys), lambda x, _: names.get(x, x)
    )
    if recipe.workflow:
        models = {key: names.get(name, name) for key, name in recipe.workflow.models().items()}
        changes["workflow"] = recipe.workflow.model_copy(update=models)
    return recipe.changed(**changes)


def _sources_in(settings: Settings) -> Iterator[tuple[str, str, str]]:
    """What would be loaded for it: the setting, the kind and the name."""
    if isinstance(settings, Workflow):
        yield from ((key, "model", name) for key, name in settings.models().items())
    if isinstance(recipe := settings, Recipe):
        yield "model", "model", recipe.model
        yield from (("loras", "LoRA", each.name) for each in recipe.loras)
        yield from (("embeddings", "embedding", name) for name in recipe.embeddings)
        yield from (("parts", "part", name) for name in recipe.parts.values() if name != NO_PART)
        yield from (("base", "base", name) for name in [recipe.base] if name)
        yield from (("ip_adapter", "IP-Adapter", name) for name in [recipe.ip_adapter] if name)


def files_of(recipe: Recipe) -> list[str]:
    """Those that it names, for pictures or anything else."""
    pictures = [
        recipe.image,
        recipe.mask,
        *(x.image for x in (recipe.control, recipe.reference) if x),
    ]
    for method in recipe.methods:
        pictures += _leaves([getattr(method, name) for name in catalogue.picture_settings(method)])
    others = _leaves([method.model_dump() for method in recipe.methods])
    return [
        *(each for each in pictures if each and not is_inline(each)),
        *(str(each) for each in others if isinstance(each, PurePath)),
    ]


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = [*value.values(), *(key for key in value if isinstance(key, PurePath))]
    if isinstance(value, list | tuple | set | frozenset):
        return [leaf for each in value for leaf in _leaves(each)]
    return [value]


def with_named_upload(result: Result, recipe: Recipe) -> Result:
    """Make a result name the starting picture that `recipe` holds, as it would name any file."""
    if not recipe.image:
        return result
    return dataclasses.replace(
        result,
        recipe=result.recipe.changed(image=stored.START_NAME),
        inputs=result.inputs | {stored.START_NAME: stored.pixel_digest(recipe.image)},
        later=tuple(with_named_upload(each, recipe) for each in result.later),
    )


def _words_of(recipe: Recipe) -> list[str]:
    text = " ".join(prompts_of(unweighted(recipe)))
    return [*dict.fromkeys(re.findall(r"\w+", text.lower()))][:MOST_WORDS]


def _has_map(result: Result, observer: Observer, label: str) -> bool:
    """A word that was truncated away has none, and nor has one that only a by-product shows."""
    places = {each.place_in(observer) for each in result.outputs} - {None}
    return any(observer[label][place].any() for place in places)


class _Run:
    def __init__(self, pipe: Pipeline, order: Order, progress: Progress, passes: int) -> None:
        self.pipe, self._order, self._progress, self._passes = pipe, order, progress, passes

    def compare(self, recipe: Recipe) -> Comparison:
        words, note = _words_of(recipe) if self._order.wants_maps else [], ""
        pattern = PatternRecorder()
        is_sparse = any(each.required_kernel() == "own" for each in recipe.processors)
        # The processed one goes first, so that a mistake shows at once.
        with pattern if is_sparse else contextlib.nullcontext():
            try:
                processed = self._side(recipe, words, 0)
            except DiffAttnError as error:
                if not words or not isinstance(error, ModelError | SettingError):
                    raise
                words, note = [], f"There are no word maps. {error}"
                processed = self._side(recipe, words, 0)
        if self._passes == 1:
            return Comparison(processed, processed, pattern, note)
        plain = plain_of(recipe)
        # Observers of its own, since each holds only its latest generation.
        watching = [each.from_settings(dict(each)) for each in plain.processors]
        plain = plain.changed(seed=processed.result.recipe.seed, processors=watching)
        return Comparison(self._side(plain, words, 1), processed, pattern, note)

    def _side(self, recipe: Recipe, words: list[str], number: int) -> Side:
        own = [_PromptMaps(words=tuple(words))] if words else []
        start = time.perf_counter()
        with self._watching(number, "Processed" if number + 1 < self._passes else "Plain"):
            result = generate.generate(self.pipe, recipe, own)
        seconds = time.perf_counter() - start
        maps = {
            label if each in own else f"{type(each).__name__}: {label}": (each, label)
            for each in (*own, *recipe.processors)
            if isinstance(each, Observer) and each.has_maps
            for label in each.labels
            if _has_map(result, each, label)
        }
        return Side(with_named_upload(result, recipe), seconds, maps)

    @contextlib.contextmanager
    def _watching(self, number: int, label: str) -> Iterator[None]:
        """Through the progress bar, which every pipeline has, unlike a step callback."""

        def on_step(step: int, steps: int) -> None:
            if self._order.is_cancelled:
                raise Cancelled
            self._progress((number + step / steps) / self._passes, f"{label}: {step} of {steps}")

        def bar(iterable: Any = None, total: Any = None) -> _Bar:
            return _Bar(on_step, iterable, total)

        with contextlib.ExitStack() as undo:
            for owner in progress_owners(self.pipe):
                owner.progress_bar = bar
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
