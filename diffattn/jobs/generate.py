"""Running recipes: one, or several compatible ones in one call of the pipeline."""

import contextlib
import dataclasses
import functools
import gc
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, cast

import torch
from PIL import Image

from diffattn import compat
from diffattn.core.attach.api import attach
from diffattn.core.vocabulary.processor import Processor
from diffattn.core.vocabulary.report import Report
from diffattn.errors import DiffAttnError, ModelError, SettingError
from diffattn.images.heat import as_image
from diffattn.jobs.arguments import (
    arguments_of,
    check_runnable,
    makes_video,
    parameters_of,
    pictures_of,
    with_defaults,
)
from diffattn.jobs.models import embeddings, loading, loras
from diffattn.jobs.outputs.result import Result
from diffattn.jobs.recipes.emphasis import stack_of, without_markup
from diffattn.jobs.recipes.settings import RecipeSettings
from diffattn.protocols import Pipeline
from diffattn.workflows.base import WorkflowOutput
from diffattn.workflows.pipelines import image_to_image

# What a CPU, MPS or a CUDA library says in a plain RuntimeError.
_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")
_FURTHER: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()


class OutOfMemory(ModelError):
    pass


class SharedNoise(ModelError):
    """The pipeline drew noise for a whole batch from no row's generator."""


def load_for(recipe: RecipeSettings, device: str | None = None, offload: Any = None) -> Any:
    """The recipe's pipeline, with its adapters. Checks that need no weights come first."""
    stack_of(recipe)
    pictures_of(recipe)
    pipe = loading.load(recipe.model, device, recipe.dtype, offload)
    check_runnable(pipe)
    if _starts_from_image(recipe) and "image" not in parameters_of(pipe):
        pipe = image_to_image(pipe)
    if recipe.loras:
        loras.load(pipe, recipe.loras)
    embeddings.load(pipe, recipe.embeddings)
    _further_models(pipe, recipe, offload)
    return pipe


def _further_models(pipe: Pipeline, recipe: RecipeSettings, offload: Any = None) -> dict[str, Any]:
    """The pipelines that the workflow names, by setting. They last as long as `pipe`."""
    if not (names := recipe.workflow and recipe.workflow.models()):
        return {}
    loaded = _FURTHER.setdefault(pipe, {})
    for name in set(names.values()) - loaded.keys():
        loaded[name] = loading.load(name, compat.execution_device(pipe), recipe.dtype, offload)
    for each in loaded.values():
        each.progress_bar = functools.partial(_progress_bar, weakref.ref(pipe))
    return {key: loaded[name] for key, name in names.items()}


def _progress_bar(of: "weakref.ref[Any]", *args: Any, **kwargs: Any) -> Any:
    """The main pipeline's, by which front ends show progress and cancel."""
    return cast(Any, of()).progress_bar(*args, **kwargs)


def _starts_from_image(recipe: RecipeSettings) -> bool:
    return bool(recipe.image) and not recipe.workflow


def free_memory() -> None:
    gc.collect()
    if torch.accelerator.is_available():
        torch.get_device_module().empty_cache()


def pipeline_key(recipe: RecipeSettings) -> Hashable:
    """Equal for recipes that can share what `load_for` returns."""
    names = tuple(lora.name for lora in recipe.loras)
    return recipe.model, recipe.dtype, names, recipe.embeddings, _starts_from_image(recipe)


def call_key(recipe: RecipeSettings) -> Hashable:
    """Equal for recipes that can share a call of `generate_together`."""
    shared = recipe.model_dump_json(exclude={"prompt", "negative", "seed"})
    return shared, len(stack_of(recipe)), recipe.negative is None, bool(recipe.negative)


def runs_alone(pipe: Pipeline, recipe: RecipeSettings) -> bool:
    """Whether the recipe could come out otherwise among others."""
    # Pipelines differ in how they pair pictures with prompts and generators.
    if recipe.image or recipe.workflow:
        return True
    if not stack_of(recipe):
        return False
    # A word that is truncated away is an error alone, but not beside a prompt that keeps it.
    length = getattr(parameters_of(pipe).get("max_sequence_length"), "default", None)
    return any(
        len(part.tokenize(without_markup(recipe, text))) + 2
        > min(part.model_max_length, length or part.model_max_length)
        for part in pipe.components.values()
        if hasattr(part, "model_max_length")
        for text in filter(None, (recipe.prompt, recipe.negative))
    )


def generate(pipe: Pipeline, recipe: RecipeSettings, observers: Sequence[Processor] = ()) -> Result:
    """`observers` are attached as well, and stay out of the stored recipe and the report."""
    return generate_together(pipe, [recipe], observers)[0]


def generate_together(
    pipe: Pipeline, recipes: Sequence[RecipeSettings], observers: Sequence[Processor] = ()
) -> list[Result]:
    """The recipes have one `call_key`. Each result is what its recipe gives alone."""
    recipes = [with_defaults(pipe, each) for each in recipes]
    first, arguments = recipes[0], arguments_of(pipe, recipes)
    if first.loras:
        loras.set_scales(pipe, first.loras)
    stack = [*first.processors, *observers]
    arguments |= _further_models(pipe, first)
    with _explaining_errors(pipe), _own_global_noise(recipes, compat.execution_device(pipe)):
        if first.workflow:
            (only,) = recipes
            return [_of_workflow(pipe, only, first.workflow.run(pipe, *stack, **arguments))]
        with attach(pipe, *stack) if stack else contextlib.nullcontext() as run:
            output = pipe(**arguments)
    report = run.report() if run else Report(())
    report = dataclasses.replace(report, entries=report.entries[: len(first.processors)])
    results = []
    for place, made in enumerate(output.frames if makes_video(pipe) else output.images):
        # The processors that ran are those that hold the maps.
        recipe = recipes[place].changed(processors=first.processors)
        results.append(Result(*_resolved(pipe, recipe, made), report, place))
    return results


def _of_workflow(pipe: Pipeline, recipe: RecipeSettings, outcome: WorkflowOutput) -> Result:
    results = []
    for place, made in enumerate(outcome.pictures, -len(outcome.pictures)):
        watched = _frames(pipe, outcome.watched[place]) if outcome.watched else None
        results.append(Result(*_resolved(pipe, recipe, made), outcome.report, place, watched))
    first, *later = results
    extras = {name: _frames(pipe, made) for name, made in outcome.extras.items()}
    return dataclasses.replace(first, later=tuple(later), extras=extras)


def _frames(pipe: Pipeline, made: Any) -> list[Image.Image]:
    return [as_image(frame) for frame in (made if makes_video(pipe) else [made])]


def _resolved(
    pipe: Pipeline, recipe: RecipeSettings, made: Any
) -> tuple[list[Image.Image], RecipeSettings]:
    """A picture's or a clip's frames, and the recipe with what only they can tell."""
    frames = _frames(pipe, made)
    # A workflow may return a user's picture at another size than the one that it works at.
    size = None if recipe.workflow and (recipe.image or recipe.workflow.resizes) else frames[0].size
    length = (recipe.frames or len(frames)) if makes_video(pipe) else None
    return frames, recipe.changed(size=recipe.size or size, frames=length)


@contextlib.contextmanager
def _explaining_errors(pipe: Pipeline) -> Iterator[None]:
    try:
        yield
    except DiffAttnError:
        raise
    except ValueError as error:  # how pipelines refuse their arguments
        raise SettingError(f"{type(pipe).__name__} refused these settings: {error}") from error
    except (MemoryError, RuntimeError) as error:
        is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (is_typed or any(words in str(error).lower() for words in _NO_MEMORY)):
            raise
        raise OutOfMemory(
            "The device ran out of memory. Try a smaller size, or on a GPU sequential offloading."
        ) from error


@contextlib.contextmanager
def _own_global_noise(recipes: Sequence[RecipeSettings], device: torch.device) -> Iterator[None]:
    """Some samplers are given no generator and use torch's global one, so seed that too."""
    sources: list[Any] = [torch]
    with contextlib.ExitStack() as undo:
        if device.type != "cpu":
            sources.append(torch.get_device_module(device))
            undo.enter_context(torch.accelerator.device_index(device.index))
        for source in sources:
            undo.callback(source.set_rng_state, source.get_rng_state())
        # Another seed than the generator's, or the first noise added would equal the latents.
        seed = (recipes[0].seed or 0) ^ 0x9E3779B9
        for seeded in (torch.default_generator, *sources[1:]):
            seeded.manual_seed(seed)
        before = [source.get_rng_state() for source in sources]
        yield
        after = [source.get_rng_state() for source in sources]
        if len(recipes) > 1 and not all(map(torch.equal, before, after)):
            raise SharedNoise("This sampler draws one noise for a batch. Run its rows one by one.")
