"""Painting a subject from a reference picture into a mask, as In-Context Brush does."""

import math
from typing import Any

from PIL import Image, ImageOps

from diffattn.errors import ModelError, error_field
from diffattn.extend import Processor, Workflow, WorkflowOutput
from diffattn.images.pictures import Picture, read_picture
from diffattn.images.reading import current_options, our_limits
from diffattn.processors.inpainting.brush import BrushStrengths, InContextBrush
from diffattn.protocols import Pipeline
from diffattn.workflows.inpaint import Inpaint
from diffattn.workflows.pipelines import checked_pictures
from diffattn.workflows.sizes import read_and_crop, warn_of_coarser_work, working_size

PUBLISHED_AREA = 768 * 768  # of each of the two halves
MULTIPLE = 32  # of a side, for every model


class Insert(BrushStrengths, Workflow):
    """Paint a subject from a picture into a mask, with FLUX.1 Fill.

    The subject is stacked above the picture, the two are inpainted as one with InContextBrush, and
    the lower half is returned. `width` and `height` are those of one half.
    """

    needs = ("image", "mask")

    subject: Picture
    """A picture of the subject alone, on white or on nothing."""
    any_model: bool = False
    """Run on other models with joint attention too, which may paint noise or nothing."""

    def baseline(self) -> Workflow:
        return self.model_copy(update=dict.fromkeys(BrushStrengths.model_fields, 0.0))

    def run(self, pipe: Pipeline, *processors: Processor, **arguments: Any) -> WorkflowOutput:
        image, mask = checked_pictures(self, pipe, arguments)
        if not (self.any_model or "Fill" in type(pipe).__name__):
            raise ModelError(
                f"Insert is made for FLUX.1 Fill, and {type(pipe).__name__} has not learned to "
                "copy a subject. Load that model, use IRDiffusion, or give any_model=true.",
                field="Insert.any_model",
            )
        scene, hole = read_and_crop(self, image, mask, arguments)
        with error_field("Insert.subject"):
            subject = read_picture(self.subject)
        width, height = _size_of_half(pipe, scene.size, arguments)
        warn_of_coarser_work((width, height), scene.size, "crop it or set `size`")
        if current_options().tidy_pictures and (subject.width > width or subject.height > height):
            subject = ImageOps.contain(subject, (width, height), Image.Resampling.LANCZOS)
        strengths = {name: getattr(self, name) for name in BrushStrengths.model_fields}
        whole = Inpaint(strength=0, painta=False).paint(
            pipe,
            [*processors, InContextBrush(**strengths)],
            _stacked(ImageOps.pad(subject, scene.size, color="white"), scene),
            _stacked(Image.new("L", scene.size), hole),
            arguments | {"width": width, "height": 2 * height},
        )
        lower_half = (0, scene.height, scene.width, 2 * scene.height)
        with our_limits():
            pictures = [each.crop(lower_half) for each in whole.pictures]
        used = {"subject": subject}
        return WorkflowOutput(pictures, whole.report, watched=whole.pictures, used=used)


def _stacked(top: Image.Image, bottom: Image.Image) -> Image.Image:
    both = Image.new(top.mode, (top.width, 2 * top.height))
    both.paste(top)
    both.paste(bottom, (0, top.height))
    return both


def _size_of_half(pipe: Pipeline, size: tuple[int, int], arguments: dict[str, Any]) -> list[int]:
    sides, _ = working_size(pipe, size, arguments)
    shrink = math.sqrt(PUBLISHED_AREA / math.prod(sides))
    if shrink >= 1 or arguments.get("width") or arguments.get("height"):
        return list(sides)
    return [MULTIPLE * max(1, round(shrink * side / MULTIPLE)) for side in sides]
