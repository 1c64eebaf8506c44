"""Does a story's subject keep what the prompt leaves open, and does each picture follow its scene?

The subject is a shape with no colour. In pictures a scene adds another object, and in videos it
says which way the subject moves.
"""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.effects import intervals, trials
from benchmarks.effects.trials import Options
from benchmarks.measure import table
from diffattn.extend import Workflow
from diffattn.workflows.cast import Cast
from diffattn.workflows.story import Story
from training import judge
from training.scenes import COLOURS, DIRECTIONS, SHAPES, Item

SCENES = 3
MIDDLE = (1 / 3, 1 / 3, 2 / 3, 2 / 3)


class Tale(NamedTuple):
    shape: str
    scenes: tuple[Item, ...]  # in videos, the subject itself with a direction
    seeds: range

    @property
    def words(self) -> list[str]:
        return [
            f"moving {item.direction}" if item.direction else f"and a {item.name}"
            for item in self.scenes
        ]


VARIANTS: dict[str, Callable[[Tale], Workflow]] = {
    "A shared seed": lambda tale: Story(tale.words).baseline(),
    "Story": lambda tale: Story(tale.words),
    "scenes_at_once=2": lambda tale: Story(tale.words, window=2),
    "and decorrelate=1": lambda tale: Story(tale.words, scenes_at_once=2, decorrelate=1),
    "Cast": lambda tale: Cast([tale.shape], scenes=tale.words),
    "Cast in a box": lambda tale: Cast(
        [tale.shape],
        scenes=tale.words,
        regions={tale.shape: MIDDLE},
        portraits=(f"a {tale.shape}",),
        strength=4,
    ),
}


def tales(model: str, options: Options) -> list[Tale]:
    """The splits share no story and no seed."""
    every = []
    for shape in SHAPES:
        if trials.WORLDS[model].speed:
            ways = itertools.permutations(DIRECTIONS, SCENES)
            every += [(shape, tuple(Item("", shape, way) for way in each)) for each in ways]
            continue
        others = [other for other in SHAPES if other != shape]
        for colours in itertools.permutations(COLOURS, SCENES):
            for shapes in itertools.product(others, repeat=SCENES):
                every.append((shape, tuple(map(Item, colours, shapes))))
    random.Random(0).shuffle(every)
    chosen = every[options.split == "tune" :: 2][: max(2, options.pairs // 4)]
    each = math.ceil(options.pairs / len(chosen))
    starts = itertools.count(trials.FIRST_SEEDS[options.split], each)
    return [Tale(*tale, range(n, n + each)) for tale, n in zip(chosen, starts, strict=False)]


def tell(model: str, tale: Tale, story: Workflow) -> Tensor:
    """(seeds, scenes, frames, 3, height, width) in [0, 1]."""
    # The video pipeline makes one output of a prompt at a time, and so does Cast.
    is_single, told = trials.WORLDS[model].speed or isinstance(story, Cast), []
    for seeds in [[seed] for seed in tale.seeds] if is_single else [list(tale.seeds)]:
        outcome = story.run(
            trials.pipeline(model),
            prompt=f"a {tale.shape}",
            generator=[torch.Generator().manual_seed(seed) for seed in seeds],
            num_inference_steps=trials.STEPS[model],
            output_type="pt",
            **({} if is_single else {"num_images_per_prompt": len(seeds)}),
        )
        clips = torch.stack(outcome.pictures)
        told.append(clips.view(SCENES, len(seeds), -1, *clips.shape[-3:]).transpose(0, 1))
    return torch.cat(told)


def scores_of(model: str, tale: Tale, clips: Tensor) -> dict[str, float]:
    """Of one story. A pair of pictures counts as unlike if either has no single subject."""
    found = [judge.find_objects(trials.WORLDS[model], clip) for clip in clips]
    shaped = [[each for each in objects if each.shape == tale.shape] for objects in found]
    subjects = [each[0] if len(each) == 1 and each[0].colour else None for each in shaped]
    pairs, lattice = list(itertools.combinations(subjects, 2)), trials.WORLDS[model].lattice

    def is_as_told(item: Item, objects: Sequence[judge.Found], subject: judge.Found | None) -> bool:
        others = [each.item for each in objects if each is not subject]
        if item.direction:
            return bool(subject and subject.direction == item.direction and not others)
        return bool(subject and others == [item])

    scores = {
        "same colour": [bool(a and b and a.colour == b.colour) for a, b in pairs],
        "same place": [
            bool(a and b and np.nanmax(np.abs(a.centres - b.centres)) < lattice / 2)
            for a, b in pairs
        ],
        "follows its scene": [*map(is_as_told, tale.scenes, found, subjects)],
    }
    return {name: float(np.mean(each)) for name, each in scores.items()}


def score(options: Options) -> None:
    rows = []
    for model in options.models:
        chosen, sheet = tales(model, options), []
        first: dict[str, np.ndarray] = {}
        for n, (label, story_of) in enumerate(VARIANTS.items()):
            if label.startswith("Cast") and trials.WORLDS[model].speed:
                continue
            clips = [tell(model, tale, story_of(tale)) for tale in chosen]
            scores = [
                [scores_of(model, tale, seed) for seed in row]
                for tale, row in zip(chosen, clips, strict=True)
            ]
            rows.append({"model": f"demo:{model}", "method": label})
            for name in scores[0][0]:
                values = np.array([[each[name] for each in row] for row in scores])
                change = intervals.mean(100 * (values - first.setdefault(name, values)), "+.1f")
                rows[-1][name] = f"{values.mean():.1%}" + f": {change}" * (n > 0)
            if trials.WORLDS[model].speed:
                rows[-1]["same place"] = "-"
            sheet.append(
                [
                    (f"{' ' if scene else label}\n{tale.shape} {words}", clip)
                    for tale, row in zip(chosen[:3], clips, strict=False)
                    for scene, (words, clip) in enumerate(zip(tale.words, row[0], strict=True))
                ]
            )
        trials.save_sheet(options.out / f"story-{model}", sheet)
    table(f"Story: {SCENES} scenes, and the change from a shared seed in points", rows)


SECTIONS = {"story": score}
