"""The rows of a prompt file, whatever its format."""

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from diffattn.errors import SettingError
from diffattn.jobs.batch import job_lines, tables
from diffattn.jobs.recipes import documents, limits
from diffattn.jobs.recipes.formats import RECIPE_SUFFIXES, check_version
from diffattn.jobs.recipes.settings import VERSION
from diffattn.jobs.recipes.text import read_text


class Row(NamedTuple):
    place: str  # such as "line 3"
    cells: Any  # a table, a prompt, or the SettingError that says why it is neither


class PromptFile(NamedTuple):
    defaults: dict[Any, Any]
    rows: Iterable[Row]


def read_prompt_file(path: Path, encoding: str | None = None) -> PromptFile:
    text, suffix = read_text(path, limits.PROMPT_FILE_BYTES, encoding), path.suffix.lower()
    if not text.strip():
        return PromptFile({}, [])
    if suffix in (".jsonl", ".ndjson") or (suffix == ".json" and _is_json_lines(text)):
        return PromptFile({}, _json_lines(text))
    if suffix in RECIPE_SUFFIXES:
        return _from_document(documents.parse(text, suffix))
    header = tables.find_header(text)
    if suffix in (".csv", ".tsv", ".tab"):
        if header is None:
            raise tables.no_header(text)
    elif header is None or not _is_unmistakable(header):
        limits.check(text.count("\n"), 4 * limits.JOBS, "lines", "Split the file")
        return PromptFile({}, _prompt_lines(text))
    rows = tables.read_table(text, header)
    return PromptFile({}, (Row(f"line {number}", cells) for number, cells in rows))


def _is_unmistakable(header: tables.Header) -> bool:
    """Excel saves tables as .txt too."""
    has_tabs = header.delimiter == "\t" and len(header.names) > 1
    is_heading = header.line == 1 and [*map(str.lower, header.names)] == ["prompt"]
    return has_tabs or is_heading or header.known == len(header.names) > 1


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines(), which also breaks at characters that a prompt may hold.
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _prompt_lines(text: str) -> Iterator[Row]:
    has_warned = False
    for number, line in _lines(text):
        rows: list[Any] = [line]
        if job_lines.is_job_line(line):
            try:
                rows = job_lines.rows_of(line)
            except SettingError as error:
                rows = [error]
        elif not has_warned and (option := job_lines.option_in(line)):
            has_warned = True
            warnings.warn(
                f"line {number}: {option} is taken as part of the prompt. To make it act, start "
                "the line with --prompt.",
                stacklevel=2,
            )
        for cells in rows:
            yield Row(f"line {number}", cells)


def _is_json_lines(text: str) -> bool:
    first, _, rest = text.strip().partition("\n")
    return first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip().startswith("{")


def _json_lines(text: str) -> Iterator[Row]:
    for number, line in _lines(text):
        yield Row(f"line {number}", documents.parse_json(line, number))


def _from_document(document: Any) -> PromptFile:
    """A list of rows; or a recipe, which may have a list of them under `prompts`."""
    defaults: dict[Any, Any] = {}
    if isinstance(document, dict):
        check_version(document.get("version", VERSION))
        defaults = {key: value for key, value in document.items() if key != "version"}
        key = next((key for key in defaults if str(key).lower() == "prompts"), None)
        if key is None:
            return PromptFile(defaults, [Row("the recipe", {})])
        document = defaults.pop(key)
    if not isinstance(document, list):
        raise SettingError(
            "It should hold a list of prompts, each on a line that starts with '- '."
        )
    if isinstance(document, documents.Items):
        places = [f"line {number}" for number in document.lines]
    else:
        places = [f"entry {number}" for number in range(1, len(document) + 1)]
    return PromptFile(defaults, map(Row, places, document))
