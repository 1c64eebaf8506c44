"""A control for any setting of any method, chosen by the setting's type.

Each converts between the setting, in its JSON form, and what the visitor sees and gives.
"""

import contextlib
import functools
import json
from pathlib import Path
from typing import Any

import gradio as gr
from pydantic import PydanticUserError, TypeAdapter

from diffattn.core.vocabulary.settings import Settings
from diffattn.errors import SettingError
from diffattn.images.pictures import PICTURE
from diffattn.images.regions import Region
from diffattn.jobs.recipes import catalogue, documents
from diffattn.ui.media import File, Pictures, Sketch

AUTOMATIC = "automatic"


@functools.cache
def controls_of(cls: type[Settings]) -> "list[Typed | Sketch | Pictures | File]":
    return [_control(cls, name) for name in catalogue.setting_names(cls)]


def _control(cls: type[Settings], name: str) -> "Typed | Sketch | Pictures | File":
    field = cls.model_fields[name]
    types, help = catalogue.types_in(cls, name), field.description
    if Region in types and tuple not in types:
        return Sketch(name, help, "regions" if dict in types else "region")
    if PICTURE in types and dict not in types:
        are_several = tuple in types or list in types
        is_mask = name == "mask" and not are_several
        return Sketch(name, help, "mask") if is_mask else Pictures(name, help, are_several)
    if field.annotation in (Path, Path | None):
        return File(name, help)
    return Typed(cls, name)


def default_of(cls: type[Settings], name: str) -> Any:
    field = cls.model_fields[name]
    if field.is_required():
        return None
    value = field.get_default(call_default_factory=True)
    if isinstance(value, Region):
        return value.stored()
    return TypeAdapter(Any).dump_python(value, mode="json")


class Typed:
    """Text, a number or a choice."""

    def __init__(self, cls: type[Settings], name: str) -> None:
        self.name, self._field = name, cls.model_fields[name]
        self._is_usually_empty = default_of(cls, name) in ([], {})
        main, self._takes_table = catalogue.main_setting(cls)
        self._is_main = name == main
        try:
            schema = TypeAdapter(self._field.rebuild_annotation()).json_schema()
        except PydanticUserError:  # a type that JSON cannot describe
            schema = {}
        options = schema.get("anyOf", [schema])
        kinds = [each for each in options if each.get("type") != "null"]
        self._is_optional = len(kinds) < len(options)
        self._schema = kinds[0] if len(kinds) == 1 else {}
        self._choices = self._schema.get("enum")
        self._kind = self._schema.get("type")
        self._is_direct = self._kind in ("boolean", "number", "integer") and not self._is_optional
        item = self._schema.get("items", {})
        self._has_tables = "$ref" in item
        # Texts may hold commas, and tables do, so these have a line each.
        self._has_lines = self._has_tables or (item.get("type") == "string" and "enum" not in item)

    def component(self, shown: Any) -> Any:
        common: dict[str, Any] = {
            "value": shown,
            "label": self.name.replace("_", " "),
            "info": self._field.description,
            "interactive": True,
        }
        if self._choices:
            return gr.Dropdown([AUTOMATIC] * self._is_optional + self._choices, **common)
        if self._has_lines:
            return gr.Textbox(placeholder="One on each line", lines=2, max_lines=12, **common)
        if not self._is_direct:
            return gr.Textbox(placeholder=self._placeholder(), max_lines=1, **common)
        if self._kind == "boolean":
            return gr.Checkbox(**common)
        least = self._schema.get("minimum", self._schema.get("exclusiveMinimum"))
        if self._kind == "number" and (least, self._schema.get("maximum")) == (0, 1):
            return gr.Slider(0, 1, step=0.005, **common)
        return gr.Number(step=1 if self._kind == "integer" else 0.1, **common)

    def _placeholder(self) -> str:
        if not self._is_main or self._kind == "string":
            return "" if self._field.is_required() else AUTOMATIC
        return "red=2, blue square=0.5" if self._takes_table else "red circle, blue square"

    def shown(self, value: Any) -> Any:
        if value is None or (self._is_usually_empty and not value):
            return AUTOMATIC if self._choices and self._is_optional else self._blank()
        if self._choices or self._is_direct or self._kind == "string":
            return value
        if self._has_lines:
            text = "\n".join(json.dumps(each) if self._has_tables else each for each in value)
        elif isinstance(value, dict):
            text = ", ".join(f"{key}={json.dumps(each)}" for key, each in value.items())
        else:
            text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
        with contextlib.suppress(SettingError):
            if self.value(text) == value:
                return text
        return json.dumps(value, ensure_ascii=False)

    def _blank(self) -> str | None:
        return None if self._choices or self._is_direct else ""

    def value(self, shown: Any) -> Any:
        if self._choices:
            return None if self._is_optional and shown == AUTOMATIC else shown
        if self._is_direct:
            return shown
        if not (text := (shown or "").strip()):
            return None
        if self._kind == "string":
            return text
        if self._has_lines and not text.startswith(('["', "[{", "[]")):
            lines = [each.strip() for each in text.splitlines() if each.strip()]
            return [*map(_table, lines)] if self._has_tables else lines
        if text.startswith(("[", "{")) and len(catalogue.split(text)) == 1:
            return _parsed(text)
        items = [each.strip() for each in catalogue.split(text)]
        if self._is_main and not self._takes_table:
            return items
        if all("=" in each for each in items):
            pairs = (each.partition("=") for each in items)
            return {key.strip(): _parsed(value.strip()) for key, _, value in pairs}
        if self._is_main:
            raise SettingError(f"Cannot read the {self.name} {text!r}. Write word=2, other=0.5.")
        return [*map(_parsed, items)] if len(items) > 1 else _parsed(text)


def _table(line: str) -> Any:
    return _parsed(line if line.startswith("{") else f"{{{line}}}")


def _parsed(text: str) -> Any:
    try:
        return documents.parse_json(text)
    except SettingError:
        return catalogue.parse_value(text)
