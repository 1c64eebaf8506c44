"""Do two subjects take the colours of their references, which the prompt leaves open?"""

import functools
import random
from typing import Any

import numpy as np

from benchmarks.effects import intervals, trials, truth
from benchmarks.effects.trials import Options, Prompt, Run, Trial
from benchmarks.measure import table
from diffattn.extend import Processor
from diffattn.images.heat import as_image
from diffattn.processors.layout.ir_diffusion import IRDiffusion
from diffattn.processors.layout.regions import Regions
from training import judge, scenes

VARIANTS: dict[str, dict[str, Any]] = {
    "Regions alone": {"strength": 0, "isolate": False},
    "with IRDiffusion": {},
    "isolate=False": {"isolate": False},
    "reposition=False": {"reposition": False},
}


class Uncoloured(Trial):
    @property
    def text(self) -> str:
        return scenes.describe([item._replace(colour="") for item in self.prompt])


def _box(model: str, place: int) -> tuple[float, ...]:
    world, (x, y) = truth.world_of(model), truth.centres(model)[place].tolist()
    reach = world.radius + 1
    return tuple(edge / world.size for edge in (x - reach, y - reach, x + reach, y + reach))


def stack(model: str, settings: dict[str, Any], prompt: Prompt) -> list[Processor]:
    """Two places apart for the subjects, and any place for each in its true reference."""
    rng, are_apart = random.Random(str(prompt)), scenes.apart(truth.world_of(model), None, None)
    places = rng.choice(are_apart.nonzero().tolist())
    regions = {item.shape: _box(model, n) for item, n in zip(prompt, places, strict=True)}
    origins = [*zip(prompt, rng.choices(range(len(are_apart)), k=len(prompt)), strict=True)]
    images = [as_image(truth.picture(model, [each])[0].movedim(0, -1)) for each in origins]
    masks = [_box(model, place) for _, place in origins]
    return [Regions(regions), IRDiffusion(regions, images=images, masks=masks, **settings)]


def likeness(run: Run) -> np.ndarray:
    def share(prompt: Prompt, found: list[judge.Found]) -> float:
        return float(np.mean([item in [each.item for each in found] for item in prompt]))

    return run.score(share)


def score(options: Options) -> None:
    rows = []
    for model in (name for name in options.models if name != "video"):
        chosen = [Uncoloured(*each) for each in trials.usual_trials(model, 2, options)]
        runs = {
            label: trials.run(model, chosen, functools.partial(stack, model, settings))
            for label, settings in VARIANTS.items()
        }
        plain = next(iter(runs.values()))
        for label, run in runs.items():
            change = intervals.mean(100 * (likeness(run) - likeness(plain)), "+.1f")
            alike = f"{likeness(run).mean():.1%}" + f": {change}" * (run is not plain)
            verdicts = intervals.against(run, plain, "correct", "leaked")
            rows.append(
                {"model": f"demo:{model}", "run": label, "as referenced": alike, **verdicts}
            )
        trials.contact_sheet(options.out / f"subjects-{model}", runs)
    table("IRDiffusion, two subjects", rows)


SECTIONS = {"subjects": score}
