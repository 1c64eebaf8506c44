"""Small steps between pictures, latents and the denoiser's inputs, which families share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffattn import compat
from diffattn.protocols import Pipeline


def posterior_mean(pipe: Pipeline, pixels: Tensor) -> Tensor:
    """(rows, channels, frames, height, width), in the VAE's own scale."""
    vae, dtype = pipe.vae, pipe.vae.dtype
    if pixels.ndim == 4 and any(isinstance(each, torch.nn.Conv3d) for each in vae.modules()):
        pixels = pixels[:, :, None]
    overflows = dtype == torch.float16 and vae.config.get("force_upcast")
    try:
        if overflows:
            vae.float()
        encoded = vae.encode(pixels.to(compat.execution_device(pipe), vae.dtype))
    finally:
        if overflows:
            vae.half()
    mean = encoded.latent_dist.mode() if hasattr(encoded, "latent_dist") else encoded[0]
    return (mean if mean.ndim == 5 else mean[:, :, None]).float()


def standardised(
    grid: Tensor, mean: Sequence[float] | Tensor | None, spread: Sequence[float] | Tensor | None
) -> Tensor:
    if mean is None or spread is None:
        return grid
    centre, unit = (torch.as_tensor(x).to(grid).view(-1, 1, 1, 1) for x in (mean, spread))
    return (grid - centre) / unit


def like(value: Any, other: Any) -> Any:
    """In the other's type and on its device, if both are tensors."""
    return value.to(other) if isinstance(value, Tensor) and isinstance(other, Tensor) else value
