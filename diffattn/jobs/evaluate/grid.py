"""Drawing grid.png, which has a row for each prompt and a column for each variant."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageOps

from diffattn.images.sheet import NARROWEST_CELL, Cell, sheet, side_by_side
from diffattn.jobs.evaluate.measuring import Measurements, frames_of
from diffattn.jobs.evaluate.variants import Output, by_variant, rows_of

MOST_ROWS, MOST_COLUMNS = 12, 10
LARGEST_CELL = (640, 256)  # in pixels, with room for three frames of a clip
_FRAMES_SHOWN = 3


def grid(folder: Path, outputs: Sequence[Output], measured: Measurements) -> Image.Image:
    """Draw as many rows and variants as stay readable, and say in a title what is left out."""
    rows, labels, seen = rows_of(outputs), [*by_variant(outputs)], Counter[str]()
    columns = labels[:MOST_COLUMNS]

    def rank(number: int) -> tuple[int, int]:
        """Prefer rows that are complete, and another prompt to another seed."""
        seen[(row := rows[number])[-1].prompt] += 1
        return -len({each.variant for each in row} & {*columns}), seen[row[-1].prompt]

    def cell(row: list[Output], label: str) -> Cell:
        if not (output := next((each for each in row if each.variant == label), None)):
            return f"{label}\nno output", None
        return f"{label}\n{_caption(measured.figures[output])}", _thumbnail(folder, output)

    shown = [rows[n] for n in sorted(sorted(range(len(rows)), key=rank)[:MOST_ROWS])]
    titles = [f"seed {x.seed}: {' | '.join([x.prompt, *x.given])}" for *_, x in shown]
    cells = [[cell(row, label) for label in columns] for row in shown]
    if len(shown) < len(rows) or len(columns) < len(labels):
        cells.append([])
        titles.append(
            f"These are {len(shown)} of {len(rows):,} rows and {len(columns)} of {len(labels):,} "
            "variants. The batch's contact sheet shows all."
        )
    return sheet(cells, 1, titles)


def _caption(figures: dict[str, float]) -> str:
    parts = []
    if psnr := figures.get("psnr"):
        parts.append("identical" if math.isinf(psnr) else f"PSNR {psnr:.1f} dB")
    scores = [name for name in figures if name.startswith("score")]
    return ", ".join(parts + [f"{name} {figures[name]:.3g}" for name in scores[:1]])


def _thumbnail(folder: Path, output: Output) -> Image.Image:
    """Return a small picture of an output. A clip shows its first, middle and last frame."""
    frames = frames_of(folder, output)
    places = {n * (len(frames) - 1) // (_FRAMES_SHOWN - 1) for n in range(_FRAMES_SHOWN)}
    (picture,) = side_by_side([[frames[n]] for n in sorted(places)])
    zoom = -(-NARROWEST_CELL // picture.height)
    picture = ImageOps.scale(picture, zoom, Image.Resampling.NEAREST)
    picture.thumbnail(LARGEST_CELL)
    return picture
