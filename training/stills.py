"""Pictures of objects of several sizes, on a cloudy ground. They are in the range [-1, 1]."""

import functools
import itertools
import random

import torch
import torch.nn.functional as F
from torch import Tensor

from training import scenes, textured
from training.scenes import STILLS, Item, Scene

TWINS = 0.1  # of the scenes with several objects


@functools.cache
def places() -> Tensor:
    """Return every x, y and radius that keeps an object inside the picture: (places, 3)."""
    smallest, largest = STILLS.radii
    every = itertools.product(
        *[range(1, STILLS.size, STILLS.lattice)] * 2, range(smallest, largest + 1, 2)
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
    """Place the objects at random, so that none touch.

    A place's odds are its radius, since a large object fits in fewer places.
    """
    odds = places()[:, 2].tolist()
    while True:
        chosen = rng.choices(range(len(odds)), odds, k=len(items))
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


@functools.cache
def _layouts() -> Tensor:
    """Return what each place means for each 2 × 2 patch: (places, patches, 4).

    That is 1, the offsets from the object's centre and its radius, or zeros far from the object.
    """
    x, y, radius = places().T[..., None]
    rows, columns = torch.cartesian_prod(*[torch.arange(1.0, STILLS.size, 2)] * 2).T
    dx, dy = columns - x, rows - y
    is_near = torch.maximum(dx.abs(), dy.abs()) <= radius + 1
    parts = torch.broadcast_tensors(torch.ones(()), dx / 3, dy / 3, (radius - 6) / 3)
    return torch.stack(parts, -1) * is_near[..., None]


def _flawed_cover(shape: str, place: int, rng: random.Random) -> Tensor:
    """Return the shape's cover as a sampler gets it wrong: partly another, or with a stray piece."""
    cover, other = _covers(shape)[place], _covers(rng.choice(STILLS.shapes))
    if rng.random() < 0.25:
        return torch.maximum(cover, rng.random() * other[rng.randrange(len(other))])
    near = ((places() - places()[place]).abs().amax(1) <= 2).nonzero().flatten().tolist()
    share = F.interpolate(torch.randn(1, 1, 5, 5), STILLS.size, mode="bicubic")[0, 0]
    return cover.lerp(other[rng.choice(near)], (0.4 + 0.6 * share).clamp(0, 1))


def noisy_example(
    scene: Scene, noise: float, flawed: float, rng: random.Random
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the picture plus this much noise, the target to denoise it to, and its layout.

    A share `flawed` of the objects is drawn wrongly. The target is the posterior mean whatever is
    seen, so this teaches the same denoiser, on the inputs that it meets while it samples.
    """
    seen = ground = textured.random_ground(STILLS)
    for item, place in scene:
        is_flawed = rng.random() < flawed
        cover = _flawed_cover(item.shape, place, rng) if is_flawed else _covers(item.shape)[place]
        seen = seen.lerp(textured.paint(item), cover)
    added = noise * torch.randn_like(ground)
    seen, target = seen + added, textured.likely_ground(STILLS, ground + added, noise)
    layout = torch.zeros_like(_layouts()[:1])
    for n, (item, _) in enumerate(scene):
        covers, contrast = _covers(item.shape).flatten(1), textured.paint(item) - ground
        fit = (contrast * (seen - ground)).sum(1).flatten()
        energy = contrast.square().sum(1).flatten()
        logits = (covers @ fit - covers.square() @ energy / 2) / noise**2 + places()[:, 2].log()
        for _, place in scene[:n] + scene[n + 1 :]:
            logits[~_apart()[place]] = -torch.inf
        odds = logits.softmax(0)
        target = target.lerp(textured.paint(item), (odds @ covers).view_as(ground[0, 0]))
        layout += torch.tensordot(odds, _layouts(), 1)
    return seen, target, layout
