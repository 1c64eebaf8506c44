"""The judge reads true scenes, and notices each kind of fault."""

import random

import pytest
import torch
import torch.nn.functional as F

from training import judge, scenes, stills, textured
from training.scenes import PICTURES, STILLS, VIDEOS, Item

RED_CIRCLE, BLUE_SQUARE = Item("red", "circle"), Item("blue", "square")


def paint(*objects, world=PICTURES, size=48):
    """One frame of (colour, shape, x, y), anywhere. A colour may be its three channels."""
    frame = torch.full((3, size, size), scenes.GROUND)
    pixels = torch.arange(size) + 0.5
    for colour, shape, x, y in objects:
        covered = scenes.coverage(world, shape, pixels[None] - x, pixels[:, None] - y)
        frame = frame.lerp(torch.tensor(scenes.COLOURS.get(colour, colour))[:, None, None], covered)
    return frame[None]


def faults(clip):
    verdict = judge.judge([RED_CIRCLE, BLUE_SQUARE], judge.find_objects(PICTURES, clip))
    return {name for name, holds in verdict._asdict().items() if holds}


def is_read(world, scene, noise):
    """Whether the judge finds every object, with its position to half a pixel."""
    clip = scenes.render(world, scene)
    found = judge.find_objects(world, clip + noise * torch.randn_like(clip))
    truths = [(item, scenes.tracks(world, item.direction)[place].numpy()) for item, place in scene]
    return len(found) == len(scene) and all(
        any(each.item == item and abs(each.centres - path).max() <= 0.5 for each in found)
        for item, path in truths
    )


@pytest.mark.parametrize(("world", "count"), [(PICTURES, 200), (VIDEOS, 50)])
def test_it_reads_true_scenes(world, count):
    rng = random.Random(0)
    assert all(is_read(world, scenes.random_scene(world, rng), noise=0.03) for _ in range(count))


@pytest.mark.parametrize("shape", scenes.SHAPES)
def test_it_needs_neither_the_lattice_nor_the_usual_size(shape):
    (found,) = judge.find_objects(PICTURES, paint(("green", shape, 70.4, 21.7), size=96))
    assert found.item == Item("green", shape)
    assert found.centres[0] == pytest.approx([70.4, 21.7], abs=0.25)


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ([("blue", "square", 36, 36)], {"correct"}),
        ([("blue", "square", 25, 12)], {"correct"}),  # touching
        ([], {"missing"}),
        ([("green", "square", 36, 36)], {"missing"}),
        ([("blue", "cross", 36, 36)], set()),
        ([("blue", "circle", 36, 36)], {"leaked"}),
        ([((0.7, 0.1, 0.8), "square", 36, 36)], {"leaked", "missing"}),
        ([("blue", "square", 36, 36), ("red", "circle", 12, 36)], {"duplicated"}),
        ([("blue", "square", 36, 36), ("blue", "square", 30, 30)], {"malformed"}),
    ],
)
def test_it_names_the_fault(others, expected):
    assert faults(paint(("red", "circle", 12, 12), *others)) == expected


def test_an_object_of_two_colours_is_a_leak():
    clip = paint(("red", "circle", 12, 12), ("blue", "square", 36, 36))
    clip[..., 36:] = paint(("red", "square", 36, 36))[..., 36:]
    assert faults(clip) == {"leaked", "duplicated"}


@pytest.mark.parametrize(
    ("xs", "direction"),
    [
        (range(24, 8, -2), "left"),
        (range(8, 24, 2), "right"),
        ([16] * 8, None),
        ([10, 12, 14, 16, 18, 16, 12, 10], None),
    ],
)
def test_only_steady_motion_has_a_direction(xs, direction):
    clip = torch.cat([paint(("red", "cross", x, 16), world=VIDEOS, size=32) for x in xs])
    assert [each.item for each in judge.find_objects(VIDEOS, clip)] == [("red", "cross", direction)]


def test_area_counts_one_colour():
    clip = paint(("red", "circle", 12, 12), ("blue", "square", 36, 36))
    assert [judge.colour_area(clip, colour) for colour in ("blue", "green")] == [14 * 14, 0]


@pytest.mark.parametrize("factor", [1, 2])
def test_it_reads_objects_of_several_sizes_on_a_cloudy_ground_at_any_scale(factor):
    rng, world = random.Random(0), STILLS.enlarged(factor) if factor > 1 else STILLS
    for _ in range(30):
        *_, scene = stills.random_example(rng)
        picture = F.interpolate(textured.random_ground(STILLS), scale_factor=factor)
        pixels = torch.arange(world.size) + 0.5
        for item, place in scene:
            x, y, radius = factor * stills.places()[place]
            cover = scenes.coverage(world, item.shape, pixels - x, pixels[:, None] - y, radius)
            picture = picture.lerp(textured.paint(item), cover)
        picture = picture / 2 + 0.5
        found = judge.find_objects(world, picture)
        assert sorted(each.item for each in found) == sorted(item for item, _ in scene)
        assert not judge.is_hazy(world, picture, found)


def test_it_notices_haze():
    clear = scenes.render(PICTURES, [(Item("red", "circle"), 0)])
    found = judge.find_objects(PICTURES, clear)
    assert not judge.is_hazy(PICTURES, clear, found)
    assert judge.is_hazy(PICTURES, clear + torch.tensor([0.15, 0, 0])[:, None, None], found)
