"""Applying a recipe's guidance to pipelines that take it from a guider, not from their call."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import diffusers

from diffattn import compat
from diffattn.errors import ModelError, SettingError, error_field
from diffattn.families import denoisers_of
from diffattn.loading.components import quiet_diffusers
from diffattn.protocols import Denoiser
from diffattn.recipe import diffusers_features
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
    """Return a pipeline's guiders, by name."""
    return {name: x for name in NAMES if (x := getattr(pipe, name, None)) is not None}


def _scale(guider: Any) -> float | None:
    return getattr(guider, "guidance_scale", None) if guider.get_state()["enabled"] else None


def with_defaults(recipe: Recipe, own: Guiders) -> Recipe:
    """Return the recipe with an unset `guidance` filled in from `own`, the pipeline's guiders.

    The scales of guiders that follow `guidance` go into `args`, so that the recipe replays exactly.
    """
    scales = {name: _scale(each) for name, each in for_recipe(recipe, own).items()}
    if recipe.guidance is not None or scales.get("guider") is None:
        return recipe
    further = {SCALES[name]: x for name in _FOLLOWERS if (x := scales.get(name)) is not None}
    return recipe.changed(guidance=scales["guider"], args=further | recipe.args)


@error_field("guider")
def for_recipe(recipe: Recipe, own: Guiders) -> dict[str, Any]:
    """Return new guiders, by name: the pipeline's `own`, with the recipe's guider and scales.

    Each generation needs new ones, since a guider remembers its last step.
    """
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
            guiders[name] = _make_guider(recipe.guider, each)
        else:
            guiders[name] = copy.copy(each)
            guiders[name].set_state(None, None, None)
        scale = recipe.args.get(SCALES.get(name, ""), recipe.guidance if follows else None)
        if scale is not None:
            with error_field("args" if SCALES.get(name) in recipe.args else "guidance"):
                _set_scale(guiders[name], scale)
    if recipe.negative and not any(map(_is_guiding, guiders.values())):
        raise unguided_error(_unguided_scale(guiders["guider"]))
    return guiders


def _make_guider(text: str, own: Any) -> Any:
    cls, settings = diffusers_features.guider(text)
    cls = cls or type(own)
    if len({each.__name__ == "LTX2Guidance" for each in (cls, type(own))}) > 1:
        raise SettingError(
            f"{cls.__name__} cannot take the place of {type(own).__name__}: LTX-2 and its guider "
            "work only with each other. To change a setting, write :key=value."
        )
    diffusers_features.check_settings(cls, settings)
    # What its scale means stays, whichever the class.
    kept = {x: getattr(own, x, None) for x in ("guidance_scale", "use_original_formulation")}
    kept = {**(own.config if cls is type(own) else {}), **kept, "enabled": True}
    known = inspect.signature(cls.__init__).parameters
    for key, value in settings.items():
        usual = known[key].default
        if isinstance(usual, int | float) and not isinstance(value, int | float):
            raise SettingError(f"The guider's {key} cannot be {value!r}. By default it is {usual}.")
    try:
        with quiet_diffusers():
            new = cls(**{k: x for k, x in kept.items() if k in known and x is not None} | settings)
    except (TypeError, ValueError, AttributeError, ImportError) as error:
        raise SettingError(f"Cannot make the guider {text!r}: {error}") from None
    # From a list of layers, some guiders make configurations that their own hooks cannot read.
    for config in _layer_configs(new):
        if isinstance(config.indices, int):
            config.indices = [config.indices]
    return new


def _layer_configs(guider: Any) -> list[Any]:
    """Return the configurations that say which layers a guider perturbs."""
    lists = (each for each in vars(guider).values() if isinstance(each, list))
    return [x for each in lists for x in each if hasattr(x, "indices")]


def _unguided_scale(guider: Any) -> int:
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
        guider.guidance_scale = max(scale, _unguided_scale(guider))
        guider.enable()


def _is_guiding(guider: Any) -> bool:
    scale = getattr(guider, "guidance_scale", None)
    return guider.get_state()["enabled"] and scale != _unguided_scale(guider)


def unguided_error(scale: float) -> SettingError:
    """Return the error that says a negative prompt needs a guidance scale above `scale`."""
    return SettingError(
        f"A negative prompt has no effect without guidance above {scale}. Raise that, or drop it.",
        field="negative",
    )


@error_field("guider")
def check_fits(model: Denoiser, guider: Any) -> None:
    """Raise unless the denoiser has the layers that the guider perturbs. It needs no weights."""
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


def _with_negative_branch(pipe: Any, guider: Any) -> Any:
    """Return `guider`, or a stand-in if it has no negative pass and the pipeline needs one.

    Wan and LTX need one. Their stand-in is classifier-free guidance that is off at every step.
    """
    if not type(pipe).__name__.startswith(("Wan", "LTXModular")) or guider.num_conditions > 1:
        return guider
    with quiet_diffusers():
        return diffusers.ClassifierFreeGuidance(stop=0.0)


@contextlib.contextmanager
def switched(pipe: Any, recipe: Recipe) -> Iterator[None]:
    """Give the pipeline the recipe's guiders, and restore its own afterwards."""
    with contextlib.ExitStack() as undo:
        for name, guider in for_recipe(recipe, of(pipe)).items():
            undo.callback(setattr, pipe, name, getattr(pipe, name))
            setattr(pipe, name, _with_negative_branch(pipe, guider))
        try:
            yield
        except BaseException:  # in a perturbed pass, whose hooks would stay on the denoiser
            for guider in of(pipe).values():
                for model in denoisers_of(pipe).values():
                    with contextlib.suppress(Exception):
                        guider.cleanup_models(model)
            raise
