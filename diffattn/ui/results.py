"""A comparison as results.js shows it: files on the shelf, and text."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from diffattn.images.pictures import is_inline, read_rgba
from diffattn.images.sheet import side_by_side
from diffattn.jobs.outputs import naming
from diffattn.jobs.outputs.result import Result
from diffattn.recipe import formats, large_pictures, stored
from diffattn.recipe.model import Recipe
from diffattn.ui import snippets
from diffattn.ui.composing.media import shelved
from diffattn.ui.file_store import Shelf
from diffattn.ui.runner import Comparison, Order

SMALL = 384  # pixels; anything smaller is enlarged without smoothing


def describe(
    comparison: Comparison, order: Order, shelf: Shelf, worded: Callable[[str], str]
) -> dict[str, Any]:
    plain, processed = comparison.plain, comparison.processed
    result, pattern = processed.result, comparison.pattern.picture()
    files = result.save(_new_path(result, shelf))
    shelf.expire(*files)
    times = (
        "Nothing acts on the picture, so both sides are the same."
        if plain is processed
        else f"Plain took {plain.seconds:.1f} s and processed {processed.seconds:.1f} s."
    )
    if idle := [each.processor for each in result.report.entries if comparison.did_nothing(each)]:
        times += f" {' and '.join(idle)} did nothing."
    extras = result.extras and _view(side_by_side([*result.extras.values()]), result, shelf)
    return {
        "seed": str(result.recipe.seed),
        "summary": f"Seed {result.recipe.seed}. {times}",
        "sides": [_view(x.result.strip(), x.result, shelf) for x in (plain, processed)],
        "extras": extras and extras | {"title": ", ".join(result.extras).capitalize()},
        "words": comparison.labels(),
        "pattern": pattern and shelf.put(pattern, "pattern.png"),
        "report": worded(str(result.report)),
        "files": [*map(str, files)],
        "latest": shelved(result.frames[-1], shelf, "result.png"),
        "exports": exports(result.recipe, order, shelf, result.inputs),
    }


def maps(comparison: Comparison, label: str, shelf: Shelf) -> list[dict[str, Any]]:
    sides = (comparison.plain, comparison.processed)
    return [_view(x.result.strip(*x.maps[label]), x.result, shelf) for x in sides]


def exports(
    recipe: Recipe, order: Order, shelf: Shelf, digests: Mapping[str, str] = {}
) -> dict[str, Any]:
    """Return the recipe in three forms, and the files that these name, for the visitor to keep."""
    named = recipe.changed(image=recipe.image and stored.START_NAME)
    record = stored.shareable(named.model_dump(mode="json"), digests)
    kept = Recipe.from_settings({key: x for key, x in record.items() if key != stored.OUTPUT})
    pictures = {name: text for text, name in snippets.long_pictures(kept).items()}
    for shown, given in zip(_pictured(kept), _pictured(order.recipe), strict=True):
        if shown and given and not is_inline(shown):
            pictures[shown] = given
    files = [shelf.put(read_rgba(text), name) for name, text in pictures.items()]
    path = shelf.new_path("recipe.yaml")
    text = large_pictures.fitted(formats.stored_text(record, ".yaml"), path.parent)
    shelf.expire(*(too_large := sorted(path.parent.iterdir())))
    return {
        "recipe": text,
        "python": snippets.as_python(kept),
        "command": snippets.as_command(kept),
        "files": [*files, *map(str, [*too_large, *sorted(order.uploads)])],
    }


def _pictured(recipe: Recipe) -> list[str | None]:
    """List the pictures that a stored recipe may only name, since a mask can lie on them."""
    own = [each.image for each in recipe.methods if hasattr(each, "image")]
    return [recipe.image, recipe.control.image if recipe.control else None, *own]


def _view(frames: list[Image.Image], result: Result, shelf: Shelf) -> dict[str, Any]:
    """Several outputs come as a strip, which gets a row of its own."""
    zoom, path = max(1, SMALL // min(frames[0].size)), _new_path(result, shelf)
    if result.is_video:  # before encoding, which would blur small frames' colours
        size = (frames[0].width * zoom, frames[0].height * zoom)
        frames = [frame.resize(size, Image.Resampling.NEAREST) for frame in frames]
    shelf.expire(*dataclasses.replace(result.showing(frames), sound=result.sound).save(path))
    return {
        "path": str(path),
        "is_video": result.is_video,
        "is_small": zoom > 1,
        "is_strip": bool(result.later),
    }


def _new_path(result: Result, shelf: Shelf) -> Path:
    return shelf.new_path(naming.stem_of(result.recipe) + result.suffix)
