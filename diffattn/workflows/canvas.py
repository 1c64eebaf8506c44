"""The size at which a model works on a user's picture."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

from diffattn.errors import ModelError
from diffattn.families import denoiser_in, family_in
from diffattn.images.reading import in_words, say
from diffattn.protocols import Pipeline

USUAL_AREA = 1024 * 1024  # for a model that does not tell its own


def working_size(
    pipe: Pipeline, size: tuple[int, int], arguments: Mapping[str, Any]
) -> tuple[tuple[int, int], int]:
    """The size of this shape at the model's usual area, and the pixels in one latent cell.

    `width` and `height` among the call's `arguments` overrule it.
    """
    denoiser, family = denoiser_in(pipe), family_in(pipe)
    if family.is_video or "height" not in inspect.signature(pipe.__call__).parameters:
        raise ModelError(
            f"{type(pipe).__name__} cannot work on your `image`. Load a text-to-image pipeline."
        )
    stride = family.vae_stride(pipe)[1]
    _, height, width = family.trained_latent_size(denoiser.config) or (1, None, None)
    area = height * width * stride**2 if height and width else USUAL_AREA
    scale = math.sqrt(area / math.prod(size))
    multiple = math.lcm(8, stride * family.patch(denoiser.config)[1])
    x, y = (multiple * max(1, round(scale * side / multiple)) for side in size)
    return (arguments.get("width") or x, arguments.get("height") or y), stride


def warn_of_coarser_work(work: tuple[int, int], size: tuple[int, int], remedy: str) -> None:
    """For a part that is painted at one size, and set into a picture of another."""
    if work[0] < size[0] or work[1] < size[1]:
        say(
            f"The picture is {in_words(size)}, and its new part is painted at {in_words(work)} and "
            f"scaled to fit. For finer detail, {remedy}."
        )
