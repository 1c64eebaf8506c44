"""A tiny random instance of each of diffusers' denoiser classes, with inputs for one pass."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import diffusers
import torch

from benchmarks.survey import others, pictures, sequences, unets, videos
from benchmarks.survey.recipe import CONFIG, INPUTS, LATENTS, Grid, Medium

RECIPES = pictures.RECIPES | videos.RECIPES | sequences.RECIPES | unets.RECIPES | others.RECIPES


class Specimen(NamedTuple):
    """A model that runs as `model(**inputs)`, and what its source says about it."""

    model: torch.nn.Module
    inputs: dict[str, Any]
    medium: Medium
    # Frames, height and width of the tokens being denoised, at the first attention over them.
    grid: Grid | None
    # Whether a sequence of text tokens reaches attention.
    reads_text: bool


def classes() -> list[type]:
    """Every transformer and U-Net class that diffusers exports, in order of name."""
    homes = ("diffusers.models.transformers", "diffusers.models.unets")
    # Only the names that `diffusers.models` exports, since looking up a pipeline imports it.
    names = set(dir(diffusers)) & set(dir(diffusers.models))
    found = {
        cls
        for cls in (getattr(diffusers, name) for name in names)
        if isinstance(cls, type)
        and issubclass(cls, torch.nn.Module)
        and cls.__module__.startswith(homes)
    }
    return sorted({*found, diffusers.AudioLDM2UNet2DConditionModel}, key=lambda cls: cls.__name__)


def build(cls: type) -> Specimen:
    """The same specimen of `cls` on every call; LookupError if there is no recipe for it."""
    recipe = RECIPES.get(cls.__name__)
    if recipe is None:
        raise LookupError(f"no recipe for {cls.__name__}")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = cls(**_taken_by(cls, CONFIG) | recipe.config)
        model.float().eval().requires_grad_(False)
        _redraw(model)
    inputs = _taken_by(model.forward, INPUTS | LATENTS[recipe.medium]) | recipe.inputs
    inputs = {
        name: value(model) if callable(value) else copy.deepcopy(value)
        for name, value in inputs.items()
        if value is not None
    }
    return Specimen(model, inputs, recipe.medium, recipe.grid, recipe.reads_text)


def _taken_by(function: Callable[..., Any], table: dict[str, Any]) -> dict[str, Any]:
    return {name: table[name] for name in inspect.signature(function).parameters if name in table}


def _redraw(model: torch.nn.Module) -> None:
    """Leave no weight at zero, which would hide attention, or as uninitialised memory."""
    for module in model.modules():
        # torch's own layers initialise themselves; a bare parameter may be `torch.empty`.
        bare = not type(module).__module__.startswith("torch.")
        for name, weight in module.named_parameters(recurse=False):
            if bare and weight.ndim == 1 and name in ("weight", "scale", "gamma"):
                weight.normal_(1.0, 0.1)  # A norm's gain.
            elif isinstance(module, torch.nn.Linear) and name == "weight":
                # torch's own scale shrinks the signal at each layer, leaving gates nearly shut.
                weight.normal_(0.0, module.in_features**-0.5)
            elif bare or not weight.any():
                weight.normal_(0.0, 0.2)
