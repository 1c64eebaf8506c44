"""Measures of the methods for other sizes than that of training."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.verdicts import trials
from benchmarks.verdicts.results import Scores
from benchmarks.verdicts.trials import Bed, Method, Run
from training import judge, scenes, textured
from training.scenes import COLOURS, GROUND, World

DUPLICATED = "{}% of double-size pictures had duplicates"
RIGHT = "{}% of double-size pictures were right"


def _resized(method: Method, bed: Bed, factor: float) -> tuple[Run, Run]:
    side = round(factor * trials.WORLDS[bed.model].size / 8) * 8
    plain = trials.plain(bed.model, bed.trials(1), width=side, height=side)
    return plain, trials.run(bed.model, plain.trials, lambda _: [method()], width=side, height=side)


def enlarged(method: Method, bed: Bed) -> Iterator[Scores]:
    plain, own = _resized(method, bed, 2)
    yield Scores(DUPLICATED, plain.duplicated(), own.duplicated(), less_is_better=True)
    yield Scores(RIGHT, plain.right(), own.right())


def larger_and_smaller(method: Method, bed: Bed) -> Iterator[Scores]:
    for claim, factor in {RIGHT: 2, "{}% of half-size pictures were right": 1 / 2}.items():
        plain, own = _resized(method, bed, factor)
        yield Scores(claim, plain.right(), own.right())


def _ideal(world: World, found: Sequence[judge.Found]) -> Tensor:
    """Draw the shapes that fit these objects best, at this size and on the near-black ground."""
    drawn = torch.full((1, 3, world.size, world.size), GROUND)
    for each in (each for each in found if each.colour and each.shape):
        dx, dy = torch.arange(world.size) + 0.5 - torch.tensor(each.centres[0]).float()[:, None]
        cover = scenes.coverage(world, str(each.shape), dx, dy[:, None], each.radius)
        drawn = drawn.lerp(torch.tensor(COLOURS[str(each.colour)])[:, None, None], cover)
    return drawn


def _closeness(run: Run) -> np.ndarray:
    """Return the PSNR to the ideal picture, ignoring any texture, or NaN for wrong objects."""
    ideals = torch.stack([torch.stack([_ideal(run.world, x) for x in row]) for row in run.found])
    clips = run.clips
    if run.world.wavelength:
        covers = (ideals - GROUND).amax(3, keepdim=True).gt(0).float().flatten(0, 2)
        near = F.max_pool2d(covers, 5, 1, 2).view_as(clips[:, :, :, :1])
        clips = textured.without_ground(clips.flatten(0, 2)).view_as(clips).lerp(ideals, 1 - near)
    is_correct = run.percent(lambda prompt, found: judge.judge(prompt, found).correct)
    return np.where(is_correct, trials.psnr(clips, ideals), np.nan)


def redrawn(method: Method, bed: Bed) -> Iterator[Scores]:
    chosen, floor = bed.trials(1), "for bicubic enlargement"
    bicubic, own = (
        Run(bed.model, chosen, torch.stack([trials.through(bed.model, t, each) for t in chosen]))
        for each in (method().baseline(), method())
    )
    yield Scores("the PSNR to ideal shapes was {} dB", _closeness(bicubic), _closeness(own), floor)
    yield Scores(RIGHT, bicubic.right(), own.right(), floor)
