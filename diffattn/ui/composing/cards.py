"""The workflow and the processors in the page: one card each, which may be unfinished."""

import inspect
from typing import Any

from pydantic import BaseModel

from diffattn.extend import Settings, Workflow
from diffattn.recipe import catalogue, verdicts
from diffattn.ui.composing.controls import controls_of, default_of
from diffattn.ui.file_store import Shelf


class Card(BaseModel):
    id: str
    kind: str  # the name of its class
    values: dict[str, Any]  # as its controls show them

    @classmethod
    def of(cls, method: Settings, id: str, shelf: Shelf) -> "Card":
        stored, controls = method.model_dump(mode="json"), controls_of(type(method))
        # A setting may leave itself out of the stored form while it has its default.
        values = {
            each.name: each.shown(stored.get(each.name, default_of(type(method), each.name)), shelf)
            for each in controls
        }
        return cls(id=id, kind=type(method).__name__, values=values)

    def address(self, setting: str = "") -> str:
        """By which the browser knows it, or one of its controls."""
        return f"{self.id}.{setting}" if setting else self.id


def describe_kinds(shelf: Shelf) -> dict[str, Any]:
    """All that the browser needs to add a card without asking."""
    return {name: _describe(cls, shelf) for name, cls in catalogue.all_classes().items()}


def _describe(cls: type[Settings], shelf: Shelf) -> dict[str, Any]:
    summary, _, about = (inspect.getdoc(cls) or "").partition("\n")
    return {
        "summary": summary,
        "about": about.strip(),
        "verdict": verdicts.summary(cls),
        "is_workflow": issubclass(cls, Workflow),
        "needs": getattr(cls, "needs", ()),
        "main": sum(field.is_required() for field in cls.model_fields.values()) or 1,
        "controls": [
            each.describe() | {"default": each.shown(default_of(cls, each.name), shelf)}
            for each in controls_of(cls)
        ],
    }
