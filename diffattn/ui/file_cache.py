"""Uploads and results in Gradio's cache folder, which is all that a visitor can fetch or name."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from gradio.utils import get_upload_folder, is_in_or_equal
from PIL import Image

from diffattn.errors import SettingError
from diffattn.images.pictures import is_inline, read_rgba

PREVIEW_SIDE = 768
EXPIRING: set[str] = set()  # Gradio deletes these files when they are old

Upload = dict[str, str]  # its name; its path, unless a recipe only names it; a picture's preview


def folder() -> Path:
    return Path(get_upload_folder()).resolve()


def holds(given: str) -> bool:
    """Return whether a path that a visitor sent names a file in the cache."""
    with contextlib.suppress(OSError, ValueError):
        return is_in_or_equal(path := Path(given).resolve(), folder()) and path.is_file()
    return False


def find(given: str) -> Path:
    """Return a path that a visitor sent, or raise unless it names a file in the cache."""
    if not holds(given):
        raise SettingError(f"The server does not have {Path(given).name!r}. Upload it.")
    return Path(given).resolve()


def new_path(name: str) -> Path:
    """Return a path for a file of this name, in a new folder that nobody can guess."""
    (parent := folder() / secrets.token_hex(16)).mkdir(parents=True)
    expire(parent / name)
    return parent / name


def expire(*paths: Path) -> None:
    """Register `paths` with Gradio's cache cleanup, which deletes them once they are old."""
    EXPIRING.update(map(str, paths))


def save(picture: Image.Image, name: str) -> str:
    """Write a picture to the cache as a PNG, and return its path."""
    picture.save(path := new_path(name), "PNG")
    return str(path)


def save_preview(picture: Image.Image) -> str:
    """Write a small copy of a picture, since browsers show no HEIC or TIFF, and return its path."""
    (small := picture.copy()).thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
    return save(small, "preview.png")


def as_upload(picture: Image.Image, name: str = "picture.png") -> Upload:
    """Write a picture to the cache, and return its name, path and preview, as for an upload."""
    return {"name": name, "path": save(picture, name), "preview": save_preview(picture)}


def upload_of(source: str, is_picture: bool = True) -> Upload:
    """Describe a picture or file of a recipe. One that is not in the cache is only named."""
    if is_inline(source):
        return as_upload(read_rgba(source))
    if not holds(source):
        return {"name": Path(source).name}
    preview = {"preview": save_preview(read_rgba(source))} if is_picture else {}
    return {"name": Path(source).name, "path": source, **preview}


@contextlib.contextmanager
def hiding_folder(path: Path) -> Iterator[None]:
    """Make the errors in this block name the files beside `path` without their folder."""
    try:
        yield
    except SettingError as error:
        raise SettingError(str(error).replace(f"{path.parent}{os.sep}", "")) from None
