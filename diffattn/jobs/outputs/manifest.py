"""A batch's manifest.jsonl, which has a line for each output in its folder."""

import contextlib
import json
from collections.abc import Iterable, Set
from pathlib import Path
from typing import Any

from diffattn import files
from diffattn.errors import SettingError
from diffattn.recipe import migrations

NAME = "manifest.jsonl"
Line = dict[str, Any]


def read(folder: Path) -> list[Line]:
    """Read the manifest's lines, and skip one that a kill or a full disk cut short."""
    path, found = folder / NAME, []
    for number, text in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
        try:
            line = json.loads(text)
        except (ValueError, RecursionError):
            start = b'{"version": '
            if start.startswith(text.strip(b"\0")[: len(start)]):
                continue
            line = None
        try:
            is_ours = isinstance(line, dict) and line.get("version") and migrations.version_of(line)
            if not (is_ours and line.keys() >= {"file", "prompt", "seed", "recipe"}):
                raise SettingError("Move the file.")
        except SettingError as error:
            raise SettingError(
                f"Line {number} of {path} is not as this diffattn writes it. {error} Or choose "
                "another folder."
            ) from None
        found.append(line)
    return found


def write(folder: Path, lines: Iterable[Line]) -> None:
    """Replace the manifest with these lines, unless it already holds them."""
    path, text = folder / NAME, "".join(map(as_text, lines))
    if not path.exists() or path.read_bytes() != text.encode():
        files.write_text(path, text)


def append(path: Path, line: Line) -> None:
    # On a network file system, appends from two machines can land on one another.
    with files.locked(path.with_name(files.FOLDER_LOCK)), path.open("ab") as file:
        file.write(as_text(line).encode())


def forget(folder: Path, replaced: Set[str]) -> None:
    """Remove the manifest's lines that list any of these file names, which were just replaced."""
    with contextlib.suppress(SettingError):  # it is not a manifest of ours
        lines = read(folder) if replaced else []
        kept = [x for x in lines if replaced.isdisjoint([x["file"], *x.get("files", ())])]
        if len(kept) < len(lines):
            write(folder, kept)


def as_text(line: Line) -> str:
    return json.dumps(line, default=str) + "\n"
