"""google/ddpm-cifar10-32 (Ho et al., 2020): weights that others trained, on photographs."""

import functools
from typing import Any

import torch
from diffusers import DDIMScheduler, UNet2DModel
from torch import Tensor

import diffattn
from benchmarks.effects.trials import FIRST_SEEDS, Options, save_sheet
from diffattn.extend import Processor

NAME = "google/ddpm-cifar10-32"
SIZE = 32
STEPS = 10


@functools.cache
def _parts() -> tuple[Any, Any]:
    unet = UNet2DModel.from_pretrained(NAME, use_safetensors=True)
    return unet, DDIMScheduler.from_pretrained(NAME, timestep_spacing="trailing")


def seeds(options: Options, one_in: int) -> range:
    """Fewer than the bundled models get, since each picture costs twenty times as much."""
    first = FIRST_SEEDS[options.split]
    return range(first, first + max(2, options.pairs // one_in))


def generate(seeds: range, *processors: Processor, size: int = SIZE) -> Tensor:
    """(seeds, 1, 1, 3, size, size) in [0, 1]. The stock pipeline takes no size, hence this loop."""
    unet, scheduler = _parts()
    scheduler.set_timesteps(STEPS)
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    x = torch.stack([torch.randn(3, size, size, generator=each) for each in generators])
    with diffattn.attach(unet, *processors) as run:
        for step, t in enumerate(scheduler.timesteps):
            run.set_step(step, STEPS)
            noise = unet(x, t).sample
            x = scheduler.step(noise, t, x, use_clipped_model_output=True).prev_sample
    return (x / 2 + 0.5).clamp(0, 1)[:, None, None]


def contact_sheet(options: Options, name: str, runs: dict[str, Tensor], count: int = 8) -> None:
    rows = [
        [("" if n else label, clip) for n, clip in enumerate(clips[:count, 0])]
        for label, clips in runs.items()
    ]
    save_sheet(options.out / name, rows)
