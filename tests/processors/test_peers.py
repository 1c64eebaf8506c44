"""DeLeak, NAG and Rettention against the latents that their authors' own code gave.

peers.safetensors holds those latents for each case below. They came from tokeron/DeLeaker at
67f1759, ChenDarYen/Normalized-Attention-Guidance at 69159ca and cccrrrccc/Re-ttention at bbec1f5,
on a CPU in float32. NAG's processor for UNets came from a public copy of that project's file.
"""

import functools
import zlib
from pathlib import Path

import diffusers as d
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import diffattn
from diffattn import NAG, DeLeak, Rettention
from tests import tiny
from tests.checks import distance
from tests.tiny import pipelines

PROMPT, UNWANTED = "a cow beside a horse and a cat", "green apples"
TEXT = {"prompt": PROMPT, "max_sequence_length": tiny.T5_LENGTH}


def noise(name, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def filled(pipe):
    """Gives each weight numbers that follow from its name, and not from the order of building."""
    pipe.set_progress_bar_config(disable=True)
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            for name, weight in part.eval().requires_grad_(False).named_parameters():
                if weight.ndim == 1:
                    weight.copy_(0.1 * noise(name, *weight.shape) + name.endswith("weight"))
                else:
                    weight.copy_(noise(name, *weight.shape) / weight[0].numel() ** 0.5)
    return pipe


def flux(double, single, steps):
    """On a grid of 16 × 16, from smooth noise, so that the masks outlast the removal of specks."""
    model = d.FluxTransformer2DModel(
        in_channels=16, num_layers=double, num_single_layers=single, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=16, pooled_projection_dim=16,
        axes_dims_rope=(12, 2, 2),
    )  # fmt: skip
    pipe = pipelines.flux()
    pipe.transformer = model
    latents = F.interpolate(noise("latents", 1, 16, 3, 3), 16, mode="bicubic").flatten(2).mT
    size = {"width": 64, "height": 64, "latents": 3 * latents}
    return filled(pipe), TEXT | size | {"num_inference_steps": steps}


def flux_without_pooled_text():
    pipe, call = flux(2, 4, 4)
    pipe.transformer.time_text_embed.text_embedder.linear_1.weight.zero_()
    return pipe, call


def sd():
    call = {"prompt": PROMPT, "latents": noise("latents", 1, 4, 8, 8), "guidance_scale": 2}
    return filled(pipelines.sd()), call | {"num_inference_steps": 4}


def pixart():
    size = {"width": 64, "height": 64, "use_resolution_binning": False, "clean_caption": False}
    call = {"latents": noise("latents", 1, 4, 32, 32), "num_inference_steps": 20}
    return filled(pipelines.pixart()), TEXT | size | call


def cogvideox(blocks):
    pipe = pipelines.cogvideox()
    del pipe.transformer.transformer_blocks[blocks:]
    size = {"width": 128, "height": 128, "num_frames": 5}
    call = {"latents": noise("latents", 1, 2, 4, 16, 16), "num_inference_steps": 50}
    return filled(pipe), TEXT | size | call


def drawn(pipe, call):
    return pipe(**call, output_type="latent", return_dict=False)[0]


CASES = {
    "DeLeaker at its defaults": (
        functools.partial(flux, 19, 38, 20),
        DeLeak(["cow", "horse"], image_image=True),
    ),
    # There it gathered from block 12 to 68 and edited from 18 on, without `do_image_image`.
    "DeLeaker with three subjects": (
        functools.partial(flux, 19, 38, 2),
        DeLeak(["cow", "horse", "cat"], strength=1.2**2, gather=(0.1, 0.6), delay=0.15),
    ),
    "NAG on a UNet": (sd, NAG(UNWANTED, blend=0.5)),
    "NAG in one block of FLUX": (functools.partial(flux, 1, 0, 4), NAG(UNWANTED)),
    "Re-ttention on PixArt": (pixart, Rettention(warmup_steps=0.25, min_tokens=0)),
    "Re-ttention in one block of CogVideoX": (
        functools.partial(cogvideox, 1),
        Rettention(min_tokens=0),
    ),
}


def gap(name, build, processor):
    """Our distance from the authors' latents, as a share of what their method changes."""
    (pipe, call), theirs = build(), load_file(Path(__file__).with_name("peers.safetensors"))
    with diffattn.attach(pipe, processor):
        ours = drawn(pipe, call)
    return distance(ours, theirs[name]) / distance(theirs[f"{name}, plain"], theirs[name])


@pytest.mark.parametrize("name", CASES)
def test_it_equals_its_authors_code(name):
    assert gap(name, *CASES[name]) < 0.005


def test_nags_separate_pass_stays_close_to_its_authors_joint_one():
    assert gap("NAG on FLUX without pooled text", flux_without_pooled_text, NAG(UNWANTED)) < 0.02
