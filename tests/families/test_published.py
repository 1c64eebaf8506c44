"""Descriptions against the published checkpoints' sizes, since a tiny model hides wrong constants.

The models are built without weights. Where no setting is given, diffusers' defaults are the
published ones; the others are from its conversion scripts.
"""

import math
from collections import Counter

import diffusers as d
import pytest
import torch

import diffattn
from diffattn import EntropyScale, Piecewise
from diffattn.core.generation.stack import Stack
from diffattn.extend import Geometry
from tests import tiny

CROSS, PLAIN = "CrossAttnDownBlock2D", "DownBlock2D"
SDXL = {
    "sample_size": 128,
    "block_out_channels": (320, 640, 1280),
    "down_block_types": (PLAIN, CROSS, CROSS),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
}
AUDIOLDM2 = {
    "sample_size": 256,
    "block_out_channels": (128, 256, 384, 640),
    "down_block_types": (PLAIN, CROSS, CROSS, CROSS),
    "up_block_types": (*["CrossAttnUpBlock2D"] * 3, "UpBlock2D"),
    "cross_attention_dim": [[None, 768, 1024]] * 4,
}
COGVIDEOX_1_5 = {"num_layers": 42, "patch_size_t": 2, "sample_height": 300, "sample_width": 300}
COGVIDEOX_1_5["use_rotary_positional_embeddings"] = True


def both(count):
    return {"self": count, "cross": count}


# Class, settings, attention layers, (width, height, frames) in training, and its picture tokens.
PUBLISHED = {
    "SD 1.5": (d.UNet2DConditionModel, {"sample_size": 64}, both(16), (512, 512, 1), 4096),
    "SDXL": (d.UNet2DConditionModel, SDXL, both(70), (1024, 1024, 1), 16384),
    "SD3": (d.SD3Transformer2DModel, {"num_layers": 24}, {"joint": 24}, (1024, 1024, 1), 4096),
    "FLUX.1": (d.FluxTransformer2DModel, {}, {"joint": 57}, (1024, 1024, 1), 4096),
    "FLUX.2": (d.Flux2Transformer2DModel, {}, {"joint": 56}, (1024, 1024, 1), 4096),
    "Qwen-Image": (d.QwenImageTransformer2DModel, {}, {"joint": 60}, (1328, 1328, 1), 6889),
    "Z-Image": (d.ZImageTransformer2DModel, {}, {"self": 2, "joint": 30}, (1024, 1024, 1), 4096),
    "PixArt": (d.PixArtTransformer2DModel, {}, both(28), (1024, 1024, 1), 4096),
    "Sana": (d.SanaTransformer2DModel, {}, {"cross": 20}, (1024, 1024, 1), 1024),
    "Wan 1.3B": (
        d.WanTransformer3DModel,
        {"num_layers": 30, "num_attention_heads": 12},
        both(30),
        (832, 480, 81),
        32760,
    ),
    "Wan 5B": (
        d.WanTransformer3DModel,
        {"num_layers": 30, "num_attention_heads": 24},
        both(30),
        (1280, 704, 121),
        27280,
    ),
    "Wan 14B": (d.WanTransformer3DModel, {}, both(40), None, None),
    "CogVideoX": (d.CogVideoXTransformer3DModel, {}, {"joint": 30}, (720, 480, 49), 17550),
    "CogVideoX 1.5": (
        d.CogVideoXTransformer3DModel,
        COGVIDEOX_1_5,
        {"joint": 42},
        (1360, 768, 81),
        44880,
    ),
    "HunyuanVideo": (d.HunyuanVideoTransformer3DModel, {}, {"joint": 60}, (1280, 720, 129), 118800),
    "LTX-Video": (d.LTXVideoTransformer3DModel, {}, both(28), None, None),
    "Mochi": (d.MochiTransformer3DModel, {}, {"joint": 48}, (848, 480, 163), 44520),
    "AudioLDM2": (
        d.AudioLDM2UNet2DConditionModel,
        AUDIOLDM2,
        {"self": 64, "cross": 16},
        (64, 1024, 1),
        4096,
    ),
    "Stable Audio": (d.StableAudioDiTModel, {}, both(24), None, 1024),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_layers_and_training_size(name):
    cls, settings, layers, size, tokens = PUBLISHED[name]
    with torch.device("meta"):
        model = cls(**settings)
    stack = Stack({"model": model}, ())
    assert Counter(layer.kind for layer in stack.layers) == layers
    stride = (4, 16) if name == "Wan 5B" else stack.family.vae_stride(None)
    geometry = Geometry(stack.family, model.config, (1, 16, 16), stride)
    grid = geometry.trained_grid()
    assert (grid and math.prod(grid)) == tokens
    if size:
        assert geometry.trained_grid(size[:2], size[2]) == grid


def test_a_published_unconditional_model():
    try:
        pipe = diffattn.load("google/ddpm-cifar10-32", "cpu")
    except diffattn.DiffAttnError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        pytest.skip("needs to download google/ddpm-cifar10-32")
    pipe.scheduler = d.DDIMScheduler.from_config(pipe.scheduler.config)
    case = tiny.CASES["ddpm"].but(None, {"num_inference_steps": 2})
    plain = case.run(pipe)
    with diffattn.attach(pipe, EntropyScale(), Piecewise(0.25, min_tokens=64)) as run:
        assert 0 < (case.run(pipe) - plain).abs().mean() < 0.05
    entropy, piecewise = run.report().entries
    assert entropy.notes == ("this is the training size, so there is nothing to scale",)
    assert (len(piecewise.layers), piecewise.steps) == (5, (0, 1))
