"""Do two subjects take the colours of their references, which the prompt leaves open?"""

import functools
import random
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.effects import intervals, trials
from benchmarks.effects.trials import Options, Prompt, Run, Trial
from benchmarks.measure import table
from diffattn.core.vocabulary.processor import Processor
from diffattn.demo import judge, scenes
from diffattn.demo.scenes import PICTURES, Item
from diffattn.images.heat import as_image
from diffattn.processors.layout.regions import Regions
from diffattn.processors.subjects.ir_diffusion import IRDiffusion

VARIANTS: dict[str, dict[str, Any]] = {
    "Regions alone": {"strength": 0, "isolate": False},
    "with IRDiffusion": {},
    "isolate=False": {"isolate": False},
    "reposition=False": {"reposition": False},
}


class _Uncoloured(Trial):
    @property
    def text(self) -> str:
        return scenes.describe([item._replace(colour="") for item in self.prompt])


def _box(place: int) -> tuple[float, ...]:
    (x, y), reach = scenes.tracks(PICTURES, None)[place, 0].tolist(), PICTURES.radius + 1
    return tuple(edge / PICTURES.size for edge in (x - reach, y - reach, x + reach, y + reach))


def _portrait(item: Item, place: int) -> Image.Image:
    return as_image(scenes.render(PICTURES, [(item, place)])[0].movedim(0, -1))


def _stack(settings: dict[str, Any], prompt: Prompt) -> list[Processor]:
    """Two places apart for the subjects, and any place for each in its true reference."""
    rng, are_apart = random.Random(str(prompt)), scenes.apart(PICTURES, None, None)
    places = rng.choice(are_apart.nonzero().tolist())
    regions = {item.shape: _box(place) for item, place in zip(prompt, places, strict=True)}
    origins = rng.choices(range(len(are_apart)), k=len(prompt))
    references = {"images": [*map(_portrait, prompt, origins)], "masks": [*map(_box, origins)]}
    return [Regions(regions), IRDiffusion(regions, **references, **settings)]


def _alike(run: Run) -> np.ndarray:
    def share(prompt: Prompt, found: list[judge.Found]) -> float:
        return float(np.mean([item in [each.item for each in found] for item in prompt]))

    return run.score(share)


def score(options: Options) -> None:
    rows = []
    for model in (name for name in options.models if name != "video"):
        chosen = [_Uncoloured(*each) for each in trials.usual_trials(model, 2, options)]
        runs = {
            label: trials.run(model, chosen, functools.partial(_stack, settings))
            for label, settings in VARIANTS.items()
        }
        plain = next(iter(runs.values()))
        for label, run in runs.items():
            change = intervals.mean(100 * (_alike(run) - _alike(plain)), "+.1f")
            alike = f"{_alike(run).mean():.1%}" + f": {change}" * (run is not plain)
            verdicts = intervals.against(run, plain, "correct", "leaked")
            rows.append(
                {"model": f"demo:{model}", "run": label, "as referenced": alike, **verdicts}
            )
        trials.contact_sheet(options.out / f"subjects-{model}", runs)
    table("IRDiffusion, two subjects", rows)


SECTIONS = {"subjects": score}
