"""Reading the rows of a prompt file, in whichever format it is."""

import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from diffattn.errors import SettingError
from diffattn.jobs.batch.rows import job_lines, tables, unsupported_formats, workbooks
from diffattn.recipe import a1111, documents, limits
from diffattn.recipe.formats import RECIPE_SUFFIXES, opened
from diffattn.recipe.text import read_text

# No prompt starts so, though many start with a bracket.
_JSON_START = re.compile(r'\s*(?:(?:\[\s*)?\{\s*"[^"\n]*"\s*:|\[\s*"[^\n]*?"\s*[,\]]\s*(?:"|\Z))')
_JSON_LINES = (".jsonl", ".ndjson")
_HEADING_WORDS = 4
_NAME = re.compile(r"[\w.]*")
# How a line starts that is a comment or a rule, an item of a list, or a heading or a total.
_LINE_START = re.compile(
    r"\s*+(?:(?P<comment>(?:#++|//)(?:\s|$)|[-=*_#~]{3,}+\s*+$)"
    r"|(?P<bullet>[-*+–—•◦▪●·]\s++(?:\[[ xX]\]\s++)?|•)|(?P<number>\(?\d{1,6}[.)]\s++)"
    rf"|(?P<heading>(?i:prompts|{tables.TOTAL})\s*+$))"
)


class Row(NamedTuple):
    place: str  # such as "line 3"
    cells: Any  # a table, a prompt, or the SettingError that says why it is neither


class PromptFile(NamedTuple):
    defaults: dict[Any, Any]
    rows: Iterable[Row]


def read_prompt_file(path: Path, encoding: str | None = None) -> PromptFile:
    unsupported_formats.check_suffix(suffix := path.suffix.lower())
    if suffix in workbooks.SUFFIXES:
        return PromptFile(
            {}, (Row(f"row {x}", cells) for x, cells in workbooks.read_workbook(path))
        )
    text = read_text(path, limits.PROMPT_FILE_BYTES, encoding)
    unsupported_formats.check_text(text, suffix)
    limits.check(text.count("\n"), 4 * limits.JOBS, "lines", "Split the file")
    if not text.strip():
        return PromptFile({}, [])
    is_table = suffix in (".csv", *tables.TAB_SUFFIXES)
    if not is_table and suffix not in (*RECIPE_SUFFIXES, *_JSON_LINES) and _JSON_START.match(text):
        suffix = ".json"
    if suffix in _JSON_LINES or (suffix == ".json" and _is_json_lines(text)):
        return PromptFile({}, _json_lines(text))
    if suffix in RECIPE_SUFFIXES:
        return _from_document(documents.parse(text, suffix), path)
    if not is_table and a1111.is_parameters(text):
        return PromptFile({}, _parameters(text, path.name))
    header = tables.find_header(text, suffix)
    if is_table and header is None:
        raise tables.no_header([*tables.first_lines(text)])
    if header is None or not (is_table or _is_unmistakable(header)):
        return PromptFile({}, _prompt_lines(text))
    rows = tables.read_table(text, header)
    return PromptFile({}, (Row(f"line {number}", cells) for number, cells in rows))


def _is_unmistakable(header: tables.Header) -> bool:
    """Say whether a line in a .txt file is surely a table's header, and not a prompt."""
    has_tabs = header.delimiter == "\t" and len(header.names) > 1
    names = [*map(str.lower, header.names)]
    is_heading = header.line == 1 and "prompt" in names and all(map(_NAME.fullmatch, names))
    return has_tabs or is_heading or header.known == len(header.names) > 1


def _parameters(text: str, name: str) -> Iterator[Row]:
    """Yield a row for each block of AUTOMATIC1111's parameters in the text."""
    start, line = 0, 1
    left_out: dict[str, None] = {}
    loras: dict[str, Any] = {}
    for settings_line in a1111.SETTINGS_LINE.finditer(text):
        block = text[start : settings_line.end()]
        settings, unused = a1111.parse_parameters(block)
        left_out |= dict.fromkeys(unused)
        loras |= {each["name"]: each for each in settings.get("loras", ())}
        start, line = settings_line.end(), line + block.count("\n")
        yield Row(f"line {line}", settings)
    left_out |= dict.fromkeys(each for _, each in _lines(text[start:]))
    notice = a1111.Imported({"loras": [*loras.values()]}, [*left_out]).notice(name)
    warnings.warn(notice, stacklevel=2)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines(), which also breaks at characters that a prompt may hold.
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _prompt_lines(text: str) -> Iterator[Row]:
    """Yield a row for each prompt, skipping comments and stripping list bullets and numbers."""
    lines = [(number, line, _LINE_START.match(line)) for number, line in _lines(text)]
    kinds = [(number, start.lastgroup) for number, _, start in lines if start]
    items = [number for number, kind in kinds if kind in ("bullet", "number")]
    # One numbered line among others is a prompt, such as "1. FC Köln".
    is_list = len(items) > 1 or any(kind == "bullet" for _, kind in kinds)
    if is_list and (other := next((number for number, _, start in lines if not start), None)):
        raise SettingError(
            f"line {items[0]} is an item of a list, and line {other} is not. Start every prompt "
            "with a bullet or number, or none; start a heading with '# '."
        )
    for number, line, start in lines:
        kind = start and start.lastgroup
        if kind == "comment":
            continue
        if kind == "heading" or (line[-1] == ":" and len(line.split()) <= _HEADING_WORDS):
            yield Row(f"line {number}", tables.no_prompt(line, "a heading or a total"))
            continue
        line = line[start.end() :] if start and is_list else line
        rows: list[Any] = [line]
        if job_lines.is_job_line(line):
            try:
                rows = job_lines.rows_of(line)
            except SettingError as error:
                rows = [error]
        for cells in rows:
            yield Row(f"line {number}", cells)


def _is_json_lines(text: str) -> bool:
    first, _, rest = text.strip().partition("\n")
    return first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip().startswith("{")


def _json_lines(text: str) -> Iterator[Row]:
    for number, line in _lines(text):
        yield Row(f"line {number}", documents.parse_json(line, number))


def _from_document(document: Any, path: Path) -> PromptFile:
    """Read a list of rows, or a recipe that may list rows under `prompts`."""
    defaults: dict[Any, Any] = {}
    if isinstance(document, dict):
        key = next((key for key in document if str(key).lower() == "prompts"), None)
        rows = document.pop(key, None)
        defaults = opened(document, path)
        del defaults["version"]
        if key is None:
            return PromptFile(defaults, [Row("the recipe", {})])
        document = rows
    if not isinstance(document, list):
        raise SettingError(
            "It should hold a list of prompts, each on a line that starts with '- '."
        )
    if isinstance(document, documents.NumberedList):
        places = [f"line {number}" for number in document.lines]
    else:
        places = [f"entry {number}" for number in range(1, len(document) + 1)]
    return PromptFile(defaults, map(Row, places, document))
