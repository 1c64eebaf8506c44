"""Reading pictures and masks from files, text or arrays, as upright 8-bit sRGB images."""

import base64
import contextlib
import contextvars
import io
import math
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Annotated, Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps
from pydantic import BeforeValidator

from diffattn.errors import SettingError
from diffattn.images import masks, reading
from diffattn.images.reading import current_options, size_text, warn_once

with contextlib.suppress(ImportError):  # an extra, since its wheels are under the GPL
    import pillow_heif.HeifImagePlugin  # noqa: F401

INLINE = "data:image/png;base64,"
# None of these runs a program.
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF")
_STILLS = ("MPO", "HEIF")  # whose further frames are a camera's previews and depth maps
_SHAPE_TOLERANCE = 0.02  # of the aspect ratio: what rounding leaves of a scaled copy
_DISTORTION = 0.1  # of the aspect ratio too
_ROWS_AT_ONCE = 256  # of an array, which in float64 takes eight times its memory
_IS_READ = "diffattn mask"  # in the `info` of a mask whose part has been chosen already
_READABLE = contextvars.ContextVar[Collection[str] | None]("readable", default=None)
_SRGB_PRIMARIES = (1, 2)  # in a HEIC's numbered profile: BT.709, or none stated
_PROBE = Image.fromarray((51 * np.indices((6, 6, 6))).astype(np.uint8).T.reshape(6, 36, 3).copy())


def read_picture(source: Any, is_data: bool = False) -> Image.Image:
    """Read a path, inline text, a PIL image or an array as an upright sRGB picture.

    What is transparent becomes white, as viewers show it. `is_data` is for depths, positions and
    the like, which no colour profile should change. A PIL image that needs nothing is not copied.
    """
    picture = _read(source, "picture", is_data)
    if picture.mode == "RGBA" and picture.getchannel("A").getextrema() != (255, 255):
        warn_once(f"{_named(source, 'The picture')} has transparent parts, which become white.")
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    return _without_metadata(picture, "RGB", source)


def read_rgba(source: Any, noun: str = "picture") -> Image.Image:
    """Read an upright sRGB picture and keep its transparency. Messages call it `noun`."""
    return _without_metadata(_read(source, noun, is_data=noun == "mask"), "RGBA", source)


def read_mask(
    source: Any,
    size: tuple[int, int] | None = None,
    part: masks.MaskPart | None = None,
    is_drawn: bool = False,
) -> Image.Image:
    """Read a mask as an image of mode L, which is 255 on the chosen part and 0 elsewhere.

    Without a `part`, that is the white of a black-and-white mask, strokes of one colour on nothing,
    or what was erased from a picture, and a mask that could mean two things is refused. With
    `size`, a mask of the same shape is scaled to it, and any other is refused.

    Black on white could mean two things, unless the mask is an array of 0 and 1, a result of this
    function, or `is_drawn` with a brush that is known to be white.
    """
    name = _named(source, "The mask")
    picture = _read(source, "mask", is_data=True)
    mask = _as_mask(masks.select_part(picture, part, name, is_drawn or _is_binary(source)))
    if size is None or mask.size == size:
        return mask
    if not has_shape(mask.size, size):
        raise SettingError(
            f"{name} is {size_text(mask.size)} and does not fit the picture, which is "
            f"{size_text(size)}. Draw it on the picture, or on a scaled copy."
        )
    if _is_path(source):
        warn_once(
            f"{name} is scaled from {size_text(mask.size)} to the picture's {size_text(size)}."
        )
    return resized_mask(mask, size)


def has_shape(size: tuple[int, int], of: tuple[int, int]) -> bool:
    """Return whether `size` has the aspect ratio of `of`, up to rounding."""
    (x, y), (width, height) = size, of
    return abs(x * height - y * width) <= _SHAPE_TOLERANCE * x * height + max(width, height) / 2


def is_distorted(size: tuple[int, int], to: tuple[int, int]) -> bool:
    """Return whether resizing changes the aspect ratio more than a model's rounding does."""
    return abs(math.log(size[0] * to[1] / (size[1] * to[0]))) > _DISTORTION


def resized_mask(mask: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Resize a mask so that every pixel it touches stays chosen, and no thin stroke is lost."""
    cover = np.asarray(mask.convert("F").resize(size, Image.Resampling.BOX))
    return _as_mask(cover > 0)


def cropped(picture: Image.Image, shape: tuple[int, int], noun: str = "picture") -> Image.Image:
    """Return the largest central crop of a picture that has the aspect ratio of `shape`.

    The picture is returned whole if it has that shape, or if the job's `fit` is stretch.
    """
    if current_options().fit == "stretch" or has_shape(picture.size, shape):
        return picture
    scale = min(picture.width / shape[0], picture.height / shape[1])
    width, height = (max(1, round(scale * side)) for side in shape)
    left, top = (picture.width - width) // 2, (picture.height - height) // 2
    with reading.our_limits():
        middle = picture.crop((left, top, left + width, top + height))
    if picture.info.get(_IS_READ) and not middle.getbbox():
        raise SettingError(
            f"The {noun} marks nothing in the middle {size_text(middle.size)} of its "
            f"{size_text(picture.size)}, which is what fits {size_text(shape)}. Choose a `size` of "
            "its shape."
        )
    warn_once(
        f"The {noun} is cropped from {size_text(picture.size)} to its middle "
        f"{size_text(middle.size)}, which has the shape of {size_text(shape)}."
    )
    return middle


def inline(picture: Image.Image) -> str:
    """Encode a picture as a PNG data URL, so that a recipe can hold it without a file."""
    picture.save(buffer := io.BytesIO(), "PNG")
    return INLINE + base64.b64encode(buffer.getvalue()).decode()


def is_inline(source: Any) -> bool:
    return isinstance(source, str) and source.startswith(INLINE)


@contextlib.contextmanager
def only_inline(uploads: Iterable[os.PathLike[str]] = ()) -> Iterator[None]:
    """Refuse to read any picture from a path but these, in this block and on this thread."""
    token = _READABLE.set({*map(os.fspath, uploads)})
    try:
        yield
    finally:
        _READABLE.reset(token)


def _as_text(source: Any) -> Any:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, Image.Image) or hasattr(source, "__array__"):
        picture = read_rgba(source)
        return inline(picture.convert("1") if _is_binary(source) else picture)
    return source


PICTURE = BeforeValidator(_as_text)  # by which front ends know a setting that holds a picture
Picture = Annotated[str, PICTURE]
"""A setting for `read_picture` or `read_mask`: a path stays one, and the rest is kept inline."""


def _as_mask(chosen: np.ndarray) -> Image.Image:
    mask = Image.fromarray(chosen * np.uint8(255))
    mask.info[_IS_READ] = True
    return mask


def _is_binary(source: Any) -> bool:
    """Return whether a source holds truth values. A file may be a scan, so it never counts."""
    if is_inline(source):
        with reading.our_limits(), _opened(source) as picture:
            return picture.mode == "1"
    if isinstance(source, Image.Image):
        if source.mode == "L" and source.info.get(_IS_READ):
            return not any(source.histogram()[1:-1])  # its user may have blurred it since
        return source.mode == "1" and not source.format
    if _is_path(source):
        return False
    array = _as_array(source)
    return array.squeeze().ndim <= 2 and bool(((array == 0) | (array == 1)).all())


def _named(source: Any, noun: str) -> str:
    return f"{noun} {source}" if _is_path(source) else noun


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and not is_inline(source)


def _read(source: Any, noun: str, is_data: bool) -> Image.Image:
    """Read an upright picture of mode L, RGB or RGBA. A PIL image may come back uncopied."""
    readable = _READABLE.get()
    if readable is not None and _is_path(source) and os.fspath(source) not in readable:
        raise SettingError(f"This page reads no files that a visitor names. Upload the {noun}.")
    name = _named(source, f"The {noun}")
    try:
        with reading.our_limits():
            picture = _in_eight_bits(_upright(source, name), name)
        picture = picture if is_data else _to_srgb(picture, name)
        return picture.convert("RGB") if picture.mode == "CMYK" else picture
    except SettingError:
        raise
    except Image.UnidentifiedImageError:
        reason = "it is not a PNG, JPEG, HEIC, AVIF, WebP, TIFF, BMP or GIF. Save it as one"
        if "HEIF" not in Image.OPEN:
            reason += ". To read HEIC, run in diffattn's folder: pip install '.[heif]'"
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
        return _from_array(source, name)
    with _opened(source) as picture:
        reading.check_size(picture.size)
        if getattr(picture, "is_animated", False) and picture.format not in _STILLS:
            warn_once(f"{name} has several frames, of which the first is taken.")
        is_deep = picture.mode in ("RGB", "RGBA") and ";16" in str(picture.tile[:1])
        is_deep = (
            is_deep and picture.format in ("PNG", "TIFF") and current_options().levels == "auto"
        )
        ImageOps.exif_transpose(picture, in_place=True)
        if is_deep and np.asarray(picture)[..., :3].max() < 64:  # 14 bits at the most
            return _with_low_bytes(picture, source, name)
        return picture


def _with_low_bytes(high: Image.Image, source: Any, name: str) -> Image.Image:
    """Reread a 16-bit colour file for the low bytes that Pillow drops, and scale it to 8 bits."""
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

    def swapped(args: Any) -> Any:
        if isinstance(args, tuple):
            return (swapped(args[0]), *args[1:])
        if args == "LA;16B":  # its four bytes, of which the second is the low one of the grey
            return "RGBA"
        return re.sub("(?<=;16)[BLN]", lambda order: other[order[0]], args)

    with _opened(source) as picture:
        is_grey = picture.tile[0].args == "LA;16B"
        picture.tile = [tile._replace(args=swapped(tile.args)) for tile in picture.tile]
        ImageOps.exif_transpose(picture, in_place=True)
        low = np.asarray(picture)[..., [1, 1, 1, 3]] if is_grey else np.asarray(picture)
    narrow = _from_array(np.asarray(high, np.uint16) << 8 | low, name)
    narrow.info["icc_profile"] = high.info.get("icc_profile")
    return narrow


def _opened(source: Any) -> ImageFile.ImageFile:
    Image.init()
    formats = [each for each in _FORMATS if each in Image.OPEN]
    if is_inline(source):
        return Image.open(io.BytesIO(base64.b64decode(source.removeprefix(INLINE))), "r", formats)
    return Image.open(os.path.expanduser(source), "r", formats)


def _in_eight_bits(picture: Image.Image, name: str) -> Image.Image:
    if picture.mode == "F" or picture.mode.startswith("I"):  # PIL would clip these at 255
        narrow = _from_array(np.asarray(picture), name, is_deep=True)
        narrow.info["icc_profile"] = picture.info.get("icc_profile")
        return narrow
    plain = {"1": "L", "L": "L", "CMYK": "CMYK"}.get(picture.mode, "RGB")
    mode = "RGBA" if picture.has_transparency_data else plain
    return picture if picture.mode == mode else picture.convert(mode)


def _without_metadata(picture: Image.Image, mode: str, source: Any) -> Image.Image:
    """Return a picture in `mode`, with no profile or EXIF data, and leave `source` unchanged."""
    if picture.mode != mode or (picture is source and picture.info) or picture.format:
        picture = picture.convert(mode)
    picture.info.clear()
    return picture


def _as_array(source: Any) -> np.ndarray:
    return np.asarray(source.detach().cpu() if hasattr(source, "detach") else source)


def _from_array(source: Any, name: str, is_deep: bool = False) -> Image.Image:
    """Convert an array to 8 bits. White is 1.0, 255, or up to 65,535 for uint16 or `is_deep`."""
    array = _as_array(source)
    if array.ndim == 3 and array.shape[-1] > 4 and len(array) <= 4:  # channels first, as in torch
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    is_shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[-1] <= 4)
    if array.dtype.kind not in "buif" or not (is_shaped and array.size):
        raise ValueError("it should be a path, a PIL image, or an array of (height, width[, 3])")
    reading.check_size((array.shape[1], array.shape[0]))
    top: Any = 1 if array.dtype.kind in "bf" else 255
    if top > 1 and (is_deep or array.dtype == np.uint16):
        top = 65535
    if not (array.min() >= 0 and array.max() <= top * 1.001):
        raise ValueError(f"its values should lie between 0 and {top}")
    if array.dtype.kind in "ui" and array.max() == 1:  # labels, which would all round to black
        top = 1
    elif top == 65535 and current_options().levels == "auto":
        top = _white_level(array, name)
    narrow = np.empty(array.shape, np.uint8)
    for start in range(0, len(array), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        narrow[rows] = (array[rows] / top * 255).round()
    return Image.fromarray(narrow)


def _white_level(array: np.ndarray, name: str) -> Any:
    """Return the value that means white, since cameras store 10 to 14 bits unscaled in 16."""
    has_alpha = array.ndim == 3 and array.shape[-1] in (2, 4)
    largest = int((array[..., :-1] if has_alpha else array).max())
    bits = max(8, largest.bit_length() + largest.bit_length() % 2)
    if bits == 16 or not (array % 257).any():  # multiples of 257 were widened from 8 bits
        return 65535
    warn_once(
        f"{name} has no value above {largest:,} in its 16 bits, and is read as one of {bits} bits. "
        "If it is meant to be that dark, set `levels` to fixed."
    )
    white = 2**bits - 1
    if has_alpha and array[..., -1].max() > white:
        return np.array([white] * (array.shape[-1] - 1) + [65535])
    return white


def _to_srgb(picture: Image.Image, name: str) -> Image.Image:
    """Convert an L, RGB, RGBA or CMYK picture from its colour profile, if any, to sRGB."""
    if not (embedded := picture.info.get("icc_profile")):
        if picture.info.get("nclx_profile", {}).get("color_primaries", 1) not in _SRGB_PRIMARIES:
            fact = f"{name} has wide or HDR colours but no ICC profile"
            if current_options().tidy_pictures and current_options().levels == "auto":
                raise SettingError(
                    f"{fact}, and would come out pale. Export it in sRGB, or set `levels` to fixed "
                    "to take its values as they are."
                )
            warn_once(f"{fact}, and is taken as sRGB.")
        return picture
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(embedded))
        is_grey = profile.profile.xcolor_space.strip() == "GRAY"
        mode = "CMYK" if picture.mode == "CMYK" else "L" if is_grey else "RGB"
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        warn_once(f"{name} has a colour profile that cannot be used, and is taken as sRGB.")
        return picture
    probe = _PROBE.convert(mode)
    if np.abs(np.asarray(transform.apply(probe), int) - probe.convert("RGB")).max() <= 1:
        return picture  # one of the many profiles of sRGB itself
    label = " ".join((profile.profile.profile_description or "unnamed").split())[:60]
    if not current_options().tidy_pictures:
        warn_once(
            f"{name} has the colour profile {label!r}, which is ignored without `tidy_pictures`."
        )
        return picture
    warn_once(f"{name} is converted from the colour profile {label!r} to sRGB.")
    converted = transform.apply(picture if picture.mode == mode else picture.convert(mode))
    if picture.mode == "RGBA":
        converted.putalpha(picture.getchannel("A"))
    return converted
