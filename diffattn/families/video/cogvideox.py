from typing import Any

import torch
from torch import Tensor

from diffattn.families.base import Family, Grid, TrainedSize
from diffattn.families.streams import Arguments


class CogVideoX(Family):
    denoiser = "CogVideoXTransformer3DModel"
    fps = 8
    shared_inputs = ("image_rotary_emb", "ofs")

    def patch(self, config: Any) -> Grid:
        return (config.patch_size_t or 1, config.patch_size, config.patch_size)

    def latent_size(self, inputs: Arguments) -> Grid:
        _, frames, _, height, width = inputs["latents"].shape
        return (frames, height, width)

    def trained_latent_size(self, config: Any) -> TrainedSize:
        if config.patch_size_t:  # CogVideoX 1.5 records the size of its RoPE table instead
            return (21, 96, 170)  # 81 frames of 1360 × 768
        frames = (config.sample_frames - 1) // config.temporal_compression_ratio + 1
        return (frames, config.sample_height, config.sample_width)

    def gpu_dtype(self, config: Any) -> torch.dtype:
        # The 2B model, the only one without RoPE, was trained in float16.
        return torch.bfloat16 if config.get("use_rotary_positional_embeddings") else torch.float16

    def to_grid(self, given: Tensor, size: Grid) -> Tensor:
        return given.transpose(1, 2)

    def from_grid(self, grid: Tensor, like: Tensor) -> Tensor:
        return grid.transpose(1, 2)
