"""Switching a recipe's scheduler, guiders, cache and attention backend on for one generation."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, cast

import diffusers
import torch

from diffattn import compat
from diffattn.errors import ModelError, SettingError, error_field
from diffattn.families import denoisers_of
from diffattn.loading import guiders
from diffattn.protocols import Denoiser, Pipeline, Scheduler
from diffattn.recipe import diffusers_features
from diffattn.recipe.model import Recipe

_FLOW_VERSIONS = {
    diffusers.EulerDiscreteScheduler: diffusers.FlowMatchEulerDiscreteScheduler,
    diffusers.HeunDiscreteScheduler: diffusers.FlowMatchHeunDiscreteScheduler,
    diffusers.LCMScheduler: diffusers.FlowMatchLCMScheduler,
}


def _require_prediction(scheduler: Any, kind: str) -> None:
    """Raise unless the scheduler takes this `prediction_type`, which only a trial step shows."""
    takes_it = scheduler.config.get("prediction_type", "epsilon") == kind
    if takes_it and kind != "epsilon":
        trial, x = scheduler.from_config(scheduler.config), torch.ones(1, 1, 2, 2)
        trial.set_timesteps(2)
        try:
            with torch.random.fork_rng(devices=[]):
                if hasattr(trial, "scale_model_input"):
                    trial.scale_model_input(x, trial.timesteps[0])
                trial.step(x, trial.timesteps[0], x)
        except (TypeError, ValueError, NotImplementedError) as error:
            takes_it = "prediction_type" not in str(error)
    if not takes_it:
        raise SettingError(
            f"{type(scheduler).__name__} does not fit this model, whose prediction is {kind!r}. "
            'Choose Euler, DDIM or "DPM++ 2M".'
        )


@error_field("scheduler")
def scheduler_for(text: str, own: Scheduler | None) -> Any:
    """Build the scheduler that `text` names, starting from the configuration of the model's own."""
    if own is None:
        raise ModelError("This pipeline has no scheduler to replace. Leave it out.")
    cls, settings = diffusers_features.scheduler(text)
    cls, config = cls or cast(Any, type(own)), compat.stated_settings(own.config)
    if is_flow := _is_flow(type(own), config):
        cls = _FLOW_VERSIONS.get(cls, cls)
    known = inspect.signature(cls.__init__).parameters
    if "shift" in settings and "flow_shift" in known:
        settings["flow_shift"] = settings.pop("shift")
    diffusers_features.check_settings(cls, settings)
    if is_flow and "use_flow_sigmas" in known and not config.get("use_flow_sigmas"):
        shift = config.get("shift", 1.0)
        config |= {
            "use_flow_sigmas": True,
            "prediction_type": "flow_prediction",
            "flow_shift": shift,
        }
    elif is_flow and "shift" in known and "shift" not in config:
        config["shift"] = config.get("flow_shift", 1.0)
    if is_flow != _is_flow(cls, {key: x for key, x in config.items() if key in known}):
        raise SettingError(
            f"{cls.__name__} does not fit this model, which predicts {'a' if is_flow else 'no'} "
            f'flow. Choose Euler, UniPC or "DPM++ 2M".'
        )
    try:
        new = cls(**{k: x for k, x in config.items() if k in known} | settings)
        if not new.config.get("use_dynamic_shifting"):
            new.from_config(new.config).set_timesteps(2)  # some values are read only here
    except (TypeError, ValueError, NotImplementedError, ImportError) as error:
        raise SettingError(f"Cannot make the scheduler {text!r}: {error}") from None
    if not is_flow:
        _require_prediction(new, (config | settings).get("prediction_type", "epsilon"))
    if settings.keys() & {"shift", "flow_shift"} and new.config.get("use_dynamic_shifting"):
        raise SettingError(
            "This model shifts its timesteps by the picture's size, so `shift` would do nothing. "
            "Add use_dynamic_shifting=false."
        )
    return new


def _is_flow(cls: type, config: Mapping[str, Any]) -> bool:
    return hasattr(cls, "scale_noise") or bool(config.get("use_flow_sigmas"))


@contextlib.contextmanager
def switched(pipe: Pipeline, recipe: Recipe) -> Iterator[None]:
    """Apply the recipe's scheduler, guiders, backend, cache and IP-Adapter scale in this block."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(guiders.switched(pipe, recipe))
        if recipe.scheduler:
            scheduler = scheduler_for(recipe.scheduler, getattr(pipe, "scheduler", None))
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
