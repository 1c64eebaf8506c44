"""True pictures for a bundled model, which no model made. Their objects have one size."""

import dataclasses
import random

import torch
from torch import Tensor

from benchmarks.verdicts.trials import WORLDS, Prompt
from training import scenes, textured
from training.scenes import COLOURS, GROUND, World


def world_of(model: str) -> World:
    world = WORLDS[model]
    radius = sum(world.radii) // 2
    arm = world.arm * radius / world.radius
    return dataclasses.replace(world, radius=radius, largest=None, arm=arm)


def centres(model: str) -> Tensor:
    """Of each place: (places, 2), as x and y."""
    return scenes.tracks(world_of(model), None)[:, 0]


def picture(model: str, scene: scenes.Scene, seed: int = 0) -> Tensor:
    """(1, 3, height, width) in [0, 1]. The seed decides a textured ground."""
    world = world_of(model)
    drawn = torch.full((1, 3, world.size, world.size), GROUND)
    if world.wavelength:
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            drawn = (textured.random_ground(world) / 2 + 0.5).clamp(0, 1)
    for item, place in scene:
        dx, dy = torch.arange(world.size) + 0.5 - centres(model)[place, :, None]
        cover = scenes.coverage(world, item.shape, dx, dy[:, None])
        drawn = drawn.lerp(torch.tensor(COLOURS[item.colour])[:, None, None], cover)
    return drawn


def of_two(model: str, prompt: Prompt, seed: int) -> Tensor:
    rng, are_apart = random.Random(seed), scenes.apart(world_of(model), None, None)
    while True:
        places = rng.randrange(len(are_apart)), rng.randrange(len(are_apart))
        if are_apart[places]:
            return picture(model, list(zip(prompt, places, strict=True)), seed)
