"""CSV and TSV as spreadsheets and people write them."""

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
from diffattn.jobs.recipes import limits

_DELIMITERS = ",;\t|"
TAB_SUFFIXES = (".tsv", ".tab")
LINES_SEARCHED = 30
_OPEN_CELL = re.compile(r'(?:^|\t)"(?:[^"]|"")*+$')
_NUMERIC = re.compile(r"[\d\s.,xX×-]*")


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
    """The first line that names a prompt column and is no title. Each is given by delimiter."""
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
    """Such as "Prompts", or a word alone in a row of several cells."""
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
    """Each row's first line, and its cells or what is wrong with it."""
    for number, line in first_lines(text):
        if number < header.line and not line.lower().startswith("sep="):
            warn_of_title(f"line {number}", line.strip(_DELIMITERS + " \n"))
    names = checked_names(header)
    limits.check(text.count(header.delimiter), 4 * limits.VALUES, "cells", "Split the file")
    lines = re.sub(rf'(?<!")" +(?=[{header.delimiter}\n])', '"', text).split("\n")
    if is_literal := header.delimiter == "\t" and '"' in text and _quotes_are_text(lines, header):
        lines = text.split("\n")
    reader, has_warned = _reader(lines, header, is_literal), False
    while True:
        number = header.line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise SettingError(f"line {number}: {_explain(error)}") from None
        if cells == header.names or not "".join(cells).strip():
            continue
        if not has_warned and _is_like_a_header(cells):
            has_warned = True
            warnings.warn(
                f"line {number} looks like another header, but is run as a row under the first, on "
                f"line {header.line}.",
                stacklevel=2,
            )
        fitted = cells if len(cells) <= len(names) else _fitted(cells, lines[number - 1], header)
        if fitted is None:
            problem = (
                f"It has {len(cells)} cells under {len(names)} columns. Put double quotes around "
                f"text or numbers that hold a {header.delimiter!r}."
            )
            yield number, SettingError(problem)
        else:
            yield number, dict(zip(names, fitted, strict=False))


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
    """Spreadsheets quote the cells of a tab-separated file, and most data sets do not."""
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


def _is_like_a_header(cells: list[str]) -> bool:
    return len(cells) > 1 and "prompt" in cells and all(map(columns.setting_of, cells))


def _explain(error: csv.Error) -> str:
    if "field limit" in str(error):
        return (
            f"A cell is far beyond the limit of {limits.PROMPT_CHARACTERS:,} characters in a "
            "prompt, or its quotes are never closed."
        )
    return 'A cell\'s quotes do not close at its end. Quote the whole cell, with "" for a quote.'


def _fitted(cells: list[str], line: str, header: Header) -> list[str] | None:
    """A row with too many cells, if it can mean only one thing."""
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
