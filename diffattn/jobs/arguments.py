"""Filling in a recipe's defaults, and turning it into the arguments of a pipeline's call."""

import json
import re
import secrets
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from diffattn.errors import PromptError, SettingError, error_field, refuse_if, suggest
from diffattn.families import DENOISER_NAMES, denoiser_in, family_of, published
from diffattn.families.base import Family
from diffattn.images.pictures import read_picture
from diffattn.loading import guiders
from diffattn.loading.pipeline_interface import NEEDS_CONTROLNET, REQUIRED, PipelineInterface
from diffattn.processors.analysis.observer import Observer
from diffattn.prompts import chunking
from diffattn.recipe.a1111 import CFG, CLIP_SKIP
from diffattn.recipe.diffusers_features import dtype_name
from diffattn.recipe.emphasis import prompts_of, stack_of, texts_of, without_markup
from diffattn.recipe.model import Recipe

USUAL_FPS = 16
USUAL_TRUE_CFG = 4.0
_SD2_TEXT_WIDTH = 1024  # by which its encoder is told from that of SD 1, in the same pipeline
# The pipeline's argument for each plain setting of a recipe.
ARGUMENTS = {
    "negative": "negative_prompt",
    "steps": "num_inference_steps",
    "frames": "num_frames",
    "guidance": "guidance_scale",
    "true_cfg": "true_cfg_scale",
}
# The recipe key for each argument that has one. `args` may not give these.
_RECIPE_KEYS = {name: key for key, name in ARGUMENTS.items()} | {
    **{name: name for name in ("prompt", "image", "strength")},
    **dict.fromkeys(("width", "height"), "size"),
    **dict.fromkeys(("control_image", "controlnet_conditioning_scale"), "control"),
    "generator": "seed",
    "frame_rate": "fps",
    "ip_adapter_image": "reference",
}
_NOT_DATA = re.compile(
    r"kwargs|output_type|return_dict|callback.*|.*latents|.*_embeds.*|num_.*_per_prompt"
)
# The end of a source that says nothing of which weights it holds.
_UNNAMED = re.compile(r"([/\\](unet|transformer|pytorch_lora_weights)?|\.safetensors|\.gguf)*$")
# These default to no picture and then fail, where FLUX.2 and Kontext do without one.
_NEEDS_PICTURE = re.compile("Img2Img|ImageTo|Image2VideoModular|Inpaint|Fill|Edit")


def with_advice(
    interface: PipelineInterface, recipe: Recipe, denoiser: Any, config: Mapping[str, Any]
) -> Recipe:
    """Return the recipe with unset values filled in from the checkpoint's published settings.

    Nothing is filled in if `recipe.advised` is off.
    """
    recipe = _with_own_guidance(interface, recipe, denoiser)
    replaced = (source for name, source in recipe.parts.items() if name in DENOISER_NAMES)
    sources = next(replaced, recipe.model), *(each.name for each in recipe.loras if each.scale)
    name, *loras = (re.split(r"[/\\]", _UNNAMED.sub("", each, count=1))[-1] for each in sources)
    checkpoint = published.Checkpoint(type(denoiser).__name__, denoiser.config, config, name, loras)
    advice = published.advice(checkpoint) if recipe.advised else {}
    ignored = set(interface.ignored_advice)
    if (recipe.image or (recipe.workflow and recipe.workflow.needs)) and not interface.makes_video:
        ignored.add("size")
    if recipe.true_cfg == 1:
        ignored.add("negative")
    unset = {k: x for k, x in advice.items() if getattr(recipe, k) is None and k not in ignored}
    hints = filter(published.MAYBE_DISTILLED.search, (name, *loras, recipe.base or ""))
    if "steps" in advice and unset.keys() & {"steps", "guidance"}:
        assumed = ", ".join(f"{key} {value}" for key, value in unset.items())
        warnings.warn(f"The model is taken to be distilled, so it gets {assumed}.", stacklevel=2)
    elif recipe.advised and recipe.steps is None and (hint := next(hints, None)):
        warnings.warn(
            f"The model is not known to be distilled, despite the name {hint}, so it gets the "
            "pipeline's defaults. If it is distilled, give its `steps` and `guidance`.",
            stacklevel=2,
        )
    return recipe.changed(**unset, args=advice.get("args", {}) | recipe.args, advised=False)


def _with_own_guidance(interface: PipelineInterface, recipe: Recipe, denoiser: Any) -> Recipe:
    """Return the recipe with another tool's CFG scale turned into this pipeline's settings.

    That scale is w in negative + w · (positive − negative). It is in `guidance`, or in `true_cfg`
    if `guidance` holds the input of a guidance-distilled model.
    """
    args, scale, distilled = dict(recipe.args), recipe.true_cfg, recipe.guidance
    if scale is None:
        scale, distilled = distilled, None
    if not args.pop(CFG, False) or scale is None:
        return recipe.changed(args=args) if CFG in recipe.args else recipe
    takes_input = any(map(denoiser.config.get, ("guidance_embeds", "time_cond_proj_dim")))
    if takes_input and distilled is None and scale > 1 and not recipe.negative:
        # For such a model, a tool that states one number means its input.
        scale, distilled = 1, scale
    changes: dict[str, Any] = {"guidance": distilled if takes_input else None, "true_cfg": None}
    if "true_cfg_scale" in interface.parameters:  # which guides only with a negative prompt
        changes |= {
            "true_cfg": max(scale, 1),
            "negative": recipe.negative or (" " if scale > 1 else None),
        }
    elif takes_input and not interface.guider_names:
        changes["true_cfg"] = scale if scale > 1 else None  # which is refused
    else:
        from_zero = type(denoiser).__name__ in published.GUIDED_FROM_ZERO
        guider = guiders.of(interface.pipe).get("guider")
        changes["guidance"] = max(0, scale - getattr(guider, "use_original_formulation", from_zero))
    return recipe.changed(**changes, args=args)


def with_defaults(interface: PipelineInterface, recipe: Recipe) -> Recipe:
    """Return the recipe with the values that the loaded pipeline will use, and with a seed."""
    if recipe.prompt is None:
        raise SettingError("The recipe holds no prompt. Give it one.", field="prompt")
    pipe = interface.pipe
    denoiser = denoiser_in(pipe) if any(hasattr(pipe, name) for name in DENOISER_NAMES) else pipe
    family = family_of(type(denoiser))
    recipe = with_advice(interface, recipe, denoiser, pipe.config)
    recipe = guiders.with_defaults(recipe, guiders.of(pipe))
    parameters = interface.parameters_for(recipe).values()
    stated = {each.name: each.default for each in parameters if each.default is not REQUIRED}
    defaults = {key: stated[name] for key, name in ARGUMENTS.items() if name in stated}
    if "true_cfg" in defaults and recipe.negative:
        defaults["true_cfg"] = USUAL_TRUE_CFG
    if "strength" in stated and not recipe.workflow:
        defaults["strength"] = stated["strength"]
    if interface.makes_video:
        defaults["fps"] = round(interface.own_fps(stated) or family.fps or USUAL_FPS)
    defaults |= {"seed": secrets.randbelow(2**32), "dtype": _compute_dtype(denoiser)}
    unset = {key: value for key, value in defaults.items() if getattr(recipe, key) is None}
    stack = [x.for_recording() if isinstance(x, Observer) else x for x in stack_of(recipe)]
    recipe = recipe.changed(**unset, processors=stack)
    check_effects(interface, recipe, family)
    if not (recipe.strict or chunking.has_clip(pipe)) and any(
        map(chunking.BREAK.search, texts_of(recipe))
    ):
        warnings.warn("This model has no CLIP, so it reads BREAK as a word.", stacklevel=2)
        recipe = recipe.changed(chunks=False)
    limit = recipe.args.get("max_sequence_length", stated.get("max_sequence_length"))
    if (
        limit
        and isinstance(limit, int)
        and recipe.chunks
        and not chunking.clip_streams(pipe, family)
    ):
        _check_lengths(pipe, recipe, family, limit)
    return recipe


def _check_lengths(pipe: Any, recipe: Recipe, family: Family, limit: int) -> None:
    """Refuse a prompt whose end no text encoder would read, as they stop at `limit` tokens."""
    streams = [x for segment in family.text for x in segment if getattr(pipe, x.tokenizer, None)]
    for key, texts in (("prompt", prompts_of(recipe)), ("negative", [recipe.negative or ""])):
        for text in texts:
            readings = []
            for stream in streams:
                own = recipe.args.get(ARGUMENTS.get(key, key).replace("prompt", stream.argument))
                tokenizer = getattr(pipe, stream.tokenizer)
                tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
                read = without_markup(recipe, own if own and isinstance(own, str) else text)
                readings.append((len(tokenizer(read, verbose=False).input_ids), tokenizer, read))
            if readings and (shortest := min(readings, key=lambda x: x[0]))[0] > limit:
                refuse_if(recipe.strict, PromptError(_too_long(*shortest, limit), key))


def _too_long(count: int, tokenizer: Any, text: str, limit: int) -> str:
    """Say that a text has too many tokens, and blame unknown words if they make the excess."""
    cause = f"The prompt has {count} tokens, and the text encoder reads only {limit}."
    sizes = [(x, len(tokenizer.tokenize(x))) for x in re.findall(r"\b[A-Za-z]{3,}\b", text)]
    spelled = [(word, size) for word, size in sizes if size >= len(word)]
    if count - sum(size - 1 for _, size in spelled) <= limit:
        words = ", ".join(dict.fromkeys(repr(word) for word, _ in spelled))
        return f"{cause} It does not know {words}, so each letter takes a token. Use other words."
    return f"{cause} Shorten it or, if the model allows, raise the argument max_sequence_length."


def _compute_dtype(model: Any) -> str:
    """Return the name of the dtype that a model computes in, even if its weights are quantised."""
    dtypes = [model.dtype, *(each.dtype for each in getattr(model, "parameters", tuple)())]
    return dtype_name(next(each for each in dtypes if each.is_floating_point and each.itemsize > 1))


def check_effects(interface: PipelineInterface, recipe: Recipe, family: Family) -> None:
    """Raise if the recipe's strength leaves no step, or its negative prompt would do nothing."""
    if recipe.strength and recipe.steps and recipe.strength * recipe.steps < 1:
        raise SettingError(
            f"A strength of {recipe.strength} leaves no step of {recipe.steps}. Raise either.",
            field="strength",
        )
    scale = recipe.true_cfg if "true_cfg_scale" in interface.parameters else recipe.guidance
    is_unguided = scale is not None and scale <= family.guides_above
    if recipe.negative and is_unguided and not interface.guider_names:  # guiders check their own
        raise guiders.unguided_error(family.guides_above)


def arguments_of(
    interface: PipelineInterface, recipes: Sequence[Recipe], pictures: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments of one call that makes all the recipes. This needs no weights.

    `pictures` holds the image and the mask, as `pictures_of` returns them.
    """
    parameters, recipe = interface.parameters, recipes[0]
    if not interface.makes_video and (recipe.frames or recipe.fps):
        raise SettingError(
            f"{recipe.model} makes pictures, so it takes no frames or fps. Leave them out.",
            field="frames" if recipe.frames else "fps",
        )
    if recipe.strength and (recipe.workflow or not recipe.image):
        raise SettingError(
            "`strength` is for starting from an `image`, without a workflow. Leave it out, or set "
            "the workflow's own.",
            field="strength",
        )
    arguments = {name: getattr(recipe, key) for key, name in ARGUMENTS.items()}
    arguments["strength"] = recipe.strength
    if CFG in recipe.args:  # what these become is known only with the denoiser
        arguments["guidance_scale"] = arguments["true_cfg_scale"] = None
    if interface.rate_argument:
        arguments[interface.rate_argument] = recipe.fps
    if interface.guider_names:
        arguments["guidance_scale"] = None
    by_row: dict[str, list[Any]] = {
        "prompt": [each.prompt for each in recipes],
        "negative_prompt": [each.negative for each in recipes],
        # The CPU's generator gives the same noise on every machine.
        "generator": [torch.Generator().manual_seed(each.seed or 0) for each in recipes],
    }
    for name, values in by_row.items():
        arguments[name] = values if len(values) > 1 and values[0] is not None else values[0]
    if recipe.size and ("width" in parameters or not recipe.image):
        arguments["width"], arguments["height"] = recipe.size
    if recipe.reference:
        with error_field("reference"):
            arguments["ip_adapter_image"] = read_picture(recipe.reference.image)
    arguments = {name: value for name, value in arguments.items() if value is not None}
    arguments |= _control_arguments(interface, recipe)
    image = interface.parameters_for(recipe).get("image")
    needs_image = image and (image.default is not None or _NEEDS_PICTURE.search(interface.name))
    if needs_image and not recipe.image and "image" not in arguments:
        raise SettingError(
            f"{interface.name} starts from a picture. Give it one as `image`.", field="image"
        )
    if not recipe.workflow:
        arguments |= pictures
    for name in arguments.keys() - parameters.keys():
        key = _RECIPE_KEYS.get(name, name)
        raise SettingError(f"{interface.name} takes no {key}. Leave that out.", field=key)
    scales = [CFG, *(guiders.SCALES.get(name) for name in interface.guider_names)]
    args = _with_clip_skip(interface, recipe.args)
    extra = {k: _extra_argument(interface, k, x) for k, x in args.items() if k not in scales}
    interface.check_arguments(recipe, [*arguments, *extra])
    return {**arguments, **pictures, **extra}


def key_named_in(message: str, recipe: Recipe) -> str | None:
    """Return the recipe key that a pipeline's own error message is about, if it names one."""
    known = _RECIPE_KEYS | {"resolution": "size"} | dict.fromkeys(recipe.args, "args")
    keys = [known[word] for word in re.findall(r"\w+", message.lower()) if word in known]
    # Prefer what the recipe sets, apart from the prompt, which many messages mention in passing.
    return min(keys, key=lambda key: key == "prompt" or not getattr(recipe, key), default=None)


@error_field("args")
def _with_clip_skip(interface: PipelineInterface, given: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with AUTOMATIC1111's clip skip converted to diffusers' clip_skip.

    AUTOMATIC1111 counts from 1, and diffusers from 0. Raise if the pipeline has no equivalent.
    """
    args, parameters = dict(given), interface.parameters
    if (layer := args.pop(CLIP_SKIP, None)) is None:
        return args
    if type(layer) is not int or layer < 1:
        raise SettingError(f"AUTOMATIC1111's clip skip is 1 or more, and not {layer!r}.")
    if "clip_skip" in args:
        raise SettingError(f"Both clip_skip and {CLIP_SKIP} are among the arguments. Keep one.")
    config = getattr(getattr(interface.pipe, "text_encoder", None), "config", None)
    # There, SD 2 and the models with several encoders read the same layer at 1 and at 2.
    is_fixed = "prompt_2" in parameters or getattr(config, "hidden_size", 0) == _SD2_TEXT_WIDTH
    if layer <= 1 + is_fixed:
        return args
    if is_fixed or "clip_skip" not in parameters:
        raise SettingError(
            f"There is no telling what AUTOMATIC1111's clip skip {layer} means for this "
            f"{interface.name}. Set it to 1 (--arg {CLIP_SKIP}=1), or give diffusers' own "
            "args.clip_skip in its place."
        )
    return args | {"clip_skip": layer - 1}


@error_field("control")
def _control_arguments(interface: PipelineInterface, recipe: Recipe) -> dict[str, Any]:
    name = interface.control_argument
    if not recipe.control:
        if name and interface.needs_control_image and not (name == "image" and recipe.image):
            raise SettingError(
                f"{interface.name} is guided by a picture. Give it one as `control`."
            )
        return {}
    if name is None:
        raise SettingError(NEEDS_CONTROLNET)
    if name == "image" and recipe.workflow:
        workflow = type(recipe.workflow).__name__
        raise SettingError(f"{workflow} cannot run with this model's ControlNet. Leave one out.")
    arguments: dict[str, Any] = {name: read_picture(recipe.control.image, is_data=True)}
    if recipe.control.scale != 1 or "controlnet_conditioning_scale" in interface.parameters:
        arguments["controlnet_conditioning_scale"] = recipe.control.scale
    return arguments


@error_field("args")
def _extra_argument(interface: PipelineInterface, name: str, value: Any) -> Any:
    """Convert one of a recipe's `args` to the type that the pipeline's signature wants."""
    if name in _RECIPE_KEYS or name == interface.rate_argument:
        key = _RECIPE_KEYS.get(name, name)
        raise SettingError(f"Give {name} as the setting `{key}`, and not among `args`.")
    free = [x for x in interface.parameters if not (x in _RECIPE_KEYS or _NOT_DATA.fullmatch(x))]
    if name not in free:
        raise SettingError(
            f"A recipe cannot give {interface.name} an argument {name!r}. {suggest(name, free, 20)}"
        )
    kinds = str(interface.parameters[name].annotation)
    if value is None:
        return None
    if "PIL" in kinds or re.search("_images?$", name):
        return [*map(read_picture, value)] if isinstance(value, list) else read_picture(str(value))
    if re.search(r"\bstr\b", kinds) and "dict" not in kinds.lower():
        return value if isinstance(value, str | list) else json.dumps(value)
    if isinstance(value, str) and re.search(r"int|float|bool|dict", kinds):
        raise SettingError(f"{interface.name} cannot take {value!r} for {name}, which is {kinds}.")
    return value
