"""Guessing text and grid from an unknown denoiser's inputs, and perturbing those inputs."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from diffattn.families.streams import Arguments
from diffattn.families.token_layout import Grid
from diffattn.prompts.tracing import as_tokens

_TEXT = re.compile(r"encoder_hidden_states|cap_feats|context|text|prompt|caption")
_FRACTIONS = (0.3, 0.6, 0.85, 0.15)  # of each axis, all different so that no two can be confused
# In latents without their rows, the axes of frames, height and width.
_AXES: dict[int, list[tuple[int | None, int, int]]] = {
    3: [(None, 1, 2), (None, 0, 1)],
    4: [(1, 2, 3), (0, 2, 3), (0, 1, 2)],
    5: [(2, 3, 4)],
}
_PATCHES = list(itertools.product((1, 2, 4), (1, 2, 4, 8, 14, 16, 32)))  # in time, and in space


def text_name(inputs: Arguments) -> str | None:
    """Return the name of the input that looks like the encoded text, or None."""
    names = [name for name, x in inputs.items() if _TEXT.search(name) and _is_sequence(x)]
    names = [name for name in names if not re.search("mask|ids|pooled|image|audio", name)]
    return min(names, key=lambda name: name != "encoder_hidden_states", default=None)


def _is_sequence(value: Any) -> bool:
    row = value[0] if isinstance(value, list) and value else value
    is_float = isinstance(row, Tensor) and row.is_floating_point()
    if not is_float or isinstance(value, list):
        return is_float and row.ndim == 2
    return row.ndim in (3, 4)


def text_rows(inputs: Arguments, name: str) -> list[Tensor]:
    return list(map(as_tokens, inputs[name]))


def text_ends(inputs: Arguments, name: str) -> tuple[tuple[int, int] | None, ...]:
    """Return each prompt's first and last non-padding position, or None if it has under two."""
    rows, ends = text_rows(inputs, name), list[tuple[int, int] | None]()
    shape = (len(rows), len(rows[0]))
    masks = (x for key, x in inputs.items() if "mask" in key and isinstance(x, Tensor) and x.ndim)
    mask = next((x.reshape(shape) for x in masks if (len(x), x.numel() // len(x)) == shape), None)
    for n, row in enumerate(rows):
        kept = row.any(1) if mask is None else row.any(1) & (mask[n] == mask.max())
        places = kept.nonzero()[:, 0].tolist()
        ends.append((places[0], places[-1]) if len(places) > 1 else None)
    return tuple(ends)


def with_two_words_changed(inputs: Arguments, name: str) -> Arguments:
    """Return the inputs with two tokens of each prompt perturbed, to reveal where the text lies.

    Noise is added to the first and subtracted from the last. This keeps the text's mean, which some
    models add to every token, so that all of them would change.
    """
    rows = [row.clone() for row in text_rows(inputs, name)]
    for row, ends in zip(rows, text_ends(inputs, name), strict=True):
        if ends:
            change = _noise(row[0]) * row[list(ends)].float().square().mean().sqrt().to(row)
            row[ends[0]] += change
            row[ends[1]] -= change
    return {**inputs, name: _like(inputs[name], rows)}


def with_picture_changed(inputs: Arguments) -> Arguments:
    latents = inputs["latents"]
    return {**inputs, "latents": _like(latents, [row + _noise(row) for row in latents])}


def with_one_cell_changed(inputs: Arguments) -> Arguments:
    rows = [row.clone() for row in inputs["latents"]]
    rows[0][_cell(rows[0])] += 10 * (1 + rows[0].abs().max())
    return {**inputs, "latents": _like(inputs["latents"], rows)}


def grids(inputs: Arguments, tokens: int) -> Iterator[tuple[Grid, int]]:
    """Yield each grid that fits `tokens`, and the index in it of the perturbed latent cell."""
    row = inputs["latents"][0]
    cell = _cell(row)
    if row.ndim == 2 and (grid := stated_grid(inputs)) and math.prod(grid) == tokens:
        yield grid, cell[0]
    for axes, (long, wide) in itertools.product(_AXES.get(row.ndim, ()), _PATCHES):
        size, place = (
            [or_ if n is None else x[n] for n in axes] for x, or_ in ((row.shape, 1), (cell, 0))
        )
        frames, height, width = -(-size[0] // long), size[1] // wide, size[2] // wide
        if frames * height * width == tokens:
            frame, line, column = place[0] // long, place[1] // wide, place[2] // wide
            yield (frames, height, width), (frame * height + line) * width + column


def stated_grid(inputs: Arguments) -> Grid | None:
    """Return the grid that the inputs state by position ids or a size, or None."""
    count = len(inputs["latents"][0])
    sizes: list[list[Any]] = [
        [inputs.get("num_frames") or 1, inputs.get("height"), inputs.get("width")]
    ]
    for name, ids in inputs.items():
        if name.endswith("ids") and isinstance(ids, Tensor) and ids.ndim in (2, 3):
            places = (ids if ids.ndim == 2 else ids[0]).cpu()  # which may be the text's too
            sizes += [_sides(places[:count]), _sides(places[-count:])]
    shapes = inputs.get("img_shapes")
    while isinstance(shapes, list | tuple) and shapes and not isinstance(shapes[0], int):
        shapes = shapes[0]
    sizes += [list(shapes)] if isinstance(shapes, list | tuple) and len(shapes) == 3 else []
    known = (size for size in sizes if all(isinstance(side, int) for side in size))
    return next(((f, h, w) for f, h, w in known if f * h * w == count), None)


def _sides(places: Tensor) -> list[Any]:
    """Return the sides of the grid that these coordinates list row by row, or three Nones."""
    axes = [axis for axis in places.T if len(axis.unique()) > 1]
    ticks = [axis.unique() for axis in axes]
    is_full = len(axes) in (2, 3) and math.prod(map(len, ticks)) == len(places)
    is_grid = is_full and torch.equal(torch.stack(axes, 1), torch.cartesian_prod(*ticks))
    return [1, *map(len, ticks)][-3:] if is_grid else [None] * 3


def _cell(row: Tensor) -> tuple[int, ...]:
    return tuple(int(n * share) for n, share in zip(row.shape, itertools.cycle(_FRACTIONS)))


def _noise(like: Tensor) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like)


def _like(given: Any, rows: list[Tensor]) -> Any:
    return rows if isinstance(given, list) else torch.stack(rows).view_as(given)
