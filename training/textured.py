"""Scenes on a cloudy ground that drifts down and to the right.

The ground is a Gaussian field around mid-grey, new for every clip. Clips here are in the models'
range of [-1, 1], unless a docstring says otherwise.
"""

import functools

import torch
from torch import Tensor

from training import scenes
from training.scenes import COLOURS, DIRECTIONS, GROUND, Item, Scene, World

CONTRAST = 0.3  # the ground's standard deviation
TINT = torch.tensor([1.1, 1.0, 0.9])[:, None, None]
MUTED, SATURATED = 0.2, 0.7  # the ground's channels differ by less, and an object's by more


def moving(picture: Tensor, velocity: tuple[int, int], frames: int) -> Tensor:
    """Slide a picture (..., height, width) into (frames, ..., height, width), wrapping around."""
    x, y = velocity
    return torch.stack([picture.roll((y * t, x * t), (-2, -1)) for t in range(frames)])


def followed(clip: Tensor, velocity: tuple[int, int]) -> Tensor:
    """Return the sum of the frames, each moved back to where the first is."""
    x, y = velocity
    return torch.stack([f.roll((-y * t, -x * t), (-2, -1)) for t, f in enumerate(clip)]).sum(0)


@functools.cache
def _spectrum(world: World) -> Tensor:
    """Return the background's power at each frequency, with a mean of CONTRAST²."""
    axis = torch.fft.fftfreq(world.size) * world.wavelength
    squared = axis[:, None] ** 2 + axis**2
    power = squared / (1 + squared) ** 3.5
    return CONTRAST**2 * power / power.mean()


def _filtered(field: Tensor, gains: Tensor) -> Tensor:
    return torch.fft.ifft2(torch.fft.fft2(field) * gains).real


def _drifting(world: World, field: Tensor) -> Tensor:
    return moving(TINT * field, (world.drift, world.drift), world.frames)


def random_ground(world: World) -> Tensor:
    white = torch.randn(world.size, world.size)
    return _drifting(world, _filtered(white, _spectrum(world).sqrt()))


def likely_ground(world: World, seen: Tensor, noise: float) -> Tensor:
    """Estimate the background from a view with this much noise, by a Wiener filter."""
    views = world.frames * TINT.square().sum()
    field = (TINT * followed(seen, (world.drift, world.drift))).sum(0) / views
    power = _spectrum(world)
    return _drifting(world, _filtered(field, power / (power + noise**2 / views)))


@functools.cache
def _first_covers(world: World, shape: str, direction: str) -> Tensor:
    """Return what the object covers in the first frame, at each place: (places, height, width)."""
    offsets = torch.arange(world.size) + 0.5 - scenes.tracks(world, direction)[:, 0, :, None]
    return scenes.coverage(world, shape, offsets[:, 0, None, :], offsets[:, 1, :, None])


def _velocity(world: World, item: Item) -> tuple[int, int]:
    x, y = DIRECTIONS[str(item.direction)]
    return world.speed * x, world.speed * y


def paint(item: Item) -> Tensor:
    return 2 * torch.tensor(COLOURS[item.colour])[:, None, None] - 1


def _cover(world: World, item: Item, place: int) -> Tensor:
    first = _first_covers(world, item.shape, item.direction)[place]
    return moving(first[None], _velocity(world, item), world.frames)


def render(world: World, scene: Scene, ground: Tensor) -> Tensor:
    for item, place in scene:
        ground = ground.lerp(paint(item), _cover(world, item, place))
    return ground


def likely_cover(
    world: World, item: Item, others: Scene, ground: Tensor, seen: Tensor, noise: float
) -> Tensor:
    """Return an object's expected coverage, given a noisy view, the background and the others."""
    covers = _first_covers(world, item.shape, item.direction).flatten(1)
    contrast, velocity = paint(item) - ground, _velocity(world, item)
    fit = followed((contrast * (seen - ground)).sum(1), velocity).flatten()
    energy = followed(contrast.square().sum(1), velocity).flatten()
    logits = (covers @ fit - covers.square() @ energy / 2) / noise**2
    for other, place in others:
        logits[~scenes.apart(world, item.direction, other.direction)[:, place]] = -torch.inf
    first = (logits.softmax(0) @ covers).view(1, world.size, world.size)
    return moving(first, velocity, world.frames)


def noisy_example(world: World, scene: Scene, noise: float) -> tuple[Tensor, Tensor]:
    """Return the clip plus this much noise, and the target to denoise it to.

    In the target, the ground and each object are replaced by their means given all else. That has
    the same optimum as the clip itself, and far less variance.
    """
    ground = random_ground(world)
    added = noise * torch.randn_like(ground)
    seen = render(world, scene, ground) + added
    uncovered = 1 - sum(_cover(world, item, place) for item, place in scene)
    target = uncovered * likely_ground(world, ground + added, noise)
    for n, (item, _) in enumerate(scene):
        others = scene[:n] + scene[n + 1 :]
        target += paint(item) * likely_cover(world, item, others, ground, seen, noise)
    return seen, target


def crowded_example(
    world: World, item: Item, occupancy: float, noise: float
) -> tuple[Tensor, Tensor]:
    """Return a noisy clip and its target, with the object on each track by chance `occupancy`."""
    firsts = _first_covers(world, item.shape, item.direction)
    first = firsts[torch.rand(len(firsts)) < occupancy].sum(0, keepdim=True)
    cover, ground = moving(first, _velocity(world, item), world.frames), random_ground(world)
    added = noise * torch.randn_like(ground)
    likely = likely_ground(world, ground + added, noise)
    return ground.lerp(paint(item), cover) + added, likely.lerp(paint(item), cover)


def without_ground(clip: Tensor) -> Tensor:
    """Turn the muted colours of a clip in [0, 1] near-black, as the judge expects."""
    saturation = clip.amax(1, keepdim=True) - clip.amin(1, keepdim=True)
    return GROUND + ((saturation - MUTED) / (SATURATED - MUTED)).clamp(0, 1) * (clip - GROUND)
