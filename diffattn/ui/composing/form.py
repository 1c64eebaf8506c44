"""The page's controls for everything in a recipe but the settings of its methods."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

from diffattn.images.pictures import inline, is_inline, read_mask
from diffattn.images.reading import Fit, Levels
from diffattn.recipe import catalogue
from diffattn.recipe.documents import parse_json
from diffattn.recipe.features import DtypeName
from diffattn.recipe.model import Recipe
from diffattn.ui.composing.media import Control, Pictures, Sketch
from diffattn.ui.file_store import Shelf
from diffattn.ui.runner import Studio

GUIDES = ("control", "reference")  # settings of two controls: a picture and its scale
MAPS = "maps"  # the one control that is no setting


@dataclass
class Plain(Control):
    """Numbers are text too, since a browser's own cannot hold every seed."""

    kind: str = "text"
    placeholder: str = "default"
    choices: Sequence[str] = ()
    is_short: bool = False
    is_offered: bool = True  # if not, it is hidden while it is empty

    def describe(self) -> dict[str, Any]:
        return dict(vars(self))

    def shown(self, value: Any, shelf: Shelf) -> Any:
        if self.kind == "switch":
            return value
        if self.name == "size" and value:
            return "x".join(map(str, value))
        return "" if value is None else str(value)

    def value(self, shown: Any, shelf: Shelf) -> Any:
        return shown if self.kind == "switch" else shown.strip() or None


class Listed(Plain):
    """Entries between semicolons, or as JSON."""

    def shown(self, value: Any, shelf: Shelf) -> str:
        if self.name == "args":
            return json.dumps(value, ensure_ascii=False) if value else ""
        if isinstance(value, dict):
            value = [f"{name}={source}" for name, source in value.items()]
        return "; ".join(map(str, value))

    def value(self, shown: Any, shelf: Shelf) -> Any:
        if (text := shown.strip()).startswith("{"):
            return parse_json(text)
        return [each.strip() for each in catalogue.split(text, ";")]


class Form:
    def __init__(self, studio: Studio) -> None:
        self._drawers = _drawers(studio)
        self.controls = {each.name: each for some in self._drawers.values() for each in some}

    def describe(self, shelf: Shelf) -> list[dict[str, Any]]:
        usual = self.shown(Recipe(), shelf)
        return [
            {"title": title, "controls": [x.describe() | {"default": usual[x.name]} for x in some]}
            for title, some in self._drawers.items()
        ]

    def shown(self, recipe: Recipe, shelf: Shelf) -> dict[str, Any]:
        values: dict[str, Any] = dict(recipe) | {MAPS: True}
        if recipe.mask_part and is_inline(recipe.mask):  # the page shows the part that is meant
            values["mask"] = inline(read_mask(recipe.mask, part=recipe.mask_part))
        for name in GUIDES:
            guide = values[name]
            values |= {name: guide and guide.image, f"{name}_scale": guide and guide.scale}
        return {name: each.shown(values[name], shelf) for name, each in self.controls.items()}


def _drawers(studio: Studio) -> dict[str, list[Control]]:
    def short(name: str, label: str, placeholder: str = "default") -> Plain:
        return Plain(name, label, placeholder=placeholder, is_short=True)

    def listed(name: str, label: str, example: str, offered: Sequence[str]) -> Listed:
        help = f"On offer: {', '.join(offered) or 'none'}"
        return Listed(name, label, help, placeholder=example, is_offered=bool(offered))

    def choice(name: str, label: str, offered: Sequence[str], blank: str = "none") -> Plain:
        return Plain(name, label, "", "choice", blank, ["", *offered], is_offered=bool(offered))

    return {
        "": [
            Plain("prompt", "Prompt", kind="lines", placeholder="a (red:1.5) circle"),
            Plain("model", "Model", kind="choice", choices=studio.models, is_short=True),
            short("seed", "Seed", "random"),
        ],
        "Size, steps and more": [
            Plain("negative", "Negative prompt", kind="lines", placeholder=""),
            short("size", "Size", "W×H"),
            short("steps", "Steps"),
            short("guidance", "Guidance"),
            short("frames", "Frames"),
            short("fps", "Frame rate"),
            short("true_cfg", "True CFG"),
            Plain("guider", "Guider", "Of a model that has one.", placeholder="apg, or :stop=0.8"),
            Plain("scheduler", "Scheduler", placeholder="DPM++ 2M Karras, or :shift=5"),
            Listed("args", "Other arguments", placeholder="clip_skip=2; prompt_2=an oil painting"),
            listed("loras", "LoRAs", "name:0.5; other", studio.loras),
            listed("embeddings", "Embeddings", "name; other", studio.embeddings),
            choice("dtype", "Precision", get_args(DtypeName), "automatic"),
            Plain("emphasis", "Read weights", "As in (word:1.5). Otherwise it is text.", "switch"),
            Plain("chunks", "Read in chunks", "Otherwise CLIP cuts a long prompt off.", "switch"),
            Plain(MAPS, "Record word maps", "It is slower.", "switch"),
        ],
        "Parts and speed": [
            listed("parts", "Parts", "vae=name; controlnet=name", studio.parts),
            choice("base", "Base of a single file", studio.bases),
            choice("ip_adapter", "IP-Adapter", studio.ip_adapters),
            Plain("quantize", "Quantise", placeholder="nf4, int8 or fp8"),
            Plain("cache", "Cache", placeholder="first-block:threshold=0.1"),
            Plain("attention", "Attention backend"),
            Plain("advised", "Makers' defaults", "For a checkpoint that is known.", "switch"),
        ],
        "Picture and mask": [
            Pictures("image", "Starting picture", "For a workflow, image-to-image or to video."),
            Plain("strength", "Share to redraw", "Of the starting picture, without a workflow."),
            Plain(
                "tidy_pictures",
                "Convert colour profiles",
                "To sRGB.",
                "switch",
            ),
            Plain("fit", "Fit", "For a picture of another shape.", "choice", choices=get_args(Fit)),
            Plain(
                "levels",
                "Levels",
                "Fixed reads a 16-bit picture as 16 bits, however dark it is.",
                "choice",
                choices=get_args(Levels),
            ),
            Sketch("mask", "Mask", "Paint the part to change.", "mask"),
        ],
        "Control and reference": [
            Pictures("control", "Control picture", "For a ControlNet, which is added as a part."),
            Plain("control_scale", "Scale of the control", placeholder="1"),
            Pictures("reference", "Reference picture", "For an IP-Adapter."),
            Plain("reference_scale", "Scale of the reference", placeholder="1"),
        ],
    }
