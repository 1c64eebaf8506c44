"""Reading objects from pixels, and holding them against what a prompt asked for.

The judge knows the palette and the shapes. It knows neither the prompt nor the lattice of places.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from skimage import measure
from torch import Tensor

from training.scenes import COLOURS, DIRECTIONS, GROUND, Item, World, coverage
from training.textured import CONTRAST, MUTED, without_ground

BRIGHT = 0.4  # a pixel belongs to an object when a channel rises this far above the ground
SAME_HUE = 0.96  # cosine to a palette colour; the orange between red and yellow has 0.93
SAME_SHAPE = 0.8  # intersection over union; a circle and a square have 0.785
SAME_SHAPE_OF_ANY_SIZE = 0.85  # a circle and the square nearest to it have 0.83
HAZE, HAZY = 0.1, 0.02  # a ground that is off by this much, in this share of its pixels
SPECK = 0.15  # of a square's area, where a cross has 0.5
BLEND = 0.25  # of an object's pixels, when they have another hue than the rest
THIN = 2  # pixels of half an arm, below which its edges are much of a cross
STEADY = 0.75  # of a video's frames

_NAMES = list(COLOURS)
_PALETTE = np.array(list(COLOURS.values())) - GROUND
_HUES = _PALETTE / np.linalg.norm(_PALETTE, axis=1, keepdims=True)


class Found(NamedTuple):
    colour: str | None  # None for a blend
    shape: str | None  # None for a blob
    direction: str | None  # None for an object that rests or wanders
    colours: frozenset[str]  # every colour that it shows
    centres: np.ndarray  # (frames, 2), x and y in pixels; NaN where it is absent
    mask: np.ndarray  # bool (frames, height, width)
    radius: float = 0  # of the shape that fits it best

    @property
    def item(self) -> tuple[str | None, str | None, str | None]:
        return self.colour, self.shape, self.direction


class Verdict(NamedTuple):
    correct: bool  # the objects asked for, and nothing else
    leaked: bool  # an object blends colours, or has the colour of one and the shape of another
    missing: bool  # a colour that was asked for is on too few objects
    duplicated: bool  # a colour that was asked for is on too many
    malformed: bool  # an object has none of the shapes


def find_objects(world: World, clip: Tensor) -> list[Found]:
    """Return the objects in a clip (frames, 3, height, width) in [0, 1], of any size."""
    if world.wavelength and world.arm < THIN:  # less its grey, a pixel tells how much is covered
        clip = GROUND + clip.clamp(0, 1) - clip.clamp(0, 1).amin(1, keepdim=True)
    elif world.wavelength:
        clip = without_ground(clip.clamp(0, 1))
    frames = clip.clamp(0, 1).permute(0, 2, 3, 1).numpy() - GROUND
    tracks: list[dict[int, Found]] = []
    for time, frame in enumerate(frames):
        for sighting in _in_frame(world, frame):
            gaps = [
                np.inf
                if time in track
                else np.abs(track[max(track)].centres - sighting.centres).max()
                for track in tracks
            ]
            if gaps and min(gaps) <= world.radius + world.speed:
                tracks[int(np.argmin(gaps))][time] = sighting
            else:
                tracks.append({time: sighting})
    # What flickers up in a frame or two of a video is no object.
    return [_joined(world, t, len(frames)) for t in tracks if len(t) > (1 - STEADY) * len(frames)]


def judge(asked: Sequence[Item], found: Sequence[Found]) -> Verdict:
    wanted = Counter(item.colour for item in asked)
    shown = Counter(colour for each in found for colour in each.colours)
    pairs = {(item.colour, item.shape) for item in asked}
    swaps = {(a.colour, b.shape) for a in asked for b in asked} - pairs
    return Verdict(
        correct=Counter(each.item for each in found) == Counter(map(tuple, asked)),
        leaked=any(each.colour is None or (each.colour, each.shape) in swaps for each in found),
        missing=any(shown[colour] < count for colour, count in wanted.items()),
        duplicated=any(shown[colour] > count for colour, count in wanted.items()),
        malformed=any(each.shape is None for each in found),
    )


def is_hazy(world: World, clip: Tensor, found: Sequence[Found]) -> bool:
    """Return whether the background is veiled, tinted or has lost its texture."""
    covered = sum((each.mask for each in found), np.zeros(clip[:, 0].shape))
    margin = 1 + world.size // 24
    near = F.max_pool2d(torch.from_numpy(covered), 2 * margin + 1, 1, margin) > 0
    ground = clip.clamp(0, 1).movedim(1, -1)[~near]
    if not world.wavelength:
        return bool(((ground - GROUND).amax(1) > HAZE).float().mean() > HAZY)
    is_tinted = (ground.amax(1) - ground.amin(1) > MUTED).float().mean() > HAZY
    return bool(is_tinted or 2 * ground.mean(1).std() < CONTRAST / 2)


def colour_area(clip: Tensor, colour: str) -> float:
    """Return the mean number of pixels of a colour in a frame."""
    frames = clip.clamp(0, 1).permute(0, 2, 3, 1).numpy() - GROUND
    is_lit = frames.max(-1) > BRIGHT
    return float((is_lit & (_hues(frames) == _NAMES.index(colour))).sum() / len(frames))


def _hues(pixels: np.ndarray) -> np.ndarray:
    """Return each pixel's index in the palette, or the palette's length if it matches none."""
    cosines = pixels @ _HUES.T / (np.linalg.norm(pixels, axis=-1, keepdims=True) + 1e-9)
    return np.where(cosines.max(-1) > SAME_HUE, cosines.argmax(-1), len(_NAMES))


def _in_frame(world: World, frame: np.ndarray) -> Iterator[Found]:
    hues = _hues(frame)
    for region in _regions(world, frame.max(-1) > BRIGHT):
        # Objects of different colours may touch. One object of two colours is a blend.
        masks = [m for hue in range(len(_NAMES)) for m in _regions(world, region & (hues == hue))]
        pieces = [_sighting(world, frame, hues, m) for m in masks] if len(masks) > 1 else []
        if any(piece.shape for piece in pieces):
            yield from pieces
        else:
            yield _sighting(world, frame, hues, region)


def _regions(world: World, mask: np.ndarray) -> list[np.ndarray]:
    smallest = SPECK * (2 * world.radius) ** 2
    if mask.sum() < smallest:
        return []
    labels = measure.label(mask, connectivity=1)
    return [
        labels == n for n, area in enumerate(np.bincount(labels.ravel())) if n and area >= smallest
    ]


def _sighting(world: World, frame: np.ndarray, hues: np.ndarray, mask: np.ndarray) -> Found:
    shares = np.bincount(hues[mask], minlength=len(_NAMES) + 1)[:-1] / mask.sum()
    colour = _NAMES[shares.argmax()] if shares.max() > 1 - BLEND else None
    colours = frozenset(name for name, share in zip(_NAMES, shares, strict=True) if share >= BLEND)

    brightness = frame.max(-1)
    covered = mask * (brightness / np.quantile(brightness[mask], 0.75)).clip(0, 1)
    y, x = np.indices(mask.shape) + 0.5
    centre = np.array([np.average(axis, weights=covered) for axis in (x, y)])
    dx, dy = torch.from_numpy(x - centre[0]), torch.from_numpy(y - centre[1])
    smallest, largest = world.radii
    radii = torch.arange(smallest, largest + 0.1, 0.25)[:, None, None]
    ideals = np.stack([coverage(world, shape, dx, dy, radii).numpy() for shape in world.shapes])
    if world.wavelength and smallest < largest:  # the faintest edges went with the ground
        ideals = ideals * (ideals > BRIGHT)
    shared, either = (of(ideals, covered).sum((2, 3)) for of in (np.minimum, np.maximum))
    overlaps = shared / either
    best, size = np.unravel_index(overlaps.argmax(), overlaps.shape)
    enough = SAME_SHAPE if smallest == largest else SAME_SHAPE_OF_ANY_SIZE
    shape = world.shapes[best] if overlaps.max() >= enough else None
    return Found(colour, shape, None, colours, centre[None], mask[None], float(radii[size]))


def _joined(world: World, track: dict[int, Found], frames: int) -> Found:
    """Merge one object's sightings, keeping each attribute that holds in most of the frames."""
    sightings = list(track.values())

    def steady(values: list[str | None]) -> str | None:
        value, count = Counter(values).most_common(1)[0]
        return value if count >= STEADY * frames else None

    centres = np.full((frames, 2), np.nan)
    mask = np.zeros((frames, *sightings[0].mask.shape[1:]), bool)
    for time, sighting in track.items():
        centres[time], mask[time] = sighting.centres[0], sighting.mask[0]
    shown = Counter(colour for each in sightings for colour in each.colours)
    colours = [each.colour for each in sightings]
    return Found(
        # An object that is absent from some frames is malformed, not a blend.
        steady(colours + [colours[0]] * (frames - len(track))),
        steady([each.shape for each in sightings]),
        _direction(world, centres),
        frozenset(colour for colour, count in shown.items() if count >= BLEND * len(track)),
        centres,
        mask,
        float(np.median([each.radius for each in sightings])),
    )


def _direction(world: World, centres: np.ndarray) -> str | None:
    """Return the direction of a path and most of its steps, if at half the speed or more."""
    steps = np.diff(centres, axis=0)
    for name, (x, y) in DIRECTIONS.items():
        along, across = steps @ (x, y), steps @ (y, x)
        is_that_way = (along >= world.speed / 2) & (along > abs(across))
        if (
            len(steps)
            and is_that_way.sum() > len(steps) / 2
            and np.nansum(along) > 2 * abs(np.nansum(across))
        ):
            return name
    return None
