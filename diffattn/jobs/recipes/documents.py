"""JSON, TOML and YAML as plain values, within the limits and with no key given twice."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import yaml

from diffattn.errors import SettingError
from diffattn.jobs.recipes import limits

_TOO_DEEP = f"It is nested beyond the limit of {limits.NESTING} levels. Flatten it."
_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,30})(\.[0-9]+)?")


class Items(list[Any]):
    """A YAML list that knows the line of each item."""

    lines: list[int]


def parse(text: str, suffix: str) -> Any:
    if suffix == ".json":
        return parse_json(text)
    if suffix != ".toml":
        return _parse_yaml(text)
    try:
        return _shallow(tomllib.loads(text))
    except RecursionError:
        raise SettingError(_TOO_DEEP) from None
    except ValueError as error:
        raise SettingError(str(error)) from None


def parse_json(text: str, first_line: int = 1) -> Any:
    try:
        value = _JSON.decode(text)
        return _shallow(value) if text.count("[") + text.count("{") > limits.NESTING else value
    except json.JSONDecodeError as error:
        raise SettingError(
            f"line {first_line + error.lineno - 1} is not JSON: {error.msg}, column {error.colno}."
        ) from None
    except (RecursionError, ValueError) as error:
        reason = _TOO_DEEP if isinstance(error, RecursionError) else str(error)
        raise SettingError(reason if "\n" in text else f"line {first_line}: {reason}") from None


def _table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise SettingError(f"{key!r} is given twice. Keep one.")
    return table


# pandas writes NaN for an empty cell.
_JSON = json.JSONDecoder(object_pairs_hook=_table, parse_constant={"NaN": None}.get)


def _shallow(document: Any) -> Any:
    level = [document]
    for _ in range(limits.NESTING + 1):
        nests = [each for each in level if isinstance(each, dict | list)]
        if not nests:
            return document
        level = [v for each in nests for v in (each.values() if isinstance(each, dict) else each)]
    raise SettingError(_TOO_DEEP)


def _parse_yaml(text: str) -> Any:
    try:
        documents = _Yaml(yaml.parse(text, _PARSER)).documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if "nesting" in str(error.problem):  # libyaml reads ahead, and has a limit of its own
            raise SettingError(f"line {line}: {_TOO_DEEP}") from None
        raise SettingError(
            f"line {line} is not YAML: {error.problem}. Put text with : # [ or {{ in quotes."
        ) from None
    except yaml.YAMLError as error:
        raise SettingError(" ".join(str(error).split())) from None
    documents = [each for each in documents if each is not None]
    return documents[0] if len(documents) == 1 else documents


class _Yaml:
    """Builds values from the parser's events.

    PyYAML's own loaders bound neither nesting nor aliases, forget lines, and read the prompt `no`
    as false and the seed 010 as 8. Here whatever would not be written back the same stays text.
    """

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # value, size, height
        self._values = self._aliased = self._deepest = 0

    def documents(self) -> list[Any]:
        return [self._value(each, 0) for each in self._events if isinstance(each, yaml.NodeEvent)]

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        before, self._values = self._values, self._values + 1
        if isinstance(event, yaml.ScalarEvent):
            value, height = _scalar(event.value) if event.implicit[0] else event.value, 0
        else:
            outer, self._deepest = self._deepest, 0
            self._reach(event, depth + 1)
            is_list = isinstance(event, yaml.SequenceStartEvent)
            value = self._list(depth + 1) if is_list else self._table(depth + 1)
            height, self._deepest = self._deepest - depth, max(outer, self._deepest)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._values - before, height)
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise _at(event, f"*{event.anchor} names no anchor. If it is text, put it in quotes.")
        value, size, height = self._anchors[event.anchor]
        self._values, self._aliased = self._values + size, self._aliased + size
        limits.check(self._aliased, limits.ALIASED_VALUES, "aliased values", "Use fewer aliases")
        self._reach(event, depth + height)
        return value

    def _reach(self, event: Any, depth: int) -> None:
        if depth > limits.NESTING:
            raise _at(event, _TOO_DEEP)
        self._deepest = max(self._deepest, depth)

    def _list(self, depth: int) -> Items:
        items = Items()
        items.lines = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.lines.append(event.start_mark.line + 1)
            items.append(self._value(event, depth))
        return items

    def _table(self, depth: int) -> dict[Any, Any]:
        table: dict[Any, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise _at(event, "A key should be text. Put it in quotes.")
            key = event.value
            if event.implicit[0] and key.isascii() and key.isdigit():
                key = _scalar(key)
            if key in table:
                raise _at(event, f"{key!r} is given twice. Keep one.")
            table[key] = self._value(next(self._events), depth)
        if "<<" not in table:
            return table
        merged = table.pop("<<")
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise _at(event, "<< merges tables alone. Give it the alias of one.")
            table = other | table
        return table


def _scalar(text: str) -> Any:
    if number := _NUMBER.fullmatch(text):
        value = float(text) if number[1] else int(text)
        return value if repr(value) == text else text
    return _CONSTANTS.get(text, text)


def _at(event: Any, message: str) -> SettingError:
    return SettingError(f"line {event.start_mark.line + 1}: {message}")
