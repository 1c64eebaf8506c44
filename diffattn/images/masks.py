"""Which part of a picture a mask means."""

import functools
from typing import Literal

import numpy as np
from PIL import Image, ImageChops

from diffattn.errors import SettingError
from diffattn.images.reading import is_tidy, say

Part = Literal["white", "black", "painted", "erased"]
SAMPLE_SIDE = 1024  # pixels of a large mask that tell what kind it is
COLOURED = 96  # between a pixel's channels: more than a JPEG leaves on black and white
TINT = (255, 0, 255)


class DoubtfulMask(SettingError):
    """A mask that could mean two things. `doubt` says which, and `parts` are their names."""

    doubt: str
    parts: tuple[Part, Part]


def chosen(picture: Image.Image, part: Part | None, name: str, is_file: bool) -> np.ndarray:
    """True on that part of a picture of mode L, RGB or RGBA, or on the one that it plainly means.

    Only a file's plain black and white is remarked on, since we pass such masks on ourselves.
    """
    bright, opaque = _bright(picture), _opaque(picture)
    is_stated = part is not None
    if part is None:
        part = _meant(picture, opaque, name) if is_tidy() else _guessed(picture, opaque)
    if part == "erased":
        taken = ~opaque
    elif part == "painted":
        taken = _coloured(picture) if opaque.all() else opaque
    else:
        taken = (bright if part == "white" else ~bright) & opaque
    if not taken.any():
        if is_stated:
            raise SettingError(f"{name} has no {part} part. Name another.")
        raise SettingError(f"{name} is empty. Paint the part to change white.")
    share = np.count_nonzero(taken) / taken.size
    if not is_stated and (not opaque.all() or (is_file and 0.5 < share < 1)):
        say(f"{name} is taken to mean its {part} part, {share:.1%} of it.")
    if part in ("white", "black") and _is_soft(_sample(picture)[..., :3].max(-1)):
        say(f"{name} has shades of grey, which are cut at half: a part changes fully or stays.")
    return taken


def marked(picture: Image.Image, mask: Image.Image) -> Image.Image:
    """An RGB picture, with the chosen part of a mask of its size tinted."""
    tinted = picture.copy()
    tinted.paste(TINT, mask=mask.point(lambda value: value // 2))
    return tinted


def _bright(picture: Image.Image) -> np.ndarray:
    brightness = np.asarray(functools.reduce(ImageChops.lighter, picture.split()[:3]))
    return brightness > (0 if brightness.max() == 1 else 127)


def _coloured(picture: Image.Image) -> np.ndarray:
    bands = picture.split()[:3]
    most, least = (functools.reduce(x, bands) for x in (ImageChops.lighter, ImageChops.darker))
    return np.asarray(ImageChops.subtract(most, least)) > COLOURED


def _opaque(picture: Image.Image) -> np.ndarray:
    if picture.mode != "RGBA":
        return np.broadcast_to(True, picture.size[::-1])
    alpha = np.asarray(picture.getchannel("A"))
    return alpha >= 128 if alpha.max() >= 128 else alpha > alpha.max() // 2  # a faint brush


def _sample(picture: Image.Image) -> np.ndarray:
    size = min(picture.width, SAMPLE_SIDE), min(picture.height, SAMPLE_SIDE)
    return np.asarray(picture.resize(size, Image.Resampling.NEAREST).convert("RGBA"))


def _is_soft(brightness: np.ndarray) -> bool:
    """Whether more of it is between dark and bright than smooth edges would be."""
    shades = brightness / max(1, brightness.max())
    return ((shades > 0.25) & (shades < 0.75)).sum() > 0.5 * (shades >= 0.75).sum()


def _is_drawing(colours: np.ndarray) -> bool:
    return ((colours.max(-1) < 32) | (colours.min(-1) > 223)).mean() > 0.95


def _is_one_colour(colours: np.ndarray) -> bool:
    return not len(colours) or np.ptp(colours, axis=0).max() <= 16


def _meant(picture: Image.Image, opaque: np.ndarray, name: str) -> Part:
    def doubt(kind: str, one: Part, other: Part) -> DoubtfulMask:
        text = f"{name} is {kind}, and could mean its {one} part or its {other} part."
        error = DoubtfulMask(f"{text} Save it with the part that you mean white, on black.")
        error.doubt, error.parts = text, (one, other)
        return error

    if not opaque.any():
        return "painted"
    sample = _sample(picture)
    colours = sample[_opaque(Image.fromarray(sample))][:, :3]
    if opaque.all():
        has_no_black = colours.max(-1).min() > 127 and not _is_one_colour(colours)
        if has_no_black or _has_several_hues(colours):
            raise doubt("a picture in several colours", "painted", "white")
        return "white"
    rim = np.concatenate([opaque[0], opaque[-1], opaque[:, 0], opaque[:, -1]]).mean()
    area = np.count_nonzero(opaque)
    if _is_one_colour(colours):
        if rim > 0.5 and area > opaque.size / 2:
            raise doubt("a sheet of one colour with a gap", "erased", "painted")
        return "painted"
    is_framed = area == opaque.any(0).sum() * opaque.any(1).sum()  # only margins are clear
    if _is_drawing(colours):
        is_on_black = (colours.max(-1) < 128).mean() >= 0.5
        if is_on_black and is_framed:
            return "white"
        if is_on_black or is_framed:
            raise doubt("black and white with transparency", "erased", "white")
    if rim < 0.5 and not is_framed:
        raise doubt("a cut-out", "painted", "erased")
    return "erased"


def _has_several_hues(colours: np.ndarray) -> bool:
    """White counts as one. A JPEG tints the edges of a colour on black, but not that far."""
    lit = colours[colours.max(-1) > 127]
    return bool(len(lit)) and np.ptp(lit / lit.max(-1, keepdims=True), axis=0).max() > 0.5


def _guessed(picture: Image.Image, opaque: np.ndarray) -> Part:
    """As the first release did, which refused nothing."""
    if opaque.all():
        return "white"
    colours = np.asarray(picture)[opaque][:, :3]
    return "painted" if _is_one_colour(colours) else "white" if _is_drawing(colours) else "erased"
