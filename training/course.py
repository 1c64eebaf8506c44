"""What the training loop needs from a model, and helpers for those that predict clean clips."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.protocols import Denoiser, Scheduler
from training import scenes, textured


class Batch(NamedTuple):
    inputs: dict[str, Tensor]  # of the denoiser
    target: Any  # of the course's loss


def stock_prediction(model: Denoiser, **inputs: Tensor) -> Tensor:
    return model(**inputs, return_dict=False)[0]


@dataclass(frozen=True)
class Course:
    untrained_pipeline: Callable[[], Any]
    draw_batch: Callable[..., Batch]  # from the pipeline, a random.Random and the batch size
    steps: int
    batch_size: int
    call_defaults: dict[str, Any]
    predict: Callable[..., Any] = stock_prediction
    loss: Callable[[Any, Any], Tensor] = F.mse_loss  # of a prediction and a target
    # From the share of the steps that is done to further arguments of `draw_batch`.
    curriculum: Callable[[float], dict[str, Any]] = lambda _: {}


def dimmed(patches: Tensor) -> Tensor:
    """Halve the brightness, which keeps the optimum and lets objects outweigh the background."""
    channels = patches.float().unflatten(2, (3, -1))
    return channels - channels.mean(2, keepdim=True) / 2


def schedule(beta: float) -> dict[str, Any]:
    """Return scheduler settings for predicting the clean clip, which a narrow model learns fast.

    A constant β spaces the noise levels evenly in their logarithm, up to exp(500 β). So nearly all
    steps fall where place, colour and shape are settled.
    """
    return {
        "beta_schedule": "linear",
        "beta_start": beta,
        "beta_end": beta,
        "prediction_type": "sample",
        "timestep_spacing": "trailing",
    }


def examples(
    world: scenes.World, scheduler: Scheduler, rng: random.Random, size: int, occupancy: float = 0
) -> tuple[list[str], Tensor, Tensor, Tensor]:
    """Return prompts, timesteps, noisy clips and clean clips, spanning all noise levels."""
    drawn = [scenes.random_scene(world, rng) for _ in range(size)]
    levels = len(scheduler.alphas_cumprod)
    timesteps = (torch.arange(size) * levels + torch.randint(levels, (size,))) // size
    alphas = scheduler.alphas_cumprod[timesteps].float()
    noises = (1 / alphas - 1).sqrt().tolist()
    if occupancy:
        drawn = [scene[:1] for scene in drawn]
        pairs = [
            textured.crowded_example(world, scene[0][0], occupancy, noise)
            for scene, noise in zip(drawn, noises, strict=True)
        ]
    else:
        example = textured.noisy_example if world.drift else scenes.noisy_example
        pairs = [example(world, *pair) for pair in zip(drawn, noises, strict=True)]
    seen, clean = map(torch.stack, zip(*pairs, strict=True))
    prompts = [scenes.training_prompt([item for item, _ in scene], rng) for scene in drawn]
    return prompts, timesteps, alphas.sqrt().view(-1, 1, 1, 1, 1) * seen, clean
