"""A recipe's fields as options, from which the command's flags and the page's form are built."""

import enum
from typing import Any, NamedTuple

from pydantic import Field

from diffattn.extend import Settings
from diffattn.recipe import registry


class Group(enum.StrEnum):
    """The groups of options, in the order in which they are shown. Each value is a title."""

    MAIN = "Prompt, model and methods"
    GENERAL = "Size, steps and more"
    COMPONENTS = "Parts and speed"
    PICTURE = "Picture and mask"
    GUIDES = "Control and reference"


class Option(NamedTuple):
    """Describes one recipe field, to build its command-line flag and its control in the web UI."""

    name: str
    help: str  # the field's docstring
    default: Any
    type: Any  # as it is typed: bool, int, float, str, or list[str] if it has several entries
    choices: list[str]
    flag: str  # without the leading hyphens
    label: str  # in the page
    group: Group = Group.GENERAL
    metavar: str = ""  # in --help; by default it follows from the type
    placeholder: str = "default"  # the grey text of an empty control


def option(default: Any, group: Group = Group.GENERAL, **attributes: str) -> Any:
    """Return a pydantic Field with this default, for a recipe setting that users can set.

    `group` and `attributes`, such as `metavar`, go into the `Option` that describes its flag.
    """
    return Field(default, json_schema_extra={"group": group, **attributes})


def options_of(cls: type[Settings], without: set[str]) -> dict[str, Option]:
    """Return an option for each field of a class, by name, sorted by group."""
    options = [_describe(cls, name) for name in cls.model_fields if name not in without]
    return {each.name: each for group in Group for each in options if each.group == group}


def _describe(cls: type[Settings], name: str) -> Option:
    field, types = cls.model_fields[name], registry.types_in(cls, name)
    scalar = next((x for x in (bool, int, float) if x in types and tuple not in types), str)
    declared: Any = field.json_schema_extra or {}
    return Option(
        name,
        help=" ".join((field.description or "").split()),
        default=field.default,
        type=list[str] if field.default in ((), {}) else scalar,
        choices=[each for each in types if isinstance(each, str)],
        flag=name.replace("_", "-"),
        label=name.replace("_", " ").capitalize(),
    )._replace(**declared)
