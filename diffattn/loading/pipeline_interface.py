"""One interface to classic and modular pipelines: their arguments, their call and offloading."""

import contextlib
import inspect
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import diffusers
import torch
from PIL import Image

from diffattn import compat
from diffattn.errors import ModelError, SettingError, error_field
from diffattn.families.base import Family
from diffattn.loading import guiders
from diffattn.loading.components import quiet_diffusers
from diffattn.recipe.model import Recipe
from diffattn.workflows.pipelines import check_classic, class_from_picture

NEEDS_CONTROLNET = "`control` needs a ControlNet. Add one with --part controlnet=SOURCE."
REQUIRED = inspect.Parameter.empty  # in place of a default

Parameters = dict[str, inspect.Parameter]


def interface_of(pipe: Any) -> "PipelineInterface":
    """Return a wrapper that inspects and calls classic and modular pipelines in the same way.

    `pipe` may also be a classic pipeline's class.
    """
    return (ModularInterface if compat.is_modular(pipe) else PipelineInterface)(pipe)


def _code_of(functions: Iterable[Any]) -> str:
    """Return the source code of these functions, without docstrings and comments."""
    code = ""
    for each in functions:
        with contextlib.suppress(OSError, TypeError):
            code += inspect.getsource(each)
    return re.sub(r'(?s:""".*?""")|#.*', "", code)


class PipelineInterface:
    """Inspects, calls and offloads a classic pipeline. Before loading, `pipe` is its class."""

    takes_batches = True
    needs_control_image = True  # if it has an argument for one
    _rate_arguments: tuple[str, ...] = ("frame_rate",)

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        self.cls: Any = pipe if isinstance(pipe, type) else type(pipe)
        self.name: str = self.cls.__name__
        self.parameters = parameters = self.parameters_for(None)
        self.makes_video = "num_frames" in parameters
        # The names of the arguments that take the frame rate and a ControlNet's picture, or None.
        self.rate_argument = next((x for x in self._rate_arguments if x in parameters), None)
        as_image = "image" if "controlnet_conditioning_scale" in parameters else None
        self.control_argument = "control_image" if "control_image" in parameters else as_image
        known = inspect.signature(pipe).parameters if pipe is self.cls else guiders.of(pipe)
        self.guider_names = [name for name in guiders.NAMES if name in known]
        self.ignored_advice: set[str] = set()  # recipe keys whose advised values do not apply

    def parameters_for(self, recipe: Recipe | None) -> Parameters:
        """Return the parameters of the pipeline's call, by name.

        A modular pipeline lists only those of the blocks that `recipe` would run, or all for None.
        """
        parameters = inspect.signature(self.pipe.__call__).parameters
        return {name: each for name, each in parameters.items() if name != "self"}

    def code_for(self, recipe: Recipe) -> str:
        """Return the source code that runs the recipe, or "" where it cannot be read."""
        return _code_of([self.cls.__call__, getattr(self.cls, "prepare_latents", None)])

    def origin(self) -> str | None:
        """Return the folder or repository that the pipeline was loaded from."""
        return self.pipe.name_or_path

    def own_fps(self, defaults: Mapping[str, Any]) -> float | None:
        """Return the frame rate that the pipeline states, given the defaults of its call."""
        return None

    def unused(self, recipe: Recipe, components: Collection[str]) -> set[str]:
        """Return which of `components` the recipe does not need. A classic pipeline needs all."""
        return set()

    def for_recipe(
        self, recipe: Recipe, family: Family, config: Mapping[str, Any], components: Collection[str]
    ) -> "PipelineInterface":
        """Return this wrapper, or one for the image-to-image pipeline class if the recipe needs it.

        Raise if the model has no pipeline that can run the recipe.
        """
        self._check_takes_prompts()
        is_taken = recipe.control and self.control_argument == "image"
        if recipe.image and not recipe.workflow and (is_taken or "image" not in self.parameters):
            with error_field("image"):
                return PipelineInterface(class_from_picture(self.cls, family, config))
        return self

    def _check_takes_prompts(self) -> None:
        makes_sound = "height" not in self.parameters and any("audio" in x for x in self.parameters)
        if makes_sound or "prompt" not in self.parameters:
            raise ModelError(
                f"{self.name} {'makes sound' if makes_sound else 'takes no prompt'}, and recipes "
                "make pictures and videos from prompts. Call it in Python, with diffattn.load and "
                "diffattn.attach.",
                field="model",
            )

    def check_arguments(self, recipe: Recipe, names: Collection[str]) -> None:
        """Raise if a call with these arguments has a mistake that its signature does not show."""

    def call(self, recipe: Recipe, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Call the pipeline, and return its outputs, such as `images` or `frames`, by name."""
        return vars(self.pipe(**arguments))

    def offload(self, device: torch.device, mode: str, reserve: int) -> None:
        """Turn on model or sequential offloading, which is to leave `reserve` bytes free."""
        getattr(self.pipe, f"enable_{mode}_cpu_offload")(device=device)

    def release(self) -> None:
        """Offload the models that a failed call left on the device."""
        self.pipe.maybe_free_model_hooks()


class ModularInterface(PipelineInterface):
    """Inspects, calls and offloads a diffusers ModularPipeline.

    Which arguments it takes depends on the recipe, since the inputs decide which blocks run.
    """

    takes_batches = False  # many take one prompt, and their blocks do not say so
    needs_control_image = False  # without one, it skips the ControlNet's blocks
    _rate_arguments = ("frame_rate", "fps")

    def __init__(self, pipe: Any) -> None:
        self._blocks = pipe.blocks  # which diffusers copies at each access
        self._outputs = {each.name for each in self._blocks.outputs}
        super().__init__(pipe)
        self.makes_video = "videos" in self._outputs
        # A guider guides without a negative prompt.
        is_guided = self.guider_names or "guidance_scale" in self.parameters
        self.ignored_advice = {"negative"} if is_guided else {"negative", "guidance"}

    def parameters_for(self, recipe: Recipe | None) -> Parameters:
        parameters, defaults = {}, self.pipe.default_call_parameters
        for each in (x for x in self._blocks_for(recipe).inputs if x.name):
            # The whole pipeline's default comes before a block's.
            default = each.default if defaults.get(each.name) is None else defaults[each.name]
            parameters[each.name] = inspect.Parameter(
                each.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=REQUIRED if each.required and default is None else default,
                annotation=each.type_hint or (REQUIRED if default is None else type(default)),
            )
        return parameters

    def _blocks_for(self, recipe: Recipe | None) -> Any:
        if not (recipe and hasattr(self._blocks, "get_execution_blocks")):  # a lone block has none
            return self._blocks
        given = {
            "prompt": True,
            "image": recipe.image,
            "num_frames": recipe.frames,
            "control_image": recipe.control,
            "ip_adapter_image": recipe.reference,
        }
        triggers = {name: x for name, x in given.items() if x} | recipe.args
        return self._blocks.get_execution_blocks(**triggers)

    def code_for(self, recipe: Recipe) -> str:
        blocks = [self._blocks_for(recipe)]
        for block in blocks:
            blocks += block.sub_blocks.values()
        return _code_of(type(block).__call__ for block in blocks)

    def origin(self) -> str | None:
        return compat.modular_origin(self.pipe)

    def own_fps(self, defaults: Mapping[str, Any]) -> float | None:
        return getattr(self.pipe, "fps", None) or defaults.get(self.rate_argument or "")

    def unused(self, recipe: Recipe, components: Collection[str]) -> set[str]:
        return {*components} - {each.name for each in self._blocks_for(recipe).expected_components}

    def for_recipe(
        self, recipe: Recipe, family: Family, config: Mapping[str, Any], components: Collection[str]
    ) -> PipelineInterface:
        self._check_takes_prompts()
        if not self._outputs & {"images", "videos"}:
            raise ModelError(
                f"The blocks of this {self.name} make neither images nor videos. Add the one that "
                "decodes.",
                field="model",
            )
        if recipe.workflow:
            check_classic(recipe.workflow, self.pipe)
        if recipe.control and "controlnet" not in components:
            raise SettingError(NEEDS_CONTROLNET, field="control")
        for name in self.unused(recipe, recipe.parts.keys() & components):
            remedy = "Give it a picture as `control`" if name == "controlnet" else "Leave it out"
            raise SettingError(f"This job would not use the part {name}. {remedy}.", field="parts")
        return self

    @error_field("args")
    def check_arguments(self, recipe: Recipe, names: Collection[str]) -> None:
        running = self.parameters_for(recipe)
        # A missing prompt has its own message.
        for name in (running.keys() & self.parameters.keys()) - {*names, "prompt"}:
            if running[name].default is REQUIRED:
                raise SettingError(
                    f"{self.name} needs {name}. Give it among `args` or, if it is no text, number "
                    "or picture, call the pipeline in Python."
                )
        # The pipeline accepts the arguments of blocks that do not run, and ignores them.
        used = set(running)
        for block in compat.modular_blocks(self.pipe):
            used.update(getattr(block, "block_trigger_inputs", None) or ())
        given = {*recipe.args, *(["strength"] if recipe.strength else ())}
        for name in (given & self.parameters.keys()) - used:
            key = "args" if name in recipe.args else name
            raise SettingError(f"{self.name} would ignore {name} in this job. Leave it out.", key)
        if recipe.fps and recipe.fps != (own := getattr(self.pipe, "fps", recipe.fps)):
            raise SettingError(f"{self.name} makes {own} frames a second. Leave `fps` out.", "fps")

    def call(self, recipe: Recipe, arguments: Mapping[str, Any]) -> dict[str, Any]:
        try:
            with quiet_diffusers():
                state = self.pipe(**arguments)
        except (AttributeError, TypeError) as error:
            # Blocks do not say which of their components they can do without.
            absent = self.pipe.null_component_names
            needed = sorted({*absent} - self.unused(recipe, absent))
            if not (needed and "NoneType" in str(error)):
                raise
            raise ModelError(
                f"{self.name} failed ({error}), and it has no {' or '.join(needed)}. Add what it "
                "needs with --part.",
                field="parts",
            ) from error
        outputs = {name: state.get(name) for name in self._outputs}
        clips = outputs.get("videos")
        is_one_clip = clips is not None and isinstance(clips[0], Image.Image)
        return {
            "audio": outputs.get("sound"),
            **outputs,
            "frames": [clips] if is_one_clip else clips,
        }

    def offload(self, device: torch.device, mode: str, reserve: int) -> None:
        manager = diffusers.ComponentsManager()
        for name, model in self.pipe.components.items():
            if isinstance(model, torch.nn.Module):
                manager.add(name, model)
        manager.enable_auto_cpu_offload(device, memory_reserve_margin=reserve)

    def release(self) -> None:
        """Do nothing, since a modular pipeline offloads its models as it goes."""
