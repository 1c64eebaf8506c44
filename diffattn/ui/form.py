"""The page's controls for everything in a recipe but the settings of its methods."""

import json
from collections.abc import Sequence
from typing import Any, get_args

import gradio as gr

from diffattn.errors import SettingError
from diffattn.images.pictures import is_inline
from diffattn.jobs.recipe import Recipe
from diffattn.jobs.recipes import catalogue
from diffattn.jobs.recipes.documents import parse_json
from diffattn.jobs.recipes.dtypes import DtypeName
from diffattn.ui.cards import Card
from diffattn.ui.controls import AUTOMATIC
from diffattn.ui.events import Values
from diffattn.ui.media import Pictures, Sketch
from diffattn.ui.studio import Order, Studio

_USUAL = "default"
_START = Pictures("Starting picture", "For a workflow, or else for image-to-image or to video.")
_GUIDES = {
    "control": Pictures("Control picture", "For a ControlNet, which is added as a part."),
    "reference": Pictures("Reference picture", "For an IP-Adapter."),
}
_MASK = Sketch("Mask", "Paint the part to change.", "mask")


class Form:
    def __init__(self, studio: Studio, first: Recipe) -> None:
        self.fields: dict[str, Any] = {}
        self._first = _shown(first)
        self.prompt = self._text("prompt", "Prompt", "a (red:1.5) circle", lines=2, max_lines=8)
        with gr.Row():
            self._add(gr.Dropdown, "model", "Model", choices=studio.models, scale=2, min_width=120)
            self._text("seed", "Seed", "random")
        with gr.Row(elem_id="actions"):
            self.generate = gr.Button("Generate", variant="primary", scale=2, min_width=120)
            self.cancel = gr.Button("Cancel", min_width=80)
        with gr.Accordion("Size, steps and more", open=False):
            self._text("negative", "Negative prompt", "", max_lines=8)
            with gr.Row():
                self._text("size", "Size", "W×H", elem_id="size")
                self._text("steps", "Steps")
                self._text("guidance", "Guidance")
            with gr.Row():
                self._text("frames", "Frames")
                self._text("fps", "Frame rate")
                self._text("true_cfg", "True CFG")
            self._text("guider", "Guider, of a pipeline that has one", "apg, or :stop=0.8")
            self._text("scheduler", "Scheduler", "DPM++ 2M Karras, or :shift=5")
            self._text("args", "Other arguments", "clip_skip=2; prompt_2=an oil painting")
            offered = f"On offer: {', '.join(studio.loras)}"
            self._text(
                "loras", "LoRAs", "name:0.5; other", info=offered, visible=bool(studio.loras)
            )
            offer = {"choices": studio.embeddings, "visible": bool(studio.embeddings)}
            self._add(gr.CheckboxGroup, "embeddings", "Embeddings", **offer)
            self._add(gr.Dropdown, "dtype", "Precision", choices=[AUTOMATIC, *get_args(DtypeName)])
            self._add(gr.Checkbox, "emphasis", "Read (word:1.5) as a weight")
            self._maps = gr.Checkbox(
                True, label="Record word maps, which is slower", interactive=True
            )
        with gr.Accordion("Parts and speed", open=False):
            offered = f"On offer: {', '.join(studio.parts)}"
            self._text(
                "parts",
                "Parts",
                "vae=name; controlnet=name",
                info=offered,
                visible=bool(studio.parts),
            )
            for name, label, choices in (
                ("base", "Base of a single file", studio.bases),
                ("ip_adapter", "IP-Adapter", studio.ip_adapters),
            ):
                offer = {"choices": ["", *choices], "visible": bool(choices)}
                self._add(gr.Dropdown, name, label, allow_custom_value=True, **offer)
            self._text("quantize", "Quantise", "nf4, int8 or fp8")
            self._text("cache", "Cache", "first-block:threshold=0.1")
            self._text("attention", "Attention backend")
            self._add(gr.Checkbox, "advised", "Default to a known checkpoint's own settings")
        with gr.Accordion("Picture and mask", open=False) as self._drawer:
            self.start = _START.component(None, elem_id="start")
            self.reuse = gr.Button("Use the latest result", size="sm")
            self._text("strength", "Share of it to redraw")
            with gr.Column(visible="hidden", elem_id="mask") as self._masking:
                self._mask = _MASK.component("")
        self._guides: dict[str, tuple[Any, Any]] = {}
        with gr.Accordion("Control and reference", open=False):
            for name, control in _GUIDES.items():
                picture = control.component(None, elem_id=name)
                self._guides[name] = (
                    picture,
                    gr.Number(1, label=f"Scale of the {name}", step=0.1, interactive=True),
                )
        guides = (each for pair in self._guides.values() for each in pair)
        self.inputs = {*self.fields.values(), *guides, self._maps, self.start, self._mask}
        self.suiting = [self._drawer, self._masking]
        self.outputs = [*self.inputs, *self.suiting]

    def suited(self, workflow: str | None) -> dict[Any, Any]:
        """Show what this workflow needs."""
        cls = catalogue.workflow_classes().get(workflow or "")
        has_mask = cls and "mask" in (*cls.needs, *cls.takes)
        return {
            self._drawer: gr.update(open=True) if cls and cls.needs else gr.skip(),
            self._masking: gr.update(visible=True if has_mask else "hidden"),
        }

    def _add(self, kind: Any, name: str, label: str, **options: Any) -> Any:
        self.fields[name] = kind(value=self._first[name], label=label, interactive=True, **options)
        return self.fields[name]

    def _text(self, name: str, label: str, placeholder: str = _USUAL, **options: Any) -> Any:
        options = {"max_lines": 1, "min_width": 80, "placeholder": placeholder} | options
        return self._add(gr.Textbox, name, label, **options)

    def order(self, values: Values, cards: Sequence[Card]) -> Order:
        settings = {name: values[field] for name, field in self.fields.items()}
        settings = {
            name: value.strip() if isinstance(value, str) else value
            for name, value in settings.items()
        }
        if not settings["prompt"]:
            raise SettingError("Write a prompt first.")
        for name in ("loras", "parts", "args"):
            text = settings[name] or ""
            is_json = text.startswith("{")
            settings[name] = (
                parse_json(text) if is_json else [x.strip() for x in catalogue.split(text, ";")]
            )
        for name, (picture, scale) in self._guides.items():
            if image := _GUIDES[name].value(values[picture]):
                settings[name] = {"image": image, "scale": values[scale]}
        settings["dtype"] = None if settings["dtype"] == AUTOMATIC else settings["dtype"]
        settings["processors"] = [card.method() for card in cards if not card.is_workflow]
        settings["workflow"] = next((card.method() for card in cards if card.is_workflow), None)
        settings["image"] = _START.value(values[self.start])
        recipe = Recipe.from_settings({k: v for k, v in settings.items() if v not in ("", None)})
        if recipe.workflow and "mask" in (*recipe.workflow.needs, *recipe.workflow.takes):
            recipe = recipe.changed(mask=_MASK.value(values[self._mask]))
        uploads = frozenset(path for card in cards for path in card.uploads())
        return Order(recipe, uploads, values[self._maps])

    def showing(self, recipe: Recipe) -> dict[Any, Any]:
        """A picture or mask that it only names stays as it is, since the visitor may have that."""
        shown = _shown(recipe)
        workflow = type(recipe.workflow).__name__ if recipe.workflow else None
        updates = {field: shown[name] for name, field in self.fields.items()}
        updates |= self.suited(workflow)
        if not recipe.image or is_inline(recipe.image):
            updates[self.start] = _START.shown(recipe.image)
        if not recipe.mask or is_inline(recipe.mask):
            updates[self._mask] = _MASK.shown(recipe.mask)
        for name, (picture, scale) in self._guides.items():
            guide = getattr(recipe, name)
            updates[scale] = guide.scale if guide else 1
            if not guide or is_inline(guide.image):
                updates[picture] = _GUIDES[name].shown(guide and guide.image)
        return updates | ({self._drawer: gr.update(open=True)} if recipe.image else {})


def _shown(recipe: Recipe) -> dict[str, Any]:
    # As text, since a browser's numbers cannot hold every seed.
    return {name: "" if value is None else str(value) for name, value in recipe} | {
        "size": "x".join(map(str, recipe.size or ())),
        "loras": "; ".join(map(str, recipe.loras)),
        "parts": "; ".join(f"{name}={source}" for name, source in recipe.parts.items()),
        "args": json.dumps(recipe.args, ensure_ascii=False) if recipe.args else "",
        "advised": recipe.advised,
        "embeddings": list(recipe.embeddings),
        "dtype": recipe.dtype or AUTOMATIC,
        "emphasis": recipe.emphasis,
    }
