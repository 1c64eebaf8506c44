"""Finding processors and workflows by name, and reading their settings from text."""

import functools
import importlib
import inspect
import json
import pkgutil
import re
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, TypeVar, get_args, get_origin

import yaml
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from diffattn.errors import SettingError, suggest
from diffattn.extend import Processor, SelectiveProcessor, Settings, Workflow
from diffattn.extend.processor import STEP_HOOKS
from diffattn.extend.settings import changed
from diffattn.images.pictures import PICTURE
from diffattn.recipe import documents

S = TypeVar("S", bound=Settings)
# A class that defines none of these is only a base for others.
_ACTS = ("edits", *STEP_HOOKS, "run")


def _descendants(cls: type[S]) -> Iterator[type[S]]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)


@functools.cache
def _define_built_in(package: str) -> None:
    """Import every module of the package, which defines its methods and imports torch."""
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)


def _defined(base: type[S], package: str | tuple[()] = ()) -> dict[str, type[S]]:
    """Return the user's subclasses of `base` that have public names, and any in `package`."""
    if package:
        _define_built_in(package)
    found = {
        cls.__name__: cls
        for cls in _descendants(base)
        if any(getattr(cls, name, None) is not getattr(base, name, None) for name in _ACTS)
        and (cls.__module__.startswith(package) or not cls.__module__.startswith("diffattn."))
        and not (cls.__name__.startswith("_") or inspect.isabstract(cls))
    }
    return dict(sorted(found.items()))


def user_classes() -> dict[str, type[Settings]]:
    """Return the processors and workflows that the user has defined, without importing torch."""
    return {**_defined(Processor), **_defined(Workflow)}


def processor_classes() -> dict[str, type[Processor]]:
    return _defined(Processor, "diffattn.processors")


def workflow_classes() -> dict[str, type[Workflow]]:
    return _defined(Workflow, "diffattn.workflows")


def all_classes() -> dict[str, type[Settings]]:
    return {**processor_classes(), **workflow_classes()}


def plain_name(name: str) -> str:
    """Return a name in lower case and without hyphens or underscores, for matching."""
    return re.sub("[-_]", "", name.strip().lower())


def named(name: str, classes: Mapping[str, type[S]], noun: str) -> type[S]:
    """Return the class with this name, or raise an error that suggests similar ones."""
    by_name = {plain_name(key): cls for key, cls in classes.items()}
    if (plain := plain_name(name)) not in by_name:
        raise SettingError(
            f"There is no {noun} {name!r}. {suggest(plain, by_name, 50)} Load one of your own "
            "with --plugin."
        )
    return by_name[plain]


def processor_class(name: str) -> type[Processor]:
    return named(name, processor_classes(), "processor")


def workflow_class(name: str) -> type[Workflow]:
    return named(name, workflow_classes(), "workflow")


def setting_names(cls: type[Settings]) -> list[str]:
    """List a method's settings: its own first, and last those that all processors share."""

    def rank(name: str) -> tuple[bool, bool, int]:
        sharers = sum(name in getattr(base, "model_fields", ()) for base in cls.__mro__)
        is_optional = not cls.model_fields[name].is_required()
        return name in SelectiveProcessor.model_fields, is_optional, sharers

    return sorted(cls.model_fields, key=rank)


def default_text(field: FieldInfo) -> str:
    default = to_jsonable_python(field.get_default(call_default_factory=True), fallback=str)
    return "none" if default is None else json.dumps(default, separators=(",", ":")).strip('"')


def main_setting(cls: type[Settings]) -> tuple[str | None, bool]:
    """Return the name of a method's first required setting, and whether it is a dictionary."""
    main = next((key for key, field in cls.model_fields.items() if field.is_required()), None)
    return main, main is not None and get_origin(cls.model_fields[main].annotation) is dict


def types_in(cls: type[Settings], name: str) -> list[Any]:
    """List every type within a setting's annotation, except those of a dictionary's keys."""

    def within(annotation: Any) -> Iterator[Any]:
        yield (origin := get_origin(annotation)) or annotation
        for each in get_args(annotation)[origin is dict :]:
            yield from within(each)

    return [*within(cls.model_fields[name].rebuild_annotation())]


def picture_settings(method: Settings) -> list[str]:
    return [name for name, _ in method if PICTURE in types_in(type(method), name)]


def build(value: Any, class_of: Callable[[str], type[S]]) -> S:
    """Build a method from {"name": ..., **settings}, as recipes store it, or NAME[:SETTINGS]."""
    if isinstance(value, dict):
        settings = dict(value)
        cls = class_of(str(settings.pop("name", "")))
        for key, field in cls.model_fields.items():  # TOML has no null
            if settings.get(key) == "none" and type(None) in get_args(field.annotation):
                settings[key] = None
        return cls.from_settings(settings)
    name, _, rest = str(value).partition(":")
    cls = class_of(name)
    return cls.from_settings(parse_settings(cls, rest))


def parse_use(text: str) -> Processor:
    return build(text, processor_class)


def to_settings(method: Settings) -> dict[str, Any]:
    return {"name": type(method).__name__, **method.model_dump(mode="json")}


def parse_settings(cls: type[Settings], text: str) -> dict[str, Any]:
    """Parse a method's settings from key=value,... A value may be a [list] or a {table}.

    Words may stand among the settings: `red=2,blue=0.5` for Reweight, `cow,horse` for DeLeak.
    {...} holds all settings as JSON, for words with commas or brackets.
    """
    if text.lstrip().startswith("{"):
        return documents.parse_json(text)
    main, takes_table = main_setting(cls)
    settings: dict[str, Any] = {}
    given: dict[str, str] = {}
    for item in split(text):
        key, equals, value = (part.strip() for part in item.partition("="))
        if equals and given.setdefault(_normalised(key.replace("-", "_")), value) != value:
            raise SettingError(f"{key!r} is given twice in {text!r}. Keep one.")
        if equals and (key.replace("-", "_") in cls.model_fields or not takes_table):
            settings[key.replace("-", "_")] = parse_value(value)
        elif main and takes_table and equals and isinstance(settings.setdefault(main, {}), dict):
            settings[main][key] = parse_value(value)
        elif main and cls.model_fields[main].annotation is str and not equals:
            settings[main] = f"{settings[main]}, {key}" if main in settings else key
        elif main and not takes_table and isinstance(settings.setdefault(main, []), list):
            settings[main].append(key)
        else:
            raise SettingError(
                f"Cannot read {item.strip()!r} in {text!r}. Write key=value, and lists as "
                "key=[a,b]."
            )
    return settings


def to_use(method: Settings) -> str:
    """Return the `--use` text for a processor or workflow, without its default settings."""
    cls = type(method)
    settings = method.model_dump(mode="json", exclude_defaults=True)
    rest = dict(settings)
    words = rest.pop(main_setting(cls)[0] or "", [])
    pairs = {**words, **rest} if isinstance(words, dict) else rest
    items = [] if isinstance(words, dict) else words if isinstance(words, list) else [words]
    items = [*map(str, items)]
    for key, value in pairs.items():
        items.append(f"{key}={json.dumps(value, separators=(',', ':'))}".replace('"', ""))
    short = f"{cls.__name__.lower()}:{','.join(items)}".removesuffix(":")
    try:
        if to_settings(build(short, lambda _: cls)) == to_settings(method):
            return short
    except SettingError:
        pass
    return f"{cls.__name__.lower()}:{json.dumps(settings, ensure_ascii=False)}"


def with_setting(cls: type[S], settings: Mapping[str, Any], key: str, value: Any) -> S:
    """Build a method from `settings`, with `key`, a setting or one of its words, set to `value`."""
    main, takes_table = main_setting(cls)
    if main and takes_table and key.replace("-", "_") not in cls.model_fields:
        table = dict(settings.get(main, {}))
        same = [word for word in table if _normalised(word) == _normalised(key)]
        return cls.from_settings({**settings, main: table | dict.fromkeys(same or [key], value)})
    return cls.from_settings({**settings, key.replace("-", "_"): value})


def has_word(processor: Processor, word: str) -> bool:
    """Say whether the processor's dictionary of words has an entry for this word."""
    main, takes_table = main_setting(type(processor))
    table = getattr(processor, main) if main and takes_table else ()
    return _normalised(word) in map(_normalised, table)


def _normalised(word: Any) -> str:
    """Normalise a word, since words match in any letter case and with any spacing."""
    parts = word if isinstance(word, tuple) else [word]
    text = word if isinstance(word, str) else "@" + "+".join(map(str, parts))
    return " ".join(text.lower().split())


def without_words(processor: Processor, absent: Container[Any]) -> Processor | None:
    """Return a copy of the processor that no longer targets the words in `absent`.

    Return None if it cannot work without them, as when no word would be left.
    """
    main, _ = main_setting(type(processor))
    words = getattr(processor, main) if main else None
    if not (main and isinstance(words, dict | tuple)):
        return None
    kept = [word for word in words if word not in absent]
    entries = {word: words[word] for word in kept} if isinstance(words, dict) else kept
    try:
        narrowed = changed(processor, **{main: entries})
    except SettingError:
        return None
    return None if any(word in absent for word in narrowed.required_words()) else narrowed


def split(text: str, separators: str = ",") -> list[str]:
    """Split a text at those separators that are outside brackets."""
    items, depth, start = [], 0, 0
    for sign in re.finditer(rf"[()\[\]{{}}{re.escape(separators)}]", text):
        depth += (sign[0] in "([{") - (sign[0] in ")]}")
        if sign[0] in separators and depth == 0:
            items.append(text[start : sign.start()])
            start = sign.end()
    items.append(text[start:])
    return [item for item in items if item.strip()]


def parse_value(text: str) -> Any:
    """Parse a setting's text into None, a list or a dictionary, or leave it as text."""
    if text.lower() in ("none", "null"):
        return None
    if not text.startswith(("[", "{", "(")):
        return text
    if text.startswith("(") and text.endswith(")"):
        text = f"[{text[1:-1]}]"
    try:
        return documents.parse_flow(re.sub(r"[:=]\s*", ": ", text))
    except (yaml.YAMLError, RecursionError):
        raise SettingError(
            f"Cannot read {text!r}. Write a list as [a,b] and a table as {{a:1,b:2}}."
        ) from None
