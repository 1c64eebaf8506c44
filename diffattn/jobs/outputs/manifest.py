"""A batch's manifest.jsonl, which has a line for each output in its folder."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path
from typing import Any

from diffattn import files
from diffattn.errors import SettingError
from diffattn.recipe import formats, migrations, stored

NAME = "manifest.jsonl"
Line = dict[str, Any]


def lines(folder: Path) -> Iterator[Line]:
    """Yield the manifest's lines, and skip one that is cut short or still being written."""
    if not (path := folder / NAME).exists():
        return
    with path.open("rb") as file:
        yield from filter(None, (_parsed(text, n, path) for n, text in enumerate(file, 1)))


def _parsed(text: bytes, number: int, path: Path) -> Line | None:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        start = b'{"version": '
        if start.startswith(text.strip(b"\0\r\n")[: len(start)]):
            return None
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
    return line


def verified(folder: Path, line: Line) -> Line | None:
    """Check a line against the files on disk, and return it in the current format.

    Return None if one of its files has changed or is gone.
    """
    if line.get("version") == migrations.VERSION:
        then = line["files"]
        now = stamped(folder, [*then], then)
        is_same = now and all(now[name]["sha256"] == then[name]["sha256"] for name in then)
        return line | {"files": now} if is_same else None
    if not (new := migrations.line(line, folder, formats.stored_in)):
        return None
    recipe = stored.shareable(new["recipe"], new["inputs"])
    new |= {"inputs": recipe.pop(stored.OUTPUT)["inputs"], "recipe": recipe}
    stamps = stamped(folder, new["files"])
    return new | {"files": stamps} if stamps else None


def stamped(
    folder: Path, names: list[str], known: Mapping[str, Line] = {}
) -> dict[str, Line] | None:
    """Return each file's digest, size and modification time, by name; None if one is missing.

    A file is read only if its size or time is not the `known` one.
    """
    stamps = {}
    try:
        for name in names:
            status, then = (folder / name).stat(), known.get(name, {})
            now = {"size": status.st_size, "modified": status.st_mtime_ns}
            is_same = then.items() >= now.items()
            stamps[name] = then if is_same else {"sha256": files.digest(folder / name), **now}
    except (FileNotFoundError, IsADirectoryError):
        return None
    return stamps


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
        listed = [*lines(folder)] if replaced else []
        kept = [x for x in listed if replaced.isdisjoint([x["file"], *x.get("files", ())])]
        if len(kept) < len(listed):
            write(folder, kept)


def as_text(line: Line) -> str:
    return json.dumps(line, default=str) + "\n"
