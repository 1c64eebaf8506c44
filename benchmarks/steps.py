"""What processors add to a step of whole denoisers at published sizes, with random weights."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.measure import DEVICE, DTYPE, race, table
from benchmarks.models import random

STEPS = 4


def flux() -> tuple[Any, dict[str, Any]]:
    """FLUX.1 at 1024 × 1024."""
    from diffusers import FluxTransformer2DModel

    places = torch.cartesian_prod(*map(torch.arange, (1, 64, 64))).to(DEVICE, DTYPE)
    return FluxTransformer2DModel(), {
        "hidden_states": random(1, 64 * 64, 64),
        "encoder_hidden_states": random(1, 512, 4096),
        "pooled_projections": random(1, 768),
        "timestep": random(1).abs(),
        "img_ids": places,
        "txt_ids": places.new_zeros(512, 3),
    }


def sdxl() -> tuple[Any, dict[str, Any]]:
    """SDXL at 1024 × 1024, on two rows as under guidance."""
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        sample_size=128,
        down_block_types=("DownBlock2D", *["CrossAttnDownBlock2D"] * 2),
        up_block_types=(*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
    )
    inputs = {"sample": random(2, 4, 128, 128), "encoder_hidden_states": random(2, 77, 2048)}
    return model, inputs | {"timestep": random(1).abs()}


def wan() -> tuple[Any, dict[str, Any]]:
    """Wan2.1-1.3B, on 81 frames of 832 × 480."""
    from diffusers import WanTransformer3DModel

    model = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30)
    inputs = {"hidden_states": random(1, 16, 21, 60, 104), "timestep": random(1).abs()}
    return model, inputs | {"encoder_hidden_states": random(1, 512, 4096)}


def _rows(build: Any, stacks: dict[str, list[Any]]) -> Iterator[dict[str, str]]:
    from diffattn import attach

    with DEVICE:
        model, inputs = build()
    model.to(DTYPE)

    def generate(processors: list[Any]) -> None:
        with attach(model, *processors) as run:
            for step in range(STEPS):
                run.set_step(step, STEPS)
                model(**inputs)

    runs = {name: functools.partial(generate, each) for name, each in stacks.items()}
    seconds = race({"stock": lambda: [model(**inputs) for _ in range(STEPS)], **runs}, rounds=3)
    for name, took in seconds.items():
        yield {
            "model": build.__name__,
            "processor": name,
            "step": f"{1000 * took / STEPS:,.1f} ms",
            "over stock": f"{took / seconds['stock'] - 1:+.1%}",
        }


def run() -> None:
    from diffattn import DeLeak, Maps, Piecewise, Regions, Reweight

    subjects = [(3, 4), (9, 10)]
    words: dict[str, list[Any]] = {
        "Reweight": [Reweight(dict.fromkeys(subjects, 2))],
        "Regions": [Regions({subjects[0]: (0, 0, 0.5, 1), subjects[1]: (0.5, 0, 1, 1)})],
        "Maps": [Maps(subjects)],
        "DeLeak": [DeLeak(subjects)],
    }
    sparse = {
        f"Piecewise, {precision}": [Piecewise(warmup_steps=0, precision=precision)]
        for precision in ("full", "int8")
    }
    cases = ((flux, words), (sdxl, words), (wan, sparse))
    title = f"The mean of {STEPS} steps, the first one's set-up included"
    table(title, (row for case in cases for row in _rows(*case)))
