"""Parsing JSON, TOML and YAML within the size limits, and refusing a key that is given twice."""

import itertools
import json
import re
import tomllib
from collections import Counter
from typing import Any

import yaml

from diffattn.errors import SettingError
from diffattn.recipe import limits

_TOO_DEEP = f"It is nested beyond the limit of {limits.NESTING} levels. Flatten it."
_BaseLoader: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_STRING = re.compile(r"""(?s)"{3}.*?"{3}|'{3}.*?'{3}|"(?:[^"\\]++|\\.)*+"?|'[^'\n]*+'?|#[^\n]*+""")
_DEEP_KEY = re.compile(rf"(?:\.[\w \t-]*+){{{limits.NESTING}}}")
_TIGHT_COMMENT = re.compile(r"[ \t]+(#[^\s#].{0,30})")  # as in "a cat in #ff0000"
_TEXT_KEY = re.compile("prompt|negative|text|caption|target", re.IGNORECASE)
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,30})(\.[0-9]+)?")


class NumberedList(list[Any]):
    """A YAML list that knows the line of each item."""

    lines: list[int]


def parse(text: str, suffix: str) -> Any:
    """Parse JSON or TOML if the suffix says so, and otherwise YAML."""
    if suffix == ".json":
        return parse_json(text)
    if suffix != ".toml":
        return _parse_yaml(text)
    # Before parsing, in which a key of many parts takes quadratic time and memory.
    if _DEEP_KEY.search(bare := _STRING.sub("", text)):
        raise SettingError(_TOO_DEEP)
    _check_count(sum(map(bare.count, "=,[.")), limits.YAML_VALUES)
    try:
        return _shallow(tomllib.loads(text))
    except (RecursionError, ValueError) as error:
        raise SettingError(_TOO_DEEP if isinstance(error, RecursionError) else str(error)) from None


def _check_count(values: int, most: int) -> None:
    limits.check(values, most, "values", "Split the file, or use JSON Lines")


def parse_json(text: str, first_line: int = 1) -> Any:
    """Parse JSON whose text starts at this line of its file."""
    if len(text) > limits.VALUES:
        _check_count(sum(map(_STRING.sub("", text).count, ",[{")), limits.VALUES)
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


def parse_flow(text: str) -> Any:
    """Parse a YAML list or table on one line, and leave every value in it as text."""
    loader: Any = yaml.BaseLoader(text)
    _AliasLimit().check(node := loader.get_single_node())
    return loader.construct_document(node)


def _table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise SettingError(f"{key!r} is given twice. Keep one.")
    return table


# pandas writes NaN for an empty cell.
_JSON = json.JSONDecoder(object_pairs_hook=_table, parse_constant={"NaN": None}.get)


def _shallow(document: Any) -> Any:
    """Return the document, or raise if it is nested too deeply."""
    level = [document]
    for _ in range(limits.NESTING + 1):
        nests = [each for each in level if isinstance(each, dict | list)]
        if not nests:
            return document
        level = [v for each in nests for v in (each.values() if isinstance(each, dict) else each)]
    raise SettingError(_TOO_DEEP)


def _parse_yaml(text: str) -> Any:
    try:
        if len(text) > limits.YAML_VALUES:  # counted as a stream, before any is kept
            events = itertools.islice(yaml.parse(text, _BaseLoader), limits.YAML_VALUES + 1)
            _check_count(sum(1 for _ in events), limits.YAML_VALUES)
        documents = list(yaml.load_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if "nesting" in str(error.problem):  # libyaml has a limit of its own
            raise SettingError(f"line {line}: {_TOO_DEEP}") from None
        remedy = "Put text with : # * [ or { in quotes"
        if re.search(r"^ *[\t\xa0]|[:-]\xa0", text, re.MULTILINE):
            remedy = "Replace its tabs and no-break spaces with plain spaces"
        raise SettingError(f"line {line} is not YAML: {error.problem}. {remedy}.") from None
    except RecursionError:
        raise SettingError(_TOO_DEEP) from None
    except yaml.YAMLError as error:
        raise SettingError(" ".join(str(error).split())) from None
    documents = [each for each in documents if each is not None]
    return documents[0] if len(documents) == 1 else documents


class _Loader(_BaseLoader):
    """A YAML loader that keeps as text what YAML would change, such as `no` and `010`."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._limit, self._text = _AliasLimit(), text
        self._may_lose_text = "#" in text or "!" in text

    def construct_document(self, node: yaml.Node) -> Any:
        self._limit.check(node)
        return super().construct_document(node)

    def construct_scalar(self, node: yaml.ScalarNode) -> Any:
        return node.value if node.style else _scalar(node.value)

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> NumberedList:
        for each in node.value if self._may_lose_text else ():
            self._require_whole(each, is_prompt=True)
        items = NumberedList(super().construct_sequence(node))
        items.lines = [each.start_mark.line + 1 for each in node.value]
        return items

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        table: dict[Any, Any] = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise _at(name, "A key should be text. Put it in quotes.")
            if (
                key := self.construct_scalar(name) if name.value.isdigit() else name.value
            ) in table:
                raise _at(name, f"{key!r} is given twice. Keep one.")
            is_bare = node.flow_style and value.value == "" and not value.style
            if is_bare and ":" not in self._text[name.end_mark.index : value.end_mark.index]:
                raise _at(name, f"{key!r} has no value. Put text with , or {{ in quotes.")
            if self._may_lose_text:
                self._require_whole(value, is_prompt=bool(_TEXT_KEY.search(name.value)))
            table[key] = self.construct_object(value)
        merged = table.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise _at(node, "<< merges tables alone. Give it the alias of one.")
            table = other | table
        return table

    def _require_whole(self, node: yaml.Node, is_prompt: bool) -> None:
        """Raise for unquoted text of which YAML took a part for a comment or a tag."""
        if not isinstance(node, yaml.ScalarNode) or node.style:
            return
        if not (is_prompt or " " in node.value) or _NUMBER.fullmatch(node.value):
            return
        if comment := _TIGHT_COMMENT.match(self._text, node.end_mark.index):
            raise _at(
                node,
                f"YAML takes {comment[1]!r} for a comment. Put the whole text in quotes; or, if it "
                "is a comment, put a space after the #.",
            )
        if re.match("!(?!!)", self._text[node.start_mark.index : node.start_mark.index + 2]):
            raise _at(node, "YAML drops a first word that starts with !. Put the text in quotes.")


class _AliasLimit:
    """Counts the size that a YAML file would have with all its aliases written out."""

    def __init__(self) -> None:
        self._aliased = self._characters = 0

    def check(self, root: Any) -> None:
        """Add the expanded size of the YAML node `root` to the file's running totals.

        Raise if there are too many characters, aliased values or levels of nesting.
        """
        level = Counter([root])
        seen: set[yaml.Node] = set()
        for depth in itertools.count():
            nests = {node: n for node, n in level.items() if isinstance(node, yaml.CollectionNode)}
            self._characters += sum(n * len(x.value) for x, n in level.items() if x not in nests)
            limits.check(
                self._characters, limits.PROMPT_FILE_BYTES, "characters", "Use fewer aliases"
            )
            if not nests:
                return
            if depth == limits.NESTING:
                raise _at(next(iter(nests)), _TOO_DEEP)
            level = Counter()
            for node, times in nests.items():
                self._aliased += (times - (node not in seen)) * len(node.value)
                for each in node.value:
                    for child in each if isinstance(each, tuple) else [each]:
                        level[child] += times
            seen.update(nests)
            limits.check(self._aliased, limits.ALIASED_VALUES, "aliased values", "Use fewer")


def _scalar(text: str) -> Any:
    if number := _NUMBER.fullmatch(text):
        value = float(text) if number[1] else int(text)
        return value if repr(value) == text else text
    return _CONSTANTS.get(text, text)


def _at(node: yaml.Node, message: str) -> SettingError:
    return SettingError(f"line {node.start_mark.line + 1}: {message}")
