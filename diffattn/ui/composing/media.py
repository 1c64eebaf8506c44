"""Controls for what is drawn or uploaded: regions, masks, pictures and files."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from diffattn.errors import SettingError
from diffattn.images.masks import MaskPart
from diffattn.images.pictures import inline, is_inline, only_inline, read_mask, read_rgba
from diffattn.images.reading import ReadOptions, current_options, using_options
from diffattn.recipe import documents
from diffattn.ui import file_cache
from diffattn.ui.file_cache import Upload


@dataclass
class Control:
    """Converts between a setting, in its JSON form, and what the browser shows and holds."""

    name: str
    label: str
    help: str = ""
    kind: str = "text"  # the method of controls.js that draws it

    def describe(self) -> dict[str, Any]:
        """Return this input widget's public attributes as a dict, for controls.js to draw."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def to_browser(self, value: Any) -> Any:
        """Return what the browser shows for a setting's value."""
        raise NotImplementedError

    def from_browser(self, shown: Any) -> Any:
        """Return the setting's value for what the browser shows, or None if that is empty."""
        raise NotImplementedError


@dataclass
class Sketch(Control):
    """A canvas for boxes and strokes. Its script, sketch.js, holds the setting as JSON."""

    kind: str = "sketch"
    shape: Literal["region", "regions", "mask"] = "region"

    def to_browser(self, value: Any) -> str:
        if self.shape == "mask":
            value = inline_mask(value, is_drawn=is_inline(value)) if is_at_hand(value) else None
        return json.dumps(value, ensure_ascii=False) if value else ""

    def from_browser(self, shown: Any) -> Any:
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
            return inline_mask(value, is_drawn=True) if self.shape == "mask" else value


@dataclass
class Pictures(Control):
    """A control for uploading one picture or several."""

    kind: str = "pictures"
    are_several: bool = False

    def to_browser(self, value: Any) -> list[Upload]:
        return [
            *map(file_cache.upload_of, (value if self.are_several else [value]) if value else ())
        ]

    def from_browser(self, shown: Any) -> Any:
        pictures = [_as_inline(_found(each), current_options()) for each in shown]
        return (pictures if self.are_several else pictures[0]) if pictures else None


@dataclass
class File(Control):
    """A control for uploading a file of weights or thresholds."""

    kind: str = "file"

    def to_browser(self, value: Any) -> list[Upload]:
        return [file_cache.upload_of(str(value), is_picture=False)] if value else []

    def from_browser(self, shown: Any) -> Path | None:
        return _found(shown[0]) if shown else None


def is_at_hand(picture: str | None) -> bool:
    """Return whether a recipe's picture is embedded or uploaded, and not only named."""
    return bool(picture and (is_inline(picture) or file_cache.holds(picture)))


def _found(upload: Upload) -> Path:
    if "path" not in upload:
        raise SettingError(f"The recipe names {upload['name']!r}. Upload that here, or remove it.")
    return file_cache.find(upload["path"])


@functools.lru_cache(maxsize=8)  # it is asked for at every keystroke, and an upload never changes
def _as_inline(path: Path, terms: ReadOptions) -> str:
    with file_cache.hiding_folder(path), using_options(terms):
        return inline(read_rgba(path))


def inline_mask(source: Any, part: MaskPart | None = None, is_drawn: bool = False) -> str:
    """Return a mask as the text of a black and white PNG, which is how sketch.js holds it."""
    return inline(read_mask(source, part=part, is_drawn=is_drawn).convert("1"))
