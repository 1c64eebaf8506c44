"""The controls on a method's card, each chosen by the type of its setting."""

import contextlib
import functools
import json
from pathlib import Path
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from diffattn.errors import SettingError
from diffattn.extend import Settings
from diffattn.images.pictures import PICTURE
from diffattn.images.regions import Region
from diffattn.recipe import documents, registry
from diffattn.ui.composing.media import Control, File, Pictures, Sketch

AUTOMATIC = "automatic"


@functools.cache
def controls_of(cls: type[Settings]) -> list[Control]:
    """Return a control for each setting of a processor or workflow, the main one first."""
    return [_control(cls, name) for name in registry.setting_names(cls)]


def _control(cls: type[Settings], name: str) -> Control:
    field, types = cls.model_fields[name], registry.types_in(cls, name)
    texts = (name, name.replace("_", " "), field.description or "")
    if Region in types and tuple not in types:
        return Sketch(*texts, shape="regions" if dict in types else "region")
    if PICTURE in types and dict not in types:
        are_several = tuple in types or list in types
        if name == "mask" and not are_several:
            return Sketch(*texts, shape="mask")
        return Pictures(*texts, are_several=are_several)
    if field.annotation in (Path, Path | None):
        return File(*texts)
    return Typed(cls, *texts)


def default_of(cls: type[Settings], name: str) -> Any:
    """Return a setting's default in its JSON form, or None if the setting is required."""
    field = cls.model_fields[name]
    if field.is_required():
        return None
    value = field.get_default(call_default_factory=True)
    if isinstance(value, Region):
        return value.stored()
    return TypeAdapter(Any).dump_python(value, mode="json")


class Typed(Control):
    """A text field, a choice or a switch, depending on the JSON schema of a method's setting."""

    def __init__(self, cls: type[Settings], name: str, label: str, help: str) -> None:
        super().__init__(name, label, help)
        self._field, self._default = cls.model_fields[name], default_of(cls, name)
        main, self._takes_table = registry.main_setting(cls)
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
        self._type = self._schema.get("type")
        self._is_switch = self._type == "boolean" and not self._is_optional
        item = self._schema.get("items", {})
        self._has_tables = "$ref" in item
        # Texts may hold commas, and tables do, so these have a line each.
        self._has_lines = self._has_tables or (item.get("type") == "string" and "enum" not in item)

    def describe(self) -> dict[str, Any]:
        if self._choices:
            choices = [AUTOMATIC] * self._is_optional + [*map(str, self._choices)]
            return super().describe() | {"kind": "choice", "choices": choices}
        if self._is_switch:
            return super().describe() | {"kind": "switch"}
        least = self._schema.get("minimum", self._schema.get("exclusiveMinimum"))
        is_share = self._type == "number" and (least, self._schema.get("maximum")) == (0, 1)
        kind = "lines" if self._has_lines else "share" if is_share else "text"
        return super().describe() | {"kind": kind, "placeholder": self._placeholder()}

    def _placeholder(self) -> str:
        """Return the grey text, which says what an empty field means, or else how to fill it."""
        if self._default not in (None, [], {}) and not self._is_optional:
            return self._text(self._default)
        if self._has_lines:
            return "One on each line"
        if self._is_main and self._type != "string":
            return "red=2, blue square=0.5" if self._takes_table else "red circle, blue square"
        return "" if self._field.is_required() else AUTOMATIC

    def to_browser(self, value: Any) -> Any:
        if self._is_switch:
            return bool(value)
        if value is None or (value in ([], {}) and value == self._default):
            return AUTOMATIC if self._choices and self._is_optional else ""
        return self._text(value)

    def _text(self, value: Any) -> str:
        if self._choices or self._type in ("string", "number", "integer"):
            return str(value)
        if self._has_lines:
            text = "\n".join(json.dumps(each) if self._has_tables else each for each in value)
        elif isinstance(value, dict):
            text = ", ".join(f"{key}={json.dumps(each)}" for key, each in value.items())
        else:
            text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
        with contextlib.suppress(SettingError):
            if self._read(text) == value:
                return text
        return json.dumps(value, ensure_ascii=False)

    def from_browser(self, shown: Any) -> Any:
        if self._is_switch:
            return shown
        if self._choices:
            blank = None if shown in ("", AUTOMATIC) else shown
            return {str(each): each for each in self._choices}.get(shown, blank)
        if text := shown.strip():
            return self._read(text)
        return None if self._is_optional else self._default

    def _read(self, text: str) -> Any:
        if self._type in ("string", "number", "integer"):
            return text
        if self._has_lines and not text.startswith(('["', "[{", "[]")):
            lines = [each.strip() for each in text.splitlines() if each.strip()]
            return [*map(_table, lines)] if self._has_tables else lines
        if text.startswith(("[", "{")) and len(registry.split(text)) == 1:
            return _parsed(text)
        items = [each.strip() for each in registry.split(text)]
        if self._is_main and not self._takes_table:
            return items
        if all("=" in each for each in items):
            pairs = (each.partition("=") for each in items)
            return {key.strip(): _parsed(value.strip()) for key, _, value in pairs}
        if self._is_main:
            raise SettingError(f"Cannot read the {self.label} {text!r}. Write word=2, other=0.5.")
        return [*map(_parsed, items)] if len(items) > 1 else _parsed(text)


def _table(line: str) -> Any:
    return _parsed(line if line.startswith("{") else f"{{{line}}}")


def _parsed(text: str) -> Any:
    try:
        return documents.parse_json(text)
    except SettingError:
        return registry.parse_value(text)
