"""Draw the manual's pictures: `python -m benchmarks.gallery [NAME ...]`.

Each shows seeds 0 to 2, whatever they give: plain on the left, and with the method on the right.
"""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageChops

import diffattn
from benchmarks.verdicts import truth
from diffattn import Recipe
from diffattn.images.heat import as_image
from diffattn.images.sheet import sheet, side_by_side
from diffattn.jobs.generate import generate
from diffattn.jobs.plain import plain_of
from diffattn.loading import pipelines
from diffattn.processors.analysis.observer import Observer
from training.scenes import PICTURES, Item, render, tracks

FOLDER = Path(__file__).parents[1] / "docs" / "methods" / "pictures"
SEEDS, HEIGHT = range(3), 96
TWO, THREE = "a red circle and a blue square", "red square yellow circle blue cross"
ITEMS = Item("red", "circle"), Item("blue", "square")
SUBJECTS = "red square,yellow circle,blue cross"
INTERLEAVE = "highresolution:method=interleave,until=1,entropy=true"  # what demo:dit needs
SCENES = "and a red square,and a blue cross"


def green_circle(x: float, y: float) -> Image.Image:
    """A true scene, with the circle at the nearest place that the models know."""
    place = (tracks(PICTURES, None)[:, 0] - torch.tensor([x, y])).norm(dim=1).argmin()
    return as_image(render(PICTURES, [(Item("green", "circle"), int(place))])[0].movedim(0, -1))


def box(*corners: int, size: tuple[int, int] = (48, 48)) -> Image.Image:
    mask = Image.new("L", size)
    mask.paste(255, (corners[0], corners[1], corners[2], corners[3]))
    return mask


def recipes() -> dict[str, Recipe]:
    def job(prompt: str, *processors: Any, **settings: Any) -> Recipe:
        return Recipe.from_settings({"prompt": prompt, "processors": processors, **settings})

    scene, hole = green_circle(36, 36), box(2, 2, 22, 22)
    y, x = (np.indices((48, 48)) + 0.5) / 48
    front = np.stack([x, y, np.full_like(x, 0.5)], -1)
    actors = {
        "red circle": {0: (0, 0, 0.4, 0.4), 1: (0.45, 0, 0.85, 0.4)},
        "blue square": {0: (0.6, 0.6, 1, 1), 1: (0.15, 0.6, 0.55, 1)},
    }
    events = [
        {"actor": "red circle", "action": "moving right"},
        {"actor": "blue square", "action": "moving left"},
    ]
    moving = "a red circle moving right and a blue square moving left"
    green = "a green circle and a blue square"
    subject = green_circle(24, 12).crop((0, 0, 48, 24))
    reference = diffattn.IRDiffusion(
        {"circle": (0, 0, 0.34, 0.34)}, images=[scene], masks=[box(28, 28, 44, 44)]
    )
    return {
        "reweight": job(TWO, "reweight:red circle=3"),
        "deleak": job(THREE, f"deleak:{SUBJECTS},preset=compact"),
        "entropyscale": job(TWO, "entropyscale", size=96),
        "highresolution": job(TWO, INTERLEAVE, size=96),
        "secondpass": job(TWO, INTERLEAVE, workflow="secondpass"),
        "headscale": job(TWO, "headscale:strength=0,heads=0"),
        "regions": job(TWO, "regions:red circle=[0,0,0.5,1],blue square=[0.5,0,1,1]"),
        "regionalprompts": job(
            "a green cross",
            "regionalprompts:a red circle=[0,0,0.5,0.5],a blue square=[0.5,0,1,0.5]",
        ),
        "socialdirector": job(moving, diffattn.SocialDirector(actors, events), model="demo:video"),
        "multiview": job(TWO, workflow=diffattn.Multiview([front, front[:, ::-1]])),
        "nag": job("a circle and a square", "nag:yellow", guidance=1),
        "jedi": job(THREE, f"jedi:{SUBJECTS}"),
        "optiprune": job(THREE, f"optiprune:{SUBJECTS}"),
        "prompttoprompt": job(TWO, workflow=diffattn.PromptToPrompt(green)),
        "dpl": job(
            TWO,
            workflow=diffattn.DPL(
                target=green, subjects=("circle", "square"), iterations=5, null_text=3
            ),
            image=as_image(truth.of_two("dit", ITEMS, 0)[0].movedim(0, -1)),
            steps=8,
        ),
        "inpaint": job(
            "a red circle", workflow="inpaint", image=scene, mask=hole, model="demo:unet"
        ),
        "anomalydiffusion": job(
            "a red circle",
            diffattn.AnomalyDiffusion("red circle", image=scene, mask=hole, strength=3, dilation=0),
        ),
        "insert": job(
            "a circle and a circle",
            workflow={"name": "insert", "subject": subject, "any_model": True},
            image=scene.crop((0, 0, 48, 24)),
            mask=box(0, 0, 48, 24, size=(48, 24)),
            size="48x24",
        ),
        "story": job("a circle", workflow=f"story:{SCENES}", model="demo:unet"),
        "cast": job("a circle", workflow=f"cast:circle,scenes=[{SCENES}]"),
        "irdiffusion": job("a circle", diffattn.Regions(reference.regions), reference),
        "maps": job(TWO, "maps:red circle"),
        "rollout": job(TWO, "rollout:red circle"),
        "entropy": job(TWO, "entropy"),
        "logquantize": job(TWO, "logquantize:bits=3"),
    }


def trail(frames: Sequence[Image.Image]) -> Image.Image:
    """A clip as one long exposure, in which later frames are brighter."""
    black = Image.new("RGB", frames[0].size)
    faded = [Image.blend(black, x, (n / len(frames)) ** 2) for n, x in enumerate(frames, 1)]
    return functools.reduce(ImageChops.lighter, faded)


def of_recipe(recipe: Recipe) -> Image.Image:
    pipe = diffattn.load(recipe.model, "cpu")
    pipe.set_progress_bar_config(disable=True)
    observer = next((x for x in recipe.processors if isinstance(x, Observer)), None)

    def drawn(each: Recipe, shows_map: bool) -> Image.Image:
        results = (generate(pipe, each.changed(seed=seed)) for seed in SEEDS)
        seen = (
            x.strip(observer, observer.labels[0]) if observer and shows_map else x.strip()
            for x in results
        )
        return side_by_side([[trail(frames)] for frames in seen])[0]

    label = " + ".join(type(each).__name__ for each in recipe.methods)
    is_edit = type(recipe.workflow) is diffattn.PromptToPrompt  # whose plain run is of the target
    plain = recipe.changed(workflow=None) if is_edit else plain_of(recipe)
    cells = [(f"plain: {recipe.prompt}", drawn(plain, False))]
    cells.append((label, drawn(recipe, True)))
    is_series = cells[0][1].width > 4 * cells[0][1].height
    rows = [[cell] for cell in cells] if is_series else [cells]
    return sheet(rows, zoom=max(1, HEIGHT // max(48, cells[0][1].height)))


def main(names: list[str]) -> None:
    pipelines.hide_loading_bars()
    jobs = recipes()
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in names or jobs:
        of_recipe(jobs[name]).save(FOLDER / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main(sys.argv[1:])
