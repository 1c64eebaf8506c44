"""Pictures and masks as people have them, as plain 8-bit images."""

import base64
import contextlib
import contextvars
import io
import os
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps
from pydantic import BeforeValidator

from diffattn.errors import SettingError
from diffattn.images import masks, reading
from diffattn.images.colours import in_srgb
from diffattn.images.reading import in_words, say

pillow_heif.register_heif_opener()

INLINE = "data:image/png;base64,"
# None of these runs a program.
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF")
_STILLS = ("MPO", "HEIF")  # whose further frames are a camera's previews and depth maps
_SHAPE_TOLERANCE = 0.02  # of the aspect ratio: what rounding leaves of a scaled copy
_ROWS_AT_ONCE = 256  # of an array, which in float64 takes eight times its memory
_ONLY_INLINE = contextvars.ContextVar("only_inline", default=False)


def read_picture(source: Any, is_data: bool = False) -> Image.Image:
    """An upright sRGB picture from a path, inline text, a PIL image or an array.

    What is transparent becomes white, as viewers show it. `is_data` is for depths, positions and
    the like, which no colour profile should change. A PIL image that needs nothing is not copied.
    """
    picture = _read(source, "picture", is_data)
    if picture.mode == "RGBA" and picture.getchannel("A").getextrema() != (255, 255):
        say(f"{_named(source, 'The picture')} has transparent parts, which become white.")
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    return _bare(picture, "RGB", source)


def read_rgba(source: Any, noun: str = "picture") -> Image.Image:
    """An upright sRGB picture that keeps its transparency. `noun` is for messages."""
    return _bare(_read(source, noun, is_data=noun == "mask"), "RGBA", source)


def read_mask(
    source: Any, size: tuple[int, int] | None = None, part: masks.Part | None = None
) -> Image.Image:
    """A mask of mode L, which is 255 on the chosen part and 0 elsewhere.

    Without a `part`, that is the white of a black-and-white mask, strokes of one colour on nothing,
    or what was erased from a picture, and a mask that could mean two things is refused. With
    `size`, a mask of the same shape is scaled to it, and any other is refused.
    """
    name = _named(source, "The mask")
    taken = masks.chosen(_read(source, "mask", is_data=True), part, name, _is_path(source))
    mask = Image.fromarray(taken * np.uint8(255))
    if size is None or mask.size == size:
        return mask
    if not has_shape(mask.size, size):
        raise SettingError(
            f"{name} is {in_words(mask.size)} and does not fit the picture, which is "
            f"{in_words(size)}. Draw it on the picture, or on a scaled copy."
        )
    if _is_path(source):
        say(f"{name} is scaled from {in_words(mask.size)} to the picture's {in_words(size)}.")
    return resized_mask(mask, size)


def has_shape(size: tuple[int, int], of: tuple[int, int]) -> bool:
    """Whether a picture of this size could be a scaled copy of one of that."""
    (x, y), (width, height) = size, of
    return abs(x * height - y * width) <= _SHAPE_TOLERANCE * x * height + max(width, height) / 2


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


def _read(source: Any, noun: str, is_data: bool) -> Image.Image:
    """Upright, and of mode L, RGB or RGBA. It may be `source` itself, since copies are large."""
    if _ONLY_INLINE.get() and _is_path(source):
        raise SettingError(f"This page reads no files that a visitor names. Upload the {noun}.")
    name = _named(source, f"The {noun}")
    try:
        with reading.our_limits():
            picture = _in_eight_bits(_upright(source, name))
        picture = picture if is_data else in_srgb(picture, name)
        return picture.convert("RGB") if picture.mode == "CMYK" else picture
    except Image.UnidentifiedImageError:
        reason = "it is not a PNG, JPEG, HEIC, AVIF, WebP, TIFF, BMP or GIF. Save it as one"
    except Image.DecompressionBombError:
        reason = reading.too_large("it is")
    except MemoryError:
        reason = "there is not enough memory for it. Scale it down"
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
    raise SettingError(f"Cannot read {_named(source, f'the {noun}')}: {reason.rstrip('.')}.")


def _upright(source: Any, name: str) -> Image.Image:
    if isinstance(source, Image.Image):
        reading.check_size(source.size)
        source.load()
        is_turned = source.getexif().get(ExifTags.Base.Orientation, 1) != 1
        return ImageOps.exif_transpose(source) if is_turned else source
    if not isinstance(source, str | os.PathLike):
        return _from_array(source)
    with Image.open(_file(source), formats=[f for f in _FORMATS if _opens(f)]) as picture:
        reading.check_size(picture.size)
        if getattr(picture, "is_animated", False) and picture.format not in _STILLS:
            say(f"{name} has several frames, of which the first is taken.")
        ImageOps.exif_transpose(picture, in_place=True)
        return picture


def _opens(format: str) -> bool:
    Image.init()
    return format in Image.OPEN


def _file(source: Any) -> Any:
    if is_inline(source):
        return io.BytesIO(base64.b64decode(source.removeprefix(INLINE)))
    return os.path.expanduser(source)


def _in_eight_bits(picture: Image.Image) -> Image.Image:
    if picture.mode == "F" or picture.mode.startswith("I"):  # PIL would clip these at 255
        narrow = _from_array(np.asarray(picture), 65535)
        narrow.info["icc_profile"] = picture.info.get("icc_profile")
        return narrow
    plain = {"1": "L", "L": "L", "CMYK": "CMYK"}.get(picture.mode, "RGB")
    mode = "RGBA" if picture.has_transparency_data else plain
    return picture if picture.mode == mode else picture.convert(mode)


def _bare(picture: Image.Image, mode: str, source: Any) -> Image.Image:
    """Without its profile and its camera's data, which a user's own PIL image keeps."""
    if picture.mode != mode or (picture is source and picture.info) or picture.format:
        picture = picture.convert(mode)
    picture.info.clear()
    return picture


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
    reading.check_size((array.shape[1], array.shape[0]))
    if array.dtype.kind in "bf":
        top = 1
    top = top or (65535 if array.dtype == np.uint16 else 255)
    if not (array.min() >= 0 and array.max() <= top * 1.001):
        raise ValueError(f"its values should lie between 0 and {top}")
    if array.dtype.kind in "ui" and array.max() == 1:  # labels, which would all round to black
        top = 1
    narrow = np.empty(array.shape, np.uint8)
    for start in range(0, len(array), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        narrow[rows] = (array[rows] / top * 255).round()
    return Image.fromarray(narrow)
