"""Writing the HTML pages that show a batch's outputs, with a column for each variant."""

import math
from collections.abc import Sequence
from pathlib import Path

import jinja2

from diffattn import files
from diffattn.jobs.batch.jobs import Job
from diffattn.jobs.batch.output_folder import SHEET, Folder
from diffattn.jobs.evaluate.variants import Output, by_variant, outputs_of, rows_of
from diffattn.jobs.outputs import manifest

PER_PAGE = 500


def write(folder: Folder, jobs: Sequence[Job]) -> None:
    order = {job.name: index for index, job in enumerate(jobs)}

    def place(output: Output) -> float:
        """Return a sort key that puts outputs in the order of `jobs`, and outdated ones last."""
        name, file = output.notes["job"], output.files[0]
        is_current = folder.outputs.get(name, file) == file
        return order.get(name, math.inf) if is_current else math.inf

    outputs = sorted(outputs_of(manifest.lines(folder.path)), key=place)
    rows, labels = rows_of(outputs), by_variant(outputs)
    step = max(1, PER_PAGE // max(map(len, rows), default=1))
    starts = range(0, len(rows) or 1, step)
    pages = [SHEET, *(SHEET.replace(".", f"-{n}.") for n in range(2, len(starts) + 1))]
    source = Path(__file__).with_suffix(".html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    for start, page in zip(starts, pages, strict=True):
        shown = rows[start : start + step]
        present = {each.variant for row in shown for each in row}
        text = template.render(
            total=len(outputs),
            rows=shown,
            columns=[label for label in labels if label in present],
            failures=[] if start else folder.failures(),
            pages=pages,
            current=page,
        )
        files.write_text(folder.path / page, text)
