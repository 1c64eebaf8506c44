"""At twice the side, are the objects those that were asked for, and how clean are they?"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.effects import intervals, trials
from benchmarks.effects.trials import Options, Run, Trial
from benchmarks.measure import table
from diffattn import HighResolution, SecondPass
from diffattn.extend import Processor
from training import judge, scenes, textured
from training.scenes import COLOURS, GROUND, World


def in_one_pass(model: str, chosen: Sequence[Trial], *processors: Processor) -> Run:
    side = 2 * trials.WORLDS[model].size
    return trials.run(model, chosen, lambda _: processors, width=side, height=side)


def in_two_passes(model: str, chosen: Sequence[Trial], **settings: Any) -> Run:
    clips = [
        SecondPass(**settings)
        .run(
            trials.pipeline(model),
            prompt=[trial.text] * len(trial.seeds),
            generator=[torch.Generator().manual_seed(seed) for seed in trial.seeds],
            num_inference_steps=trials.STEPS[model],
        )
        .pictures
        for trial in chosen
    ]
    return Run(model, chosen, torch.tensor(np.array(clips)).movedim(-1, 2)[:, :, None] / 255, [])


def _ideal(world: World, found: Sequence[judge.Found]) -> Tensor:
    """The shapes that fit these objects best, drawn at this size on the near-black ground."""
    drawn = torch.full((1, 3, world.size, world.size), GROUND)
    for each in (each for each in found if each.colour and each.shape):
        dx, dy = torch.arange(world.size) + 0.5 - torch.tensor(each.centres[0]).float()[:, None]
        cover = scenes.coverage(world, str(each.shape), dx, dy[:, None], each.radius)
        drawn = drawn.lerp(torch.tensor(COLOURS[str(each.colour)])[:, None, None], cover)
    return drawn


def closeness(run: Run) -> np.ndarray:
    """PSNR to the ideal picture, and NaN where it is not correct. A texture is taken out first."""
    ideals = torch.stack([torch.stack([_ideal(run.world, x) for x in row]) for row in run.found])
    clips = run.clips
    if run.world.wavelength:
        covers = (ideals - GROUND).amax(3, keepdim=True).gt(0).float().flatten(0, 2)
        near = F.max_pool2d(covers, 5, 1, 2).view_as(clips[:, :, :, :1])
        clips = textured.without_ground(clips.flatten(0, 2)).view_as(clips).lerp(ideals, 1 - near)
    return np.where(run.verdicts("correct"), intervals.psnr(clips, ideals), np.nan)


def score(options: Options) -> None:
    rows = []
    for model in (each for each in options.models if each != "video"):
        for objects in (1, 2):
            chosen = trials.usual_trials(model, objects, options)
            runs = {
                "bicubic": in_two_passes(model, chosen, strength=0),
                "SecondPass": in_two_passes(model, chosen),
                "HighResolution": in_one_pass(model, chosen, HighResolution()),
            }
            rows += [
                {
                    "model": f"demo:{model}",
                    "objects": str(objects),
                    "run": name,
                    "correct and clear": intervals.share(run.verdicts("correct and clear")),
                    **{v: f"{run.verdicts(v).mean():.0%}" for v in ("duplicated", "hazy")},
                    "dB to the ideal": f"{np.nanmean(closeness(run)):.1f}",
                    "over bicubic": intervals.mean(
                        closeness(run) - closeness(runs["bicubic"]), "+.1f"
                    ),
                }
                for name, run in runs.items()
            ]
            trials.contact_sheet(options.out / f"resolution-{model}-{objects}", runs)
    table("Twice the side of training", rows)


SECTIONS = {"resolution": score}
