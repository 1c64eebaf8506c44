"""A larger picture in two passes: draw, enlarge, and denoise again."""

import inspect
import math
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import Field, WrapSerializer

from diffattn.core.attach import attach
from diffattn.errors import ModelError, SettingError
from diffattn.extend import Fraction, Processor, Report, Workflow, WorkflowOutput
from diffattn.families import family_in
from diffattn.processors.scaling.high_resolution import HighResolution
from diffattn.protocols import Pipeline
from diffattn.workflows.pipelines import (
    checked_pictures,
    class_from_picture,
    from_pipe,
    per_picture,
)
from diffattn.workflows.sizes import read_and_crop, token_side

# What a refiner takes from the call. Embeddings and the like belong to the first model.
SHARED = ("prompt", "negative_prompt", "generator", "num_inference_steps", "guidance_scale")
PER_PICTURE = ("prompt", "negative_prompt", "prompt_2", "negative_prompt_2")
# TOML has no null, and HighResolution's are its defaults.
_WithoutNulls = WrapSerializer(lambda x, dump: {k: v for k, v in dump(x).items() if v is not None})


class SecondPass(Workflow):
    """Draw at the usual size, enlarge the picture, and denoise it again for detail.

    It is SDEdit (Meng et al., 2022, arXiv 2108.01073) from a bicubic enlargement, also known as the
    hires fix. The processors act in both passes, and HighResolution joins the second unless one is
    given. `width` and `height` are those of the first pass, which a given `image` replaces.
    That is cropped to their shape, and keeps its own resolution.
    """

    takes = ("image",)
    loads = ("refiner",)
    resizes = True

    scale: Annotated[float, Field(ge=1, le=8)] = 2
    """How many times each side grows."""
    strength: Fraction = 0.5
    """The share of the schedule that is run again. 0 leaves the enlargement as it is."""
    refiner: str | None = None
    """Another model for the second pass, such as stabilityai/stable-diffusion-xl-refiner-1.0."""
    resolution: Annotated[HighResolution, _WithoutNulls] | None = None
    """The settings of HighResolution in the second pass, as in {method: interleave, until: 1}."""

    def baseline(self) -> Workflow:
        return self.model_copy(update={"strength": 0.0})

    def run(self, pipe: Pipeline, *processors: Processor, **arguments: Any) -> WorkflowOutput:
        """Draw, enlarge and denoise again. Pass any `refiner` as a loaded pipeline."""
        image, _ = checked_pictures(self, pipe, arguments)
        refiner = arguments.pop("refiner", None)
        if family_in(pipe).is_video or family_in(pipe).is_audio:
            raise ModelError("SecondPass needs a model of pictures. Use HighResolution instead.")
        base = pipe if refiner is None else refiner
        second = from_pipe(base, class_from_picture(type(base), family_in(base), base.config))
        second.progress_bar = pipe.progress_bar  # by which front ends show progress and cancel
        arguments["output_type"] = "pil"
        if image is None:
            with attach(pipe, *processors) as run:
                small = pipe(**arguments).images
            report = run.report()
        else:
            small, report = [read_and_crop(self, image, None, arguments)[0]], Report(())

        size = self._enlarged_size(second, small[0].size)
        pictures = [each.resize(size, Image.Resampling.BICUBIC) for each in small]
        if self.strength:
            _keep_time_shift(second, small[0].size)
            kept = {k: v for k, v in arguments.items() if refiner is None or k in SHARED}
            stack = [
                x for x in processors if not (self.resolution and isinstance(x, HighResolution))
            ]
            if not any(isinstance(each, HighResolution) for each in stack):
                stack.append(self.resolution or HighResolution())
            with attach(second, *stack) as run:
                pictures = second(**self._arguments(second, pictures, kept)).images
            report = Report(report.entries + run.report().entries, run.report().speed)
        return WorkflowOutput(pictures, report, extras={"original": small[0]})

    def _enlarged_size(self, pipe: Pipeline, size: tuple[int, int]) -> tuple[int, int]:
        multiple = math.lcm(8, token_side(pipe) * max(2, round(self.scale)))  # for interleaving
        width, height = (multiple * max(1, round(self.scale * side / multiple)) for side in size)
        return width, height

    def _arguments(
        self, pipe: Pipeline, pictures: list[Image.Image], first: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the second pass's arguments, with a prompt for each picture."""
        known = inspect.signature(pipe.__call__).parameters
        steps = first.get("num_inference_steps") or known["num_inference_steps"].default
        if self.strength * steps < 1:
            raise SettingError(
                f"A strength of {self.strength:g} leaves none of {steps} steps to run again. "
                "Raise one of them."
            )
        arguments = {name: value for name, value in first.items() if name != "latents"}
        for name in filter(arguments.get, PER_PICTURE):
            arguments[name] = per_picture(arguments[name], len(pictures))
            arguments["num_images_per_prompt"] = 1
        width, height = pictures[0].size
        arguments |= {"image": pictures, "strength": self.strength, "output_type": "pil"}
        arguments |= {"width": width, "height": height}
        return {name: value for name, value in arguments.items() if name in known}


def _keep_time_shift(pipe: Pipeline, size: tuple[int, int]) -> None:
    """Fix the scheduler's timestep shift at its value for the smaller picture's `size`.

    FLUX's shift grows with the size, and would noise the enlarged picture almost completely.
    """
    config = pipe.scheduler.config
    if config.get("use_dynamic_shifting"):
        tokens = math.prod(size) / token_side(pipe) ** 2
        lengths = (config.base_image_seq_len, config.max_image_seq_len)
        mu = np.interp(tokens, lengths, (config.base_shift, config.max_shift))
        fixed = {"use_dynamic_shifting": False, "shift": math.exp(mu)}
        pipe.scheduler = pipe.scheduler.from_config(config, **fixed)
