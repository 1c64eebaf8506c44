"""What a recipe switches on for one run, and then off: scheduler, guider, cache and the like."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, cast

import diffusers
import torch

from diffattn import compat
from diffattn.errors import ModelError, SettingError
from diffattn.families import denoisers_of
from diffattn.loading import guiders
from diffattn.protocols import Denoiser, Pipeline, Scheduler
from diffattn.recipe import features
from diffattn.recipe.model import Recipe

_FOR_FLOW = {
    diffusers.EulerDiscreteScheduler: diffusers.FlowMatchEulerDiscreteScheduler,
    diffusers.HeunDiscreteScheduler: diffusers.FlowMatchHeunDiscreteScheduler,
    diffusers.LCMScheduler: diffusers.FlowMatchLCMScheduler,
}


def _require_prediction(scheduler: Any, kind: str) -> None:
    """Schedulers say only in a step which kinds of prediction they take."""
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


def scheduler_for(text: str, own: Scheduler | None) -> Any:
    """From the model's own configuration."""
    if own is None:
        raise ModelError("This pipeline has no scheduler to replace. Leave it out.")
    cls, settings = features.scheduler(text)
    cls, config = cls or cast(Any, type(own)), compat.stated_settings(own.config)
    if is_flow := _is_flow(type(own), config):
        cls = _FOR_FLOW.get(cls, cls)
    known = inspect.signature(cls.__init__).parameters
    if "shift" in settings and "flow_shift" in known:
        settings["flow_shift"] = settings.pop("shift")
    features.check_settings(cls, settings)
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
        made = cls(**{k: x for k, x in config.items() if k in known} | settings)
        if not made.config.get("use_dynamic_shifting"):
            made.from_config(made.config).set_timesteps(2)  # some values are read only here
    except (TypeError, ValueError, NotImplementedError, ImportError) as error:
        raise SettingError(f"Cannot make the scheduler {text!r}: {error}") from None
    if not is_flow:
        _require_prediction(made, (config | settings).get("prediction_type", "epsilon"))
    if settings.keys() & {"shift", "flow_shift"} and made.config.get("use_dynamic_shifting"):
        raise SettingError(
            "This model shifts its timesteps by the picture's size, so `shift` would do nothing. "
            "Add use_dynamic_shifting=false."
        )
    return made


def _is_flow(cls: type, config: Mapping[str, Any]) -> bool:
    return hasattr(cls, "scale_noise") or bool(config.get("use_flow_sigmas"))


def check(recipe: Recipe, models: Mapping[str, Denoiser], pipeline: Any) -> None:
    """By switching them on and off, for which the denoisers need no weights."""
    for model in models.values() if recipe.cache else ():
        with _cache(pipeline, model, recipe):
            pass
    if recipe.attention:
        with _attention(models, recipe.attention):
            pass


@contextlib.contextmanager
def switched(pipe: Pipeline, recipe: Recipe) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.enter_context(guiders.switched(pipe, recipe))
        if recipe.scheduler:
            scheduler = scheduler_for(recipe.scheduler, getattr(pipe, "scheduler", None))
            undo.callback(setattr, pipe, "scheduler", pipe.scheduler)
            pipe.scheduler = scheduler
        if recipe.attention:
            undo.enter_context(_attention(denoisers_of(pipe), recipe.attention))
        for model in denoisers_of(pipe).values() if recipe.cache else ():
            undo.enter_context(_cache(pipe, model, recipe))
        if recipe.reference:
            for layer in (x for model in denoisers_of(pipe).values() for x in model.modules()):
                if scale := getattr(getattr(layer, "processor", None), "scale", None):
                    undo.callback(setattr, layer.processor, "scale", copy.copy(scale))
            pipe.set_ip_adapter_scale(recipe.reference.scale)
        yield


@contextlib.contextmanager
def _attention(models: Mapping[str, Denoiser], text: str) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        try:
            backend = compat.attention_backend([*models.values()], features.attention(text))
            layers = undo.enter_context(backend)
        except (RuntimeError, ImportError) as error:
            raise SettingError(f"Cannot use the attention backend {text}: {error}") from None
        if not layers:
            raise ModelError(
                "This model's attention does not go by backends. Leave `attention` out."
            )
        yield


@contextlib.contextmanager
def _cache(pipe: Any, model: Denoiser, recipe: Recipe) -> Iterator[None]:
    """`pipe` may be a class, if nothing is to run."""
    (cls, settings), model = features.cache(str(recipe.cache)), compat.uncompiled(model)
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
    try:
        if len(compat.model_hooks(model)) == hooks:
            raise SettingError(
                f"The cache {recipe.cache} finds nothing to skip in {type(model).__name__}. Name "
                "the layers in its settings, or choose first-block."
            )
        yield
    finally:
        model.disable_cache()
