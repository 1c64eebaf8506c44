"""Which methods are recommended, and the evidence for each. Reading this imports no torch."""

import functools
import json
from pathlib import Path
from typing import Any

from diffattn.recipe import registry

FILE = Path(__file__).parents[1] / "verdicts.json"  # written by `make reference`
OWN, RESEARCH = "Your methods", "Research methods"


@functools.cache
def built_in() -> dict[str, dict[str, Any]]:
    """Return each built-in method's `group`, `is_workflow`, `summary` and `details`, by name."""
    return json.loads(FILE.read_text("utf-8"))


def groups() -> dict[str, list[str]]:
    """Return the methods' names by heading: the recommended, a user's own, and then the rest."""
    found: dict[str, list[str]] = {}
    for name, entry in built_in().items():
        found.setdefault(entry["group"], []).append(name)
    research = found.pop(RESEARCH)
    if own := [name for name in registry.user_classes() if name not in built_in()]:
        found[OWN] = own
    return found | {RESEARCH: research}


def _entry(method: type) -> dict[str, Any]:
    return built_in().get(method.__name__, {}) if method.__module__.startswith("diffattn.") else {}


def summary(method: type) -> str:
    """Return one plain sentence on the evidence for a method."""
    return _entry(method).get("summary", "Its effect has not been measured.")


def details(method: type) -> list[str]:
    """Return a method's verdict and figures on each model, or else why it has none."""
    return _entry(method).get("details") or [summary(method)]
