"""Choosing the size at which a model works on a user's picture, and cropping to it."""

import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Any

from PIL import Image

from diffattn.errors import ModelError, error_field
from diffattn.extend import Workflow
from diffattn.families import DENOISER_NAMES, denoiser_in, family_in
from diffattn.images.pictures import cropped, is_distorted, read_mask, read_picture
from diffattn.images.reading import size_text, warn_once
from diffattn.processors.scaling.entropy_scale import EntropyScale
from diffattn.processors.scaling.high_resolution import HighResolution
from diffattn.protocols import Pipeline

USUAL_AREA = 1024 * 1024  # for a model that does not tell its own
LARGE_AREA = 2  # times that of training, from which on objects tend to repeat


def working_size(
    pipe: Pipeline, size: tuple[int, int], arguments: Mapping[str, Any]
) -> tuple[tuple[int, int], int]:
    """Return the size at which to work on a picture of `size`, and the VAE's stride in pixels.

    That is the picture's shape at the training area, unless `arguments` has `width` or `height`.
    """
    family = family_in(pipe)
    if family.is_video or "height" not in inspect.signature(pipe.__call__).parameters:
        raise ModelError(
            f"{type(pipe).__name__} cannot work on your `image`. Load a text-to-image pipeline.",
            field="image",
        )
    x, y = at_usual_area(pipe, size)
    return (arguments.get("width") or x, arguments.get("height") or y), family.vae_stride(pipe)[1]


def trained_size(pipe: Pipeline) -> tuple[int, int] | None:
    """Return the width and height that the model was trained at, if they are known."""
    family = family_in(pipe)
    _, height, width = family.trained_latent_size(denoiser_in(pipe).config) or (1, None, None)
    stride = family.vae_stride(pipe)[1]
    return (width * stride, height * stride) if height and width else None


def size_hint(pipe: Pipeline, size: tuple[int, int], methods: Iterable[object]) -> str | None:
    """Return advice if `size` is far above the training size, and none of `methods` sees to it."""
    is_seen_to = any(isinstance(each, HighResolution | EntropyScale) for each in methods)
    if is_seen_to or not any(getattr(pipe, name, None) for name in DENOISER_NAMES):
        return None
    family, own = family_in(pipe), trained_size(pipe)
    if family.largest_side:
        own = (side := family.largest_side * family.vae_stride(pipe)[1], side)
    if family.limits or not own or math.prod(size) < LARGE_AREA * math.prod(own):
        return None
    return (
        f"{size_text(size)} is well above this model's {size_text(own)}, so objects may repeat. "
        "Try --use highresolution."
    )


def token_side(pipe: Pipeline) -> int:
    """Return the side of one token, in pixels."""
    family = family_in(pipe)
    return family.vae_stride(pipe)[1] * family.patch(denoiser_in(pipe).config)[1]


def at_usual_area(pipe: Pipeline, size: tuple[int, int]) -> tuple[int, int]:
    """Scale `size` to the model's training area, and round it to sides that the model can draw."""
    scale = math.sqrt(math.prod(trained_size(pipe) or [USUAL_AREA]) / math.prod(size))
    multiple = math.lcm(8, token_side(pipe))
    x, y = (multiple * max(1, round(scale * side / multiple)) for side in size)
    return x, y


def shape_for(
    workflow: Workflow | None, picture: tuple[int, int], size: tuple[int, int]
) -> tuple[int, int]:
    """Return the size whose aspect ratio a `picture` is cropped to: `size`, or its own.

    A workflow that fills a mask scales its work back to the picture. That undoes a slight
    distortion, which is then no reason to lose the picture's edges.
    """
    fills_mask = workflow and "mask" in workflow.needs
    return picture if fills_mask and not is_distorted(picture, size) else size


def read_and_crop(
    workflow: Workflow, image: Any, mask: Any, arguments: Mapping[str, Any]
) -> tuple[Image.Image, Any]:
    """Read a picture and any mask, and crop both to the shape of `width` and `height`."""
    with error_field("image"):
        picture = read_picture(image)
    with error_field("mask"):
        hole = None if mask is None else read_mask(mask, picture.size)
        if not all(size := (arguments.get("width") or 0, arguments.get("height") or 0)):
            return picture, hole
        shape = shape_for(workflow, picture.size, size)
        return cropped(picture, shape), hole and cropped(hole, shape, "mask")


def warn_of_coarser_work(work: tuple[int, int], size: tuple[int, int], remedy: str) -> None:
    """Warn if a part is painted at a size `work` that is smaller than the picture's `size`."""
    if work[0] < size[0] or work[1] < size[1]:
        warn_once(
            f"The picture is {size_text(size)}, and its new part is painted at {size_text(work)} "
            f"and scaled to fit. For finer detail, {remedy}."
        )
