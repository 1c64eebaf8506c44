"""Builds and serves the page: one Gradio component, in which the scripts in `browser` run.

Those scripts hold all that a visitor types, so no answer from the server can overwrite it.
"""

import contextlib
import hmac
import inspect
import json
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI

from diffattn.errors import SettingError
from diffattn.extend import Settings, Sparse, Workflow
from diffattn.recipe import registry, verdicts
from diffattn.recipe.model import Recipe
from diffattn.ui import file_cache
from diffattn.ui.composing.composition import Composition
from diffattn.ui.composing.controls import controls_of, default_of
from diffattn.ui.composing.form import MAPS, Form
from diffattn.ui.composing.wording import reword
from diffattn.ui.endpoint import add_endpoint
from diffattn.ui.examples import EXAMPLES
from diffattn.ui.handlers import Handlers
from diffattn.ui.job_queue import MOST_WAITING
from diffattn.ui.runner import Runner

_BROWSER = Path(__file__).with_name("browser")
_SCRIPTS = ("common.js", "sketch.js", "controls.js", "composer.js", "results.js", "page.js")
_DAILY = (3600, 24 * 3600)  # every hour, Gradio deletes the files that are a day old


def mount(
    app: FastAPI, path: str, runner: Runner, password: str | None = None, **options: Any
) -> FastAPI:
    """Serve the page and its `/generate` endpoint under `path` of a FastAPI app, and return that.

    `options` go to `gradio.mount_gradio_app`. The model is loaded now, so that mistakes show early.
    """
    runner.pipeline(runner.default)
    blocks, shared = _build(runner, Handlers(runner), password)
    return gr.mount_gradio_app(app, blocks, path, **shared | options)


@contextlib.contextmanager
def serving(
    runner: Runner,
    host: str = "127.0.0.1",
    port: int | None = None,
    password: str | None = None,
    share: bool = False,
) -> Iterator[gr.Blocks]:
    """Serve the page during this block, by default to this machine alone."""
    with contextlib.ExitStack() as undo:
        # Visitors can fetch whatever lies in Gradio's folder, which other programs share.
        if "GRADIO_TEMP_DIR" not in os.environ:
            os.environ["GRADIO_TEMP_DIR"] = undo.enter_context(tempfile.TemporaryDirectory())
            undo.callback(os.environ.pop, "GRADIO_TEMP_DIR")
        blocks, shared = _build(runner, handlers := Handlers(runner), password)
        undo.callback(handlers.queue.close)  # even if open connections hold up the server's end
        try:
            address: dict[str, Any] = {"server_name": host, "server_port": port, "share": share}
            blocks.launch(**address, **shared, prevent_thread_lock=True, quiet=True)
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


def _build(
    runner: Runner, handlers: Handlers, password: str | None
) -> tuple[gr.Blocks, dict[str, Any]]:
    """Return the Gradio app, and the options with which it is launched or mounted."""
    if password == "":
        raise SettingError("The password is empty. Give one, or leave it out.")

    def answer(request: dict[str, Any]) -> dict[str, Any]:
        return handlers.answer(request)

    def admits(_: str, given: str) -> bool:
        return hmac.compare_digest(given.encode(), str(password).encode())

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with contextlib.closing(handlers.queue):
            yield

    with gr.Blocks(title="diffattn", analytics_enabled=False, delete_cache=_DAILY) as blocks:
        component = gr.HTML(
            html_template='<div id="page"></div>',
            js_on_load="diffattnPage(element.firstElementChild, props.plan, server, upload)",
            apply_default_css=False,
            server_functions=[answer],
            plan=json.dumps(_plan(runner)),
        )
        add_endpoint(blocks, runner, handlers.queue)
    component.keep_in_cache.update(file_cache.EXPIRING)  # the examples' pictures
    blocks.temp_file_sets.append(file_cache.EXPIRING)
    return blocks.queue(api_open=False, max_size=MOST_WAITING), {
        "auth": admits if password else None,
        "auth_message": "Give any user name, and the password.",
        "max_file_size": "64mb",
        "theme": _theme(),
        "head": _head(),
        "footer_links": [],
        "app_kwargs": {"lifespan": lifespan},
        **dict.fromkeys(("enable_monitoring", "run_history", "mcp_server", "ssr_mode"), False),
        "show_error": False,  # an error that is not ours may name the server's folders
    }


def _plan(runner: Runner) -> dict[str, Any]:
    """Return the dict that the page's script starts from.

    It describes the general settings, every processor and workflow, and the examples.
    """
    form = Form(runner)

    def composed(recipe: Recipe) -> dict[str, Any]:
        composition = Composition.of(recipe.changed(dtype=runner.default.dtype), form)
        # Recording would hide the time that a sparse method saves.
        composition.fields[MAPS] = not any(isinstance(x, Sparse) for x in recipe.processors)
        return composition.model_dump()

    examples = {name: composed(recipe) for name, recipe in EXAMPLES.items()}
    first, *_ = examples.values()
    is_for_this_model = first["fields"]["model"] == runner.default.model
    return {
        "drawers": form.describe(),
        "kinds": {name: describe_card(cls) for name, cls in registry.all_classes().items()},
        "groups": verdicts.groups(),
        "first": first if is_for_this_model else composed(runner.default),
        "examples": examples,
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
