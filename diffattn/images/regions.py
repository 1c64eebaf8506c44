"""The Region setting, made of boxes and masks, and the tokens that a region covers."""

import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, cast, get_args

import numpy as np
import torch
from pydantic_core import core_schema
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.families.token_layout import Grid
from diffattn.images.masks import DoubtfulMask, MaskPart
from diffattn.images.pictures import cropped, has_shape, inline, is_distorted, is_inline, read_mask
from diffattn.images.reading import current_options, size_text

_FORMS = (
    "a region is a box (x0, y0, x1, y1), a mask, a list of them, or for video a table of them by "
    "time, such as {0: box, 1: box}"
)
_NUMBERS = r"[-+.\de]+([\s,;]+[-+.\de]+)+"


class Box(NamedTuple):
    """Holds a rectangle in fractions of the picture, measured from its top left corner."""

    x0: float
    y0: float
    x1: float
    y1: float

    def cover(self, time: float, height: int, width: int) -> Tensor:
        return _overlap(self.y0, self.y1, height)[:, None] * _overlap(self.x0, self.x1, width)

    def stored(self) -> Any:
        return list(self)


class Mask(NamedTuple):
    """Holds a mask that spans the picture, as inline text so that a recipe needs no other file."""

    text: str

    @property
    def size(self) -> tuple[int, int]:
        return _size_of(self.text)

    def cover(self, time: float, height: int, width: int) -> Tensor:
        chosen = torch.from_numpy(np.asarray(read_mask(self.text)) > 0).double()
        rows, columns = map(_pooling, (height, width), chosen.shape)
        return rows @ chosen @ columns.T

    def stored(self) -> Any:
        return self.text

    def __repr__(self) -> str:
        return "Mask(…)"


class Moving(NamedTuple):
    """Holds keyframes at fractions of a clip. Boxes are interpolated; the nearest mask is used."""

    keyframes: tuple[tuple[float, Box | Mask], ...]

    def cover(self, time: float, height: int, width: int) -> Tensor:
        times, shapes = zip(*self.keyframes, strict=True)
        if all(isinstance(shape, Box) for shape in shapes):
            edges = (float(np.interp(time, times, edge)) for edge in zip(*shapes, strict=True))
            return Box(*edges).cover(time, height, width)
        _, nearest = min(self.keyframes, key=lambda keyframe: abs(keyframe[0] - time))
        return nearest.cover(time, height, width)

    def stored(self) -> Any:
        return {repr(time): shape.stored() for time, shape in self.keyframes}


@dataclass(frozen=True)
class Region:
    """Holds a union of boxes, masks and keyframes. As a setting, it accepts any of those."""

    parts: tuple[Box | Mask | Moving, ...]
    files: tuple[str, ...] = field(default=(), compare=False, repr=False)  # that masks came from

    @classmethod
    def of(cls, value: Any) -> Self:
        if isinstance(value, cls):
            return value
        is_several = isinstance(value, list | tuple) and not isinstance(value, Mask | Moving)
        is_several = is_several and not all(map(_is_number, value))
        try:
            return cls(tuple(map(_part, value if is_several else [value])), (*_files_in(value),))
        except SettingError:
            raise
        except ValueError as error:
            raise SettingError(f"Cannot use the region {value!r:.80}: {error}.") from None

    @property
    def moves(self) -> bool:
        return any(isinstance(part, Moving) for part in self.parts)

    def cover(self, grid: Grid) -> Tensor:
        """Return the share of each token that lies inside: float32 (frames, height, width).

        Frame f of F is at the time f / (F − 1). Where parts meet in a token, their shares add up.
        """
        return _cover(self, grid).clone()

    def tokens(self, grid: Grid) -> Tensor:
        """Return a bool mask of `grid`, True for the tokens that lie at least half in the region.

        In each frame, each box or mask also gets the token that it covers most. So a small region
        does not vanish on a coarse grid.
        """
        covers = torch.stack([_cover(Region((part,)), grid) for part in self.parts]).flatten(2)
        best = torch.zeros_like(covers, dtype=torch.bool).scatter_(2, covers.argmax(2, True), True)
        return (self.cover(grid) >= 0.5) | best.any(0).view(grid)

    def cropped(self, picture: tuple[int, int], shape: tuple[int, int]) -> "Region":
        """Return the region as it lies after its picture is centre-cropped to the ratio of `shape`.

        `picture` is the size before cropping. Only masks of that aspect ratio are cropped.
        """

        def crop(part: Any) -> Any:
            if isinstance(part, Moving):
                return Moving(tuple((time, crop(each)) for time, each in part.keyframes))
            if isinstance(part, Mask) and has_shape(part.size, picture):
                return _shape(cropped(read_mask(part.text), shape, "region's mask"))
            return part

        return Region(tuple(map(crop, self.parts)), self.files)

    def stored(self) -> Any:
        parts = [part.stored() for part in self.parts]
        return parts if len(parts) > 1 else parts[0]

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        stored = core_schema.plain_serializer_function_ser_schema(cls.stored)
        return core_schema.no_info_before_validator_function(
            cls.of, core_schema.any_schema(), serialization=stored
        )


def warn_if_stretched(
    regions: Iterable[Region], latent_size: Grid, warn: Callable[[str], None]
) -> None:
    """Call `warn` for each mask that is stretched over an output of another shape."""
    _, height, width = latent_size
    for part in (part for region in regions for part in region.parts):
        for each in dict(part.keyframes).values() if isinstance(part, Moving) else [part]:
            if not isinstance(each, Mask) or current_options().fit == "stretch":
                continue
            if is_distorted(each.size, (width, height)):
                warn(
                    f"a mask of {size_text(each.size)} is stretched over an output of another "
                    "shape, so draw it at the output's shape if its outline matters"
                )


@functools.lru_cache(maxsize=64)
def _size_of(text: str) -> tuple[int, int]:
    return read_mask(text).size


def frame_times(frames: int) -> list[float]:
    """Return the time of each frame, as a fraction of the clip."""
    return [frame / max(1, frames - 1) for frame in range(frames)]


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _cover(region: Region, grid: Grid) -> Tensor:
    times = frame_times(grid[0]) if region.moves else [0.0]
    frames = [sum(part.cover(time, *grid[1:]) for part in region.parts) for time in times]
    # Rounded, so that an edge through the middle of a token is at exactly a half.
    return torch.stack(frames).round(decimals=6).clamp(max=1).float().expand(grid)  # type: ignore[arg-type]


def _overlap(start: float | Tensor, stop: float | Tensor, cells: int) -> Tensor:
    """Divide 0..1 into `cells`, and return the share of each that lies from start to stop."""
    first = torch.arange(cells, dtype=torch.float64)
    return (stop * cells - first).clamp(0, 1) - (start * cells - first).clamp(0, 1)


def _pooling(cells: int, pixels: int) -> Tensor:
    edges = torch.arange(pixels + 1, dtype=torch.float64)[:, None] / pixels
    return _overlap(edges[:-1], edges[1:], cells).T


def _files_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _files_in(each)
    elif isinstance(value, str | os.PathLike) and not is_inline(value):
        yield re.sub(f":({'|'.join(get_args(MaskPart))})$", "", os.fspath(value))


def _is_number(value: Any) -> bool:
    if isinstance(value, str):  # as command lines give them
        return bool(re.fullmatch(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", value))
    return isinstance(value, int | float | np.number)


def _part(value: Any) -> Box | Mask | Moving:
    if isinstance(value, Mask | Moving):
        return value
    if not isinstance(value, Mapping):
        return _shape(value)
    times = [float(time) if _is_number(time) else math.nan for time in value]
    if not (times and all(0 <= time <= 1 for time in times) and len(set(times)) == len(times)):
        raise ValueError("its times must be different fractions of the clip, from 0 to 1")
    keyframes = zip(times, map(_shape, value.values()), strict=True)
    return Moving(tuple(sorted(keyframes, key=lambda keyframe: keyframe[0])))


def _mask(source: Any) -> Mask:
    """Read a path or a picture as a Mask. A path may name the pixels to select: sky.png:black."""
    name, _, part = source.rpartition(":") if isinstance(source, str) else ("", "", "")
    try:
        if name and part in get_args(MaskPart):
            mask = read_mask(name, part=cast(MaskPart, part))
        else:  # text comes from the page's brush, or from a stored region
            mask = read_mask(source, is_drawn=is_inline(source))
    except DoubtfulMask as error:
        if is_inline(source) or not isinstance(source, str | os.PathLike):
            raise
        choices = " or ".join(f"{source}:{each}" for each in error.parts)
        raise SettingError(f"{error.doubt} Write {choices}.") from None
    return Mask(inline(mask.convert("1")))


def _shape(value: Any) -> Box | Mask:
    if isinstance(value, str) and re.fullmatch(_NUMBERS, value.strip()):
        value = re.split(r"[\s,;]+", value.strip())
    if getattr(value, "ndim", None) == 1:
        value = value.tolist()
    if value is None or isinstance(value, Mapping) or _is_number(value):
        raise ValueError(_FORMS)
    if not isinstance(value, list | tuple):
        return _mask(value)
    if len(value) != 4 or not all(map(_is_number, value)):
        raise ValueError(_FORMS)
    box = Box(*map(float, value))
    if not all(0 <= edge <= 1 for edge in box):
        raise ValueError("a box is in fractions of the picture, from 0 to 1, and not in pixels")
    if box.x0 >= box.x1 or box.y0 >= box.y1:
        raise ValueError("it is empty. A box is (x0, y0, x1, y1), with x0 < x1 and y0 < y1")
    return box
