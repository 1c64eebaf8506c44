"""Writing the HTML pages that show a batch's outputs in the order of its rows."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2

from diffattn import files
from diffattn.errors import SettingError
from diffattn.jobs.batch.jobs import Job
from diffattn.jobs.batch.output_folder import SHEET, Folder
from diffattn.jobs.outputs import manifest
from diffattn.jobs.outputs.manifest import Line
from diffattn.recipe import registry

PER_PAGE = 500


def write(folder: Folder, jobs: Sequence[Job]) -> None:
    order = {job.name: index for index, job in enumerate(jobs)}

    def place(entry: Line) -> float:
        """Return a sort key that puts outputs in the order of `jobs`, and outdated ones last."""
        name = entry["job"]
        is_current = folder.outputs.get(name, entry["file"]) == entry["file"]
        return order.get(name, math.inf) if is_current else math.inf

    entries = sorted(manifest.read(folder.path), key=place)
    count = max(1, math.ceil(len(entries) / PER_PAGE))
    pages = [SHEET, *(SHEET.replace(".", f"-{number}.") for number in range(2, count + 1))]
    for index, page in enumerate(pages):
        shown = entries[index * PER_PAGE :][:PER_PAGE]
        text = _template().render(
            total=len(entries),
            entries=shown,
            failures=folder.failures() if index == 0 else [],
            pages=pages,
            current=page,
            uses=_uses,
        )
        files.write_text(folder.path / page, text)


@functools.cache
def _template() -> jinja2.Template:
    source = Path(__file__).with_suffix(".html").read_text("utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def _uses(entry: Line) -> list[str]:
    recipe = entry["recipe"]
    methods = [(each, registry.processor_class) for each in recipe.get("processors", [])]
    workflow = [(recipe["workflow"], registry.workflow_class)] if recipe.get("workflow") else []
    return [_use(*each) for each in (*workflow, *methods)]


def _use(settings: dict[str, Any], class_of: Callable[[str], Any]) -> str:
    try:
        return registry.to_use(registry.build(settings, class_of))
    except SettingError:  # an earlier run's, which this program has not imported
        return settings["name"]
