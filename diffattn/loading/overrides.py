"""Switching a recipe's scheduler, guiders, cache and attention backend on for one generation."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from diffattn import compat
from diffattn.errors import ModelError, SettingError, error_field
from diffattn.families import denoisers_of
from diffattn.loading import guiders, schedulers
from diffattn.loading.pipeline_interface import interface_of
from diffattn.protocols import Denoiser, Pipeline
from diffattn.recipe import diffusers_features
from diffattn.recipe.model import Recipe


@contextlib.contextmanager
def switched(pipe: Pipeline, recipe: Recipe) -> Iterator[None]:
    """Apply the recipe's scheduler, guiders, backend, cache and IP-Adapter scale in this block."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(guiders.switched(pipe, recipe))
        if recipe.scheduler:
            own, code = getattr(pipe, "scheduler", None), interface_of(pipe).code_for(recipe)
            scheduler = schedulers.scheduler_for(recipe, own, code)
            undo.callback(setattr, pipe, "scheduler", pipe.scheduler)
            pipe.scheduler = scheduler
        if recipe.attention:
            set_attention(undo, denoisers_of(pipe), recipe.attention)
        for model in denoisers_of(pipe).values() if recipe.cache else ():
            enable_cache(undo, pipe, model, recipe)
        if recipe.reference:
            for layer in (x for model in denoisers_of(pipe).values() for x in model.modules()):
                if scale := getattr(getattr(layer, "processor", None), "scale", None):
                    undo.callback(setattr, layer.processor, "scale", copy.copy(scale))
            pipe.set_ip_adapter_scale(recipe.reference.scale)
        yield


@error_field("attention")
def set_attention(undo: contextlib.ExitStack, models: Mapping[str, Denoiser], text: str) -> None:
    """Make the denoisers use the named attention backend until `undo` closes."""
    try:
        backend = compat.attention_backend([*models.values()], diffusers_features.attention(text))
        layers = undo.enter_context(backend)
    except (RuntimeError, ImportError) as error:
        raise SettingError(f"Cannot use the attention backend {text}: {error}") from None
    if not layers:
        raise ModelError("This model's attention does not go by backends. Leave `attention` out.")


@error_field("cache")
def enable_cache(undo: contextlib.ExitStack, pipe: Any, model: Denoiser, recipe: Recipe) -> None:
    """Turn on the recipe's cache until `undo` closes. If nothing runs, `pipe` may be a class."""
    (cls, settings), model = diffusers_features.cache(str(recipe.cache)), compat.uncompiled(model)
    if not hasattr(model, "enable_cache"):
        raise ModelError(f"diffusers has no cache for {type(model).__name__}. Leave it out.")
    known, hooks = inspect.signature(cls).parameters, len(compat.model_hooks(model))
    if "current_timestep_callback" in known and "current_timestep" not in dir(pipe):
        raise ModelError(f"The cache {recipe.cache} cannot follow this pipeline. Choose another.")
    offered = {
        "current_timestep_callback": lambda: pipe.current_timestep,
        "num_inference_steps": recipe.steps or 1,
    }
    try:
        model.enable_cache(cls(**{k: x for k, x in offered.items() if k in known} | settings))
    except (TypeError, ValueError) as error:
        raise SettingError(f"Cannot use the cache {recipe.cache!r}: {error}") from None
    undo.callback(model.disable_cache)
    if len(compat.model_hooks(model)) == hooks:
        raise SettingError(
            f"The cache {recipe.cache} finds nothing to skip in {type(model).__name__}. Name the "
            "layers in its settings, or choose first-block."
        )
