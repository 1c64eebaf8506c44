"""Rewrites the library's error messages and help texts in the words of the page's labels."""

import dataclasses
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from diffattn.errors import DiffAttnError, SettingError
from diffattn.jobs.arguments import ARGUMENTS
from diffattn.recipe.model import OPTIONS

# Messages quote what the user wrote, or a command to run, and those stay as they are.
_QUOTED = re.compile(r"""((?<!\w)(?:'[^'\n]*'|"[^"\n]*"|`diffattn [^`]*`)(?!\w))""")
_NAME = re.compile(
    r"`(?P<ticked>\w+)=?`|(?<![\w-])--(?P<flag>[a-z-]+)(?![\w-]| at launch)"
    r"|(?<![\w./-])(?P<bare>[a-z]+(?:_[a-z]+)+|fps)(?![\w/]|\.\w)"
)
_MODEL_CLASS = re.compile(r"\b(?:[Tt]h(?:e|is) )?[A-Z]\w+(?:Pipeline|Model)\b")
_GRAMMAR = re.compile(
    r'(?<=[Gg]ive )emphasis grammar="(\w+)"(?:, as in --use emphasis:grammar=\w+)?'
)
# Advice that a visitor cannot follow.
_ELSEWHERE = re.compile(
    r" It looks for .* in the working folder.*|, or in Python with \S+\(.*?\)| \(--no-\w+\)"
)
# What pipelines and flags call some settings.
_OTHER_NAMES = {
    **{argument: name for name, argument in ARGUMENTS.items()},
    **{each.flag.replace("-", "_"): name for name, each in OPTIONS.items()},
}


@dataclasses.dataclass(frozen=True)
class Message:
    """Holds an error or a note for the web page, where to show it, and any buttons that fix it."""

    at: str  # "steps", a card's id, "ID.strength", or "" for the bar at the top
    text: str
    # Buttons, by label. Each gives values by address (None removes a card), a "workflow" or a
    # "grammar".
    offers: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)

    def to_browser(self, labels: Mapping[str, str]) -> dict[str, Any]:
        """Return the message as a dict, reworded, with a button for any grammar it suggests."""
        grammars = {f"Read it as {x} does": {"grammar": x} for x in _GRAMMAR.findall(self.text)}
        return vars(Message(self.at, reword(self.text, labels), {**grammars, **self.offers}))


def reword(text: str, labels: Mapping[str, str]) -> str:
    """Replace the names of settings, flags and model classes in a text with the page's words."""

    def label(match: re.Match[str]) -> str:
        name = match[match.lastgroup or 0].replace("-", "_")
        known = labels.get(name) or labels.get(_OTHER_NAMES.get(name, ""))
        if known:
            return f"“{known}”"
        return name.replace("_", " ") if match["ticked"] else match[0]

    def model(match: re.Match[str]) -> str:
        is_first = not match.start() or match.string[: match.start()].endswith(". ")
        return "This model" if is_first else "this model"

    text = _GRAMMAR.sub(r"an Emphasis card the grammar \1", _ELSEWHERE.sub("", text))
    parts = _QUOTED.split(text)
    parts[::2] = [_MODEL_CLASS.sub(model, _NAME.sub(label, each)) for each in parts[::2]]
    return "".join(parts)


def reasons_by_setting(error: DiffAttnError, labels: Mapping[str, str]) -> dict[str, str]:
    """Return a dict from each invalid setting's name to a message that says what is wrong.

    It reads the pydantic error behind `error`. Without one, the result is {"": str(error)}.
    """
    if not isinstance(invalid := error.__context__, ValidationError):
        return {"": str(error)}
    reasons: dict[str, str] = {}
    for problem in invalid.errors():
        name = str(problem["loc"][0]) if problem["loc"] else ""
        reasons.setdefault(name, _reason(problem, f"“{labels[name]}”" if name in labels else "It"))
    return reasons


def _reason(problem: Mapping[str, Any], label: str) -> str:
    if isinstance(cause := problem.get("ctx", {}).get("error"), SettingError):
        return str(cause)
    if problem["type"] == "missing":
        partial = f"{label} lacks a part. Write it as its help says."
        return partial if len(problem["loc"]) > 1 else f"Fill in {label}."
    why = re.sub(r"^Value error, |, unable to parse.*| after validation", "", problem["msg"])
    why = re.sub(r"^(Input|Tuple|String|Dictionary|List) should", "it should", why)
    why = why.replace("valid tuple", "list, with commas").replace("dictionary", "table")
    return f"{label} cannot take {reprlib.repr(problem['input'])}: {why}."
