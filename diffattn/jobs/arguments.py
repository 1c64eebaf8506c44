"""From recipes to the arguments of a pipeline's call."""

import inspect
import re
import secrets
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image

from diffattn.errors import ModelError, SettingError
from diffattn.families import DENOISER_NAMES, denoiser_in, family_of
from diffattn.images.pictures import read_mask, read_picture
from diffattn.jobs.recipes.dtypes import dtype_name
from diffattn.jobs.recipes.emphasis import stack_of
from diffattn.jobs.recipes.settings import RecipeSettings
from diffattn.protocols import Pipeline

USUAL_FPS = 16
USUAL_TRUE_CFG = 4.0
# The pipeline's argument for each plain setting of a recipe.
_ARGUMENTS = {
    "negative": "negative_prompt",
    "steps": "num_inference_steps",
    "frames": "num_frames",
    "guidance": "guidance_scale",
    "true_cfg": "true_cfg_scale",
}
# These default to no picture and then fail, where FLUX.2 and Kontext do without one.
_NEEDS_PICTURE = re.compile("Img2Img|ImageTo|Inpaint|Fill|Control|Edit")


def parameters_of(pipe: Pipeline) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(pipe.__call__).parameters)


def makes_video(pipe: Pipeline) -> bool:
    return "num_frames" in parameters_of(pipe)


def check_runnable(pipe: Pipeline) -> None:
    parameters = parameters_of(pipe)
    makes_sound = "height" not in parameters and any("audio" in name for name in parameters)
    if makes_sound or "prompt" not in parameters:
        raise ModelError(
            f"{type(pipe).__name__} {'makes sound' if makes_sound else 'takes no prompt'}, and "
            "recipes make pictures and videos from prompts. Call it in Python, with diffattn.load "
            "and diffattn.attach."
        )


def with_defaults(pipe: Pipeline, recipe: RecipeSettings) -> RecipeSettings:
    if recipe.prompt is None:
        raise SettingError("The recipe holds no prompt. Give it one.")
    parameters = parameters_of(pipe)
    defaults = {
        key: parameters[name].default for key, name in _ARGUMENTS.items() if name in parameters
    }
    if "true_cfg" in defaults and recipe.negative:
        defaults["true_cfg"] = USUAL_TRUE_CFG
    denoiser = denoiser_in(pipe) if any(hasattr(pipe, name) for name in DENOISER_NAMES) else pipe
    if makes_video(pipe):
        defaults["fps"] = family_of(type(denoiser)).fps or USUAL_FPS
    elif recipe.frames or recipe.fps:
        raise SettingError(
            f"{recipe.model} makes pictures, so it takes no frames or fps. Leave them out."
        )
    defaults |= {"seed": secrets.randbelow(2**32), "dtype": dtype_name(denoiser.dtype)}
    unset = {key: value for key, value in defaults.items() if getattr(recipe, key) is None}
    recipe = recipe.changed(**unset, processors=stack_of(recipe))
    if recipe.negative and (recipe.true_cfg or recipe.guidance or 0) <= 1:
        raise SettingError(
            "A negative prompt has no effect without guidance above 1. Raise that, or drop it."
        )
    return recipe


def arguments_of(pipe: Pipeline, recipes: Sequence[RecipeSettings]) -> dict[str, Any]:
    parameters, recipe = parameters_of(pipe), recipes[0]
    arguments = {name: getattr(recipe, key) for key, name in _ARGUMENTS.items()}
    by_row: dict[str, list[Any]] = {
        "prompt": [each.prompt for each in recipes],
        "negative_prompt": [each.negative for each in recipes],
        # The CPU's generator gives the same noise on every machine.
        "generator": [torch.Generator().manual_seed(each.seed or 0) for each in recipes],
    }
    for name, values in by_row.items():
        arguments[name] = values if len(values) > 1 and values[0] is not None else values[0]
    pictures = pictures_of(recipe)
    needs_picture = "image" in parameters and (
        parameters["image"].default is not None or _NEEDS_PICTURE.search(type(pipe).__name__)
    )
    if needs_picture and not recipe.image:
        raise SettingError(f"{type(pipe).__name__} starts from a picture. Give it one as `image`.")
    if recipe.size and ("width" in parameters or not recipe.image):
        arguments["width"], arguments["height"] = recipe.size
    arguments = {name: value for name, value in arguments.items() if value is not None}
    if not recipe.workflow:
        arguments |= pictures
    for name in arguments.keys() - parameters.keys():
        raise SettingError(f"{type(pipe).__name__} takes no {name}. Leave that setting out.")
    return arguments | pictures


def pictures_of(recipe: RecipeSettings) -> dict[str, Image.Image]:
    """Its image and its mask, where it has them. A workflow gets them at their own size."""
    recipe.check_pictures()
    pictures = {}
    if recipe.image:
        pictures["image"] = read_picture(recipe.image)
        if recipe.size and not recipe.workflow:
            pictures["image"] = pictures["image"].resize(recipe.size, Image.Resampling.LANCZOS)
    if recipe.mask:
        pictures["mask"] = read_mask(recipe.mask, pictures["image"].size if recipe.image else None)
    return pictures
