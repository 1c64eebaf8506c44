"""Generated scenes whose truth is known: coloured shapes on a near-black ground.

A clip is a tensor (frames, 3, height, width) in [0, 1]. A picture is a clip of one frame.
"""

import functools
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

COLOURS = {
    "red": (1.0, 0.1, 0.1),
    "green": (0.1, 0.9, 0.1),
    "blue": (0.1, 0.25, 1.0),
    "yellow": (1.0, 0.9, 0.1),
}
SHAPES = ("circle", "square", "cross")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
GROUND = 0.04


class Item(NamedTuple):
    colour: str
    shape: str
    direction: str | None = None

    @property
    def name(self) -> str:
        return f"{self.colour} {self.shape}".strip()

    @property
    def phrase(self) -> str:
        return f"{self.name} moving {self.direction}" if self.direction else self.name


Scene = list[tuple[Item, int]]  # each object with its place: a row of `tracks`


@dataclass(frozen=True)
class World:
    size: int
    radius: int
    arm: float  # half the width of a cross's arm
    odds: tuple[int, ...]  # of one, two, ... objects
    frames: int = 1
    speed: int = 0  # pixels per frame
    lattice: int = 4  # pixels between the places where an object may start
    wavelength: int = 0  # in pixels, of a textured ground, which `textured` draws
    drift: int = 0  # pixels per frame of that ground
    largest: int | None = None  # radius, where objects have several sizes from `radius` up
    shapes: tuple[str, ...] = SHAPES

    @property
    def radii(self) -> tuple[int, int]:
        return self.radius, self.largest or self.radius

    def enlarged(self, factor: int) -> "World":
        """Return this world on a larger canvas, where an object may keep its size or grow."""
        return replace(self, size=factor * self.size, largest=factor * self.radii[1])

    @property
    def words(self) -> tuple[str, ...]:
        motion = ("moving", *DIRECTIONS) if self.speed else ()
        return ("a", "and", *COLOURS, *self.shapes, *motion)


PICTURES = World(size=48, radius=7, arm=2, odds=(2, 5, 3))
VIDEOS = World(size=32, radius=5, arm=1.5, odds=(2, 3), frames=8, speed=2)
LARGE_VIDEOS = World(
    size=128, radius=15, arm=4, odds=(4, 1), frames=8, speed=4, lattice=32, wavelength=24, drift=4
)
STILLS = World(
    size=32,
    radius=3,
    largest=9,
    arm=1,
    odds=(2, 5, 3),
    lattice=2,
    wavelength=4,
    shapes=(*SHAPES, "bar"),
)


@functools.cache
def tracks(world: World, direction: str | None) -> Tensor:
    """Return every path that stays inside the picture: (places, frames, 2), as centre x and y."""
    line = torch.arange(world.radius + 1.0, world.size - world.radius, world.lattice)
    velocity = world.speed * torch.tensor(DIRECTIONS[direction] if direction else (0, 0))
    paths = (
        torch.cartesian_prod(line, line)[:, None] + velocity * torch.arange(world.frames)[:, None]
    )
    return paths[((paths >= line[0]) & (paths <= line[-1])).all((1, 2))]


@functools.cache
def apart(world: World, first: str | None, second: str | None) -> Tensor:
    """Return which paths of two objects in these directions never touch: bool (places, places)."""
    gaps = tracks(world, first)[:, None] - tracks(world, second)
    return (gaps.abs().amax(-1) > 2 * world.radius).all(-1)


def random_items(world: World, rng: random.Random) -> list[Item]:
    """Draw a scene's objects at random, mostly in different colours."""
    count = rng.choices(range(1, len(world.odds) + 1), weights=world.odds)[0]
    draw = rng.sample if rng.random() < 0.85 else rng.choices
    colours, shapes = draw(list(COLOURS), k=count), rng.choices(world.shapes, k=count)
    directions = rng.choices(list(DIRECTIONS), k=count) if world.speed else [None] * count
    return list(map(Item, colours, shapes, directions))


def random_scene(world: World, rng: random.Random) -> Scene:
    """Draw a random scene, with all arrangements of its objects equally likely."""
    items = random_items(world, rng)
    while True:
        scene = [(item, rng.randrange(len(tracks(world, item.direction)))) for item in items]
        if all(
            apart(world, a.direction, b.direction)[i, j]
            for (a, i), (b, j) in itertools.combinations(scene, 2)
        ):
            return scene


def describe(items: list[Item]) -> str:
    return " and ".join(f"a {item.phrase}" for item in items)


def training_prompt(items: list[Item], rng: random.Random) -> str:
    """Describe objects. One prompt in ten is empty, and one colour in ten is left out."""
    items = [item._replace(colour="") if rng.random() < 0.1 else item for item in items]
    return "" if rng.random() < 0.1 else describe(items)


def coverage(
    world: World, shape: str, dx: Tensor, dy: Tensor, radius: float | Tensor | None = None
) -> Tensor:
    """Return how much of a pixel the shape covers, at these offsets from its centre."""
    radius = world.radius if radius is None else radius
    far, near = torch.maximum(dx.abs(), dy.abs()), torch.minimum(dx.abs(), dy.abs())
    arm = world.arm * radius / world.radius
    signed_distance = {
        "circle": torch.hypot(dx, dy) - radius,
        "square": far - radius,
        "cross": torch.maximum(far - radius, near - arm),
        "bar": torch.maximum(dy.abs() - radius, dx.abs() - arm),
    }[shape]
    return (0.5 - signed_distance).clamp(0, 1)


@functools.cache
def stamps(world: World, item: Item) -> Tensor:
    """Return what an object adds to the background at each place: (places, frames, 3, h, w)."""
    offsets = torch.arange(world.size) + 0.5 - tracks(world, item.direction)[..., None]
    covered = coverage(world, item.shape, offsets[:, :, 0, None, :], offsets[:, :, 1, :, None])
    return covered[:, :, None] * (torch.tensor(COLOURS[item.colour]) - GROUND)[:, None, None]


def render(world: World, scene: Scene) -> Tensor:
    return GROUND + torch.stack([stamps(world, item)[place] for item, place in scene]).sum(0)


def marginals(logits: Tensor, allowed: Callable[[int, int], Tensor]) -> Tensor:
    """Return the chances of each place for up to three objects: (objects, places).

    `logits` holds those of each object alone, and `allowed` the places that two may have together.
    """
    alone = (logits - logits.amax(1, keepdim=True)).double().clamp(min=-230).exp()
    odds = alone.clone()
    for own in range(len(odds)):
        others = [index for index in range(len(odds)) if index != own]
        beside = [allowed(own, other) * alone[other] for other in others]
        if len(others) == 2:
            beside = [(beside[0] @ allowed(*others).double()) * beside[1]]
        odds[own] *= beside[0].sum(1) if beside else 1
    return (odds / odds.sum(1, keepdim=True)).float()


def posterior_mean(world: World, items: list[Item], seen: Tensor, noise: float) -> Tensor:
    """Return the mean clip over all arrangements of up to three objects, given a noisy view.

    `seen` is the clip plus Gaussian noise of standard deviation `noise`.
    """
    options = torch.stack([stamps(world, item).flatten(1) for item in items])
    # Objects never overlap, so the likelihood is a product over them.
    fits = options @ (seen - GROUND).flatten() / noise**2
    chances = marginals(fits, lambda a, b: apart(world, items[a].direction, items[b].direction))
    return GROUND + torch.tensordot(chances, options).view_as(seen)


def noisy_example(world: World, scene: Scene, noise: float) -> tuple[Tensor, Tensor]:
    """Return the clip in the models' range of [-1, 1] plus this much noise, and its target.

    The target is the mean over every arrangement that could have led to this input. That has the
    same optimum as the clip itself, and far less variance.
    """
    clip = render(world, scene)
    seen = clip + noise / 2 * torch.randn_like(clip)
    if noise > 2 / 3:  # below, only one arrangement is plausible
        clip = posterior_mean(world, [item for item, _ in scene], seen, noise / 2)
    return 2 * seen - 1, 2 * clip - 1
