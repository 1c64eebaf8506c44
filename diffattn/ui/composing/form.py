"""The page's form, which has a control for each of a recipe's options."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from diffattn.errors import SettingError
from diffattn.recipe import diffusers_features, registry
from diffattn.recipe.diffusers_features import DtypeName
from diffattn.recipe.documents import parse_json
from diffattn.recipe.model import OPTIONS, Recipe
from diffattn.recipe.options import Group, Option
from diffattn.ui.composing.media import Control, Pictures, Sketch, inline_mask, is_at_hand
from diffattn.ui.runner import Runner

GUIDES = ("control", "reference")  # settings of two controls: a picture and its scale
MAPS = "maps"  # the one control that is no setting
# Methods have cards, and a mask is shown as the part that is meant.
_WITHOUT_CONTROL = ("processors", "workflow", "mask_part")


@dataclass
class Plain(Control):
    """A text field, a choice or a switch. Numbers are text, since JavaScript rounds seeds."""

    placeholder: str = "default"
    choices: Sequence[str] = ()
    separator: str = ":"  # of the kind "named": between the chosen name and its typed settings
    is_short: bool = False
    is_offered: bool = True  # if not, it is hidden while it is empty

    def to_browser(self, value: Any) -> Any:
        if self.kind == "switch":
            return value
        if self.name == "size" and value:
            return "x".join(map(str, value))
        return "" if value is None else str(value)

    def from_browser(self, shown: Any) -> Any:
        return shown if self.kind == "switch" else shown.strip() or None


class Listed(Plain):
    """A text field for several entries, between semicolons or as JSON."""

    def to_browser(self, value: Any) -> str:
        if self.name == "args":
            return json.dumps(value, ensure_ascii=False) if value else ""
        if isinstance(value, dict):
            value = [f"{name}={source}" for name, source in value.items()]
        return "; ".join(map(str, value))

    def from_browser(self, shown: Any) -> Any:
        if (text := shown.strip()).startswith("{"):
            return parse_json(text)
        return [each.strip() for each in registry.split(text, ";")]


class Form:
    """Holds a control for each recipe setting except the methods, in collapsible groups."""

    def __init__(self, runner: Runner) -> None:
        self._drawers: dict[Group, list[Control]] = {group: [] for group in Group}
        for name, option in OPTIONS.items():
            if name not in _WITHOUT_CONTROL:
                self._drawers[option.group] += _controls(option, runner.offers.get(name))
        self._drawers[Group.GENERAL] += [Plain(MAPS, "Record word maps", "It is slower.", "switch")]
        self.controls = {each.name: each for some in self._drawers.values() for each in some}
        self.labels = {name: each.label for name, each in self.controls.items()}

    def describe(self) -> list[dict[str, Any]]:
        """Return a dict for each group, with its title and controls, for composer.js to draw."""
        usual = self.to_browser(Recipe())
        return [
            {"title": title, "controls": [x.describe() | {"default": usual[x.name]} for x in some]}
            for title, some in self._drawers.items()
        ]

    def to_browser(self, recipe: Recipe) -> dict[str, Any]:
        """Return what each control shows for a recipe, by name."""
        values: dict[str, Any] = dict(recipe) | {MAPS: True}
        if recipe.mask_part and is_at_hand(recipe.mask):
            values["mask"] = inline_mask(recipe.mask, recipe.mask_part)
        for name in GUIDES:
            guide = values[name]
            values |= {name: guide and guide.image, f"{name}_scale": guide and guide.scale}
        return {name: each.to_browser(values[name]) for name, each in self.controls.items()}


@functools.cache
def _names() -> dict[str, list[str]]:
    """Return the choices of each setting that names a feature of diffusers."""
    from diffusers import AttentionBackendName

    def exists(name: str) -> bool:
        try:
            return name.endswith("Scheduler") or bool(diffusers_features.scheduler(name))
        except SettingError:  # such as a spacing that this sampler lacks
            return False

    return {
        "scheduler": ["", *filter(exists, diffusers_features.schedulers())],
        "guider": ["", *diffusers_features.guider_names()],
        "cache": ["", *diffusers_features.CACHES],
        "quantize": ["", *diffusers_features.QUANTISATIONS],
        "attention": ["", *(x.value for x in AttentionBackendName if not x.endswith("_hub"))],
    }


def _controls(option: Option, offered: Sequence[str] | None) -> Iterator[Control]:
    """Yield an option's controls. `offered` lists its allowed values, or is None for any."""
    name, label, help = option.name, option.label, option.help
    if name in ("prompt", "negative"):
        yield Plain(name, label, "", "lines", option.placeholder)
    elif name == "model":
        yield Plain(name, label, "", "choice", choices=offered or (), is_short=True)
    elif name == "dtype":
        yield Plain(name, label, "", "choice", "automatic", ["", *get_args(DtypeName)])
    elif name == "attention":
        yield Plain(name, label, "", "choice", choices=_names()[name])
    elif name in _names():
        example, separator = (
            ("text_encoder+unet", "@") if name == "quantize" else ("key=value", ":")
        )
        yield Plain(name, label, "", "named", example, _names()[name], separator)
    elif name == "mask":
        yield Sketch(name, label, help, shape="mask")
    elif name in ("image", *GUIDES):
        yield Pictures(name, label, help)
        if name in GUIDES:
            yield Plain(f"{name}_scale", f"Scale of the {name}", placeholder="1")
    elif option.type == list[str]:
        help = help if offered is None else f"On offer: {', '.join(offered) or 'none'}"
        yield Listed(name, label, help, placeholder=option.placeholder, is_offered=offered != [])
    elif offered is not None:
        yield Plain(name, label, "", "choice", "none", ["", *offered], is_offered=bool(offered))
    elif name == "size" or (option.type in (int, float) and option.group != Group.PICTURE):
        yield Plain(name, label, placeholder=option.placeholder, is_short=True)  # no room for help
    else:
        kind = "switch" if option.type is bool else "choice" if option.choices else "text"
        blank = [""] if option.default is None else []
        yield Plain(name, label, help, kind, option.placeholder, [*blank, *option.choices])
