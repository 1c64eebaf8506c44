"""Measures of the methods that put objects in their places."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.verdicts import trials, truth
from benchmarks.verdicts.results import Scores
from benchmarks.verdicts.trials import Bed, Method, Prompt, Run
from diffattn.images.regions import Region
from training.judge import Found
from training.scenes import VIDEOS, Item, apart, describe, tracks

HALVES = ((0, 0, 0.5, 1), (0.5, 0, 1, 1), (0, 0, 1, 0.5), (0, 0.5, 1, 1))
MARGIN = 1  # pixels between an actor and its box


def places(prompt: Prompt) -> Sequence[Any]:
    """Give each of two objects a half of the picture, or a moving one a box that moves with it."""
    rng = random.Random(str(prompt))
    if not prompt[0].direction:
        first = rng.randrange(len(HALVES))
        return HALVES[first], HALVES[first ^ 1]

    def box(centre: Tensor) -> list[float]:
        reach = VIDEOS.radius + MARGIN
        return (torch.cat([centre - reach, centre + reach]) / VIDEOS.size).clamp(0, 1).tolist()

    chosen = rng.choice(apart(VIDEOS, *(item.direction for item in prompt)).nonzero().tolist())
    paths = [tracks(VIDEOS, item.direction)[n] for item, n in zip(prompt, chosen, strict=True)]
    return [{0: box(path[0]), 1: box(path[-1])} for path in paths]


def share_in_place(prompt: Prompt, found: list[Found]) -> float:
    """Return the share of objects that are drawn, with their colour nowhere but in their place."""

    def is_inside(each: Found, place: Any) -> bool:
        inside = Region.of(place).cover(each.mask.shape) > 0
        seen = ((t, xy) for t, xy in enumerate(each.centres) if not np.isnan(xy).any())
        return all(inside[t, int(y), int(x)] for t, (x, y) in seen)

    return sum(
        any(each.item == item for each in found)
        and all(is_inside(each, place) for each in found if item.colour in each.colours)
        for item, place in zip(prompt, places(prompt), strict=True)
    ) / len(prompt)


def _placed(bed: Bed, stack: trials.Stack) -> Scores:
    plain = trials.plain(bed.model, bed.trials(2))
    scores = (
        x.percent(share_in_place) for x in (plain, trials.run(bed.model, plain.trials, stack))
    )
    return Scores("{}% of objects lay in their given place", next(scores), next(scores))


def bound(method: Method, bed: Bed) -> Iterator[Scores]:
    yield _placed(
        bed, lambda p: [method({x.phrase: at for x, at in zip(p, places(p), strict=True)})]
    )


def prompted(method: Method, bed: Bed) -> Iterator[Scores]:
    """Each object is its region's prompt, and the base prompt names both."""
    yield _placed(
        bed, lambda p: [method({describe([x]): at for x, at in zip(p, places(p), strict=True)})]
    )


def directed(method: Method, bed: Bed) -> Iterator[Scores]:
    def stack(prompt: Prompt) -> list[Any]:
        actors = {item.name: at for item, at in zip(prompt, places(prompt), strict=True)}
        events = [{"actor": item.name, "action": f"moving {item.direction}"} for item in prompt]
        return [method(actors, events)]

    def both_act(prompt: Prompt, found: list[Found]) -> bool:
        return all(
            any(item.colour in each.colours and each.direction == item.direction for each in found)
            for item in prompt
        )

    plain = trials.plain(bed.model, bed.trials(2))
    own = trials.run(bed.model, plain.trials, stack)
    claim = "both actors did their own action in {}% of clips"
    yield Scores(claim, plain.percent(both_act), own.percent(both_act))


def viewed(method: Method, bed: Bed) -> Iterator[Scores]:
    """Draw a flat scene from the front and from behind. Each seed gives the noise of both views."""
    world, chosen = truth.world_of(bed.model), bed.trials(2)
    y, x = (np.indices((world.size, world.size)) + 0.5) / world.size
    front = np.stack([x, y, np.full_like(x, 0.5)], -1)

    def agrees(item: Item, views: list[list[Found]]) -> bool:
        some, others = ([x.centres[0] for x in v if item.colour in x.colours] for v in views)
        return any(np.linalg.norm(a - b) <= world.radius for a in some for b in others)

    def agreement(trial: trials.Trial, seed: int, **settings: float) -> float:
        both = trial._replace(seeds=range(2 * seed, 2 * seed + 2))
        workflow = method([front, front[:, ::-1]], **settings)
        first, second = trials.through(bed.model, both, workflow, prompt=trial.text)
        (views,) = Run(bed.model, [trial], torch.stack([first, second.flip(-1)])[None]).found
        return 100 * float(np.mean([agrees(item, views) for item in trial.prompt]))

    separate, together = (
        np.array([[agreement(trial, seed, **settings) for seed in trial.seeds] for trial in chosen])
        for settings in ({"strength": 0, "merge": 0}, {})
    )
    yield Scores("two views agreed on {}% of objects", separate, together, "for separate views")
