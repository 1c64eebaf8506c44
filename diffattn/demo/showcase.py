"""The demonstration's sheet of pictures, and its recipe for a faster clip."""

import numpy as np
import torch
from PIL import Image

from diffattn.core.attach import attach
from diffattn.extend import Processor, Report
from diffattn.images.sheet import sheet
from diffattn.processors.analysis.maps import Maps
from diffattn.processors.scaling.high_resolution import HighResolution
from diffattn.processors.sparse.piecewise import Piecewise
from diffattn.processors.words.deleak import DeLeak
from diffattn.processors.words.reweight import Reweight
from diffattn.protocols import Pipeline
from diffattn.recipe.model import Recipe

PROMPT = "a red circle and a blue square"
WORDS = ("red", "circle", "blue", "square")
SIZE = {"width": 96, "height": 96}  # twice the side of training


def stack(colour: str, subjects: list[str]) -> tuple[Processor, ...]:
    """Return the showcase's processors: Reweight, DeLeak, HighResolution and Piecewise.

    Reweight strengthens the word `colour`, and DeLeak keeps the `subjects` apart.
    """
    return (
        Reweight({colour: 1.5}),
        DeLeak(subjects, preset="compact"),
        HighResolution(method="interleave", until=1, entropy=True),  # it has no detail to add
        Piecewise(density=0.25, min_tokens=0),
    )


PROCESSORS = stack("red", ["red circle", "blue square"])
FAST_CLIP = Recipe(
    model="demo:video-large", prompt="a red circle moving left", processors=(Piecewise(),)
)


def picture(pipe: Pipeline, seed: int, *processors: Processor) -> tuple[Image.Image, Report]:
    with attach(pipe, *processors) as run:
        image = pipe(PROMPT, **SIZE, generator=torch.Generator().manual_seed(seed)).images[0]
    return image, run.report()


def showcase(pipe: Pipeline, seed: int) -> tuple[Image.Image, Report]:
    """Return a sheet of plain and processed pictures, and the report of the stacked run."""
    maps = Maps(WORDS)
    stacked, report = picture(pipe, seed, *PROCESSORS, maps)
    plain, _ = picture(pipe, seed)
    overlays = {f'map of "{word}"': maps.overlay(word, stacked, opacity=0.75) for word in WORDS}
    alone = {}
    for processor in PROCESSORS:
        image, _ = picture(pipe, seed, processor)
        alone[f"{type(processor).__name__} alone, ±{largest_change(image, plain)}"] = image
    rows = [{"plain": plain, "all four stacked": stacked, **overlays}, alone]
    return sheet([list(row.items()) for row in rows]), report


def largest_change(image: Image.Image, plain: Image.Image) -> int:
    """Return the largest difference in any pixel and channel, out of 255."""
    return int(np.abs(np.asarray(image, int) - np.asarray(plain)).max())
