"""Deciding which pixels a user's mask selects: the white, black, painted or erased ones."""

import functools
from typing import Literal

import numpy as np
from PIL import Image, ImageChops

from diffattn.errors import SettingError
from diffattn.images.reading import current_options, warn_once

MaskPart = Literal["white", "black", "painted", "erased"]
SAMPLE_SIDE = 1024  # pixels of a large mask that tell what kind it is
COLOURED = 96  # between a pixel's channels: more than a JPEG leaves on black and white
MOST_LABELS = 32  # a mask with more values than this has soft edges, or a JPEG's noise
WHITE = 192  # a mask with nothing this bright is grey on black, or holds labels
TINT = (255, 0, 255)


class DoubtfulMask(SettingError):
    """Raised for an ambiguous mask. It holds the two possible readings and the reason."""

    doubt: str
    parts: tuple[MaskPart, MaskPart]

    def naming(self, setting: str) -> SettingError:
        """Return this error with a message that tells the user to set `setting`."""
        return SettingError(f"{self.doubt} Set {setting} to {' or '.join(self.parts)}.", self.field)


def select_part(
    picture: Image.Image, part: MaskPart | None, name: str, is_plain: bool
) -> np.ndarray:
    """Return a bool array of a mask's white, black, painted or erased pixels, as `part` says.

    Without a `part`, infer which. `is_plain` says that white is known to be the mask's colour,
    however much of it there is. Messages call the mask `name`.
    """
    brightness = np.asarray(functools.reduce(ImageChops.lighter, picture.split()[:3]))
    opaque, top = _opaque(picture), brightness.max()
    is_stated, is_auto = part is not None, current_options().levels == "auto" and opaque.all()
    is_dim = is_auto and _is_dim(brightness)
    bright = _foreground(brightness) if is_dim else brightness > (0 if top == 1 else 127)
    if part is None and not current_options().tidy_pictures:
        part = _guess_part(picture, opaque)
    elif part is None:
        part = _infer_part(picture, opaque, name)
        if is_auto and top >= MOST_LABELS and not is_plain:
            if 0.5 < np.count_nonzero(bright) / bright.size < 1 and _border(bright).mean() > 2 / 3:
                raise _doubtful(name, "black on white", "black", "white")
            if not is_dim and (_shades(brightness) < 128).sum() > 1:
                raise _doubtful(name, "grey and white on black", "painted", "white")
    if part == "erased":
        taken = ~opaque
    elif part != "painted":
        taken = (bright if part == "white" else ~bright) & opaque
    elif not opaque.all():
        taken = opaque
    elif is_dim or not (taken := _coloured(picture)).any():
        taken = _foreground(brightness)
    if not taken.any():
        if is_stated:
            raise SettingError(f"{name} has no {part} part. Name another.")
        raise SettingError(f"{name} is empty. Paint the part to change white.")
    share = np.count_nonzero(taken) / taken.size
    if is_dim and not is_stated:
        warn_once(
            f"{name} has no white, and is taken to mean all but its ground, {share:.1%} of it."
        )
    elif not is_stated and (not opaque.all() or (not is_plain and 0.5 < share < 1)):
        warn_once(f"{name} is taken to mean its {part} part, {share:.1%} of it.")
    if part in ("white", "black") and not is_dim and _is_soft(_sample(picture)[..., :3].max(-1)):
        warn_once(
            f"{name} has shades of grey, which are cut at half: a part changes fully or stays."
        )
    return taken


def marked(picture: Image.Image, mask: Image.Image) -> Image.Image:
    """Return a copy of an RGB picture, tinted where a mask of its size is white."""
    tinted = picture.copy()
    tinted.paste(TINT, mask=mask.point(lambda value: value // 2))
    return tinted


def _doubtful(name: str, kind: str, one: MaskPart, other: MaskPart) -> DoubtfulMask:
    text = f"{name} is {kind}, and could mean its {one} part or its {other} part."
    error = DoubtfulMask(
        f"{text} Give an array that is True on the part that you mean, or in a recipe `mask_part`."
    )
    error.doubt, error.parts = text, (one, other)
    return error


def _is_dim(brightness: np.ndarray) -> bool:
    """Return whether a mask has flat labels or grey strokes on a dark background."""
    if not 1 < (top := brightness.max()) < WHITE or np.median(_border(brightness)) > 127:
        return False
    return bool(top < MOST_LABELS or len(_shades(brightness)))


def _border(plane: np.ndarray) -> np.ndarray:
    return np.concatenate([plane[0], plane[-1], plane[:, 0], plane[:, -1]])


def _shades(brightness: np.ndarray) -> np.ndarray:
    """Return the grey levels that fill flat areas, sorted. Soft edges and JPEG noise fill none."""
    rows, columns = (-(-side // SAMPLE_SIDE) for side in brightness.shape)
    x = brightness[::rows, ::columns]
    inner = x[1:-1, 1:-1]
    neighbours = (x[:-2, 1:-1], x[2:, 1:-1], x[1:-1, :-2], x[1:-1, 2:])
    is_flat = np.all([inner == each for each in neighbours], axis=0)
    flat, total = (np.bincount(each.ravel(), minlength=256) for each in (inner[is_flat], inner))
    if np.count_nonzero(total) > MOST_LABELS:  # a gradient's steps are flat, but none stands out
        flat[2 * total <= np.convolve(total, np.ones(9), "same")] = 0
    return np.flatnonzero(2 * flat > total)


def _foreground(brightness: np.ndarray) -> np.ndarray:
    """Return True on whatever was drawn on a black or white background, in any shade."""
    if np.median(_border(brightness)) > 127:
        brightness = 255 - brightness
    low, high = int(brightness.min()), int(brightness.max())
    if high < MOST_LABELS or low == high:
        return brightness > (low if low < high else 0)
    shades = _shades(brightness)
    ground, faintest = shades[:2] if len(shades) > 1 else (low, high)
    return brightness > (ground + faintest) // 2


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
    """Return whether a mask has more mid-grey pixels than smooth edges would explain."""
    shades = brightness / max(1, brightness.max())
    return ((shades > 0.25) & (shades < 0.75)).sum() > 0.5 * (shades >= 0.75).sum()


def _is_drawing(colours: np.ndarray) -> bool:
    return ((colours.max(-1) < 32) | (colours.min(-1) > 223)).mean() > 0.95


def _is_one_colour(colours: np.ndarray) -> bool:
    return not len(colours) or np.ptp(colours, axis=0).max() <= 16


def _infer_part(picture: Image.Image, opaque: np.ndarray, name: str) -> MaskPart:
    if not opaque.any():
        return "painted"
    sample = _sample(picture)
    colours = sample[_opaque(Image.fromarray(sample))][:, :3]
    if opaque.all():
        has_no_black = colours.max(-1).min() > 127 and not _is_one_colour(colours)
        if has_no_black or _has_several_hues(colours):
            raise _doubtful(name, "a picture in several colours", "painted", "white")
        return "white"
    border = _border(opaque).mean()
    area = np.count_nonzero(opaque)
    if _is_one_colour(colours):
        if border > 0.5 and area > opaque.size / 2:
            raise _doubtful(name, "a sheet of one colour with a gap", "erased", "painted")
        return "painted"
    is_framed = area == opaque.any(0).sum() * opaque.any(1).sum()  # only margins are clear
    if _is_drawing(colours):
        is_on_black = (colours.max(-1) < 128).mean() >= 0.5
        if is_on_black and is_framed:
            return "white"
        if is_on_black or is_framed:
            raise _doubtful(name, "black and white with transparency", "erased", "white")
    if border < 0.5 and not is_framed:
        raise _doubtful(name, "a cut-out", "painted", "erased")
    return "erased"


def _has_several_hues(colours: np.ndarray) -> bool:
    """Return whether the bright pixels differ in hue by more than JPEG noise. White is a hue."""
    lit = colours[colours.max(-1) > 127]
    return bool(len(lit)) and np.ptp(lit / lit.max(-1, keepdims=True), axis=0).max() > 0.5


def _guess_part(picture: Image.Image, opaque: np.ndarray) -> MaskPart:
    """Return whether a mask most likely selects its white, painted or erased pixels."""
    if opaque.all():
        return "white"
    colours = np.asarray(picture)[opaque][:, :3]
    return "painted" if _is_one_colour(colours) else "white" if _is_drawing(colours) else "erased"
