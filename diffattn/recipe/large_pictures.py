"""Storing inline pictures that are too large for a recipe as files beside it."""

import base64
import functools
import hashlib
import re
import warnings
from pathlib import Path
from typing import Any

from diffattn.errors import SettingError
from diffattn.images.pictures import INLINE
from diffattn.recipe import input_files, limits

RECIPE_BYTES = 32 * 2**20  # bytes of a recipe. Other programs refuse a PNG with twice as much text
MOST_BYTES = 2**30  # of all such files of one recipe
# Longer than any prompt, so that it is no user's text.
_PICTURE = re.compile(rf"{INLINE}[A-Za-z0-9+/=]{{{limits.PROMPT_CHARACTERS},}}")
FILE_NAME = re.compile(r"picture-[0-9a-f]{16}\.png")
_STAND_IN = re.compile(rf"beside:({FILE_NAME.pattern})")


def fitted(text: str, folder: Path) -> str:
    """Return a recipe's text, shortened to the size limit by moving embedded pictures to files.

    The largest pictures go first. Their files are written to `folder`, and named after their
    content so that outputs can share them.
    """
    held = 0
    while len(text.encode("utf-8", "replace")) > RECIPE_BYTES:
        if not (picture := max(_PICTURE.findall(text), key=len, default="")):
            raise SettingError(
                f"The recipe is longer than {RECIPE_BYTES:,} bytes. Use fewer or smaller masks."
            )
        data = base64.b64decode(picture.removeprefix(INLINE))
        _check(held := held + len(data) * text.count(picture))
        (file := folder / _name(data)).write_bytes(data)
        warnings.warn(
            "A picture is too large to be stored in the recipe, and lies beside it as "
            f"{file.name}. Keep the two together.",
            stacklevel=2,
        )
        text = text.replace(picture, f"beside:{file.name}")
    return text


def to_commit(stage: Path, folder: Path) -> dict[Path, Path]:
    """Return the pictures in `stage` that `folder` lacks, as {final path: staged path}."""
    staged = {folder / x.name: x for x in stage.iterdir() if FILE_NAME.fullmatch(x.name)}
    for path in filter(Path.exists, staged):
        if _name(path.read_bytes()) != path.name:
            raise SettingError(f"{path} has been changed, and its name is needed. Move it away.")
    return {path: file for path, file in staged.items() if not path.exists()}


def restored(settings: Any, path: Path) -> Any:
    """Return the settings with the pictures that `fitted` moved to files embedded again.

    Those files must lie beside `path`, from which the settings were read.
    """
    held = 0

    @functools.cache
    def picture(name: str) -> str:
        if (file := path.with_name(name)).is_file():
            _check(held + file.stat().st_size)
            if _name(data := file.read_bytes()) == name:
                return INLINE + base64.b64encode(data).decode()
        raise SettingError(f"Its picture {name} is missing or changed. Put that back beside it.")

    def inline_again(text: str, _: bool) -> str:
        nonlocal held
        if match := _STAND_IN.fullmatch(text):
            text = picture(match[1])
            _check(held := held + (len(text) - len(INLINE)) * 3 // 4)
        return text

    return input_files.replaced(settings, inline_again)


def _name(data: bytes) -> str:
    return f"picture-{hashlib.sha256(data).hexdigest()[:16]}.png"


def _check(held: int) -> None:
    limits.check(held, MOST_BYTES, "bytes of pictures in a recipe", "Give them as files")
