"""The job lines of AUTOMATIC1111, such as `--prompt "a red circle" --steps 9`."""

import re
import shlex
from typing import Any

from diffattn.errors import SettingError
from diffattn.jobs.batch.rows import columns
from diffattn.recipe import a1111, limits

_OPTION = re.compile(r"--([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)
_START = re.compile(r"\s*(?:--[A-Za-z]|[–—](?:prompt|negative_prompt|seed|steps)\b)")
_COUNTS = ("n_iter", "batch_size")


def is_job_line(line: str) -> bool:
    return bool(_START.match(line))


def rows_of(line: str) -> list[dict[str, Any]]:
    """Parse a line of `--option value` pairs, and return its rows as {column name: value}.

    A count of outputs repeats the row or, if a seed is given, turns that into a range of seeds.
    """
    cells: dict[str, Any] = _options(line)
    count = 1
    for name in cells.keys() & _COUNTS:
        if not re.fullmatch("[1-9][0-9]{0,8}", text := cells.pop(name)):
            raise SettingError(f"--{name} should be a whole number of 1 or more.")
        columns.check_count(count := count * int(text))
    if "prompt" in cells:
        settings, left_out = a1111.prompts(cells["prompt"], cells.pop("negative_prompt", ""))
        for name in settings.keys() & cells.keys() - {"prompt"}:
            raise SettingError(f"It gives the {name} twice. Keep one.")
        cells |= settings | ({"tags": " ".join(left_out)} if left_out else {})
        has_brackets = re.search(r"[(\[\\]", f"{settings['prompt']}{settings.get('negative')}")
        if has_brackets and not cells.keys() & {"use", "processors"}:
            cells["use"] = a1111.EMPHASIS
    if cells.get("seed") == "-1":
        del cells["seed"]
    if count > 1 and re.fullmatch("[0-9]{1,30}", seed := cells.get("seed", "")):
        return [cells | {"seed": f"{seed}-{int(seed) + count - 1}"}]
    return [cells] * count


def _options(line: str) -> dict[str, str]:
    limits.check(len(line), 3 * limits.PROMPT_CHARACTERS, "characters in a line", "Shorten it")
    if not line.lstrip().startswith("--") or re.search(r"--\w+ +[“„]", line):
        raise SettingError('An editor has changed its -- or its ". Type them anew, as plain text.')
    try:
        words = shlex.split(line)
    except ValueError:
        raise SettingError('A quote is never closed. Write --prompt "the whole text".') from None
    options: dict[str, list[str]] = {}
    values: list[str] = []
    for word in words:
        if not (option := _OPTION.fullmatch(word)):
            values.append(word)
        elif option[1] in options:
            raise SettingError(f"--{option[1]} is given twice. Keep one.")
        else:
            values = options[option[1]] = [] if option[2] is None else [option[2]]
    for name in (name for name, given in options.items() if not given):
        raise SettingError(f"--{name} has no value. Give one, or leave it out.")
    return {name: " ".join(given) for name, given in options.items()}
