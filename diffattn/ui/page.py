"""The page: one Gradio component, inside which the scripts in `browser` keep the one state.

Nothing that a visitor types waits for the server, so no answer can overwrite it.
"""

import json
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.utils import get_upload_folder

from diffattn.ui.composing.cards import describe_kinds
from diffattn.ui.composing.composition import Composition
from diffattn.ui.composing.wording import worded
from diffattn.ui.examples import EXAMPLES
from diffattn.ui.file_store import Shelf
from diffattn.ui.handlers import Desk
from diffattn.ui.runner import Studio

_BROWSER = Path(__file__).with_name("browser")
_SCRIPTS = ("common.js", "sketch.js", "controls.js", "composer.js", "results.js", "page.js")
_DEMO_WORDS = (
    "The demo models know only red, green, blue and yellow circles, squares and crosses. "
    "Press Generate, or pick an example."
)


class Page:
    def __init__(self, studio: Studio) -> None:
        expiring: set[str] = set()
        self.desk = Desk(studio, Shelf(get_upload_folder(), expiring))

        def answer(request: dict[str, Any]) -> dict[str, Any]:
            return self.desk.answer(request)

        with gr.Blocks(title="diffattn", delete_cache=(3600, 24 * 3600)) as self.blocks:
            gr.HTML(
                html_template='<div id="page"></div>',
                js_on_load="diffattnPage(element.firstElementChild, props.plan, server, upload)",
                apply_default_css=False,
                server_functions=[answer],
                plan=json.dumps(self._plan(studio)),
            )
        self.blocks.temp_file_sets.append(expiring)
        self.blocks.queue(api_open=False)

    def _plan(self, studio: Studio) -> dict[str, Any]:
        form, lasting = self.desk.form, Shelf(get_upload_folder())
        examples = {name: x.changed(dtype=studio.default.dtype) for name, x in EXAMPLES.items()}
        first = next(iter(examples.values()))
        is_demo = studio.default.model == first.model
        kinds = describe_kinds(lasting)
        for kind in kinds.values():
            labels = {each["name"]: each["label"] for each in kind["controls"]}
            kind["about"] = worded(kind["about"], labels)
            for each in kind["controls"]:
                each["help"] = worded(each["help"], labels)
        return {
            "drawers": form.describe(lasting),
            "kinds": kinds,
            "first": Composition.of(
                first if is_demo else studio.default, form, lasting
            ).model_dump(),
            "examples": {
                k: Composition.of(x, form, lasting).model_dump() for k, x in examples.items()
            },
            "greeting": _DEMO_WORDS if is_demo else "Write a prompt to begin.",
        }


def head() -> str:
    """The style and the scripts, which share one scope of their own."""
    scripts = "\n".join((_BROWSER / name).read_text("utf-8") for name in _SCRIPTS)
    style = (_BROWSER / "page.css").read_text("utf-8")
    return f"<style>{style}</style><script>(() => {{\n{scripts}\n}})()</script>"
