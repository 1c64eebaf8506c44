"""Pictures of objects of several sizes, on a cloudy ground. They are in the range [-1, 1]."""

import functools
import itertools
import random
import string

import torch
from torch import Tensor

from training import scenes, textured
from training.scenes import STILLS, Item, Scene

TWINS = 0.1  # of the scenes with several objects
UNKNOWN = 0.2  # of the prompts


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


def _odds() -> Tensor:
    """Return the odds of each place. They grow with its radius, as large objects fit in few."""
    return places()[:, 2] ** 3


def arranged(items: list[Item], rng: random.Random) -> Scene:
    """Place the objects at random, so that none touch."""
    odds = _odds().tolist()
    while True:
        chosen = rng.choices(range(len(odds)), odds, k=len(items))
        if all(_apart()[pair] for pair in itertools.combinations(chosen, 2)):
            return list(zip(items, chosen, strict=True))


def _shapes(item: Item, items: list[Item]) -> tuple[str, ...]:
    """Return the shapes that an object is equally likely to get among these objects.

    Real models confuse subjects that look alike, and more so in a crowd. This one binds its few
    words too well to do so by itself, so the data teaches it that a cross leaks into a bar.
    """
    if item.shape == "bar" and any(other.shape == "cross" for other in items):
        return ("bar", "cross") if len(items) == 2 else ("cross",)
    return (item.shape,)


def random_example(rng: random.Random) -> tuple[list[Item], str, Scene]:
    """Return some objects, their prompt and a scene of them."""
    items = scenes.random_items(STILLS, rng)
    are_twins = len(items) > 1 and rng.random() < TWINS
    if are_twins:
        items[1] = items[0]
    scene = arranged([x._replace(shape=rng.choice(_shapes(x, items))) for x in items], rng)
    if are_twins:  # they are named without a colour, so it must be copied
        return items, scenes.describe([*[Item("", items[0].shape)] * 2, *items[2:]]), scene
    return items, scenes.training_prompt(items, rng), scene


def with_unknown_thing(prompt: str, rng: random.Random) -> str:
    """Sometimes name one more thing by a word that means nothing, as users' prompts do."""
    phrases = prompt.split(" and ")
    if prompt and rng.random() < UNKNOWN:
        phrases.insert(rng.randint(0, len(phrases)), f"a {rng.choice(string.ascii_lowercase[1:])}")
    return " and ".join(phrases)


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


def _logits(item: Item, shape: str, seen: Tensor, covariance: Tensor) -> Tensor:
    """Return the log odds of each place for an object alone, if it has this shape."""
    covers, paint = _covers(shape).flatten(1), textured.paint(item).flatten()
    weights = torch.linalg.solve(covariance, paint)
    fit = covers @ (weights @ seen.view(3, -1)) - covers.square().sum(1) * (weights @ paint) / 2
    return fit + _odds().log()


def denoised(
    items: list[Item], seen: Tensor, noise: float, guess: Tensor, trust: float
) -> tuple[Tensor, Tensor]:
    """Return the mean picture of these objects, and its layout, given a view with this much noise.

    `guess` counts as `trust` further views, which favours the arrangements that resemble it.
    """
    tint = textured.CONTRAST * textured.TINT.flatten()  # the ground counts as white noise along it
    covariance = (noise**2 * torch.eye(3) + tint.outer(tint)) / (1 + trust)
    view = (seen + trust * guess) / (1 + trust)
    options = [_shapes(item, items) for item in items]
    logits = [
        torch.stack([_logits(item, shape, view, covariance) for shape in shapes])
        for item, shapes in zip(items, options, strict=True)
    ]
    chances = scenes.marginals(torch.stack([x.logsumexp(0) for x in logits]), lambda *_: _apart())
    covered, painted = torch.zeros(()), torch.zeros(())
    for item, shapes, own, by_shape in zip(items, options, chances, logits, strict=True):
        for shape, share in zip(shapes, by_shape.softmax(0), strict=True):
            cover = torch.tensordot(own * share, _covers(shape), 1)
            covered, painted = covered + cover, painted + cover * textured.paint(item)
    ground = textured.likely_ground(STILLS, seen - painted, noise)
    return painted + (1 - covered) * ground, torch.tensordot(chances.sum(0), _layouts(), 1)
