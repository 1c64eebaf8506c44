"""The folder of uploads and results. It is all that a visitor can fetch or point at."""

import secrets
from pathlib import Path

from PIL import Image

from diffattn.errors import SettingError


class Shelf:
    def __init__(self, folder: str | Path, expiring: set[str] | None = None) -> None:
        """Gradio deletes the files in `expiring` when they are old."""
        self.folder = Path(folder).resolve()
        self._expiring = set() if expiring is None else expiring

    def find(self, given: str) -> Path:
        """The browser holds the paths of its uploads, so any path may come back."""
        path = Path(given).resolve()
        if not (path.is_relative_to(self.folder) and path.is_file()):
            raise SettingError(f"The server does not have {Path(given).name!r}. Upload it.")
        return path

    def new_path(self, name: str) -> Path:
        (folder := self.folder / secrets.token_hex(16)).mkdir(parents=True)
        self.expire(folder / name)
        return folder / name

    def expire(self, *paths: Path) -> None:
        self._expiring.update(map(str, paths))

    def put(self, picture: Image.Image, name: str) -> str:
        picture.save(path := self.new_path(name), "PNG")
        return str(path)
