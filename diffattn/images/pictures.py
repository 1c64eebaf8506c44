"""Pictures and masks as people have them, as plain 8-bit images."""

import base64
import contextlib
import contextvars
import io
import os
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from PIL import Image, ImageOps
from pydantic import BeforeValidator

from diffattn.errors import SettingError

INLINE = "data:image/png;base64,"
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")  # none runs a program
_SHAPE_TOLERANCE = 0.02  # of the aspect ratio: what rounding leaves of a scaled copy
_ONLY_INLINE = contextvars.ContextVar("only_inline", default=False)


def read_picture(source: Any) -> Image.Image:
    """An upright RGB picture from a path, inline text, a PIL image or an array.

    What is transparent becomes white, as viewers show it.
    """
    picture = read_rgba(source)
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def read_mask(source: Any, size: tuple[int, int] | None = None) -> Image.Image:
    """A mask of mode L, which is 255 on the chosen part and 0 elsewhere.

    The bright part is chosen. Where a file has transparency and is no black-and-white drawing, it
    is either strokes of one colour on nothing, which are chosen, or a picture whose chosen part
    was erased. With `size`, a mask of the same shape is scaled to it, and any other is refused.
    """
    mask = Image.fromarray(_chosen(np.asarray(read_rgba(source, "mask"))).astype(np.uint8) * 255)
    if mask.getbbox() is None:
        raise SettingError(
            f"{_named(source, 'The mask')} is empty. Paint the part to change white."
        )
    if size is None or mask.size == size:
        return mask
    (width, height), (x, y) = size, mask.size
    if abs(x * height - y * width) > _SHAPE_TOLERANCE * x * height + max(width, height) / 2:
        raise SettingError(
            f"{_named(source, 'The mask')} is {x}x{y} and does not fit the picture, which is "
            f"{width}x{height}. Draw it on the picture, or on a scaled copy."
        )
    return resized_mask(mask, size)


def resized_mask(mask: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Every new pixel that the chosen part touches is chosen, so that no thin stroke is lost."""
    cover = np.asarray(mask.convert("F").resize(size, Image.Resampling.BOX))
    return Image.fromarray((cover > 0).astype(np.uint8) * 255)


def inline(picture: Image.Image) -> str:
    """The picture as text, for a recipe that should need no other file."""
    picture.save(buffer := io.BytesIO(), "PNG")
    return INLINE + base64.b64encode(buffer.getvalue()).decode()


def is_inline(source: Any) -> bool:
    return isinstance(source, str) and source.startswith(INLINE)


@contextlib.contextmanager
def only_inline() -> Iterator[None]:
    """Refuse all paths on this thread, whichever setting of whichever method holds them."""
    token = _ONLY_INLINE.set(True)
    try:
        yield
    finally:
        _ONLY_INLINE.reset(token)


def _as_text(source: Any) -> Any:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, Image.Image) or hasattr(source, "__array__"):
        return inline(read_rgba(source))
    return source


PICTURE = BeforeValidator(_as_text)  # by which front ends know a setting that holds a picture
Picture = Annotated[str, PICTURE]
"""A setting for `read_picture` or `read_mask`: a path stays one, and the rest is kept inline."""


def _named(source: Any, noun: str) -> str:
    return f"{noun} {source}" if _is_path(source) else noun


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and not is_inline(source)


def read_rgba(source: Any, noun: str = "picture") -> Image.Image:
    """An upright picture that keeps its transparency. `noun` is for messages."""
    if _ONLY_INLINE.get() and _is_path(source):
        raise SettingError(f"This page reads no files that a visitor names. Upload the {noun}.")
    try:
        if not isinstance(source, str | os.PathLike):
            return _rgba(source if isinstance(source, Image.Image) else _from_array(source))
        with Image.open(_file(source), formats=[f for f in _FORMATS if _opens(f)]) as picture:
            return _rgba(picture)
    except Image.UnidentifiedImageError:
        reason = "it is not a PNG, JPEG, WebP, TIFF, BMP or GIF. Save it as one"
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or str(error)
    raise SettingError(f"Cannot read {_named(source, f'the {noun}')}: {reason.rstrip('.')}.")


def _opens(format: str) -> bool:
    Image.init()
    return format in Image.OPEN


def _file(source: Any) -> Any:
    if is_inline(source):
        return io.BytesIO(base64.b64decode(source.removeprefix(INLINE)))
    return os.path.expanduser(source)


def _rgba(picture: Image.Image) -> Image.Image:
    picture = ImageOps.exif_transpose(picture)
    if picture.mode == "F" or picture.mode.startswith("I"):  # PIL would clip these at 255
        picture = _from_array(np.asarray(picture), 65535)
    rgba = picture.convert("RGBA")
    rgba.info.clear()
    return rgba


def _from_array(source: Any, top: int | None = None) -> Image.Image:
    """Floats run to 1. Integers run to `top`, or to the largest of 8 or 16 bits."""
    array = np.asarray(source.detach().cpu() if hasattr(source, "detach") else source)
    if array.ndim == 3 and array.shape[-1] > 4 and len(array) <= 4:  # channels first, as in torch
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    is_shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[-1] <= 4)
    if array.dtype.kind not in "buif" or not (is_shaped and array.size):
        raise ValueError("it should be a path, a PIL image, or an array of (height, width[, 3])")
    if array.dtype.kind in "bf":
        top = 1
    top = top or (65535 if array.dtype == np.uint16 else 255)
    if not (array.min() >= 0 and array.max() <= top * 1.001):
        raise ValueError(f"its values should lie between 0 and {top}")
    if array.dtype.kind in "ui" and array.max() == 1:  # labels, which would all round to black
        top = 1
    return Image.fromarray((array / top * 255).round().astype(np.uint8))


def _chosen(rgba: np.ndarray) -> np.ndarray:
    opaque, brightness = rgba[..., 3] >= 128, rgba[..., :3].max(-1)
    bright = brightness > (0 if brightness.max() == 1 else 127)
    if opaque.all():
        return bright
    colours = rgba[opaque][:, :3].astype(int)
    if not len(colours) or np.ptp(colours, axis=0).max() <= 16:
        return opaque
    is_drawing = ((colours.max(-1) < 32) | (colours.min(-1) > 223)).mean() > 0.95
    return bright & opaque if is_drawing else ~opaque
