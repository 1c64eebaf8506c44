"""Building the scheduler that a recipe names, and telling without weights whether it fits."""

import contextlib
import copy
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import diffusers
import numpy as np
import torch

from diffattn import compat
from diffattn.errors import ModelError, SettingError, error_field, refuse_if
from diffattn.families import published
from diffattn.loading.pipeline_interface import PipelineInterface
from diffattn.loading.pipeline_spec import PipelineSpec
from diffattn.loading.sources import load_errors
from diffattn.protocols import Scheduler
from diffattn.recipe import diffusers_features
from diffattn.recipe.diffusers_features import PLAIN_SAMPLERS
from diffattn.recipe.model import Recipe

_FLOW_VERSIONS = {
    diffusers.EulerDiscreteScheduler: diffusers.FlowMatchEulerDiscreteScheduler,
    diffusers.HeunDiscreteScheduler: diffusers.FlowMatchHeunDiscreteScheduler,
    diffusers.LCMScheduler: diffusers.FlowMatchLCMScheduler,
}
# A trial samples numbers of this mean and deviation, for which the exact denoiser is known.
_MEAN, _DEVIATION, _TRIAL_STEPS = 0.4, 0.25, 20
_LAST_SIGMA = 0.01  # a flow that ends above this leaves visible noise


def fitting_names(own: Scheduler, code: str, among: Iterable[str]) -> list[str]:
    """Return the scheduler names in `among` that `scheduler_for` would accept."""
    names = []
    for name in among:
        with contextlib.suppress(SettingError):
            _checked(name, own, code)
            names.append(name)
    return names


@error_field("scheduler")
def own_scheduler(spec: PipelineSpec, interface: PipelineInterface) -> Scheduler | None:
    """Return the scheduler that a model will have once it is loaded."""
    if "scheduler" not in spec.own:
        return getattr(interface.pipe, "scheduler", None)  # some blocks make their own
    with load_errors(spec.name):
        own = spec.from_config("scheduler")
    return own.from_config(own.config, **published.scheduler_changes(spec.header))


@error_field("scheduler")
def scheduler_for(recipe: Recipe, own: Scheduler | None, code: str = "") -> Any:
    """Build a recipe's scheduler from the model's own. Raise if it would draw no picture.

    `code` is the source of the pipeline's call, which alone tells how it uses a scheduler.
    """
    if own is None:
        raise ModelError("This pipeline has no scheduler to replace. Leave it out.")
    try:
        return _checked(text := str(recipe.scheduler), own, code, recipe.steps)
    except _Misfit as error:
        misfit = error
    others = [f'"{x}"' for x in fitting_names(own, code, PLAIN_SAMPLERS) if x != text]
    remedy = f"Choose from {', '.join(others)}, or leave it out." if others else "Leave it out."
    refusal = SettingError(f"The scheduler {text!r} does not fit {misfit}. {remedy}")
    if misfit.scheduler is None:
        raise refusal
    refuse_if(recipe.strict, refusal)
    return misfit.scheduler


class _Misfit(SettingError):
    """Says what a scheduler does not fit, and why.

    It holds the scheduler if that would run and only draw poorly, for a recipe that is not strict.
    """

    def __init__(self, cause: str, scheduler: Any = None) -> None:
        super().__init__(cause)
        self.scheduler = scheduler


def _checked(text: str, own: Any, code: str, steps: int | None = None) -> Any:
    """Build the scheduler that `text` names from the settings of `own`, and try it out."""
    cls, settings = diffusers_features.scheduler(text)
    cls, config = cls or cast(Any, type(own)), compat.stated_settings(own.config)
    if is_flow := _is_flow(type(own), config):
        cls = _FLOW_VERSIONS.get(cls, cls)
    known = inspect.signature(cls.__init__).parameters
    if "shift" in settings and "flow_shift" in known:
        settings["flow_shift"] = settings.pop("shift")
    diffusers_features.check_settings(cls, settings)
    if is_flow and "use_flow_sigmas" in known and not config.get("use_flow_sigmas"):
        flow = {"prediction_type": "flow_prediction", "flow_shift": config.get("shift", 1.0)}
        config |= flow | {"use_flow_sigmas": True}
    elif is_flow and "shift" in known and "shift" not in config:
        config["shift"] = config.get("flow_shift", 1.0)
    kept = {key: x for key, x in config.items() if key in known}
    if is_flow != _is_flow(cls, kept) or (
        config.get("invert_sigmas") and "invert_sigmas" not in kept
    ):
        raise _Misfit(f"this model, which predicts {'a' if is_flow else 'no'} flow")
    try:
        new = cls(**kept | settings)
        if not new.config.get("use_dynamic_shifting"):
            copy.deepcopy(new).set_timesteps(2)  # some values are read only here
    except Exception as error:  # schedulers raise many kinds
        raise SettingError(f"Cannot make the scheduler {text!r}: {error}") from None
    if settings.keys() & {"shift", "flow_shift"} and new.config.get("use_dynamic_shifting"):
        raise SettingError(
            "This model shifts its timesteps by the picture's size, so `shift` would do nothing. "
            "Add use_dynamic_shifting=false."
        )
    # Such settings correct what the model's own scheduler says of the model.
    is_restated = any(re.match("beta_|trained_betas|rescale_betas", key) for key in settings)
    kind = "flow" if is_flow else (config | settings).get("prediction_type", "epsilon")
    _require_samples(new, new if is_restated else own, kind, code, steps)
    return new


def _is_flow(cls: type, config: Mapping[str, Any]) -> bool:
    return "scale_noise" in dir(cls) or bool(config.get("use_flow_sigmas"))


def _require_samples(new: Any, own: Any, kind: str, code: str, steps: int | None) -> None:
    """Raise unless the scheduler, called as the pipeline does, samples well in a trial."""
    name, has_levels = type(new).__name__, kind == "flow" or hasattr(own, "alphas_cumprod")
    if "scheduler.scale_noise(" in code and not hasattr(new, "scale_noise"):
        raise _Misfit("this pipeline, since it cannot start from a picture")
    if not has_levels or own.config.get("invert_sigmas"):  # so no trial can be made
        if hasattr(new, "precondition_inputs") != hasattr(own, "precondition_inputs") or (
            not has_levels and hasattr(new, "alphas_cumprod")
        ):
            raise _Misfit(f"this model, which was trained for {type(own).__name__}")
        return
    is_special = name in code  # the pipeline has a branch for it
    asks = "use_flow_sigmas" in code and new.config.get("use_flow_sigmas")
    gives_sigmas = kind == "flow" and re.search(r"sigmas = \(?\s*(np\.|get_|linear|time)", code)
    always_shifts = re.search(r"\bmu=|\"mu\": mu", code) and "use_dynamic_shifting" not in code
    options = {"mu": 1.0} if new.config.get("use_dynamic_shifting") else {}
    options |= {"mu": 1.0} if always_shifts and not is_special else {}
    for count in dict.fromkeys((steps or _TRIAL_STEPS, _TRIAL_STEPS)):
        given: dict[str, Any] = {"num_inference_steps": count}
        if gives_sigmas and not (asks or is_special):
            sigmas = np.linspace(1, 1 / count, count)  # which some take only as an array
            given = {"sigmas": sigmas.tolist() if gives_sigmas[1] == "get_" else sigmas}
        try:
            made = _trial(tried := copy.deepcopy(new), own, kind, given | options)
        except Exception as error:
            if isinstance(error, TypeError) and (is_special or type(new) is type(own)):
                return  # it is called in a way of its own
            cause = "this pipeline, which gives it a schedule that it cannot follow"
            if "prediction_type" in str(error) or not (options or "sigmas" in given):
                cause = f"this model, whose prediction is {kind!r}"
            raise _Misfit(cause) from None
        if not made.isfinite().all():
            raise _Misfit(f"this model: in a trial of {count} steps, its numbers overflow")
        is_near = abs(made.mean() - _MEAN) < _DEVIATION / 7 and made.std() < 2 * _DEVIATION
        stops_early = kind == "flow" and float(tried.sigmas[-1]) > _LAST_SIGMA
        if count == _TRIAL_STEPS and (stops_early or not is_near):
            raise _Misfit("this model: in a trial, it does not remove the noise", new)


def _trial(scheduler: Any, own: Any, kind: str, schedule: Mapping[str, Any]) -> torch.Tensor:
    """Sample with an exact denoiser that predicts `kind`, at the noise levels of `own`."""
    generator = torch.Generator().manual_seed(0)
    scale: Callable[..., Any] = getattr(scheduler, "scale_model_input", lambda x, _: x)
    is_random = "generator" in inspect.signature(scheduler.step).parameters
    with np.errstate(all="ignore"):
        scheduler.set_timesteps(**schedule)
        x, first = torch.randn(1, 1, 32, 32, generator=generator), scheduler.timesteps[0]
        mean = _levels(own, kind, first)[0] * _MEAN / scale(torch.ones_like(x), first)
        x = (x - x.mean()) * getattr(scheduler, "init_noise_sigma", 1) + mean
        for t in scheduler.timesteps:
            alpha, sigma = _levels(own, kind, t)
            offset = (scale(x, t) - alpha * _MEAN) / ((alpha * _DEVIATION) ** 2 + sigma**2)
            clean, noise = _MEAN + alpha * _DEVIATION**2 * offset, sigma * offset
            predictions = {"flow": noise - clean, "epsilon": noise, "sample": clean}
            predicted = predictions.get(kind, alpha * noise - sigma * clean)
            x = scheduler.step(predicted, t, x, **{"generator": generator} if is_random else {})[0]
    return x.float()


def _levels(own: Any, kind: str, timestep: Any) -> tuple[float, float]:
    """Return the weights of the clean sample and of noise that a model expects at a timestep."""
    if kind == "flow":
        sigma = float(timestep) / own.config.num_train_timesteps
        return 1 - sigma, sigma
    signals = own.alphas_cumprod.cpu().numpy()
    signal = float(np.interp(float(timestep), np.arange(len(signals)), signals))
    return signal**0.5, (1 - signal) ** 0.5
