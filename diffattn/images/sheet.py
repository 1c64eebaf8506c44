"""Pictures side by side, each under its label."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

MARGIN, LINE_HEIGHT, FONT_SIZE = 12, 18, 14
NARROWEST_CELL = 192  # pixels; smaller pictures are enlarged, by a whole factor so they stay crisp
MOST_LINES = 8

Cell = tuple[str, Image.Image]


def sheet(rows: Sequence[Sequence[Cell]], zoom: int | None = None) -> Image.Image:
    """Lay out rows of (label, picture) as one image whose width and height are even.

    Every cell takes the size of the first picture, and labels are wrapped to fit.
    """
    width, height = rows[0][0][1].size
    zoom = zoom or -(-NARROWEST_CELL // width)
    width, height = zoom * width, zoom * height
    font = ImageFont.load_default(FONT_SIZE)
    labels = [[_wrapped(label, font, width) for label, _ in row] for row in rows]
    headers = [LINE_HEIGHT * max(map(len, row)) for row in labels]
    across = MARGIN + (width + MARGIN) * max(map(len, rows))
    down = MARGIN + (height + MARGIN) * len(rows) + sum(headers)
    page = Image.new("RGB", (across + across % 2, down + down % 2), "white")
    pen, top = ImageDraw.Draw(page), MARGIN
    for row, row_labels, header in zip(rows, labels, headers, strict=True):
        for column, ((_, picture), lines) in enumerate(zip(row, row_labels, strict=True)):
            left = MARGIN + column * (width + MARGIN)
            for number, line in enumerate(lines):
                pen.text((left, top + number * LINE_HEIGHT - 2), line, "black", font)
            enlarged = ImageOps.contain(picture, (width, height), Image.Resampling.NEAREST)
            page.paste(enlarged, (left, top + header))
        top += header + height + MARGIN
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


def _wrapped(
    label: str, font: ImageFont.ImageFont | ImageFont.FreeTypeFont, width: int
) -> list[str]:
    """Break a label into lines of at most `width` pixels, at spaces where possible."""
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
    return lines
