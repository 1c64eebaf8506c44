"""The half of the page that shows a comparison."""

import dataclasses
import html
import secrets
import tempfile
from pathlib import Path
from typing import Any

import gradio as gr
from PIL import Image

from diffattn.images.sheet import side_by_side
from diffattn.jobs.outputs import saving
from diffattn.jobs.outputs.result import Result
from diffattn.ui.events import QUICK
from diffattn.ui.studio import Comparison

SMALL = 384  # pixels; anything smaller is enlarged without smoothing
_NO_PATTERN = "Add a sparse processor such as Piecewise. If it stayed dense, the report says why."
_PATTERN = (
    "The last sparse call, one square per head: blocks of queries down, blocks of keys across. "
    "Indigo pairs were exact and grey ones approximated. Amber is text, which is always exact."
)


def notice(text: str, kind: str = "") -> str:
    """Text as the status line's HTML. Gradio's templates give $ and { a meaning too."""
    escaped = html.escape(text).replace("$", "&#36;").replace("{", "&#123;")
    return f'<p role="status" class="{kind}">{escaped}</p>'


@dataclasses.dataclass(eq=False)
class _Shown:
    """A visitor's latest comparison. Its folder is removed with it."""

    comparison: Comparison
    folder: tempfile.TemporaryDirectory[str]


class _Side:
    """A picture or a video, under its title."""

    def __init__(self, name: str, title: str, height: int, visible: bool = True) -> None:
        self._height = height
        common: dict[str, Any] = {
            "label": title,
            "show_label": False,
            "height": height,
            "interactive": False,
        }
        with gr.Column(min_width=140, elem_id=name, elem_classes="side", visible=visible) as column:
            title_line = gr.Markdown(f"**{title}**")
            picture = gr.Image(buttons=["download", "fullscreen"], **common)
            video = gr.Video(autoplay=True, loop=True, buttons=[], visible=False, **common)
        self.column, self.title, self._picture, self._video = column, title_line, picture, video
        self.outputs = [column, title_line, picture, video]

    def showing(self, frames: list[Image.Image], result: Result, folder: str) -> dict[Any, Any]:
        """Several outputs come as a strip, which gets a row of its own."""
        zoom, file = max(1, SMALL // min(frames[0].size)), _new_path(folder, result)
        if result.is_video:  # before encoding, which would blur small frames' colours
            size = (frames[0].width * zoom, frames[0].height * zoom)
            frames = [frame.resize(size, Image.Resampling.NEAREST) for frame in frames]
        saving.write(frames, result.recipe, file, sound=result.sound)
        pair = (self._picture, self._video)
        shown, hidden = pair[::-1] if result.is_video else pair
        classes = ["result", *["crisp"] * (zoom > 1), *["strip"] * bool(result.later)]
        height = self._height // 2 if result.later else self._height
        return {
            shown: gr.update(value=str(file), visible=True, elem_classes=classes, height=height),
            hidden: gr.update(value=None, visible=False),
        }

    def cleared(self) -> dict[Any, Any]:
        return {self._picture: None, self._video: None}


def _pair(name: str, height: int) -> list[_Side]:
    return [_Side(f"{name}-{title.lower()}", title, height) for title in ("Plain", "Processed")]


def _new_path(folder: str, result: Result) -> Path:
    name = f"{saving.slug(result.recipe.prompt or '')}-{result.recipe.seed}{result.suffix}"
    return Path(folder, secrets.token_hex(8), name)


class Results:
    def __init__(self, greeting: str) -> None:
        self._shown = gr.State()
        self.status = gr.HTML(notice(greeting), elem_id="status", padding=False)
        with gr.Row(elem_classes="sides"):
            self._extras = _Side("result-extras", "", 340, visible=False)
            self._pictures = _pair("result", 340)
        with gr.Tabs() as self.tabs:
            with gr.Tab("Word maps", render_children=True):
                gr.Markdown("Click a word to see where it is attended to.", elem_classes="hint")
                self._words = gr.Radio(
                    [],
                    label="Click a word for its heat map",
                    container=False,
                    show_label=False,
                    elem_id="words",
                )
                with gr.Row(elem_classes="sides"):
                    self._maps = _pair("map", 240)
            with gr.Tab("Sparse pattern", render_children=True):
                self._legend = gr.Markdown(_NO_PATTERN, elem_classes="hint")
                self._pattern = gr.Image(
                    show_label=False, container=False, format="png", buttons=[], elem_id="pattern"
                )
            with gr.Tab("Report", render_children=True):
                self._report = gr.Code(
                    show_label=False, show_line_numbers=False, interactive=False, elem_id="report"
                )
            with gr.Tab("Files", render_children=True):
                self._files = gr.File(
                    label="The processed output, with its recipe",
                    interactive=False,
                    elem_id="files",
                )
        of_maps = [each for side in self._maps for each in side.outputs]
        of_pictures = [each for side in (self._extras, *self._pictures) for each in side.outputs]
        own = [self._shown, self.status, self._words, self._legend, self._pattern, self._report]
        self.outputs = [*own, self._files, *of_maps, *of_pictures]
        self._words.input(self._maps_of, [self._shown, self._words], of_maps, **QUICK)

    def offer_latest(self, button: gr.Button, picture: gr.Image) -> None:
        """Let the button copy the processed picture, or a video's last frame."""

        def latest(shown: _Shown | None) -> dict[Any, Any]:
            if shown is None:
                return {self.status: notice("There is no result yet. Generate one.", "error")}
            return {picture: shown.comparison.processed.result.frames[-1]}

        button.click(latest, self._shown, [picture, self.status], **QUICK)

    def showing(self, comparison: Comparison) -> dict[Any, Any]:
        plain, processed = comparison.plain, comparison.processed
        shown = _Shown(comparison, tempfile.TemporaryDirectory())
        folder = shown.folder.name
        files = processed.result.save(_new_path(folder, processed.result))
        files += sorted(files[0].parent.glob("*.json"))
        words, pattern = comparison.labels(), comparison.pattern.picture()
        word = next((each for each in words if len(each) > 2), words[0] if words else None)
        times = (
            "Nothing acts on the picture, so both sides are the same."
            if plain is processed
            else f"Plain took {plain.seconds:.1f} s and processed {processed.seconds:.1f} s."
        )
        idle = [each.processor for each in processed.result.report.entries if not each.steps]
        if idle:
            times += f" {' and '.join(idle)} did nothing; the report says why."
        return {
            self._shown: shown,
            self.status: notice(f"Seed {plain.result.recipe.seed}. {times} {comparison.note}"),
            self._words: gr.update(choices=words, value=word),
            self._legend: _PATTERN if pattern else _NO_PATTERN,
            self._pattern: pattern,
            self._report: str(processed.result.report),
            self._files: [str(file) for file in files],
            **self._pictures[0].showing(plain.result.strip(), plain.result, folder),
            **self._pictures[1].showing(processed.result.strip(), processed.result, folder),
            **self._extras_of(processed.result, folder),
            **self._maps_of(shown, word),
        }

    def _extras_of(self, result: Result, folder: str) -> dict[Any, Any]:
        side = self._extras
        if not result.extras:
            return {side.column: gr.update(visible=False), **side.cleared()}
        return {
            side.column: gr.update(visible=True),
            side.title: f"**{', '.join(result.extras).capitalize()}**",
            **side.showing(side_by_side([*result.extras.values()]), result, folder),
        }

    def _maps_of(self, shown: _Shown | None, label: str | None) -> dict[Any, Any]:
        if shown is None or label not in shown.comparison.labels():
            return self._maps[0].cleared() | self._maps[1].cleared()
        updates: dict[Any, Any] = {}
        for place, side in zip(self._maps, shown.comparison[:2], strict=True):
            overlay = side.result.strip(*side.maps[label])
            updates |= place.showing(overlay, side.result, shown.folder.name)
        return updates
