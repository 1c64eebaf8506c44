"""Reading the first sheet of an .xlsx workbook as rows of text."""

import contextlib
import datetime
import io
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from diffattn.errors import SettingError
from diffattn.jobs.batch.rows import tables
from diffattn.recipe import limits

SUFFIXES = (".xlsx", ".xlsm")
_EXACT = 10**15  # a spreadsheet keeps 15 digits


class _DamagedCell(str):
    """A damaged cell, which is accepted as metadata and refused as a setting."""

    reason: str


def read_workbook(path: Path) -> Iterator[tuple[int, dict[str, str] | SettingError]]:
    """Yield each row's number, with its cells or with the error that it has."""
    try:
        with _sheets(path) as (sheet, *others):
            rows, (hidden, merged) = _rows(path, sheet), _layout(path, sheet.title)
    except (SettingError, OSError):
        raise
    except Exception as error:  # a damaged archive fails in many ways
        raise SettingError(
            f"It cannot be read as a workbook ({str(error)[:100]}). If it has a password or "
            "another format, save it as CSV."
        ) from None
    if others:
        titles = ", ".join(repr(each.title) for each in others[:10])
        warnings.warn(f"Only the sheet {sheet.title!r} is read, and not {titles}.", stacklevel=2)
    first = dict(itertools.islice(rows.items(), tables.LINES_SEARCHED))
    header = tables.choose_header({number: {"": cells} for number, cells in first.items()})
    if header is None:
        raise tables.no_header(
            [(number, ",".join(cells)) for number, cells in first.items()], "row"
        )
    for number in (number for number in first if number < header.line):
        tables.warn_of_title(f"row {number}", " ".join(filter(None, rows[number])))
    names, check = tables.checked_names(header, "row"), tables.RowCheck(header)
    if left_out := [number for number in hidden if number > header.line and rows.get(number)]:
        warnings.warn(f"{len(left_out):,} hidden rows are left out.", stacklevel=2)
    for top, bottom, place in merged:  # a merged cell holds for each of its rows
        value = rows.get(top, [])[place : place + 1] if top > header.line else []
        for number in (x for x in range(top + 1, bottom + 1) if value and x in rows):
            rows[number] += [""] * (place + 1 - len(rows[number]))
            rows[number][place] = value[0]
    for number, cells in rows.items():
        if number <= header.line or number in hidden or check.repeats_header(cells):
            continue
        acting = (cell for cell, setting in zip(cells, header.settings, strict=False) if setting)
        if refusal := check.refusal(cells):
            yield number, refusal
        elif damaged := next((cell for cell in acting if isinstance(cell, _DamagedCell)), None):
            yield number, SettingError(damaged.reason)
        else:
            unnamed = (f"column {place}" for place in itertools.count(len(names) + 1))
            yield number, dict(zip(itertools.chain(names, unnamed), map(str, cells), strict=False))


def _rows(path: Path, sheet: Any) -> dict[int, list[str]]:
    """Return the rows that hold anything, by number."""
    rows: dict[int, list[str]] = {}
    formulas: dict[int, list[int]] = {}
    characters = 0
    for number, cells in _cells(sheet):
        rows[number] = [*map(_text, cells)]
        if places := [place for place, cell in enumerate(cells) if cell.data_type == "f"]:
            formulas[number] = places
    if formulas:
        with _sheets(path, computed=True) as (computed, *_):
            for number, cells in _cells(computed):
                for place in formulas.pop(number, ()):
                    rows[number][place] = _result(cells[place])
    for texts in rows.values():
        while texts and not texts[-1]:
            texts.pop()
        characters += sum(map(len, texts))  # one stored text may stand in many cells
    limits.check(characters, limits.PROMPT_FILE_BYTES, "characters", "Split the file")
    return {number: texts for number, texts in rows.items() if texts}


@contextlib.contextmanager
def _sheets(path: Path, computed: bool = False) -> Iterator[list[Any]]:
    """Yield the workbook's visible sheets. With `computed`, formulas read as their results."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        unpacked = sum(x.file_size for x in archive.infolist() if "/media/" not in x.filename)
    limits.check(unpacked, limits.WORKBOOK_BYTES, "unpacked bytes", "Save it as CSV")
    # It warns of styles and the like, which do not matter here.
    warnings.filterwarnings("ignore", module="openpyxl")
    options = {"read_only": True, "data_only": computed, "keep_links": False}
    with contextlib.closing(openpyxl.load_workbook(path, **options)) as book:
        yield [each for each in book.worksheets if each.sheet_state == "visible"]


def _cells(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some programs state them wrongly
    count = 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        count += len(cells) or 1
        _check_cells(count)
        if cells:
            yield number, cells


def _check_cells(count: int) -> None:
    limits.check(count, limits.WORKBOOK_CELLS, "cells", "Clear unused ones, or save as CSV")


def _layout(path: Path, title: str) -> tuple[set[int], list[tuple[int, int, int]]]:
    """Return the hidden rows, and the first row, last row and column of each merged range.

    openpyxl tells neither unless it holds the whole workbook in memory.
    """
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.utils import range_boundaries

    with (reader := ExcelReader(path, read_only=True, keep_links=False)).archive as archive:
        reader.read_manifest()
        reader.read_workbook()
        parts = {sheet.name: part.target for sheet, part in reader.parser.find_sheets()}
        data = archive.read(parts[title])
    hidden, merged, number = set(), [], 0
    has_any = b"hidden=" in data or b"mergeCell " in data
    for _, element in ElementTree.iterparse(io.BytesIO(data)) if has_any else ():
        if element.tag.endswith("}row"):
            number = int(element.get("r", number + 1))
            hidden |= {number} if element.get("hidden") in ("1", "true") else set()
            element.clear()
        elif element.tag.endswith("}mergeCell"):
            left, top, _, bottom = range_boundaries(element.get("ref"))
            merged.append((top, min(bottom, number), left - 1))
    _check_cells(sum(max(0, bottom - top) * (place + 1) for top, bottom, place in merged))
    return hidden, merged


def _text(cell: Any) -> str:
    if (value := cell.value) is None:
        return ""
    if cell.data_type == "e":
        return _damaged(value, f"{cell.coordinate} holds the error {value}. Mend its formula.")
    if isinstance(value, str):
        return value.replace("_x000D_", "").strip() if "_x000D_" in value else value.strip()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        reason = "has been turned into a date or time. Format it as text, and type it anew."
        return _damaged(str(value), f"{cell.coordinate} {reason}")
    if isinstance(value, int | float) and abs(value) >= _EXACT:
        reason = "has lost digits. Format it as text, and type it anew."
        return _damaged(str(value), f"{cell.coordinate} {reason}")
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _result(cell: Any) -> str:
    if cell.value is None and cell.data_type != "str":
        reason = "is a formula that was never computed. Open the workbook, and save it again."
        return _damaged("=", f"{cell.coordinate} {reason}")
    return _text(cell)


def _damaged(text: str, reason: str) -> _DamagedCell:
    cell = _DamagedCell(text)
    cell.reason = reason
    return cell
