"""Drawing attention maps as coloured overlays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

# From cold to hot, rising evenly in brightness.
_HEAT = np.array([(0, 0, 8), (85, 15, 110), (190, 55, 85), (250, 140, 10), (252, 255, 165)])


def as_image(frame: Any) -> Image.Image:
    """Convert a pipeline's output, a PIL image or an array in [0, 1], to an RGB image."""
    if not isinstance(frame, Image.Image):
        frame = Image.fromarray((np.asarray(frame).clip(0, 1) * 255).round().astype(np.uint8))
    return frame.convert("RGB")


def stretched(heat: Tensor) -> Tensor:
    """Rescale a map to run from 0 to 1. A flat map becomes all 0."""
    return (heat - heat.min()) / (heat.max() - heat.min()).clamp(min=1e-12)


def over_time(heat: Tensor, frames: int) -> Tensor:
    """Interpolate maps of (token frames, height, width) to one for each frame of a video."""
    size = (frames, *heat.shape[1:])
    return F.interpolate(heat[None, None], size, mode="trilinear", align_corners=True)[0, 0]


def blended(heat: Tensor, frames: Sequence[Any], opacity: float) -> list[Image.Image]:
    """Return the frames with `heat`, (frames, height, width) in [0, 1], laid over in colour."""
    return [
        Image.blend(frame, _coloured(each, frame.size), opacity)
        for frame, each in zip(map(as_image, frames), heat, strict=True)
    ]


def _coloured(heat: Tensor, size: tuple[int, int]) -> Image.Image:
    smooth = F.interpolate(heat[None, None], size[::-1], mode="bilinear")[0, 0].numpy()
    stops = np.linspace(0, 1, len(_HEAT))
    return as_image(np.stack([np.interp(smooth, stops, channel) for channel in _HEAT.T], -1) / 255)
