"""Pictures of objects of several sizes, on a cloudy ground. They are in the range [-1, 1]."""

import functools
import itertools
import random

import torch
from torch import Tensor

from training import scenes, textured
from training.scenes import STILLS, Item, Scene

TWINS = 0.15  # of the scenes with several objects


@functools.cache
def places() -> Tensor:
    """Return every x, y and radius that keeps an object inside the picture: (places, 3)."""
    smallest, largest = STILLS.radii
    every = itertools.product(
        *[range(0, STILLS.size, STILLS.lattice)] * 2, range(smallest, largest + 1)
    )
    fitting = [
        (x, y, radius) for x, y, radius in every if radius < min(x, y, STILLS.size - max(x, y))
    ]
    return torch.tensor(fitting).float()


@functools.cache
def _apart() -> Tensor:
    centres, radii = places()[:, :2], places()[:, 2]
    return (centres[:, None] - centres).abs().amax(-1) > radii[:, None] + radii


@functools.cache
def _covers(shape: str) -> Tensor:
    """Return what the shape covers at each place: (places, height, width)."""
    x, y, radius = places().T[..., None, None]
    line = torch.arange(STILLS.size) + 0.5
    return scenes.coverage(STILLS, shape, line - x, line[:, None] - y, radius)


def arranged(items: list[Item], rng: random.Random) -> Scene:
    """Place the objects at random, with all arrangements in which none touch equally likely."""
    while True:
        chosen = [rng.randrange(len(places())) for _ in items]
        if all(_apart()[pair] for pair in itertools.combinations(chosen, 2)):
            return list(zip(items, chosen, strict=True))


def random_example(rng: random.Random) -> tuple[Scene, str]:
    """Return a scene and its prompt. Twins are named without a colour, so it must be copied."""
    items = scenes.random_items(STILLS, rng)
    if len(items) == 1 or rng.random() > TWINS:
        return (scene := arranged(items, rng)), scenes.training_prompt(scene, rng)
    named = [*[items[0]._replace(colour="")] * 2, *items[2:]]
    return arranged([items[0], items[0], *items[2:]], rng), scenes.describe(named)


def render(scene: Scene, ground: Tensor) -> Tensor:
    for item, place in scene:
        ground = ground.lerp(textured.paint(item), _covers(item.shape)[place])
    return ground


def noisy_example(scene: Scene, noise: float) -> tuple[Tensor, Tensor]:
    """Return the picture plus this much noise, and the target to denoise it to."""
    ground = textured.random_ground(STILLS)
    added = noise * torch.randn_like(ground)
    seen = render(scene, ground) + added
    uncovered = 1 - sum(_covers(item.shape)[place] for item, place in scene)
    target = uncovered * textured.likely_ground(STILLS, ground + added, noise)
    for n, (item, _) in enumerate(scene):
        covers, contrast = _covers(item.shape).flatten(1), textured.paint(item) - ground
        fit = (contrast * (seen - ground)).sum(1).flatten()
        energy = contrast.square().sum(1).flatten()
        logits = (covers @ fit - covers.square() @ energy / 2) / noise**2
        for _, place in scene[:n] + scene[n + 1 :]:
            logits[~_apart()[place]] = -torch.inf
        target += textured.paint(item) * (logits.softmax(0) @ covers).view_as(ground[0, 0])
    return seen, target
