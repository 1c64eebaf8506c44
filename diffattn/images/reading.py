"""The options and size limits for reading pictures, and warnings that are given once a job."""

import contextlib
import contextvars
import threading
import warnings
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from PIL import Image, PngImagePlugin

MOST_PIXELS = 2**28  # the largest sensors of phones have 200 million
LONGEST_SIDE = 2**16 - 1  # as in a JPEG
_MOST_TEXT = 2**28  # bytes of text in a PNG, whose recipe may hold whole pictures
_PILLOWS_LIMITS = threading.RLock()

Fit = Literal["crop", "stretch"]
Levels = Literal["auto", "fixed"]


class ReadOptions(NamedTuple):
    """Holds the settings of a recipe that say how its pictures are read."""

    # If off, colour profiles are ignored, the meaning of every mask is guessed, and large pictures
    # are worked on at their full size.
    tidy_pictures: bool = True
    # If fixed, values are taken as they are: white is 65,535 in any 16-bit picture, HDR is read
    # as sRGB, and a mask means all that is above half of white, however much or little that is.
    levels: Levels = "auto"
    fit: Fit = "crop"  # what happens to a picture of another shape than the output


class _Job(NamedTuple):
    options: ReadOptions
    is_quiet: bool
    warned: set[str]


_JOB = contextvars.ContextVar[_Job | None]("job", default=None)


@contextlib.contextmanager
def using_options(recipe: Any = None, quiet: bool = False) -> Iterator[None]:
    """Read pictures with the options of a recipe or a ReadOptions, in this block and thread.

    Each warning is given only once, or with `quiet` not at all.
    """
    own = ReadOptions(recipe.tidy_pictures, recipe.levels, recipe.fit) if recipe else ReadOptions()
    outer = _JOB.get() or _Job(own, quiet, set())
    token = _JOB.set(_Job(own, quiet or outer.is_quiet, outer.warned))
    try:
        yield
    finally:
        _JOB.reset(token)


def current_options() -> ReadOptions:
    """Return the options of the enclosing `using_options` block, or the defaults."""
    return job.options if (job := _JOB.get()) else ReadOptions()


def warn_once(text: str) -> None:
    """Give a warning, unless the current job is quiet or has given it already."""
    if job := _JOB.get():
        if job.is_quiet or text in job.warned:
            return
        job.warned.add(text)
    warnings.warn(text, stacklevel=2)


def size_text(size: tuple[int, int]) -> str:
    return "{}x{}".format(*size)


def check_size(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MOST_PIXELS or max(size) > LONGEST_SIDE:
        raise ValueError(too_large(f"it is {size_text(size)},"))


def too_large(start: str) -> str:
    return (
        f"{start} beyond the limit of {MOST_PIXELS:,} pixels, or {LONGEST_SIDE:,} on a side. Scale "
        "it down"
    )


@contextlib.contextmanager
def our_limits() -> Iterator[None]:
    """Raise Pillow's size limits in this block, so that the largest phone photographs open."""
    with _PILLOWS_LIMITS:
        before = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_MEMORY
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_MEMORY = MOST_PIXELS, _MOST_TEXT
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_MEMORY = before
