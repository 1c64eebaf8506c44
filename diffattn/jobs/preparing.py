"""Checking a job without any weights, and then loading its pipeline."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple, cast

from diffattn import compat
from diffattn.core.generation.stack import Stack
from diffattn.errors import ModelError, SettingError, error_field
from diffattn.families import denoisers_of, family_in, family_of
from diffattn.images import reading
from diffattn.jobs import arguments
from diffattn.jobs.pictures import pictures_of
from diffattn.loading import (
    adapters,
    components,
    devices,
    guiders,
    offloading,
    overrides,
    pipelines,
    schedulers,
)
from diffattn.loading.modular import ModularSpec
from diffattn.loading.pipeline_interface import PipelineInterface, interface_of
from diffattn.loading.pipeline_spec import PipelineSpec
from diffattn.loading.sources import load_errors
from diffattn.protocols import Denoiser, Pipeline
from diffattn.recipe import diffusers_features
from diffattn.recipe.emphasis import stack_of
from diffattn.recipe.model import Recipe
from diffattn.workflows.pipelines import from_pipe

_BUILD_SETTINGS = ("base", "parts", "quantize", "embeddings", "ip_adapter")


class CheckedJob(NamedTuple):
    """A validated recipe, with the spec, interface and quantisation to load its pipeline with."""

    recipe: Recipe
    spec: PipelineSpec
    interface: PipelineInterface  # of the pipeline that will run, without its weights
    quantised: dict[str, str]  # the method, by component


@dataclasses.dataclass
class _LoadedModel:
    """Holds how a pipeline was loaded, and the extra pipelines of its workflows."""

    base_repo: str | None = None  # if it was loaded from a single file
    chooses_offloading: bool = False
    workflow_pipelines: dict[str, Any] = dataclasses.field(default_factory=dict)


_LOADED: weakref.WeakKeyDictionary[Any, _LoadedModel] = weakref.WeakKeyDictionary()


def check(recipe: Recipe) -> CheckedJob:
    """Validate a recipe without loading weights. A single file on the hub is downloaded."""
    stack = stack_of(recipe)
    with reading.using_options(recipe, quiet=True):  # the generation gives the warnings
        pictures = pictures_of(recipe)
        if bool(recipe.ip_adapter) != bool(recipe.reference):
            raise SettingError(
                "`ip_adapter` and `reference`, its picture, need each other. Give both.",
                field="ip_adapter" if recipe.ip_adapter else "reference",
            )
        spec = pipelines.read_spec(recipe.model, recipe.base, recipe.parts)
        interface = interface_of(spec.empty_pipeline())
        interface = interface.for_recipe(recipe, spec.family, spec.config, spec.components)
        arguments.arguments_of(interface, [recipe], pictures)
    for name in interface.unused(recipe, spec.denoisers):
        spec.own.pop(name, None)  # MiniMax H3 has a second denoiser, for other tasks
    adapters.check(recipe, spec, interface.cls)
    own_guiders = guiders.of(interface.pipe)
    own_guiders |= {name: spec.load(name) for name in guiders.NAMES if name in spec.components}
    guiders.for_recipe(recipe, own_guiders)
    for key, name in recipe.workflow.models().items() if recipe.workflow else ():
        _check_workflow_model(name, f"{type(recipe.workflow).__name__}.{key}")
    if recipe.scheduler:
        own = schedulers.own_scheduler(spec, interface)
        schedulers.scheduler_for(recipe, own, interface.code_for(recipe))
    quantised = _check_quantisation(recipe.quantize, spec) if recipe.quantize else {}
    switched = (recipe.cache, recipe.attention, recipe.guider)
    if stack or any(switched) or recipe.negative or recipe.strength:
        models = spec.empty_models(spec.denoisers)
        _check_denoisers(recipe, models, interface, spec.config, own_guiders)
    return CheckedJob(recipe, spec, interface, quantised)


def _check_workflow_model(name: str, field: str) -> None:
    try:
        if isinstance(pipelines.read_spec(name), ModularSpec):
            raise ModelError(f"{name} is modular, and workflows need classic pipelines. Name one.")
    except ModelError as error:
        error.field = field  # and not the recipe's own `model`
        raise


def _check_quantisation(text: str, spec: PipelineSpec) -> dict[str, str]:
    """Return the quantisation method for each component that a recipe's `quantize` covers."""
    method, names = diffusers_features.quantisation(text)
    with error_field("quantize"), load_errors(spec.name):
        for name in names or spec.denoisers:
            components.check_quantisable(name, spec.component(name), method)
    return dict.fromkeys(names or spec.denoisers, method)


def _check_denoisers(
    recipe: Recipe,
    models: Mapping[str, Denoiser],
    interface: PipelineInterface,
    config: Mapping[str, Any],
    own_guiders: guiders.Guiders,
) -> None:
    """Try the recipe's guider, cache, backend and processors on denoisers that need no weights."""
    with contextlib.ExitStack() as undo:
        for model in map(compat.uncompiled, models.values()):
            recipe = arguments.with_advice(interface, recipe, model, config)
            arguments.check_effects(interface, recipe, family_of(type(model)))
            if recipe.guider:
                guiders.check_fits(model, guiders.for_recipe(recipe, own_guiders)["guider"])
            if recipe.cache:
                overrides.enable_cache(undo, interface.pipe, model, recipe)
        if recipe.attention:
            overrides.set_attention(undo, models, recipe.attention)
    if models and (stack := stack_of(recipe)):
        placements = Stack(models, stack).placements
        if recipe.cache and (own := [x.name for x in placements if x.processor.runs_side_passes]):
            raise SettingError(
                f"{own[0]} runs passes of its own, which the cache {recipe.cache} would answer "
                "with what it kept of others. Leave one of them out.",
                field="cache",
            )


def load_for(
    job: CheckedJob | Recipe, device: str | None = None, offload: Any = None, compile: bool = False
) -> Any:
    """Load a job's pipeline with its adapters. A bare recipe is checked first."""
    target = devices.choose_device(device, offload)
    recipe, spec, interface, quantised = check(job) if isinstance(job, Recipe) else job
    offloading.check_mode(offload, interface, {})
    pipe = pipelines.build(spec, target, recipe.dtype, quantised)
    pipe = pipe if isinstance(pipe, interface.cls) else from_pipe(pipe, interface.cls)
    adapters.load(pipe, recipe)
    offloading.place(pipe, target, offload, recipe)
    for model in denoisers_of(pipe).values() if compile else ():
        model.compile_repeated_blocks() if compat.has_repeated_blocks(model) else model.compile()
    _LOADED[pipe] = _LoadedModel(spec.base_repo.repo if spec.header else None, offload is None)
    workflow_pipelines(pipe, recipe, offload)
    return pipe


def make_room(pipe: Pipeline, recipe: Recipe) -> None:
    """Offload more if the recipe needs that, unless the user has placed the pipeline."""
    if _LOADED.get(pipe, _LoadedModel()).chooses_offloading:
        offloading.make_room(pipe, compat.execution_device(pipe), recipe)


def base_of(pipe: Pipeline) -> str | None:
    """Return the base repository of a pipeline that `load_for` loaded from a single file."""
    return _LOADED.get(pipe, _LoadedModel()).base_repo


@contextlib.contextmanager
def adapted(pipe: Pipeline, recipe: Recipe) -> Iterator[Any]:
    """Yield a pipeline for the recipe, made from the user's own, which is restored afterwards."""
    for key in (key for key in _BUILD_SETTINGS if getattr(recipe, key)):
        raise SettingError(
            f"`{key}` says how to build a pipeline, and you gave one. Build it into yours and take "
            "it out of the recipe, or leave `pipe` out.",
            field=key,
        )
    present = [name for name, each in pipe.components.items() if each is not None]
    interface = interface_of(pipe).for_recipe(recipe, family_in(pipe), pipe.config, present)
    adapters.check_loras(recipe, interface.cls, [*denoisers_of(pipe)])
    _check_denoisers(recipe, denoisers_of(pipe), interface, pipe.config, guiders.of(pipe))
    if not isinstance(own := pipe, interface.cls):
        pipe = from_pipe(own, interface.cls)
        pipe.progress_bar = own.progress_bar
    with adapters.temporary_loras(pipe, recipe):
        yield pipe


def workflow_pipelines(pipe: Pipeline, recipe: Recipe, offload: Any = None) -> dict[str, Any]:
    """Load the extra models that the recipe's workflow needs, and return them as pipelines.

    The keys are the workflow settings that name them. They are cached for as long as `pipe` lives.
    """
    if not (names := recipe.workflow and recipe.workflow.models()):
        return {}
    loaded = _LOADED.setdefault(pipe, _LoadedModel()).workflow_pipelines
    for name in set(names.values()) - loaded.keys():
        loaded[name] = pipelines.load(name, compat.execution_device(pipe), recipe.dtype, offload)
        # Front ends show progress and cancel through the main pipeline's bar.
        loaded[name].progress_bar = functools.partial(_progress_bar_of, weakref.ref(pipe))
    return {key: loaded[name] for key, name in names.items()}


def _progress_bar_of(pipe: weakref.ref[Any], *args: Any, **kwargs: Any) -> Any:
    return cast(Any, pipe()).progress_bar(*args, **kwargs)


def pipeline_key(recipe: Recipe) -> Hashable:
    """Return a key that is equal for recipes that can share one loaded pipeline."""
    loras = tuple((lora.name, lora.part) for lora in recipe.loras)
    built = recipe.model_dump_json(include={"model", "dtype", *_BUILD_SETTINGS})
    return built, loras, bool(recipe.image and not recipe.workflow), bool(recipe.control)
