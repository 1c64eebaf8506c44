"""CSV and TSV as spreadsheets and people write them."""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from diffattn.errors import SettingError
from diffattn.jobs.batch import columns
from diffattn.jobs.recipes import limits

_DELIMITERS = ",;\t|"
_LINES_SEARCHED = 30
_NUMERIC = re.compile(r"[\d\s.,xX×-]*")


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    settings: list[str | None]

    @property
    def known(self) -> int:
        return sum(map(bool, self.settings))


def _first_lines(text: str) -> Iterator[tuple[int, str]]:
    lines = enumerate(io.StringIO(text[: 2**16]), 1)
    filled = ((number, line) for number, line in lines if line.strip(_DELIMITERS + ' "\n'))
    return itertools.islice(filled, _LINES_SEARCHED)


def find_header(text: str) -> Header | None:
    """The early line that names a prompt column and the most other settings."""
    found = []
    for (number, line), delimiter in itertools.product(_first_lines(text), _DELIMITERS):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        names = [name.strip() for name in cells]
        if columns.names_a_prompt(names):
            found.append(Header(number, delimiter, names, columns.settings_of(names)))

    def likelihood(header: Header) -> tuple[int, bool, int]:
        # "Prompts" may be the title above "prompt".
        is_usual = "prompt" in map(str.lower, header.names)
        return header.known, is_usual, len(header.names)

    return max(found, key=likelihood, default=None)


def no_header(text: str) -> SettingError:
    lines = list(_first_lines(text))
    for number, line in lines:
        for name in re.split(f"[{_DELIMITERS}]", line):
            if len(name) < 20 and columns.near_setting(name) == "prompt":
                return SettingError(
                    f"line {number} has no column 'prompt'. Is {name.strip()!r} meant to be it?"
                )
    return SettingError(
        f"line {lines[0][0] if lines else 1} has no column 'prompt'. Add a header such as "
        "prompt,seed; or, for one prompt per line, end the file's name in .txt."
    )


def read_table(text: str, header: Header) -> Iterator[tuple[int, dict[str, str] | SettingError]]:
    """Each row's first line, and its cells or what is wrong with it."""
    for number, line in _first_lines(text):
        if number < header.line and not line.lower().startswith("sep="):
            title = line.strip(_DELIMITERS + " \n")[:60]
            warnings.warn(f"line {number} is above the header, so skipped: {title!r}", stacklevel=2)
    names = [name or f"column {number}" for number, name in enumerate(header.names, 1)]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise SettingError(f"line {header.line} has two columns {twice!r}. Rename one.")
    try:
        columns.checked_settings(tuple(names))
    except SettingError as error:
        raise SettingError(f"line {header.line}: {error}") from None

    lines = re.sub(rf'(?<!")" +(?=[{header.delimiter}\n])', '"', text).split("\n")
    rest = (f"{line}\n" for line in itertools.islice(lines, header.line, None))
    reader = csv.reader(rest, delimiter=header.delimiter, skipinitialspace=True, strict=True)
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
        fitted = cells if len(cells) <= len(names) else _fitted(cells, lines[number - 1], header)
        if fitted is None:
            problem = (
                f"It has {len(cells)} cells under {len(names)} columns. Put double quotes around "
                f"text or numbers that hold a {header.delimiter!r}."
            )
            yield number, SettingError(problem)
        else:
            yield number, dict(zip(names, fitted, strict=False))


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
