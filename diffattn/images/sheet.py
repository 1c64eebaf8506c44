"""Pictures side by side, each under its label."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont, ImageOps

MARGIN, LINE_HEIGHT, FONT_SIZE = 12, 18, 14
NARROWEST_CELL = 192  # pixels; smaller pictures are enlarged, by a whole factor so they stay crisp
MOST_LINES = 8
# Pillow's own font has little more than ASCII. These come with Linux, macOS or Windows.
_FONTS = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "msyh.ttc", "arial.ttf")

Cell = tuple[str, Image.Image | None]


def sheet(
    rows: Sequence[Sequence[Cell]], zoom: int | None = None, titles: Sequence[str] = ()
) -> Image.Image:
    """Lay out rows of (label, picture or None) as one image whose width and height are even.

    Every cell takes the size of the first picture, and labels are wrapped to fit. `titles` has a
    line to go above each row.
    """
    width, height = next(picture.size for row in rows for _, picture in row if picture)
    zoom = zoom or -(-NARROWEST_CELL // width)
    width, height = zoom * width, zoom * height
    across = MARGIN + (width + MARGIN) * max(map(len, rows))
    texts, pictures, top = [], [], MARGIN
    for row, title in zip(rows, titles or [""] * len(rows), strict=True):
        lefts = range(MARGIN, across, width + MARGIN)
        headings = [([title], across - 2 * MARGIN, "navy"), ([x for x, _ in row], width, "black")]
        for labels, room, ink in headings:
            wrapped = [_wrapped(label, room) for label in labels]
            for left, (lines, font) in zip(lefts, wrapped, strict=False):
                texts += [(left, top + n * LINE_HEIGHT, x, ink, font) for n, x in enumerate(lines)]
            top += LINE_HEIGHT * max((len(lines) for lines, _ in wrapped), default=0)
        pictures += [(left, top, x) for left, (_, x) in zip(lefts, row, strict=False) if x]
        top += height * bool(row) + MARGIN
    page = Image.new("RGB", (across + across % 2, top + top % 2), "white")
    for left, top, line, ink, font in texts:
        ImageDraw.Draw(page).text((left, top - 2), line, ink, font)
    for left, top, picture in pictures:
        method = Image.Resampling.LANCZOS if picture.width > width else Image.Resampling.NEAREST
        page.paste(ImageOps.contain(picture, (width, height), method), (left, top))
    return page


def side_by_side(clips: Sequence[Sequence[Image.Image]]) -> list[Image.Image]:
    """Join clips of equal length into one clip that shows them in a row, with thin gaps."""
    width, height = map(max, zip(*(clip[0].size for clip in clips), strict=True))
    step = width + max(1, width // 48)
    strips = [
        Image.new("RGB", (step * (len(clips) - 1) + width, height), "white") for _ in clips[0]
    ]
    for column, clip in enumerate(clips):
        for strip, frame in zip(strips, clip, strict=True):
            strip.paste(frame, (column * step, 0))
    return strips


@functools.cache
def _fonts() -> list[Any]:
    fonts = [ImageFont.load_default(FONT_SIZE)]
    for name in _FONTS:
        with contextlib.suppress(OSError):
            fonts.append(ImageFont.truetype(name, FONT_SIZE))
    return fonts


@functools.cache
def _lacks(font: Any, letter: str) -> bool:
    """Say whether a font draws this letter as it draws one that no font has."""
    return not letter.isascii() and bytes(font.getmask(letter)) == bytes(font.getmask("\uffff"))


def _wrapped(label: str, width: int) -> tuple[list[str], Any]:
    """Break a label into lines of at most `width` pixels, and return them with a font for them.

    A letter that this font lacks is written as its escape, such as \\u732b.
    """
    font = min(_fonts(), key=lambda font: sum(_lacks(font, x) for x in {*label}))
    label = "".join(ascii(x)[1:-1] if _lacks(font, x) else x for x in label)
    lines: list[str] = []
    for rest in label.splitlines():
        while rest and len(lines) < MOST_LINES:
            fits = next(
                (n for n in range(1, len(rest)) if font.getlength(rest[: n + 1]) > width), len(rest)
            )
            if fits < len(rest) and (space := rest.rfind(" ", 0, fits + 1)) > 0:
                fits = space
            lines.append(rest[:fits])
            rest = rest[fits:].lstrip()
    return lines, font
