"""Reading CSV and TSV files as spreadsheets save them and as people type them."""

import csv
import io
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from diffattn.errors import SettingError
from diffattn.jobs.batch.rows import columns
from diffattn.recipe import limits

_DELIMITERS = ",;\t|"
TAB_SUFFIXES = (".tsv", ".tab")
LINES_SEARCHED = 30
_OPEN_CELL = re.compile(r'(?:^|\t)"(?:[^"]|"")*+$')
_NUMERIC = re.compile(r"[\d\s.,xX×-]*")
TOTAL = (
    r"(?:(?:grand |sub-?)?totals?|gesamt(?:ergebnis)?|summe|total général|合计|总计|合計|итого)"
    r"(?:[\s:=(]++\d*+(?: (?:prompts|rows|images))?\)?)?"
)
# Subtotals of a spreadsheet end with a capital Total.
_SUMMARY = re.compile(rf"(?i:{TOTAL}|sum:?|average:?)|\w+ Total")
_LONGEST_SUMMARY = 24
_TEXTS = ("prompt", "negative")


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    settings: list[str | None]

    @property
    def known(self) -> int:
        return sum(map(bool, self.settings))


def first_lines(text: str) -> Iterator[tuple[int, str]]:
    lines = enumerate(io.StringIO(text[: 2**16]), 1)
    filled = ((number, line) for number, line in lines if line.strip(_DELIMITERS + ' "\n'))
    return itertools.islice(filled, LINES_SEARCHED)


def find_header(text: str, suffix: str = "") -> Header | None:
    # Of readings that are as good, the first is taken.
    delimiters = sorted(_DELIMITERS, key=lambda each: each != "\t" or suffix not in TAB_SUFFIXES)
    return choose_header(
        {
            number: {
                each: next(csv.reader([line], delimiter=each, skipinitialspace=True))
                for each in delimiters
            }
            for number, line in first_lines(text)
        }
    )


def choose_header(lines: Mapping[int, Mapping[str, list[str]]]) -> Header | None:
    """Return the likeliest header, or None. `lines` holds each line's cells, by delimiter."""
    chosen, is_next = None, False
    for number, readings in lines.items():
        found = [
            Header(number, delimiter, names, columns.settings_of(names))
            for delimiter, cells in readings.items()
            if columns.names_a_prompt(names := [name.strip() for name in cells])
        ]
        best = max(found, key=_likelihood, default=None)
        if best and (
            chosen is None
            or (_likelihood(best) > _likelihood(chosen) and (is_next or _may_be_title(chosen)))
        ):
            chosen = best
        is_next = chosen is not None and chosen is best
    return chosen


def _likelihood(header: Header) -> tuple[int, bool, int]:
    return header.known, "prompt" in map(str.lower, header.names), len(header.names)


def _may_be_title(header: Header) -> bool:
    """Say whether a supposed header could be a title, such as "Prompts" alone in its row."""
    is_alone = len(header.names) > 1 == sum(map(bool, header.names))
    return header.known == 1 and (is_alone or "prompts" in map(str.lower, header.names))


def no_header(lines: Sequence[tuple[int, str]], noun: str = "line") -> SettingError:
    for number, line in lines:
        for name in re.split(f"[{_DELIMITERS}]", line):
            if len(name) < 20 and columns.near_setting(name) == "prompt":
                return SettingError(
                    f"{noun} {number} has no column 'prompt'. Is {name.strip()!r} meant to be it?"
                )
    return SettingError(
        f"{noun} {lines[0][0] if lines else 1} has no column 'prompt'. Add a header such as "
        "prompt,seed; or, for one prompt per line, use plain text whose name ends in .txt."
    )


def warn_of_title(place: str, title: str) -> None:
    warnings.warn(f"{place} is above the header, so skipped: {title[:60]!r}", stacklevel=2)


def checked_names(header: Header, noun: str = "line") -> list[str]:
    names = [name or f"column {number}" for number, name in enumerate(header.names, 1)]
    try:
        for name, times in Counter(names).most_common(1):
            if times > 1:
                raise SettingError(f"It has two columns {name!r}. Rename one.")
        columns.checked_settings(tuple(names))
    except SettingError as error:
        raise SettingError(f"{noun} {header.line}: {error}") from None
    return names


def read_table(text: str, header: Header) -> Iterator[tuple[int, dict[str, str] | SettingError]]:
    """Yield each row's line number, with its cells or with the error that it has."""
    for number, line in first_lines(text):
        if number < header.line and not line.lower().startswith("sep="):
            warn_of_title(f"line {number}", line.strip(_DELIMITERS + " \n"))
    names = checked_names(header)
    limits.check(text.count(header.delimiter), 4 * limits.VALUES, "cells", "Split the file")
    lines = re.sub(rf'(?<!")" +(?=[{header.delimiter}\n])', '"', text).split("\n")
    if is_literal := header.delimiter == "\t" and '"' in text and _quotes_are_text(lines, header):
        lines = text.split("\n")
    reader, check = _reader(lines, header, is_literal), RowCheck(header)
    spills = _spills(header)
    while True:
        number = header.line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise SettingError(f"line {number}: {_explain(error)}") from None
        if not "".join(cells).strip() or check.repeats_header(cells):
            continue
        fitted = cells if len(cells) <= len(names) else _fitted(cells, lines[number - 1], header)
        if fitted is None:
            problem = (
                f"It has {len(cells)} cells under {len(names)} columns. Put double quotes around "
                f"text or numbers that hold a {header.delimiter!r}."
            )
            yield number, SettingError(problem)
        else:
            cut = spills and _cut_text(fitted, lines, number, header, spills)
            yield number, cut or check.refusal(fitted) or dict(zip(names, fitted, strict=False))


class RowCheck:
    """Recognises the rows of a table that are totals or headers, and not prompts."""

    def __init__(self, header: Header) -> None:
        self._names = [name.lower() for name in header.names]
        self._first, self._at = self._names[0], header.settings.index("prompt")

    def repeats_header(self, cells: Sequence[str]) -> bool:
        return cells[0].strip().lower() == self._first and self._names == [
            cell.strip().lower() for cell in cells
        ]

    def refusal(self, cells: Sequence[str]) -> SettingError | None:
        """Return an error if the row is a total or another table's header, and otherwise None."""
        prompt = cells[self._at] if self._at < len(cells) else ""
        if len(prompt) > _LONGEST_SUMMARY:
            return None
        for cell in (prompt, cells[0]) if prompt.isdigit() else (prompt,):
            if _SUMMARY.fullmatch(cell.strip()):
                return no_prompt(cell, "a table's total")
        words = [cell for cell in cells if cell]
        is_header = " " not in prompt and len(words) > 1 and columns.names_a_prompt(words)
        if is_header and all(x.lower() in self._names or columns.setting_of(x) for x in words):
            return SettingError(
                f"It is a header with other columns than the first, {self._names}. Give both "
                "tables the same columns, or a file each."
            )
        return None


def no_prompt(text: str, what: str) -> SettingError:
    return SettingError(
        f"{text.strip()!r} looks like {what}. Delete it; or, to draw it, end it with a full stop."
    )


def _spills(header: Header) -> list[int]:
    """Return the indices of the prompt columns whose next column accepts any text.

    There, an unquoted comma would move the end of the prompt into the next column without an error.
    """
    pairs = enumerate(itertools.pairwise(header.settings))
    return [
        place
        for place, (own, following) in pairs
        if header.delimiter in ",;" and own in _TEXTS and _takes_any_text(following)
    ]


def _takes_any_text(setting: str | None) -> bool:
    return setting in (None, "metadata", "filename", *_TEXTS) or "prompt_" in str(setting)


def _cut_text(
    cells: list[str], lines: list[str], number: int, header: Header, spills: list[int]
) -> SettingError | None:
    """Return an error if an unquoted comma seems to have split a prompt in two, or else None."""
    line, spaced = lines[number - 1], f"{header.delimiter} "
    for place in spills:
        if place + 1 >= len(cells) or f"{cells[place]}{spaced}{cells[place + 1]}" not in line:
            continue
        # Some people put a space after every delimiter, in the header too.
        is_habit = spaced in lines[header.line - 1] and len(cells) == len(header.names)
        if cells[place] and not (is_habit or _NUMERIC.fullmatch(cells[place + 1])):
            return SettingError(
                f"{cells[place + 1][:40]!r} could be the end of the {header.settings[place]}, or "
                f"belong under {header.names[place + 1]!r}. Put double quotes around the whole "
                f"{header.settings[place]}."
            )
    return None


def _reader(lines: list[str], header: Header, is_literal: bool = False) -> Any:
    return csv.reader(
        (f"{line}\n" for line in itertools.islice(lines, header.line, None)),
        delimiter=header.delimiter,
        quotechar=None if is_literal else '"',
        quoting=csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )


def _quotes_are_text(lines: list[str], header: Header) -> bool:
    """Say whether a tab-separated file leaves its cells unquoted, as most data sets do."""
    if '"' in lines[header.line - 1]:
        return False
    rows = [line for line in itertools.islice(lines, header.line, None) if line.strip()]
    is_regular = all(line.count("\t") == len(header.names) - 1 for line in rows)
    try:
        quoted = sum(bool("".join(cells).strip()) for cells in _reader(lines, header))
    except csv.Error:
        # Else a quoted cell may run over several lines, which would become several rows.
        if not (is_regular and len(header.names) > 1) and any(map(_OPEN_CELL.search, rows)):
            return False
    else:
        # Quotes in two rows can pair up by chance, and swallow the whole rows between them.
        swallows = quoted < sum(bool(line.strip('"\t ')) for line in rows)
        if not (swallows and is_regular and len(header.names) > 1):
            return False
    warnings.warn("Its cells are not quoted as in CSV, so quotes are kept as text.", stacklevel=2)
    return True


def _explain(error: csv.Error) -> str:
    if "field limit" in str(error):
        return (
            f"A cell is far beyond the limit of {limits.PROMPT_CHARACTERS:,} characters in a "
            "prompt, or its quotes are never closed."
        )
    return 'A cell\'s quotes do not close at its end. Quote the whole cell, with "" for a quote.'


def _fitted(cells: list[str], line: str, header: Header) -> list[str] | None:
    """Rejoin the prompt of a row with too many cells, or return None if that is ambiguous."""
    width, at = len(header.names), header.settings.index("prompt")
    is_padded = not "".join(cells[width:]).strip()
    raw = line.split(header.delimiter)  # with the spaces after the delimiters
    stop = at + len(cells) - width + 1
    if len(raw) == len(cells) and not raw[at].lstrip().startswith('"'):
        if width == 1:
            return [line.rstrip(header.delimiter + " ")]
        # With other text beside the prompt, or a number in it, the cut could lie elsewhere.
        others = [each for each in header.settings if each != "prompt"]
        only_numbers = all(each in (*columns.NUMBERS, "size") for each in others)
        if only_numbers and not any(map(_NUMERIC.fullmatch, raw[max(at, 1) : stop])):
            return [*cells[:at], header.delimiter.join(raw[at:stop]), *cells[stop:]]
    return cells[:width] if is_padded else None
