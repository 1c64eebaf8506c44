"""Measures of the methods that give a subject the looks that its prompt leaves open."""

import random
from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.verdicts import trials, truth
from benchmarks.verdicts.results import Scores
from benchmarks.verdicts.trials import Bed, Method, Prompt, Run, Trial
from diffattn import Regions
from diffattn.extend import Processor
from diffattn.images.heat import as_image
from training import scenes
from training.judge import Found


def _box(model: str, place: int) -> tuple[float, ...]:
    world, (x, y) = truth.world_of(model), truth.centres(model)[place].tolist()
    reach = world.radius + 1
    return tuple(edge / world.size for edge in (x - reach, y - reach, x + reach, y + reach))


def referenced(method: Method, bed: Bed) -> Iterator[Scores]:
    """The subjects get two places apart, and each lies anywhere in its true reference."""
    model, are_apart = bed.model, scenes.apart(truth.world_of(bed.model), None, None)

    def stack(prompt: Prompt) -> list[Processor]:
        rng = random.Random(str(prompt))
        places = rng.choice(are_apart.nonzero().tolist())
        regions = {item.shape: _box(model, n) for item, n in zip(prompt, places, strict=True)}
        origins = [*zip(prompt, rng.choices(range(len(are_apart)), k=len(prompt)), strict=True)]
        images = [as_image(truth.picture(model, [each])[0].movedim(0, -1)) for each in origins]
        masks = [_box(model, place) for _, place in origins]
        return [Regions(regions), method(regions, images=images, masks=masks)]

    def likeness(prompt: Prompt, found: list[Found]) -> float:
        return float(np.mean([item in [each.item for each in found] for item in prompt]))

    chosen = trials.reworded(bed.trials(2), trials.without_colours)
    floor = trials.run(model, chosen, lambda prompt: stack(prompt)[:1]).percent(likeness)
    own = trials.run(model, chosen, stack).percent(likeness)
    yield Scores("{}% of subjects looked like their reference", floor, own, "for Regions alone")


def cast(method: Method, bed: Bed) -> Iterator[Scores]:
    """The subject is a shape without a colour, and each of two scenes adds another object."""

    def scores(trial: Trial, seed: int) -> list[float]:
        shape, one = trial.prompt[0].shape, trial._replace(seeds=range(seed, seed + 1))
        subject, endings = f"a {shape}", [f"and a {item.name}" for item in trial.prompt[1:]]
        each_alone = [one._replace(text=f"{subject} {ending}") for ending in endings]
        floor = trials.plain(bed.model, each_alone).clips[:, 0]
        own = trials.through(bed.model, one, method([shape], scenes=endings), prompt=subject)
        return [
            100 * (len(first) == 1 and first == second)
            for views in Run(bed.model, [trial] * 2, torch.stack([floor, own])).found
            for first, second in [
                [[x.colour for x in found if x.shape == shape and x.colour] for found in views]
            ]
        ]

    both = np.array([[scores(trial, seed) for seed in trial.seeds] for trial in bed.trials(3)])
    claim = "{}% of subjects kept their colour in two scenes"
    yield Scores(claim, both[..., 0], both[..., 1], "for the same seed")
