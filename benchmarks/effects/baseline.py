"""How far the judge and the plain models can be trusted."""

import random

import numpy as np
import torch

from benchmarks.effects import intervals, trials
from benchmarks.effects.trials import Options, Prompt
from benchmarks.measure import table
from training import judge, scenes


def of_judge(options: Options) -> None:
    rows = []
    for name, world in {"pictures": scenes.PICTURES, "videos": scenes.VIDEOS}.items():
        rng = random.Random(trials.FIRST_SEEDS[options.split])
        drawn = [scenes.random_scene(world, rng) for _ in range(5 * options.pairs)]
        row = {"true scenes": f"{len(drawn)} {name}"}
        for label, noise in {"clean": 0, "with noise of σ = 0.05": 0.05}.items():
            torch.manual_seed(0)
            row[label] = intervals.share(
                np.array([[is_read(world, s, noise)] for s in drawn], float)
            )
        rows.append(row)
    table("The judge: every object, colour, shape, direction and position to half a pixel", rows)


def is_read(world: scenes.World, scene: scenes.Scene, noise: float) -> bool:
    clip = scenes.render(world, scene)
    found = judge.find_objects(world, clip + noise * torch.randn_like(clip))
    truths = [(item, scenes.tracks(world, item.direction)[place].numpy()) for item, place in scene]
    return len(found) == len(scene) and all(
        any(each.item == item and abs(each.centres - path).max() <= 0.5 for each in found)
        for item, path in truths
    )


def _is_drawn(prompt: Prompt, found: list[judge.Found]) -> bool:
    return set(prompt) <= {each.item for each in found}


def of_models(options: Options) -> None:
    rows = []
    for model in options.models:
        runs = {n: trials.plain(model, trials.usual_trials(model, n, options)) for n in (1, 2)}
        rows += [
            {
                "model": f"demo:{model}",
                "objects": str(objects),
                "pairs": str(run.verdicts("correct").size),
                "all drawn": intervals.share(run.score(_is_drawn)),
                **intervals.against(run, run, *judge.Verdict._fields),
            }
            for objects, run in runs.items()
        ]
        for objects, run in runs.items():
            trials.contact_sheet(options.out / f"plain-{model}-{objects}", {f"demo:{model}": run})
    table("The plain models", rows)
