"""Processors through `attach`, in the shapes of real models, with random weights."""

import functools
from typing import Any

import torch

from benchmarks.measure import DEVICE, DTYPE, race, table


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


@torch.no_grad()
def wan_block() -> None:
    """Wan2.1-1.3B cut to one block, on 81 frames of 832 × 480. Its embeddings count in the time."""
    from diffusers import WanTransformer3DModel

    from diffattn import Piecewise, attach

    model = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=1).to(
        DEVICE, DTYPE
    )
    inputs = (
        random(1, 16, 21, 60, 104),
        torch.tensor([500], device=DEVICE),
        random(1, 512, 4096),
    )

    def sparse() -> None:
        with attach(model, Piecewise(density=1 / 8, warmup_steps=0)):
            model(*inputs)

    seconds = race({"stock": lambda: model(*inputs), "sparse": sparse}, rounds=3)
    row = {name: f"{took:.3g} s" for name, took in seconds.items()}
    table(
        "One block of Wan2.1-1.3B, 32,760 tokens, density 1/8",
        [{**row, "speed": f"{seconds['stock'] / seconds['sparse']:.2f}×"}],
    )


@torch.no_grad()
def flux_attention() -> None:
    """The attention call alone, in FLUX.1's shape."""
    from benchmarks import rig
    from diffattn import DeLeak, Maps, Regions, Reweight

    sample, subjects = rig.random_sample((1, 64, 64), 24, 128, text=512), [(3, 4), (9, 10)]
    at_once: dict[str, Any] = {"gather": (0, 1), "delay": 0}
    stacks: dict[str, Any] = {
        "stock": [],
        "Reweight": [Reweight(dict.fromkeys(subjects, 2))],
        "DeLeak": [DeLeak(subjects, **at_once)],
        # Opening would erase the speckled masks of random tensors.
        "DeLeak(image_image=True)": [DeLeak(subjects, image_image=True, smoothing=0, **at_once)],
        "Maps": [Maps(subjects)],
        "Regions": [Regions({(3, 4, 5, 6): (0, 0, 0.5, 1), (9, 10, 11, 12): (0.5, 0, 1, 1)})],
    }
    rig.run(rig.random_sample((1, 4, 4), 1, 16, text=16), stacks["Reweight"])  # the late imports
    seconds = race(
        {name: functools.partial(rig.run, sample, each) for name, each in stacks.items()}, 7
    )
    rows = [
        {
            "processor": name,
            "time": f"{1000 * took:,.1f} ms",
            "over stock": f"{took / seconds['stock'] - 1:+.0%}",
        }
        for name, took in seconds.items()
    ]
    table("One attention call of FLUX.1: 4,096 + 512 tokens, 24 × 128", rows)
