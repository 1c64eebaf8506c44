"""The terms on which pictures are read: their limits, and saying once what was assumed."""

import contextlib
import contextvars
import threading
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image, PngImagePlugin

MOST_PIXELS = 2**28  # the largest sensors of phones have 200 million
LONGEST_SIDE = 2**16 - 1  # as in a JPEG
_MOST_TEXT = 2**28  # bytes in a PNG, whose recipe the first release did not bound
_PILLOWS_LIMITS = threading.RLock()


class _Job(NamedTuple):
    is_tidy: bool
    is_quiet: bool
    said: set[str]


_JOB = contextvars.ContextVar[_Job | None]("job", default=None)


@contextlib.contextmanager
def one_job(tidy: bool = True, quiet: bool = False) -> Iterator[None]:
    """A block, on this thread, in which nothing is said twice; or with `quiet`, at all.

    Without `tidy`, pictures are taken as the first release took them: colour profiles are ignored,
    the meaning of every mask is guessed, and large ones are worked on at their full size.
    """
    outer = _JOB.get() or _Job(tidy, quiet, set())
    token = _JOB.set(_Job(tidy, quiet or outer.is_quiet, outer.said))
    try:
        yield
    finally:
        _JOB.reset(token)


def is_tidy() -> bool:
    return (job := _JOB.get()) is None or job.is_tidy


def say(text: str) -> None:
    """Warn of what was assumed, ignored or resized."""
    if job := _JOB.get():
        if job.is_quiet or text in job.said:
            return
        job.said.add(text)
    warnings.warn(text, stacklevel=2)


def in_words(size: tuple[int, int]) -> str:
    return "{}x{}".format(*size)


def check_size(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MOST_PIXELS or max(size) > LONGEST_SIDE:
        raise ValueError(too_large(f"it is {in_words(size)},"))


def too_large(start: str) -> str:
    return (
        f"{start} beyond the limit of {MOST_PIXELS:,} pixels, or {LONGEST_SIDE:,} on a side. Scale "
        "it down"
    )


@contextlib.contextmanager
def our_limits() -> Iterator[None]:
    """For opening and cropping, where Pillow's own would refuse a phone's largest photographs."""
    with _PILLOWS_LIMITS:
        before = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_MEMORY
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_MEMORY = MOST_PIXELS, _MOST_TEXT
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_MEMORY = before
