"""Other stock pipelines around the same models."""

from typing import Any

from diffattn.core.call_defaults import set_call_defaults
from diffattn.errors import ModelError
from diffattn.protocols import Pipeline


def image_to_image(pipe: Pipeline) -> Any:
    """Its image-to-image twin, which shares its parts and its call's defaults."""
    from diffusers import AutoPipelineForImage2Image

    try:
        twin = AutoPipelineForImage2Image.from_pipe(pipe)
    except ValueError:
        raise ModelError(
            f"{type(pipe).__name__} cannot start from a picture: diffusers has no image-to-image "
            "pipeline for it. Choose another model, such as an image-to-video one for a clip."
        ) from None
    if defaults := getattr(pipe, "call_defaults", None):
        set_call_defaults(twin, defaults)
    return twin
