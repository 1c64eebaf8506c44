"""From recipes to the arguments of a pipeline's call."""

import inspect
import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

import torch

from diffattn import compat
from diffattn.errors import ModelError, SettingError, suggest
from diffattn.families import DENOISER_NAMES, denoiser_in, family_of, published
from diffattn.families.base import Family
from diffattn.families.published import Checkpoint
from diffattn.images.pictures import read_picture
from diffattn.jobs import modular_calls
from diffattn.jobs.pictures import pictures_of
from diffattn.loading import guiders
from diffattn.processors.analysis.observer import Observer
from diffattn.protocols import Pipeline
from diffattn.recipe.a1111 import CLIP_SKIP
from diffattn.recipe.dtypes import dtype_name
from diffattn.recipe.emphasis import stack_of
from diffattn.recipe.model import Recipe

USUAL_FPS = 16
USUAL_TRUE_CFG = 4.0
_SD2_TEXT_WIDTH = 1024  # by which its encoder is told from that of SD 1, in the same pipeline
# The pipeline's argument for each plain setting of a recipe.
_ARGUMENTS = {
    "negative": "negative_prompt",
    "steps": "num_inference_steps",
    "frames": "num_frames",
    "guidance": "guidance_scale",
    "true_cfg": "true_cfg_scale",
}
# Those that `args` may not give, with the setting that does.
_TAKEN = {name: key for key, name in _ARGUMENTS.items()} | {
    **{name: name for name in ("prompt", "image", "strength")},
    **dict.fromkeys(("width", "height"), "size"),
    **dict.fromkeys(("control_image", "controlnet_conditioning_scale"), "control"),
    "generator": "seed",
    "frame_rate": "fps",
    "ip_adapter_image": "reference",
}
_NOT_DATA = re.compile(
    r"output_type|return_dict|callback.*|.*latents|.*_embeds.*|num_.*_per_prompt"
)
# These default to no picture and then fail, where FLUX.2 and Kontext do without one.
_NEEDS_PICTURE = re.compile("Img2Img|ImageTo|Image2VideoModular|Inpaint|Fill|Edit")


def parameters_of(pipe: Any) -> dict[str, inspect.Parameter]:
    """Of the call of a pipeline, or of its class."""
    if compat.is_modular(pipe):
        return modular_calls.parameters_of(pipe)
    return {k: x for k, x in inspect.signature(pipe.__call__).parameters.items() if k != "self"}


def _name_of(pipe: Any) -> str:
    return (pipe if isinstance(pipe, type) else type(pipe)).__name__


def makes_video(pipe: Any) -> bool:
    if compat.is_modular(pipe):
        return "videos" in modular_calls.outputs_of(pipe)
    return "num_frames" in parameters_of(pipe)


def _rate_argument(pipe: Any) -> str | None:
    """Which argument takes the frame rate, if any does."""
    names = ("frame_rate", "fps") if compat.is_modular(pipe) else ("frame_rate",)
    return next((name for name in names if name in parameters_of(pipe)), None)


def control_argument(pipe: Any) -> str | None:
    """Which argument takes the picture that controls it, if any does."""
    parameters = parameters_of(pipe)
    if "control_image" in parameters:
        return "control_image"
    return "image" if "controlnet_conditioning_scale" in parameters else None


def check_runnable(pipe: Any) -> None:
    parameters = parameters_of(pipe)
    makes_sound = "height" not in parameters and any("audio" in name for name in parameters)
    if makes_sound or "prompt" not in parameters:
        raise ModelError(
            f"{_name_of(pipe)} {'makes sound' if makes_sound else 'takes no prompt'}, and "
            "recipes make pictures and videos from prompts. Call it in Python, with diffattn.load "
            "and diffattn.attach."
        )
    if compat.is_modular(pipe) and not modular_calls.outputs_of(pipe) & {"images", "videos"}:
        raise ModelError(
            f"The blocks of this {_name_of(pipe)} make neither images nor videos. Add the one "
            "that decodes."
        )


def with_advice(recipe: Recipe, checkpoint: Checkpoint, pipe: Any) -> Recipe:
    """What it leaves out, as the checkpoint's makers have it."""
    advice = published.advice(checkpoint) if recipe.advised else {}
    is_resized = recipe.image or (recipe.workflow and recipe.workflow.needs)
    if is_resized and not makes_video(pipe):
        advice = {key: value for key, value in advice.items() if key != "size"}
    if recipe.true_cfg == 1:
        advice = {key: value for key, value in advice.items() if key != "negative"}
    if compat.is_modular(pipe):  # its guider guides without a negative prompt
        is_guided = guiders.of(pipe) or "guidance_scale" in parameters_of(pipe)
        moot = ("negative", *(() if is_guided else ("guidance",)))
        advice = {key: value for key, value in advice.items() if key not in moot}
    unset = {key: value for key, value in advice.items() if getattr(recipe, key) is None}
    return recipe.changed(**unset, args=advice.get("args", {}) | recipe.args, advised=False)


def with_defaults(pipe: Pipeline, recipe: Recipe) -> Recipe:
    if recipe.prompt is None:
        raise SettingError("The recipe holds no prompt. Give it one.")
    parameters = parameters_of(pipe)
    denoiser = denoiser_in(pipe) if any(hasattr(pipe, name) for name in DENOISER_NAMES) else pipe
    family = family_of(type(denoiser))
    recipe = with_advice(recipe, checkpoint_of(recipe, denoiser, pipe.config), pipe)
    recipe = guiders.with_defaults(recipe, guiders.of(pipe))
    if compat.is_modular(pipe):
        running = modular_calls.parameters_of(pipe, recipe)
        parameters = {name: x for name, x in running.items() if x.default is not x.empty}
    defaults = {
        key: parameters[name].default for key, name in _ARGUMENTS.items() if name in parameters
    }
    if "true_cfg" in defaults and recipe.negative:
        defaults["true_cfg"] = USUAL_TRUE_CFG
    if "strength" in parameters and not recipe.workflow:
        defaults["strength"] = parameters["strength"].default
    if makes_video(pipe):
        defaults["fps"] = family.fps or USUAL_FPS
        if compat.is_modular(pipe):
            stated = getattr(parameters.get(_rate_argument(pipe) or ""), "default", None)
            defaults["fps"] = round(getattr(pipe, "fps", None) or stated or defaults["fps"])
    defaults |= {"seed": secrets.randbelow(2**32), "dtype": _dtype_of(denoiser)}
    unset = {key: value for key, value in defaults.items() if getattr(recipe, key) is None}
    stack = [x.for_recording() if isinstance(x, Observer) else x for x in stack_of(recipe)]
    recipe = recipe.changed(**unset, processors=stack)
    check_effects(recipe, pipe, family)
    return recipe


def _dtype_of(model: Any) -> str:
    """That which it computes in, whatever its weights are stored in."""
    dtypes = [model.dtype, *(each.dtype for each in getattr(model, "parameters", tuple)())]
    return dtype_name(next(each for each in dtypes if each.is_floating_point and each.itemsize > 1))


def checkpoint_of(recipe: Recipe, denoiser: Any, pipeline_config: Any) -> Checkpoint:
    replaced = (source for part, source in recipe.parts.items() if part in DENOISER_NAMES)
    names = (*(each.name for each in recipe.loras), *replaced, recipe.model, recipe.base or "")
    bare = [re.split(r"[/\\]", name.rstrip("/\\"))[-1] for name in names]
    return Checkpoint(type(denoiser).__name__, denoiser.config, pipeline_config, bare)


def check_effects(recipe: Recipe, pipe: Any, family: Family) -> None:
    """Settings that would do nothing, as far as the recipe has them yet."""
    if recipe.strength and recipe.steps and recipe.strength * recipe.steps < 1:
        raise SettingError(
            f"A strength of {recipe.strength} leaves no step of {recipe.steps}. Raise either."
        )
    if guiders.names_in(pipe):  # they have their own checks
        return
    parameters = parameters_of(pipe)
    scale = recipe.true_cfg if "true_cfg_scale" in parameters else recipe.guidance
    if recipe.negative and scale is not None and scale <= family.guides_above:
        raise SettingError(
            f"A negative prompt has no effect without guidance above {family.guides_above}. Raise "
            "that, or drop it."
        )


def arguments_of(pipe: Any, recipes: Sequence[Recipe]) -> dict[str, Any]:
    """`pipe` may be a class, so that mistakes show before any weights load."""
    parameters, recipe = parameters_of(pipe), recipes[0]
    if not makes_video(pipe) and (recipe.frames or recipe.fps):
        raise SettingError(
            f"{recipe.model} makes pictures, so it takes no frames or fps. Leave them out."
        )
    if recipe.strength and (recipe.workflow or not recipe.image):
        raise SettingError(
            "`strength` is for starting from an `image`, without a workflow. Leave it out, or set "
            "the workflow's own."
        )
    arguments = {name: getattr(recipe, key) for key, name in _ARGUMENTS.items()}
    arguments["strength"] = recipe.strength
    if rate := _rate_argument(pipe):
        arguments[rate] = recipe.fps
    if own_guiders := guiders.names_in(pipe):
        arguments["guidance_scale"] = None
    by_row: dict[str, list[Any]] = {
        "prompt": [each.prompt for each in recipes],
        "negative_prompt": [each.negative for each in recipes],
        # The CPU's generator gives the same noise on every machine.
        "generator": [torch.Generator().manual_seed(each.seed or 0) for each in recipes],
    }
    for name, values in by_row.items():
        arguments[name] = values if len(values) > 1 and values[0] is not None else values[0]
    pictures, guides = pictures_of(recipe), _guides(pipe, recipe)
    running = modular_calls.parameters_of(pipe, recipe) if compat.is_modular(pipe) else parameters
    needs_picture = "image" in running and (
        running["image"].default is not None or _NEEDS_PICTURE.search(_name_of(pipe))
    )
    if needs_picture and not recipe.image and "image" not in guides:
        raise SettingError(f"{_name_of(pipe)} starts from a picture. Give it one as `image`.")
    if recipe.size and ("width" in parameters or not recipe.image):
        arguments["width"], arguments["height"] = recipe.size
    arguments = {name: value for name, value in arguments.items() if value is not None} | guides
    if not recipe.workflow:
        arguments |= pictures
    for name in arguments.keys() - parameters.keys():
        raise SettingError(f"{_name_of(pipe)} takes no {_TAKEN.get(name, name)}. Leave that out.")
    scales = [guiders.SCALES.get(name) for name in own_guiders]
    args = _with_clip_skip(pipe, recipe.args)
    further = {k: _further(pipe, k, value) for k, value in args.items() if k not in scales}
    if compat.is_modular(pipe):
        modular_calls.check_arguments(pipe, recipe, [*arguments, *further])
    return arguments | pictures | further


def _with_clip_skip(pipe: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with AUTOMATIC1111's clip skip as diffusers counts it."""
    args, parameters = dict(given), parameters_of(pipe)
    if (layer := args.pop(CLIP_SKIP, None)) is None:
        return args
    if type(layer) is not int or layer < 1:
        raise SettingError(f"AUTOMATIC1111's clip skip is 1 or more, and not {layer!r}.")
    if "clip_skip" in args:
        raise SettingError(f"Both clip_skip and {CLIP_SKIP} are among the arguments. Keep one.")
    config = getattr(getattr(pipe, "text_encoder", None), "config", None)
    # There, SD 2 and the models with several encoders read the same layer at 1 and at 2.
    is_fixed = "prompt_2" in parameters or getattr(config, "hidden_size", 0) == _SD2_TEXT_WIDTH
    if layer <= 1 + is_fixed:
        return args
    if is_fixed or "clip_skip" not in parameters:
        raise SettingError(
            f"There is no telling what AUTOMATIC1111's clip skip {layer} means for this "
            f"{_name_of(pipe)}. Set it to 1 (--arg {CLIP_SKIP}=1), or give diffusers' own "
            "args.clip_skip in its place."
        )
    return args | {"clip_skip": layer - 1}


def _guides(pipe: Any, recipe: Recipe) -> dict[str, Any]:
    guides: dict[str, Any] = {}
    name = control_argument(pipe)
    if recipe.reference:
        guides["ip_adapter_image"] = read_picture(recipe.reference.image)
    if not recipe.control:
        # A modular pipeline skips its ControlNet's blocks.
        if name and not (name == "image" and recipe.image) and not compat.is_modular(pipe):
            raise SettingError(
                f"{_name_of(pipe)} is guided by a picture. Give it one as `control`."
            )
        return guides
    if name is None:
        raise SettingError("`control` needs a ControlNet. Add one with --part controlnet=SOURCE.")
    if name == "image" and recipe.workflow:
        workflow = type(recipe.workflow).__name__
        raise SettingError(f"{workflow} cannot run with this model's ControlNet. Leave one out.")
    guides[name] = read_picture(recipe.control.image, is_data=True)
    if recipe.control.scale != 1 or "controlnet_conditioning_scale" in parameters_of(pipe):
        guides["controlnet_conditioning_scale"] = recipe.control.scale
    return guides


def _further(pipe: Any, name: str, value: Any) -> Any:
    """One of `args`, as the pipeline's signature wants it."""
    parameters = parameters_of(pipe)
    free = [x for x in parameters if x not in (*_TAKEN, "kwargs") and not _NOT_DATA.fullmatch(x)]
    if name in _TAKEN or name == _rate_argument(pipe):
        setting = _TAKEN.get(name, name)
        raise SettingError(f"Give {name} as the setting `{setting}`, and not among `args`.")
    if name not in free:
        raise SettingError(
            f"A recipe cannot give {_name_of(pipe)} an argument {name!r}. {suggest(name, free, 20)}"
        )
    kinds = str(parameters[name].annotation)
    if value is None:
        return None
    if "PIL" in kinds or re.search("_images?$", name):
        return [*map(read_picture, value)] if isinstance(value, list) else read_picture(str(value))
    if re.search(r"\bstr\b", kinds) and "dict" not in kinds.lower():
        return value if isinstance(value, str | list) else json.dumps(value)
    if isinstance(value, str) and re.search(r"int|float|bool|dict", kinds):
        raise SettingError(f"{_name_of(pipe)} cannot take {value!r} for {name}, which is {kinds}.")
    return value
