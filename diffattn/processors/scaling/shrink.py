"""Kohya's deep shrink: the inside of a UNet works at the size of its training."""

import math
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from diffattn.errors import ModelError
from diffattn.extend import Evaluation, Pass


def shrunk(now: Evaluation, ratio: float, mode: str) -> Pass:
    """Shrink what the first downsampler gives by `ratio`, and enlarge it for the last upsampler."""
    arguments = now.inputs.arguments
    if any("residual" in name and value is not None for name, value in arguments.items()):
        raise ModelError(
            f"{now.log.processor} shrinks the UNet's inner layers, which a ControlNet or adapter "
            'feeds at their full size. Set method="none", or draw small and use SecondPass.'
        )
    resamplers = now.family.resamplers(now.denoiser)
    assert resamplers is not None
    multiple = 2 ** (len(now.denoiser.down_blocks) - 2)  # for the halvings that follow
    sides = now.geometry.latent_size[1:]
    height, width = (multiple * max(1, round(side / 2 / ratio / multiple)) for side in sides)
    outer = [math.ceil(side / 2) for side in sides]

    def down(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return _resized(forward(*args, **kwargs), [height, width], mode)

    def up(forward: Callable[..., Tensor], features: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return forward(_resized(features, outer, mode), *args, **kwargs)

    for module, wrapper in zip(resamplers, (down, up), strict=True):
        now.around(module, wrapper)
    return now.inputs.with_geometry(inner=(height, width))


def _resized(features: Tensor, size: list[int], mode: str) -> Tensor:
    return F.interpolate(features.float(), size, mode=mode).to(features.dtype)
