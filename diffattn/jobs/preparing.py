"""From a recipe to its pipeline. Whatever can be checked without weights is checked first."""

import contextlib
import functools
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple, cast

from diffattn import compat
from diffattn.core.generation.stack import Stack
from diffattn.errors import ModelError, SettingError
from diffattn.families import denoisers_of, family_in, family_of
from diffattn.families.base import Family
from diffattn.images import reading
from diffattn.jobs import arguments, modular_calls, pictures
from diffattn.loading import (
    components,
    devices,
    embeddings,
    guiders,
    ip_adapter,
    loras,
    overrides,
    pipelines,
)
from diffattn.loading.sources import explained
from diffattn.loading.spec import Blueprint
from diffattn.protocols import Denoiser, Pipeline
from diffattn.recipe import features
from diffattn.recipe.emphasis import stack_of
from diffattn.recipe.model import Recipe
from diffattn.workflows.pipelines import check_classic, class_from_picture, from_pipe

_BUILT_IN = ("base", "parts", "quantize", "embeddings", "ip_adapter")  # settings, to a pipeline
_FURTHER: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()
_BASES: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()


class Checked(NamedTuple):
    blueprint: Blueprint
    pipeline: Any  # the class that is to run, or a modular pipeline without its parts
    quantised: dict[str, str]  # the method, by part


def check(recipe: Recipe) -> Checked:
    """It reads configurations and headers. Single files in repositories are downloaded."""
    stack = stack_of(recipe)
    with reading.using_options(recipe, quiet=True):  # the run says what it assumes
        pictures.pictures_of(recipe)
    if bool(recipe.ip_adapter) != bool(recipe.reference):
        raise SettingError("`ip_adapter` and `reference`, its picture, need each other. Give both.")
    blueprint = Blueprint.of(recipe.model, recipe.base, recipe.parts)
    cls = _class_for(recipe, blueprint.pipeline, blueprint.family, blueprint.index)
    with reading.using_options(recipe, quiet=True):
        arguments.arguments_of(cls, [recipe])
    if blueprint.modular:
        modular_calls.check_parts(cls, recipe, [*blueprint.present, *blueprint.parts])
        for name in set(blueprint.denoisers) - modular_calls.parts_used(cls, recipe):
            blueprint.leave_out(name)  # MiniMax H3 has a second one, for other tasks
    kind = type(cls) if blueprint.modular else cls
    loras.check(recipe.loras, kind, blueprint.denoisers)
    loras.check_regions(recipe.loras, recipe.processors)
    embeddings.check(recipe.embeddings, kind)
    guiders.made(recipe, own_guiders := pipelines.guiders_of(blueprint))
    if recipe.ip_adapter:
        ip_adapter.add_encoder(blueprint, recipe.ip_adapter)
    for name in recipe.workflow.models().values() if recipe.workflow else ():
        if Blueprint.of(name).modular:
            raise ModelError(f"{name} is modular, and workflows need classic pipelines. Name one.")
    with explained(recipe.model):
        if recipe.scheduler:
            own = getattr(cls, "scheduler", None)  # some blocks make their own
            if "scheduler" in blueprint.present:
                own = blueprint.class_of("scheduler").from_config(blueprint.config("scheduler"))
            overrides.scheduler_for(recipe.scheduler, own)
        method, names = features.quantisation(recipe.quantize) if recipe.quantize else ("", [])
        quantised = dict.fromkeys(names or blueprint.denoisers if method else (), method)
        for name in quantised:
            components.check_quantisable(name, blueprint.part(name), method)
    switched = (recipe.cache, recipe.attention, recipe.guider)
    if stack or any(switched) or recipe.negative or recipe.strength:
        _check_on(pipelines.empty_denoisers(blueprint), recipe, cls, blueprint.index, own_guiders)
    return Checked(blueprint, cls, quantised)


def _check_on(
    models: Mapping[str, Denoiser],
    recipe: Recipe,
    cls: Any,
    config: Mapping[str, Any],
    own_guiders: guiders.Guiders,
) -> None:
    for model in map(compat.uncompiled, models.values()):
        recipe = arguments.with_advice(recipe, arguments.checkpoint_of(recipe, model, config), cls)
        arguments.check_effects(recipe, cls, family_of(type(model)))
        if recipe.guider:
            guiders.check_on(model, guiders.made(recipe, own_guiders)["guider"])
    overrides.check(recipe, models, cls)
    if models and (stack := stack_of(recipe)):
        placements = Stack(models, stack).placements
        if recipe.cache and (own := [x.name for x in placements if x.processor.runs_side_passes]):
            raise SettingError(
                f"{own[0]} runs passes of its own, which the cache {recipe.cache} would answer "
                "with what it kept of others. Leave one of them out."
            )


def _class_for(recipe: Recipe, cls: Any, family: Family, config: Mapping[str, Any]) -> Any:
    arguments.check_runnable(cls)
    if compat.is_modular(cls):  # its arguments choose among its blocks
        if recipe.workflow:
            check_classic(recipe.workflow, cls)
        return cls
    is_taken = recipe.control and arguments.control_argument(cls) == "image"
    if _starts_from_image(recipe) and (is_taken or "image" not in arguments.parameters_of(cls)):
        return class_from_picture(cls, family, config)
    return cls


def _starts_from_image(recipe: Recipe) -> bool:
    return bool(recipe.image) and not recipe.workflow


def load_for(
    recipe: Recipe, device: str | None = None, offload: Any = None, compile: bool = False
) -> Any:
    """The recipe's pipeline, with its adapters."""
    target = devices.choose_device(device)
    devices.check_offload(offload, target)
    blueprint, cls, quantised = check(recipe)
    devices.check_offload(offload, target, is_modular=bool(blueprint.modular))
    pipe = pipelines.build(blueprint, target, recipe.dtype, quantised)
    pipe = pipe if blueprint.modular or isinstance(pipe, cls) else from_pipe(pipe, cls)
    if recipe.loras:
        loras.load(pipe, recipe.loras)
    embeddings.load(pipe, recipe.embeddings)
    if recipe.ip_adapter:
        ip_adapter.load(pipe, recipe.ip_adapter)
    may_group = not (recipe.workflow or any(x.runs_side_passes for x in recipe.processors))
    devices.place(pipe, target, offload, blueprint.family.is_video, may_group)
    for model in denoisers_of(pipe).values() if compile else ():
        model.compile_repeated_blocks() if compat.has_repeated_blocks(model) else model.compile()
    if blueprint.header:
        _BASES[pipe] = blueprint.home.place
    further_models(pipe, recipe, offload)
    return pipe


def base_of(pipe: Pipeline) -> str | None:
    """The repository that `load_for` found for its single file."""
    return _BASES.get(pipe)


@contextlib.contextmanager
def borrowing(pipe: Pipeline, recipe: Recipe) -> Iterator[Any]:
    """A pipeline for the recipe from the user's own, which is left as it was found."""
    if built_in := [name for name in _BUILT_IN if getattr(recipe, name)]:
        raise SettingError(
            f"`{built_in[0]}` says how to build a pipeline, and you gave one. Build it into yours "
            "and take it out of the recipe, or leave `pipe` out."
        )
    is_modular = compat.is_modular(pipe)
    cls = _class_for(recipe, pipe if is_modular else type(pipe), family_in(pipe), pipe.config)
    if is_modular:
        present = [name for name, part in pipe.components.items() if part is not None]
        modular_calls.check_parts(pipe, recipe, present)
    loras.check(recipe.loras, type(pipe) if is_modular else cls, [*denoisers_of(pipe)])
    _check_on(denoisers_of(pipe), recipe, cls, pipe.config, guiders.of(pipe))
    running = pipe if is_modular or isinstance(pipe, cls) else from_pipe(pipe, cls)
    if running is not pipe:
        running.progress_bar = pipe.progress_bar
    with loras.borrowed(running, recipe.loras):
        yield running


def further_models(pipe: Pipeline, recipe: Recipe, offload: Any = None) -> dict[str, Any]:
    """The pipelines that the workflow names, by setting. They last as long as `pipe`."""
    if not (names := recipe.workflow and recipe.workflow.models()):
        return {}
    loaded = _FURTHER.setdefault(pipe, {})
    for name in set(names.values()) - loaded.keys():
        loaded[name] = pipelines.load(name, compat.execution_device(pipe), recipe.dtype, offload)
    for each in loaded.values():
        each.progress_bar = functools.partial(_progress_bar, weakref.ref(pipe))
    return {key: loaded[name] for key, name in names.items()}


def _progress_bar(of: "weakref.ref[Any]", *args: Any, **kwargs: Any) -> Any:
    """The main pipeline's, by which front ends show progress and cancel."""
    return cast(Any, of()).progress_bar(*args, **kwargs)


def pipeline_key(recipe: Recipe) -> Hashable:
    """Equal for recipes that can share what `load_for` returns."""
    names = tuple((lora.name, lora.part) for lora in recipe.loras)
    built = recipe.model_dump_json(include={"model", "dtype", *_BUILT_IN})
    return built, names, _starts_from_image(recipe), bool(recipe.control)
