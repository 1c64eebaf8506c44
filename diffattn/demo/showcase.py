"""The demonstration's sheet, on which four methods each do their own job."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image

from diffattn.images.sheet import Cell, sheet, side_by_side
from diffattn.jobs.compare import Column
from diffattn.jobs.generate import generate
from diffattn.jobs.plain import plain_of
from diffattn.protocols import Pipeline
from diffattn.recipe.model import Recipe

SEEDS = range(4)
PROMPT = "a red circle and a blue square"
SIDE = 96  # pixels of each picture on the sheet


class Example(NamedTuple):
    """Holds a job for one processor, whose settings are written as `--use` takes them."""

    title: str
    use: str
    prompt: str = PROMPT
    model: str = "demo:dit"
    size: int | None = None

    @property
    def recipe(self) -> Recipe:
        settings = {"prompt": self.prompt, "model": self.model, "size": self.size}
        return Recipe.from_settings({**settings, "processors": [self.use]})

    @property
    def heading(self) -> str:
        return f'{self.title}: "{self.prompt}" on {self.model}'


PICTURES = (
    Example("Reweight a word", "reweight:red circle=0"),
    Example(
        "Keep subjects apart",
        "deleak:red square,yellow circle,blue cross,preset=compact",
        prompt="red square yellow circle blue cross",
    ),
    Example(
        "Draw at twice the training size",
        "highresolution:method=interleave,until=1,entropy=true",
        size=96,
    ),
)
CLIP = Example("Run faster", "piecewise", "a red circle moving left", "demo:video-large")


def pictures(pipe: Pipeline, recipe: Recipe) -> list[Image.Image]:
    """Return the recipe's picture for each of the seeds."""
    return [generate(pipe, recipe.changed(seed=seed)).frames[0] for seed in SEEDS]


def showcase(pipe: Pipeline, plain_clip: Column, fast_clip: Column) -> Image.Image:
    """Return a sheet with a row for each example, plain on the left and processed on the right."""
    rows = [
        [
            _cell(f"plain, seeds 0 to {SEEDS[-1]}", pictures(pipe, plain_of(each.recipe))),
            _cell(f"--use {each.use}", pictures(pipe, each.recipe)),
        ]
        for each in PICTURES
    ]
    plain, fast = (each.result.frames[::2] for each in (plain_clip, fast_clip))
    label = f"--use {CLIP.use}: {fast_clip.seconds:.1f} s, {fast_clip.psnr:.0f} dB against plain"
    rows.append(
        [_cell(f"plain, four frames: {plain_clip.seconds:.1f} s", plain), _cell(label, fast)]
    )
    return sheet(rows, titles=[each.heading for each in (*PICTURES, CLIP)])


def _cell(label: str, shown: Sequence[Image.Image]) -> Cell:
    resized = [[each.resize((SIDE, SIDE), Image.Resampling.BOX)] for each in shown]
    return label, side_by_side(resized)[0]
