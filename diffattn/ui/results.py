"""Turns a comparison into the texts and the cached files that results.js shows."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from diffattn.images.pictures import is_inline, read_rgba
from diffattn.images.sheet import side_by_side
from diffattn.jobs.outputs import naming
from diffattn.jobs.outputs.result import Result
from diffattn.recipe import formats, large_pictures, stored
from diffattn.recipe.model import Recipe
from diffattn.ui import code_export, file_cache
from diffattn.ui.runner import Comparison, Request

SMALL = 384  # pixels; anything smaller is enlarged without smoothing


def describe(comparison: Comparison, request: Request) -> dict[str, Any]:
    """Save a comparison's outputs, and return a dict of their paths and texts for the page."""
    plain, processed = comparison.plain, comparison.processed
    result, pattern = processed.result, comparison.pattern.picture()
    files = result.save(_new_path(result))
    file_cache.expire(*files)
    times = (
        "Nothing acts on the picture, so both sides are the same."
        if plain is processed
        else f"Plain took {plain.seconds:.1f} s and processed {processed.seconds:.1f} s."
    )
    if idle := [each.processor for each in result.report.entries if comparison.did_nothing(each)]:
        times += f" {' and '.join(idle)} did nothing."
    extras = result.extras and _view(side_by_side([*result.extras.values()]), result)
    return {
        "seed": str(result.recipe.seed),
        "summary": f"Seed {result.recipe.seed}. {times}",
        "sides": [_view(x.result.strip(), x.result) for x in (plain, processed)],
        "extras": extras and extras | {"title": ", ".join(result.extras).capitalize()},
        "words": comparison.labels(),
        "pattern": pattern and file_cache.save(pattern, "pattern.png"),
        "report": str(result.report),
        "files": [*map(str, files)],
        "latest": file_cache.as_upload(result.frames[-1], "result.png"),
        "exports": exports(result.recipe, request, result.inputs),
    }


def maps(comparison: Comparison, label: str) -> list[dict[str, Any]]:
    """Save the plain and the processed output with the attention map `label` laid over each.

    Return a dict for each file, with its path and how to display it.
    """
    sides = (comparison.plain, comparison.processed)
    return [_view(x.result.strip(*x.maps[label]), x.result) for x in sides]


def exports(recipe: Recipe, request: Request, digests: Mapping[str, str] = {}) -> dict[str, Any]:
    """Return a dict of the recipe as YAML, Python and a command, and the files that they need."""
    named = recipe.changed(image=recipe.image and stored.START_NAME)
    record = stored.shareable(named.model_dump(mode="json"), digests)
    kept = Recipe.from_settings({key: x for key, x in record.items() if key != stored.OUTPUT})
    pictures = {name: text for text, name in code_export.long_pictures(kept).items()}
    for shown, given in zip(_pictured(kept), _pictured(request.recipe), strict=True):
        if shown and given and not is_inline(shown):
            pictures[shown] = given
    files = [file_cache.save(read_rgba(text), name) for name, text in pictures.items()]
    path = file_cache.new_path("recipe.yaml")
    text = large_pictures.fitted(formats.stored_text(record, ".yaml"), path.parent)
    file_cache.expire(*(too_large := sorted(path.parent.iterdir())))
    return {
        "recipe": text,
        "python": code_export.as_python(kept),
        "command": code_export.as_command(kept),
        "files": [*files, *map(str, [*too_large, *sorted(request.uploads)])],
    }


def _pictured(recipe: Recipe) -> list[str | None]:
    """List the recipe's starting, control and methods' pictures, with None for absent ones."""
    own = [each.image for each in recipe.methods if hasattr(each, "image")]
    return [recipe.image, recipe.control.image if recipe.control else None, *own]


def _view(frames: list[Image.Image], result: Result) -> dict[str, Any]:
    """Save frames as a picture or a video, and return its path and how to display it."""
    zoom, path = max(1, SMALL // min(frames[0].size)), _new_path(result)
    if result.is_video:  # before encoding, which would blur small frames' colours
        size = (frames[0].width * zoom, frames[0].height * zoom)
        frames = [frame.resize(size, Image.Resampling.NEAREST) for frame in frames]
    file_cache.expire(*dataclasses.replace(result.showing(frames), sound=result.sound).save(path))
    return {
        "path": str(path),
        "is_video": result.is_video,
        "is_small": zoom > 1,
        "is_strip": bool(result.later),
    }


def _new_path(result: Result) -> Path:
    return file_cache.new_path(naming.stem_of(result.recipe) + result.suffix)
