"""Drawing maps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

# From cold to hot, rising evenly in brightness.
_HEAT = np.array([(0, 0, 8), (85, 15, 110), (190, 55, 85), (250, 140, 10), (252, 255, 165)])


def as_image(frame: Any) -> Image.Image:
    """A pipeline's PIL image, or its array in [0, 1], as RGB."""
    if not isinstance(frame, Image.Image):
        frame = Image.fromarray((np.asarray(frame).clip(0, 1) * 255).round().astype(np.uint8))
    return frame.convert("RGB")


def stretched(heat: Tensor) -> Tensor:
    """Its least value as 0 and its greatest as 1. A flat map is all 0."""
    return (heat - heat.min()) / (heat.max() - heat.min()).clamp(min=1e-12)


def over_time(heat: Tensor, frames: int) -> Tensor:
    """(frames of tokens, height, width) with one map for each of a video's frames."""
    size = (frames, *heat.shape[1:])
    return F.interpolate(heat[None, None], size, mode="trilinear", align_corners=True)[0, 0]


def blended(heat: Tensor, frames: Sequence[Any], opacity: float) -> list[Image.Image]:
    """Heat in [0, 1], (frames, height, width), in colour over as many frames."""
    return [
        Image.blend(frame, _coloured(each, frame.size), opacity)
        for frame, each in zip(map(as_image, frames), heat, strict=True)
    ]


def _coloured(heat: Tensor, size: tuple[int, int]) -> Image.Image:
    smooth = F.interpolate(heat[None, None], size[::-1], mode="bilinear")[0, 0].numpy()
    stops = np.linspace(0, 1, len(_HEAT))
    return as_image(np.stack([np.interp(smooth, stops, channel) for channel in _HEAT.T], -1) / 255)
