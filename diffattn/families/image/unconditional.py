from typing import Any

import torch
from torch import Tensor

from diffattn import compat
from diffattn.families.base import UNet
from diffattn.families.streams import Arguments
from diffattn.protocols import Pipeline


class UnconditionalUNet(UNet):
    """DDPM, DDIM and their kin."""

    denoiser = "UNet2DModel"
    text = ()
    limits = "This model reads no text."

    def text_length(self, inputs: Arguments) -> int:
        return 0

    def vae_stride(self, pipe: Pipeline | None) -> tuple[int, int]:
        autoencoder = getattr(pipe, "vqvae", None)
        return (1, 2 ** (len(autoencoder.config.block_out_channels) - 1) if autoencoder else 1)

    def gpu_dtype(self, config: Any) -> torch.dtype:
        return torch.float32

    def encode_picture(self, pipe: Pipeline, pixels: Tensor) -> Tensor:
        if hasattr(pipe, "vqvae"):
            return super().encode_picture(pipe, pixels)
        return pixels[:, :, None].to(compat.execution_device(pipe), torch.float32)
