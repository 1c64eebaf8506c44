"""Prompt files as .xlsx."""

import datetime
import zipfile
from pathlib import Path

import openpyxl
import pytest

from diffattn import DiffAttnError, Recipe
from diffattn.jobs.batch.plan import plan
from diffattn.recipe import limits
from tests.command import command  # noqa: F401

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("diffattn"),
]


def book_of(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def jobs(book, *edits):
    book.save("plain.xlsx")
    with zipfile.ZipFile("plain.xlsx") as plain, zipfile.ZipFile("a.xlsx", "w") as edited:
        for name in plain.namelist():
            data = plain.read(name)
            edited.writestr(name, data.replace(*edits) if edits else data)
    return [job.as_json() for job in plan(Path("a.xlsx"), Recipe(), {})]


def csv_jobs(text):
    Path("a.csv").write_text(text, "utf-8")
    return [job.as_json() for job in plan(Path("a.csv"), Recipe(), {})]


def test_the_first_visible_sheet_gives_the_jobs_of_its_csv():
    book = book_of(
        ["Prompts"],
        [],
        [None, "Prompt", "seed", "guidance", "emphasis"],
        [None, '"OPEN", a café\nat night', 1.0, 0.1 + 7.2, False],
        [],
        [None, 1984, "12345678901234567890"],
    )
    book.create_sheet("Lookup", 0).sheet_state = "hidden"
    book.create_sheet("Notes")
    with pytest.warns(UserWarning, match="Only the sheet 'Sheet' is read, and not 'Notes'"):
        found = jobs(book)
    assert found == csv_jobs(
        'prompt,seed,guidance,emphasis\n"""OPEN"", a café\nat night",1,7.3,no\n'
        "1984,12345678901234567890,,"
    )


def test_rows_that_a_filter_hides_are_left_out():
    book = book_of(["prompt", "seed"], ["a", 1], ["b", 2], ["Prompt", "Seed"], ["c", 3])
    book.active.row_dimensions[3].hidden = True
    with pytest.warns(UserWarning, match="1 hidden rows are left out"):
        assert jobs(book) == csv_jobs("prompt,seed\na,1\nc,3")


def test_a_merged_cell_holds_for_each_of_its_rows():
    book = book_of(["prompt", "negative"], ["a", "blurry"], ["b"], ["c"])
    book.active.merge_cells("B2:B3")
    assert jobs(book) == csv_jobs("prompt,negative\na,blurry\nb,blurry\nc,")


def test_a_total_is_refused():
    with pytest.raises(DiffAttnError, match="row 3: 'Total' looks like a table's total"):
        jobs(book_of(["prompt", "steps"], ["a", 2], ["Total", "=SUM(B2:B2)"]))


def test_a_formula_gives_the_value_that_was_saved_with_it():
    book = book_of(["prompt", "seed"], ["a", "=3+4"])
    book.save("plain.xlsx")
    with zipfile.ZipFile("plain.xlsx") as saved:
        empty = saved.read("xl/worksheets/sheet1.xml").partition(b"</f>")[2].partition(b"</c>")[0]
    assert jobs(book, b"</f>" + empty, b"</f><v>7</v>") == csv_jobs("prompt,seed\na,7")


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (datetime.date(2025, 1, 4), "turned into a date"),
        (1.2345678901234e18, "lost digits"),
        ("#N/A", "holds the error #N/A"),
        ("=3+4", "never computed"),
    ],
)
def test_a_cell_that_the_spreadsheet_spoilt_is_refused_unless_it_is_metadata(cell, message):
    with pytest.raises(DiffAttnError, match=f"row 2: B2 .*{message}"):
        jobs(book_of(["prompt", "seed"], ["a", cell]))
    assert jobs(book_of(["prompt", "note"], ["a", cell]))


@pytest.mark.parametrize("limit", ["WORKBOOK_BYTES", "WORKBOOK_CELLS", "PROMPT_FILE_BYTES"])
def test_a_small_workbook_cannot_grow_without_bound(monkeypatch, limit):
    book = book_of(["prompt"], *[["a" * 5000]] * 30)
    book.active["A200000"] = "far below"
    assert len(jobs(book)) == 31
    monkeypatch.setattr(limits, limit, 10_000)
    with pytest.raises(DiffAttnError, match="beyond the limit"):
        jobs(book)
