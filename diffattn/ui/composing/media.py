"""Controls for what is drawn or uploaded: regions, masks, pictures and files."""

import contextlib
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from diffattn.errors import SettingError
from diffattn.images.masks import MaskPart
from diffattn.images.pictures import inline, is_inline, only_inline, read_mask, read_rgba
from diffattn.images.reading import ReadOptions, current_options, using_options
from diffattn.recipe import documents
from diffattn.ui.file_store import Shelf

PREVIEW_SIDE = 768

Upload = dict[str, str]  # its name; its path, unless a recipe only names it; a picture's preview


@dataclass
class Control:
    """Converts between a setting, in its JSON form, and what the browser shows and holds."""

    name: str
    label: str
    help: str = ""

    def describe(self) -> dict[str, Any]:
        """For controls.js, which draws it."""
        return {"name": self.name, "label": self.label, "help": self.help}

    def shown(self, value: Any, shelf: Shelf) -> Any:
        raise NotImplementedError

    def value(self, shown: Any, shelf: Shelf) -> Any:
        """None if it is empty."""
        raise NotImplementedError


@dataclass
class Sketch(Control):
    """Boxes and strokes, drawn by sketch.js, which holds the setting as JSON."""

    shape: Literal["region", "regions", "mask"] = "region"

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"kind": "sketch", "shape": self.shape}

    def shown(self, value: Any, shelf: Shelf) -> str:
        if self.shape == "mask":
            value = _as_mask(value, is_drawn=True) if is_inline(value) else None
        return json.dumps(value, ensure_ascii=False) if value else ""

    def value(self, shown: Any, shelf: Shelf) -> Any:
        if not shown.strip():
            return None
        try:
            value = documents.parse_json(shown)
        except SettingError as error:
            raise SettingError(f"Its JSON cannot be read. Mend it, or draw anew. {error}") from None
        if self.shape == "regions" and isinstance(value, dict):
            if "" in value:
                raise SettingError(f"One of the {self.label} has no phrase. Say what is there.")
            if bare := [phrase for phrase, region in value.items() if region is None]:
                raise SettingError(f"{bare[0]!r} has no place yet. Choose it and draw one.")
        with only_inline():
            return _as_mask(value, is_drawn=True) if self.shape == "mask" else value


@dataclass
class Pictures(Control):
    are_several: bool = False

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"kind": "pictures", "are_several": self.are_several}

    def shown(self, value: Any, shelf: Shelf) -> list[Upload]:
        return [
            shelved(read_rgba(each), shelf) if is_inline(each) else {"name": Path(each).name}
            for each in (value if self.are_several else value and [value]) or ()
        ]

    def value(self, shown: Any, shelf: Shelf) -> Any:
        pictures = [_as_inline(_found(each, shelf), current_options()) for each in shown]
        return (pictures if self.are_several else pictures[0]) if pictures else None


@dataclass
class File(Control):
    """Weights or thresholds."""

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"kind": "file"}

    def shown(self, value: Any, shelf: Shelf) -> list[Upload]:
        return [{"name": Path(value).name}] if value else []

    def value(self, shown: Any, shelf: Shelf) -> Path | None:
        return _found(shown[0], shelf) if shown else None


def shelved(picture: Image.Image, shelf: Shelf, name: str = "picture.png") -> Upload:
    return {"name": name, "path": shelf.put(picture, name), "preview": _preview(picture, shelf)}


def uploaded_picture(path: Path, shelf: Shelf) -> Upload:
    """With a preview as the model will get it, since browsers cannot show HEIC or TIFF."""
    return {"name": path.name, "path": str(path), "preview": _preview(read_rgba(path), shelf)}


def uploaded_mask(path: Path, part: MaskPart | None) -> str:
    return _as_mask(path, part)


@contextlib.contextmanager
def by_bare_name(path: Path) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise SettingError(str(error).replace(str(path), path.name)) from None


def _found(upload: Upload, shelf: Shelf) -> Path:
    if "path" not in upload:
        raise SettingError(f"The recipe names {upload['name']!r}. Upload that here, or remove it.")
    return shelf.find(upload["path"])


def _preview(picture: Image.Image, shelf: Shelf) -> str:
    (small := picture.copy()).thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
    return shelf.put(small, "preview.png")


@functools.lru_cache(maxsize=8)  # it is asked for at every keystroke, and an upload never changes
def _as_inline(path: Path, terms: ReadOptions) -> str:
    with by_bare_name(path), using_options(terms):
        return inline(read_rgba(path))


def _as_mask(source: Any, part: MaskPart | None = None, is_drawn: bool = False) -> str:
    return inline(read_mask(source, part=part, is_drawn=is_drawn).convert("1"))
