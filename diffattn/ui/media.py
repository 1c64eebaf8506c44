"""Controls for what is drawn or uploaded: regions, masks, pictures and files."""

import html
import json
from pathlib import Path
from typing import Any, Literal

import gradio as gr

from diffattn.errors import SettingError
from diffattn.images.pictures import inline, is_inline, only_inline, read_mask, read_rgba
from diffattn.jobs.recipes import documents
from diffattn.ui.events import QUICK


class Sketch:
    """Boxes and strokes, drawn by sketch.js, which holds the setting as JSON."""

    def __init__(self, name: str, help: str | None, kind: Literal["region", "regions", "mask"]):
        self.name, self._help, self._kind = name, help or "", kind

    def component(self, shown: Any) -> Any:
        sketch = gr.HTML(
            shown,
            label=self.name,
            html_template="<diffattn-sketch></diffattn-sketch>",
            js_on_load="element.querySelector('diffattn-sketch').connect(props, watch)",
            apply_default_css=False,
            elem_classes="sketch",
            kind=self._kind,
            help=self._help,
        )
        if self._kind != "regions":
            button = gr.UploadButton("Upload a mask", size="sm", elem_classes="mask-upload")
            button.upload(_uploaded_mask, button, sketch, **QUICK)
        return sketch

    def shown(self, value: Any) -> str:
        if self._kind == "mask":
            value = _as_mask(value) if is_inline(value) else None
        return json.dumps(value) if value else ""

    def value(self, shown: Any) -> Any:
        if not shown:
            return None
        value = documents.parse_json(shown)
        if self._kind == "regions" and isinstance(value, dict):
            if "" in value:
                raise SettingError(f"One of the {self.name} has no phrase. Say which words it is.")
            if bare := [phrase for phrase, region in value.items() if region is None]:
                raise SettingError(f"{bare[0]!r} has no place yet. Choose it and draw one.")
        with only_inline():
            return _as_mask(value) if self._kind == "mask" else value


def _as_mask(source: Any) -> str:
    return inline(read_mask(source).convert("1"))


def _uploaded_mask(path: str) -> str:
    try:
        return json.dumps(_as_mask(path))
    except SettingError as error:
        reason = str(error).replace(path, Path(path).name)
        raise gr.Error(html.escape(reason), print_exception=False) from None


class Pictures:
    """One picture or several. They are read from the uploaded files, which Gradio would flatten."""

    def __init__(self, name: str, help: str | None, are_several: bool = False) -> None:
        self.name, self._help, self._are_several = name, help or "", are_several

    def component(self, shown: Any, **options: Any) -> Any:
        gr.Markdown(self._help, elem_classes="hint")
        common: dict[str, Any] = {
            "label": self.name,
            "type": "filepath",
            "format": "png",
            "sources": ["upload"],
            "height": 200,
            "buttons": [],
            "interactive": True,
            "elem_classes": "picture",
        }
        if self._are_several:
            return gr.Gallery(shown, columns=4, allow_preview=False, **common, **options)
        return gr.Image(shown, image_mode=None, **common, **options)

    def shown(self, value: Any) -> Any:
        """Never a path, whose file Gradio would serve."""
        if self._are_several:
            return [read_rgba(each) for each in value or () if is_inline(each)] or None
        return read_rgba(value) if is_inline(value) else None

    def value(self, shown: Any) -> Any:
        if not shown:
            return None
        if self._are_several:  # a gallery gives each with its caption
            return [self._read(each[0] if isinstance(each, tuple) else each) for each in shown]
        return self._read(shown)

    def _read(self, source: Any) -> str:
        try:
            return inline(read_rgba(source))
        except SettingError as error:
            raise SettingError(str(error).replace(str(source), Path(source).name)) from None


class File:
    """Weights or thresholds."""

    def __init__(self, name: str, help: str | None) -> None:
        self.name, self._help = name, help or ""

    def component(self, shown: Any) -> Any:
        gr.Markdown(self._help, elem_classes="hint")
        return gr.File(shown, label=self.name, height=120, interactive=True)

    def shown(self, value: Any) -> None:
        """Never a path, whose file Gradio would serve."""

    def value(self, shown: Any) -> Path | None:
        return Path(shown) if shown else None
