"""Turns a comparison into the texts and the cached files that results.js shows."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from PIL import Image

from diffattn.images.pictures import is_inline, read_rgba
from diffattn.jobs.outputs import naming
from diffattn.jobs.outputs.result import Result
from diffattn.recipe import formats, large_pictures, stored
from diffattn.recipe.model import Recipe
from diffattn.ui import code_export, file_cache
from diffattn.ui.runner import Comparison, Request, Side

SMALL = 384  # pixels; anything smaller is enlarged without smoothing


def describe(comparison: Comparison, request: Request) -> dict[str, Any]:
    """Save a comparison's outputs, and return a dict of their paths and texts for the page."""
    plain, processed = comparison.plain, comparison.processed
    result, pattern = processed.result, comparison.pattern.picture()
    times = (
        "Both sides are the same until you add a method, or weight a word as (word:2)."
        if plain is processed
        else f"Plain took {plain.seconds:.1f} s and processed {processed.seconds:.1f} s."
    )
    if idle := [each.processor for each in result.report.entries if comparison.did_nothing(each)]:
        times += f" {' and '.join(idle)} did nothing."
    return {
        "seed": str(result.recipe.seed),
        "summary": f"Seed {result.recipe.seed}. {times}",
        "sides": [_view(x.result.strip(), x.result, name) for name, x in _sides(comparison)],
        "extras": {name: _view(x, result, naming.slug(name)) for name, x in result.extras.items()},
        "words": comparison.labels(),
        "pattern": pattern and file_cache.save(pattern, "pattern.png"),
        "report": str(result.report),
        "files": save(result),
        "latest": file_cache.as_upload(result.frames[-1], "result.png"),
        "exports": exports(result.recipe, request, result.inputs),
    }


def maps(comparison: Comparison, label: str) -> list[dict[str, Any]]:
    """Save the plain and the processed output with the attention map `label` laid over each.

    Return a dict for each file, with its path and how to display it.
    """
    return [
        _view(x.result.strip(*x.maps[label]), x.result, f"{name}.{naming.slug(label)}")
        for name, x in _sides(comparison)
    ]


def save(result: Result, *tags: str) -> list[str]:
    """Save an output and its by-products in the cache, with `tags` in its name, and list them."""
    name = ".".join([naming.stem_of(result.recipe), *tags]) + result.suffix
    file_cache.expire(*(files := result.save(file_cache.new_path(name))))
    return [*map(str, files)]


def _sides(comparison: Comparison) -> list[tuple[str, Side]]:
    return [("plain", comparison.plain), ("processed", comparison.processed)]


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


def _view(frames: list[Image.Image], result: Result, tag: str) -> dict[str, Any]:
    """Save frames as a picture or a video, and return its path and how to display it."""
    zoom, size_text = max(1, SMALL // min(frames[0].size)), "{}×{}".format(*frames[0].size)
    if result.is_video:  # before encoding, which would blur small frames' colours
        size = (frames[0].width * zoom, frames[0].height * zoom)
        frames = [frame.resize(size, Image.Resampling.NEAREST) for frame in frames]
    return {
        "path": save(dataclasses.replace(result.showing(frames), sound=result.sound), tag)[0],
        "size": f"{size_text}, {len(frames)} frames" if result.is_video else size_text,
        "is_video": result.is_video,
        "is_small": zoom > 1,
        "is_strip": bool(result.later),
    }
