"""Builds and serves the page: one Gradio component, in which the scripts in `browser` run.

Those scripts hold all that a visitor types, so no answer from the server can overwrite it.
"""

import contextlib
import hmac
import inspect
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gradio as gr

from diffattn.errors import SettingError
from diffattn.extend import Settings, Workflow
from diffattn.recipe import registry, verdicts
from diffattn.ui import file_cache
from diffattn.ui.composing.composition import Composition
from diffattn.ui.composing.controls import controls_of, default_of
from diffattn.ui.composing.form import Form
from diffattn.ui.composing.wording import reword
from diffattn.ui.examples import EXAMPLES
from diffattn.ui.handlers import Handlers
from diffattn.ui.runner import Runner

_BROWSER = Path(__file__).with_name("browser")
_SCRIPTS = ("common.js", "sketch.js", "controls.js", "composer.js", "results.js", "page.js")
_DEMO_WORDS = (
    "The demo models know only red, green, blue and yellow circles, squares and crosses. "
    "Press Generate, or pick an example."
)


@contextlib.contextmanager
def serving(
    runner: Runner,
    host: str = "127.0.0.1",
    port: int | None = None,
    password: str | None = None,
    share: bool = False,
) -> Iterator[gr.Blocks]:
    """Serve the page during this block, by default to this machine alone."""

    def admits(_: str, given: str) -> bool:
        return hmac.compare_digest(given.encode(), str(password).encode())

    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
    with contextlib.ExitStack() as undo:
        # Visitors can fetch whatever lies in Gradio's folder, which other programs share.
        if "GRADIO_TEMP_DIR" not in os.environ:
            os.environ["GRADIO_TEMP_DIR"] = undo.enter_context(tempfile.TemporaryDirectory())
            undo.callback(os.environ.pop, "GRADIO_TEMP_DIR")
        blocks = _build(runner, handlers := Handlers(runner))
        undo.callback(handlers.queue.close)
        try:
            blocks.launch(
                server_name=host,
                server_port=port,
                share=share,
                auth=admits if password else None,
                auth_message="Give any user name, and the password.",
                max_file_size="64mb",
                theme=_theme(),
                head=_head(),
                footer_links=[],
                enable_monitoring=False,
                run_history=False,
                mcp_server=False,
                ssr_mode=False,
                prevent_thread_lock=True,
                quiet=True,
            )
        except OSError:
            raise SettingError(
                f"Cannot listen on {host}{f':{port}' if port else ''}. Choose another port or host."
            ) from None
        undo.callback(blocks.close, verbose=False)
        yield blocks


def _theme() -> gr.Theme:
    fonts = (gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700)), "system-ui", "sans-serif")
    theme = gr.themes.Default(primary_hue="indigo", neutral_hue="slate", font=fonts)
    return theme.set(body_text_color_subdued="*neutral_500", block_info_text_color="*neutral_500")


def _build(runner: Runner, handlers: Handlers) -> gr.Blocks:
    def answer(request: dict[str, Any]) -> dict[str, Any]:
        return handlers.answer(request)

    with gr.Blocks(title="diffattn", delete_cache=(3600, 24 * 3600)) as blocks:
        component = gr.HTML(
            html_template='<div id="page"></div>',
            js_on_load="diffattnPage(element.firstElementChild, props.plan, server, upload)",
            apply_default_css=False,
            server_functions=[answer],
            plan=json.dumps(_plan(runner)),
        )
    component.keep_in_cache.update(file_cache.EXPIRING)  # the examples' pictures
    blocks.temp_file_sets.append(file_cache.EXPIRING)
    return blocks.queue(api_open=False)


def _plan(runner: Runner) -> dict[str, Any]:
    """Return the dict that the page's script starts from.

    It describes the general settings, every processor and workflow, and the examples.
    """
    form = Form(runner)
    examples = {name: x.changed(dtype=runner.default.dtype) for name, x in EXAMPLES.items()}
    first = next(iter(examples.values()))
    is_demo = runner.default.model == first.model
    return {
        "drawers": form.describe(),
        "kinds": {name: describe_card(cls) for name, cls in registry.all_classes().items()},
        "first": Composition.of(first if is_demo else runner.default, form).model_dump(),
        "examples": {name: Composition.of(x, form).model_dump() for name, x in examples.items()},
        "greeting": _DEMO_WORDS if is_demo else "Write a prompt to begin.",
    }


def describe_card(cls: type[Settings]) -> dict[str, Any]:
    """Return a dict of the texts and inputs in the settings panel of a processor or workflow.

    composer.js draws the panel from it.
    """
    summary, _, about = (inspect.getdoc(cls) or "").partition("\n")
    labels = {each.name: each.label for each in controls_of(cls)}
    return {
        "summary": summary,
        "about": reword(about.strip(), labels),
        "verdict": verdicts.summary(cls),
        "is_workflow": issubclass(cls, Workflow),
        "needs": getattr(cls, "needs", ()),
        "main": sum(field.is_required() for field in cls.model_fields.values()) or 1,
        "controls": [
            x.describe()
            | {"help": reword(x.help, labels), "default": x.to_browser(default_of(cls, x.name))}
            for x in controls_of(cls)
        ],
    }


def _head() -> str:
    """Return the HTML for the style and the scripts, which share one scope of their own."""
    scripts = "\n".join((_BROWSER / name).read_text("utf-8") for name in _SCRIPTS)
    style = (_BROWSER / "page.css").read_text("utf-8")
    return f"<style>{style}</style><script>(() => {{\n{scripts}\n}})()</script>"
