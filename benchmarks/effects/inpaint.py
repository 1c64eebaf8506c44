"""Does a hole in a scene get the prompted object, and does the rest stay as it was?"""

import random
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from benchmarks.effects import intervals, trials, truth
from benchmarks.effects.trials import Options, Run, Trial
from benchmarks.measure import table
from diffattn.images.blend import dilated
from diffattn.images.heat import as_image
from diffattn.processors.layout.regions import Regions
from diffattn.workflows.inpaint import Inpaint
from training import scenes

AROUND, MARGIN = 3, 1  # pixels from an object to the edge of its hole, and beyond that
SETTINGS: dict[str, dict[str, float]] = {
    "masked generation": {"painta": False, "strength": 0},
    "PAIntA": {"strength": 0},
    "RASG": {"painta": False},
    "both": {},
    "Regions instead": {"painta": False, "strength": 0, "bound": 3},
}


class Task(NamedTuple):
    """A picture of the trial's second object, with a hole elsewhere for its first."""

    picture: Image.Image
    hole: np.ndarray

    @classmethod
    def of(cls, model: str, trial: Trial) -> "Task":
        world, places, seed = truth.world_of(model), truth.centres(model), trial.seeds[0]
        half_side = world.radius + AROUND
        clear = half_side + MARGIN + world.radius + 1  # between its centre and the other object's
        pairs = ((places[:, None] - places).abs().amax(-1) >= clear).nonzero().tolist()
        empty, taken = random.Random(seed).choice(pairs)
        (frame,) = truth.picture(model, [(trial.prompt[1], taken)], seed)
        x, y = ((torch.arange(world.size) + 0.5 - each).abs() < half_side for each in places[empty])
        return cls(as_image(frame.movedim(0, -1)), (y[:, None] & x).numpy())


def inpainted(model: str, chosen: tuple[Trial, ...], bound: float = 0, **settings: float) -> Run:
    """`bound` is the strength of Regions, which then keeps the object's words to the hole."""
    clips, workflow = [], Inpaint.from_settings({"margin": MARGIN, **settings})
    for trial in chosen:
        task = Task.of(model, trial)
        regions = [Regions({trial.prompt[0].name: task.hole}, strength=bound)] if bound else []
        outcome = workflow.run(
            trials.pipeline(model),
            *regions,
            prompt=[scenes.describe([trial.prompt[0]])] * len(trial.seeds),
            image=task.picture,
            mask=task.hole,
            generator=[torch.Generator().manual_seed(seed) for seed in trial.seeds],
            num_inference_steps=trials.STEPS[model],
        )
        clips.append(torch.tensor(np.array(outcome.pictures)).movedim(-1, 1)[:, None] / 255)
    return Run(model, chosen, torch.stack(clips), [])


def has_object(run: Run) -> np.ndarray:
    """The other object has another colour and shape, so a match lies in the hole."""
    return run.score(lambda prompt, found: any(each.item == prompt[0] for each in found))


def has_colour(run: Run) -> np.ndarray:
    return run.score(lambda prompt, found: any(prompt[0].colour in each.colours for each in found))


def _changed_outside(run: Run) -> int:
    changed = 0
    for trial, clips in zip(run.trials, run.clips, strict=True):
        task = Task.of(run.model, trial)
        outside = dilated(torch.tensor(task.hole).float(), MARGIN) == 0
        before = torch.tensor(np.array(task.picture)).movedim(-1, 0)
        changed += int((((clips[:, 0] * 255).round() != before).any(1) & outside).sum())
    return changed


def score(options: Options) -> None:
    rows = []
    for model in (each for each in options.models if each != "video"):
        chosen = trials.usual_trials(model, 2, options)
        runs = {name: inpainted(model, chosen, **settings) for name, settings in SETTINGS.items()}
        plain = has_object(runs["masked generation"])
        rows += [
            {
                "model": f"demo:{model}",
                "method": name,
                "the hole shows the object": intervals.share(has_object(run)),
                "points gained": intervals.mean(100 * (has_object(run) - plain), "+.1f"),
                "or at least its colour": f"{has_colour(run).mean():.1%}",
                "pixels changed beyond the margin": str(_changed_outside(run)),
            }
            for name, run in runs.items()
        ]
        trials.contact_sheet(options.out / f"inpaint-{model}", runs)
    table("Inpaint the first object into a picture of the second", rows)


SECTIONS = {"inpaint": score}
