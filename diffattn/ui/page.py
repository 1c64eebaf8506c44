"""The page's layout, and what its buttons do."""

import functools
import traceback
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gradio as gr

from diffattn.errors import DiffAttnError, SettingError
from diffattn.images.pictures import only_inline
from diffattn.jobs.recipe import Recipe
from diffattn.jobs.recipes.formats import VIDEO_SUFFIXES, as_text
from diffattn.ui import snippets
from diffattn.ui.cards import Revision, Stack, cards_of, revision
from diffattn.ui.events import QUICK, Values
from diffattn.ui.examples import EXAMPLES
from diffattn.ui.form import Form
from diffattn.ui.results import Results, notice
from diffattn.ui.studio import Cancelled, Order, Studio, files_of, for_keeping

MOST_WAITING = 64
_DEMO_WORDS = (
    "The demo models know only red, green, blue and yellow circles, squares and crosses. "
    "Press Generate, or pick an example."
)
_DOWNLOAD = """text => text && Object.assign(document.createElement("a"), {
    href: URL.createObjectURL(new Blob([text])), download: "recipe.yaml"}).click()"""
# Where the browser forbids this, the text is still shown.
_COPY = "text => { text && navigator.clipboard?.writeText(text).catch(() => {}) }"
_EXPORTS: dict[str, tuple[Callable[[Recipe], str], str, str]] = {
    "Save recipe": (functools.partial(as_text, suffix=".yaml"), "yaml", _DOWNLOAD),
    "Copy as Python": (snippets.as_python, "python", _COPY),
    "Copy as command": (snippets.as_command, "shell", _COPY),
}


class Page:
    """One object serves all visitors, so whatever is theirs lives in a gr.State."""

    def __init__(self, studio: Studio) -> None:
        self._studio = studio
        self._orders: weakref.WeakValueDictionary[str | None, Order] = weakref.WeakValueDictionary()
        with gr.Blocks(title="diffattn", delete_cache=(3600, 24 * 3600)) as self.blocks:
            self._lay_out()
            self._connect()
        self.blocks.queue(max_size=MOST_WAITING, api_open=False)

    def _lay_out(self) -> None:
        studio = self._studio
        example = next(iter(EXAMPLES.values()))
        is_demo = studio.default.model == example.model
        first = example.changed(dtype=studio.default.dtype) if is_demo else studio.default
        self._cards = gr.State(Revision(0, cards_of(first)))
        self._order = gr.State()
        with gr.Row(elem_id="top"):
            gr.Markdown("# diffattn", elem_id="name")
            gr.Markdown("Examples", elem_classes="hint")
            self._examples = {_small_button(name): each for name, each in EXAMPLES.items()}
        with gr.Row():
            with gr.Column(scale=2, min_width=320):
                self._form = Form(studio, first)
                triggers = [self.blocks.load, self._cards.change]
                gr.render(self._cards, triggers, show_progress="hidden")(self._draw_stack)
            with gr.Column(scale=3, min_width=320, elem_id="results"):
                self._results = Results(_DEMO_WORDS if is_demo else "Write a prompt to begin.")
                with self._results.tabs, gr.Tab("Recipe", render_children=True):
                    with gr.Row():
                        self._exporters = {gr.Button(name, size="md"): name for name in _EXPORTS}
                    self._code = gr.Code(
                        show_label=False,
                        wrap_lines=True,
                        max_lines=20,
                        visible="hidden",
                        elem_id="code",
                    )
                    self._drop = gr.File(
                        label="Load a recipe or an earlier output. For a video, drop its .json",
                        file_count="multiple",
                        height=160,
                        elem_id="drop",
                    )

    def _connect(self) -> None:
        form, status = self._form, self._results.status
        filled = [*form.outputs, self._cards, status]
        self._drop.upload(self._load, [self._drop, self._cards], [*filled, self._drop], **QUICK)
        for button, recipe in self._examples.items():
            run = self._example_runner(recipe)
            button.click(run, [self._cards], [*filled, self._order], **QUICK)
        self._results.offer_latest(form.reuse, form.start)
        self._order.change(
            self._run,
            self._order,
            self._results.outputs,
            show_progress_on=status,
            concurrency_limit=1,
            trigger_mode="always_last",
            api_visibility="private",
        )
        form.cancel.click(self._cancel, outputs=status, queue=False, **QUICK)
        self.blocks.unload(self._leave)

    def _draw_stack(self, current: Revision) -> None:
        """Runs again whenever the cards change, and with it the events that read them."""
        stack, form, status = Stack(current.cards, self._cards), self._form, self._results.status
        inputs = stack.inputs | form.inputs

        def place_order(values: Values, request: gr.Request) -> dict[Any, Any]:
            try:
                return self._placed(form.order(values, stack.read(values)), request)
            except DiffAttnError as error:
                return self._failed(error)

        def export(name: str, values: Values) -> dict[Any, Any]:
            write, language, _ = _EXPORTS[name]
            try:
                order = form.order(values, stack.read(values))
            except DiffAttnError as error:
                return self._failed(error) | {self._code: ""}
            text = write(for_keeping(order.recipe))
            return {self._code: gr.update(value=text, language=language, visible=True)}

        triggers = [form.generate.click, form.prompt.submit]
        gr.on(triggers, place_order, inputs, [self._order, status], **QUICK)
        stack.on_workflow(form.suited, form.suiting)
        for button, name in self._exporters.items():
            event = button.click(
                functools.partial(export, name), inputs, [self._code, status], **QUICK
            )
            event.then(None, self._code, js=_EXPORTS[name][2])

    def _failed(self, error: Exception) -> dict[Any, Any]:
        return {self._results.status: notice(str(error), "error")}

    def _placed(self, order: Order, request: gr.Request) -> dict[Any, Any]:
        """A visitor's new order replaces their last."""
        self._leave(request)
        self._orders[request.session_hash] = order
        return {self._order: order, self._results.status: notice("Working…")}

    def _run(self, order: Order, progress: gr.Progress = gr.Progress()) -> dict[Any, Any]:  # noqa: B008
        if order.is_over:  # it replaced one that was waiting, and ran in that one's turn
            return {self._results.status: gr.skip()}
        try:
            return self._results.showing(self._studio.compare(order, progress))
        except Cancelled:
            return {self._results.status: notice("Cancelled.")}
        except DiffAttnError as error:
            return self._failed(error)
        except Exception as error:  # whatever a pipeline does, the page stays usable
            traceback.print_exc()
            return self._failed(
                SettingError(f"The model failed with {type(error).__name__}. See the server's log.")
            )
        finally:
            order.is_over = True

    def _cancel(self, request: gr.Request) -> Any:
        order = self._orders.get(request.session_hash)
        self._leave(request)
        return notice("Cancelled.") if order and not order.is_over else gr.skip()

    def _leave(self, request: gr.Request) -> None:
        if order := self._orders.pop(request.session_hash, None):
            order.is_cancelled = True

    def _filled(self, recipe: Recipe, last: Revision) -> dict[Any, Any]:
        cards = revision(cards_of(recipe), last)
        return self._form.showing(recipe) | {self._cards: cards}

    def _example_runner(self, example: Recipe) -> Callable[..., dict[Any, Any]]:
        def run(last: Revision, request: gr.Request) -> dict[Any, Any]:
            own = example.changed(dtype=self._studio.default.dtype).model_copy(deep=True)
            placed = self._placed(Order(own), request)
            return self._filled(own, last) | placed

        return run

    def _load(self, uploads: list[str], last: Revision) -> dict[Any, Any]:
        paths = [path for path in map(Path, uploads) if path.suffix.lower() not in VIDEO_SUFFIXES]
        try:
            if len(paths) != 1:
                raise SettingError("Drop one recipe or picture, or the .json beside a video.")
            with only_inline():
                recipe = Recipe.read(paths[0])
            self._studio.vet_models(recipe)
            filled = self._filled(recipe, last)
        except DiffAttnError as error:
            reason = str(error).replace(str(paths[0]), paths[0].name) if paths else str(error)
            return self._failed(SettingError(reason)) | {self._drop: None}
        names = ", ".join(Path(each).name for each in files_of(recipe))
        status = notice(f"Loaded {paths[0].name}." + f" It needs {names} uploaded." * bool(names))
        return filled | {self._results.status: status, self._drop: None}


def _small_button(label: str) -> gr.Button:
    return gr.Button(label, size="sm", scale=0, min_width=0)
