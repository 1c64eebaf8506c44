"""Inpainting, with the three parts of HD-Painter (arXiv 2312.14091)."""

import inspect
import math
from collections.abc import Sequence
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import Field
from torch import Tensor

from diffattn.core.attach import attach
from diffattn.errors import ModelError
from diffattn.extend import (
    GRADIENT_MEMORY,
    Evaluation,
    Fraction,
    OneOrMore,
    Processor,
    Report,
    Stepped,
    Word,
    Workflow,
    WorkflowOutput,
)
from diffattn.images.blend import blended, dilated
from diffattn.images.pictures import resized_mask
from diffattn.processors.inpainting.painta import PAIntA
from diffattn.processors.inpainting.rasg import RASG
from diffattn.protocols import Pipeline
from diffattn.workflows.pipelines import checked_pictures, per_picture
from diffattn.workflows.sizes import read_and_crop, warn_of_coarser_work, working_size

MARGINS_PER_SIDE = 80
UPSCALING = {"num_inference_steps": 20, "guidance_scale": 7.5, "noise_level": 20}
# The upscaler's soft mask, in latent cells: how far it is dilated, and its blur's radius and σ.
SOFT_MARGIN, SOFT_RADIUS, SOFT_SIGMA = 2, 9, 3.2


class Inpaint(Workflow):
    """Repaint the masked part of a picture so that it shows the prompt, and keep the rest.

    It runs on an inpainting pipeline, or on a text-to-image one by masked generation. The picture
    is scaled to the model's usual area, or to `width` and `height`, and returned at its own size.
    If those two have a clearly different shape, it is first cropped to that.
    """

    needs = ("image", "mask")
    loads = ("upscaler",)

    strength: Fraction | None = None
    """The strength of RASG's gradients. By default 0.1 on a UNet, as published, and otherwise 0."""
    accumulate: bool = True
    """Carry what 16-bit latents round away of RASG's update over to the next step, in float32."""
    painta: bool = True
    """Keep the hole from copying surroundings that do not match the words."""
    words: Annotated[tuple[Word, ...], Field(min_length=1), OneOrMore] | None = None
    """What the hole should show. By default the whole prompt."""
    margin: Annotated[int, Field(ge=0, le=1024)] | None = None
    """Pixels around the mask that may change too. By default 1/80 of the longer side."""
    upscaler: str | None = None
    """A model such as stabilityai/stable-diffusion-x4-upscaler, for large pictures."""

    def baseline(self) -> Workflow:
        # Without RASG `accumulate` does nothing, so both of its values share one baseline.
        return self.model_copy(update={"strength": 0.0, "painta": False, "accumulate": True})

    def kept_bytes(self, keys: float, is_unet: bool) -> float:
        return GRADIENT_MEMORY * keys if self._strength(is_unet) else 0

    def _strength(self, is_unet: bool) -> float:
        usual = RASG.model_fields["strength"].default if is_unet else 0
        return usual if self.strength is None else self.strength

    def run(self, pipe: Pipeline, *processors: Processor, **arguments: Any) -> WorkflowOutput:
        """Repaint the `mask` of `image`. Pass any `upscaler` as a loaded pipeline."""
        image, mask = checked_pictures(self, pipe, arguments)
        upscaler = arguments.pop("upscaler", None)
        if upscaler is not None and not hasattr(upscaler, "low_res_scheduler"):
            raise ModelError(
                f"The upscaler is a {type(upscaler).__name__}. Give a "
                "StableDiffusionUpscalePipeline.",
                field="Inpaint.upscaler",
            )
        image, mask = read_and_crop(self, image, mask, arguments)
        if upscaler is None:
            size, _ = working_size(pipe, image.size, arguments)
            warn_of_coarser_work(size, image.size, "crop it, set `size` or name an `upscaler`")
        return self.paint(pipe, processors, image, mask, arguments, upscaler)

    def paint(
        self,
        pipe: Pipeline,
        processors: Sequence[Processor],
        image: Image.Image,
        mask: Image.Image,
        arguments: dict[str, Any],
        upscaler: Any = None,
    ) -> WorkflowOutput:
        """Inpaint `image` where `mask` is white, and return the blended pictures and the report.

        The caller must have validated the mask, and made it the size of `image`.
        """
        size, stride = working_size(pipe, image.size, arguments)
        arguments |= {"width": size[0], "height": size[1], "output_type": "pil"}

        small = image.resize(size, Image.Resampling.LANCZOS)
        # Whole latent cells, since a pipeline would drop what lies between their centres.
        cells = resized_mask(mask, (size[0] // stride, size[1] // stride))
        own: list[Processor] = [PAIntA(cells, words=self.words)] if self.painta else []
        if strength := self._strength(hasattr(pipe, "unet")):
            own.append(RASG(cells, words=self.words, strength=strength, accumulate=self.accumulate))
        if "mask_image" in (parameters := inspect.signature(pipe.__call__).parameters):
            arguments |= {
                "image": small,
                "mask_image": cells.resize(size, Image.Resampling.NEAREST),
            }
            arguments = {"strength": 1.0, **arguments} if "strength" in parameters else arguments
        else:
            own.append(KeepKnown(picture=small, hole=mask))
        with attach(pipe, *processors, *own) as run:
            pictures = pipe(**arguments).images
        report = run.report()

        if upscaler is not None:
            shared = {"generator": arguments.get("generator")}
            for name in ("prompt", "negative_prompt"):  # it wants one of each for each picture
                shared[name] = per_picture(arguments.get(name) or "", len(pictures))
            with attach(upscaler, KeepKnownSharp(picture=image, hole=mask)) as run:
                pictures = upscaler(image=pictures, **shared, **UPSCALING).images
            report = Report(report.entries + run.report().entries, report.speed)
            warn_of_coarser_work(pictures[0].size, image.size, "crop it or set `size`")
        margin = (
            math.ceil(max(image.size) / MARGINS_PER_SIDE) if self.margin is None else self.margin
        )
        whole = (each.resize(image.size, Image.Resampling.LANCZOS) for each in pictures)
        pictures = [blended(image, each, mask, margin) for each in whole]
        return WorkflowOutput(pictures, report)


class _Known(Processor):
    """Holds a picture whose part outside the hole is to be kept."""

    picture: Any
    hole: Any

    def start(self) -> dict[str, Tensor]:
        return {}

    def known(self, now: Evaluation) -> tuple[Tensor, Tensor]:
        """Return the picture's latents, and a mask that is 1 on the cells that the hole touches."""
        if "clean" not in now.state:
            now.state["clean"] = now.encode_picture(self.picture)
            now.state["hole"] = now.encode_mask(self.hole)
        return now.state["clean"], now.state["hole"]


class KeepKnown(_Known):
    """Replaces the latents outside the hole with the picture's, noised, after each step."""

    def after_step(self, now: Evaluation, stepped: Stepped) -> Tensor:
        (clean, hole), schedule = self.known(now), now.schedule
        if "noise" not in now.state:
            now.state["noise"] = stepped.before / math.hypot(*schedule.level(schedule.index))
        noised = schedule.noised(clean, now.state["noise"], schedule.index + 1)
        return hole * stepped.latents + (1 - hole) * noised


class KeepKnownSharp(_Known):
    """Sets x₀ ← w·x₀ + (1 − w)·picture at each step, with ε unchanged and w the blurred hole."""

    def after_step(self, now: Evaluation, stepped: Stepped) -> Tensor:
        (clean, hole), schedule = self.known(now), now.schedule
        seen = schedule.clean(stepped.before, stepped.prediction, schedule.index)
        alpha = schedule.level(schedule.index + 1).alpha
        return stepped.latents + alpha * (1 - _softened(hole)) * (clean - seen)


def _softened(hole: Tensor) -> Tensor:
    offsets = torch.arange(-SOFT_RADIUS, SOFT_RADIUS + 1).to(hole)
    bell = (-(offsets**2) / (2 * SOFT_SIGMA**2)).softmax(0)
    wider = F.pad(dilated(hole, SOFT_MARGIN)[None], (SOFT_RADIUS,) * 4, mode="replicate")
    return F.conv2d(wider, torch.outer(bell, bell)[None, None])[0]
