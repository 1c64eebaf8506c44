"""A recipe's guidance, where a pipeline takes it from a guider and not from its call."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import diffusers

from diffattn import compat
from diffattn.errors import ModelError, SettingError
from diffattn.families import denoisers_of
from diffattn.loading import quiet
from diffattn.protocols import Denoiser
from diffattn.recipe import features
from diffattn.recipe.model import Recipe

# Among `args`, the scale of each further guider, named as classic pipelines name it.
SCALES = {
    "guider_2": "guidance_scale_2",
    "ocr_guider": "ocr_guidance_scale",
    "audio_guider": "audio_guidance_scale",
}
NAMES = ("guider", *SCALES)
_FOLLOWERS = ("guider_2", "ocr_guider")  # they take the first one's place, so they follow it
Guiders = Mapping[str, Any]


def of(pipe: Any) -> dict[str, Any]:
    return {name: x for name in NAMES if (x := getattr(pipe, name, None)) is not None}


def names_in(pipe: Any) -> list[str]:
    """`pipe` may be a class."""
    if isinstance(pipe, type):
        return [name for name in NAMES if name in inspect.signature(pipe).parameters]
    return [*of(pipe)]


def _scale(guider: Any) -> float | None:
    return getattr(guider, "guidance_scale", None) if guider.get_state()["enabled"] else None


def with_defaults(recipe: Recipe, own: Guiders) -> Recipe:
    """With every scale that will be used, since a replay's `guidance` would move the followers."""
    scales = {name: _scale(each) for name, each in made(recipe, own).items()}
    if recipe.guidance is not None or scales.get("guider") is None:
        return recipe
    further = {SCALES[name]: x for name in _FOLLOWERS if (x := scales.get(name)) is not None}
    return recipe.changed(guidance=scales["guider"], args=further | recipe.args)


def made(recipe: Recipe, own: Guiders) -> dict[str, Any]:
    """New ones for a run. A used guider remembers its last step, which misleads the next call."""
    if "guider" not in own:
        if recipe.guider:
            raise ModelError(
                "This pipeline has no guider to replace; most modular ones have. Leave it out."
            )
        return {}
    guiders = {}
    for name, each in own.items():
        follows = name in ("guider", *_FOLLOWERS)
        if follows and recipe.guider:
            guiders[name] = _named(recipe.guider, each)
        else:
            guiders[name] = copy.copy(each)
            guiders[name].set_state(None, None, None)
        scale = recipe.args.get(SCALES.get(name, ""), recipe.guidance if follows else None)
        if scale is not None:
            _set_scale(guiders[name], scale)
    _check_effects(recipe, guiders)
    return guiders


def _named(text: str, own: Any) -> Any:
    cls, settings = features.guider(text)
    cls = cls or type(own)
    if len({each.__name__ == "LTX2Guidance" for each in (cls, type(own))}) > 1:
        raise SettingError(
            f"{cls.__name__} cannot take the place of {type(own).__name__}: LTX-2 and its guider "
            "work only with each other. To change a setting, write :key=value."
        )
    features.check_settings(cls, settings)
    # What its scale means stays, whichever the class.
    kept = {x: getattr(own, x, None) for x in ("guidance_scale", "use_original_formulation")}
    kept = {**(own.config if cls is type(own) else {}), **kept, "enabled": True}
    known = inspect.signature(cls.__init__).parameters
    for key, value in settings.items():
        if isinstance(usual := known[key].default, int | float) and not isinstance(
            value, int | float
        ):
            raise SettingError(f"The guider's {key} cannot be {value!r}. By default it is {usual}.")
    try:
        with quiet.new_guiders():
            new = cls(**{k: x for k, x in kept.items() if k in known and x is not None} | settings)
    except (TypeError, ValueError, AttributeError, ImportError) as error:
        raise SettingError(f"Cannot make the guider {text!r}: {error}") from None
    # From a list of layers, some guiders make configurations that their own hooks cannot read.
    for config in _layer_configs(new):
        if isinstance(config.indices, int):
            config.indices = [config.indices]
    return new


def _layer_configs(guider: Any) -> list[Any]:
    """Those that say which layers it perturbs."""
    lists = (each for each in vars(guider).values() if isinstance(each, list))
    return [x for each in lists for x in each if hasattr(x, "indices")]


def _neutral(guider: Any) -> int:
    return 0 if getattr(guider, "use_original_formulation", False) else 1


def _set_scale(guider: Any, scale: Any) -> None:
    if not hasattr(guider, "guidance_scale"):
        raise SettingError(
            f"{type(guider).__name__} has no single scale. Leave `guidance` out, and give its own "
            "settings."
        )
    if isinstance(scale, bool) or not isinstance(scale, int | float):
        raise SettingError(f"A guider's scale should be a number, not {scale!r}.")
    if scale != _scale(guider):
        # To classic pipelines 0 means unguided. A guider would follow the negative prompt alone.
        guider.guidance_scale = max(scale, _neutral(guider))
        guider.enable()


def _check_effects(recipe: Recipe, guiders: Guiders) -> None:
    if recipe.negative and not any(
        each.get_state()["enabled"] and getattr(each, "guidance_scale", None) != _neutral(each)
        for each in guiders.values()
    ):
        raise SettingError(
            "A negative prompt has no effect without guidance above "
            f"{_neutral(guiders['guider'])}. Raise that, or drop it."
        )


def check_on(model: Denoiser, guider: Any) -> None:
    """Let it perturb its layers and restore them, for which the denoiser needs no weights."""
    trial, counts = copy.copy(guider), {len(compat.model_hooks(model))}
    try:
        for _ in range(trial.num_conditions):
            try:
                trial.prepare_models(model)
                counts.add(len(compat.model_hooks(model)))
            finally:
                trial.cleanup_models(model)
    except (TypeError, ValueError, AttributeError) as error:
        raise SettingError(
            f"{type(guider).__name__} does not fit {type(model).__name__}: {error}"
        ) from None
    if len(counts) == 1 and _layer_configs(guider):
        raise SettingError(
            f"In this diffusers, {type(guider).__name__} would perturb nothing in "
            f"{type(model).__name__}. Choose another guider, or a processor."
        )


def _runnable(pipe: Any, guider: Any) -> Any:
    """Some blocks fail without a negative prompt. This asks for one, and guides in no step."""
    if not type(pipe).__name__.startswith(("Wan", "LTXModular")) or guider.num_conditions > 1:
        return guider
    with quiet.new_guiders():
        return diffusers.ClassifierFreeGuidance(stop=0.0)


@contextlib.contextmanager
def switched(pipe: Any, recipe: Recipe) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name, guider in made(recipe, of(pipe)).items():
            undo.callback(setattr, pipe, name, getattr(pipe, name))
            setattr(pipe, name, _runnable(pipe, guider))
        try:
            yield
        except BaseException:  # in a perturbed pass, whose hooks would stay on the denoiser
            for guider in of(pipe).values():
                for model in denoisers_of(pipe).values():
                    with contextlib.suppress(Exception):
                        guider.cleanup_models(model)
            raise
