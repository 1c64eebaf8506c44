"""The page's one state, which the browser holds, and the order that it stands for."""

import dataclasses
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from diffattn.errors import DiffAttnError, SettingError
from diffattn.extend import Settings, Workflow
from diffattn.images.pictures import only_inline
from diffattn.images.reading import ReadOptions, using_options
from diffattn.recipe import catalogue
from diffattn.recipe.model import Recipe
from diffattn.ui.composing.cards import Card
from diffattn.ui.composing.controls import controls_of
from diffattn.ui.composing.form import GUIDES, MAPS, Form
from diffattn.ui.composing.media import Control, File
from diffattn.ui.file_store import Shelf
from diffattn.ui.runner import Order, Studio


class Composition(BaseModel):
    fields: dict[str, Any]  # as the form's controls show them
    cards: list[Card]

    @classmethod
    def of(cls, recipe: Recipe, form: Form, shelf: Shelf) -> "Composition":
        with using_options(recipe):
            cards = [Card.of(each, f"card{n}", shelf) for n, each in enumerate(recipe.methods)]
            return cls(fields=form.shown(recipe, shelf), cards=cards)


@dataclasses.dataclass(frozen=True)
class Remark:
    """A problem or a note, with the address of the control or the card that it stands beside."""

    at: str
    text: str
    # Buttons, by label. Each gives new values by address, or a "workflow", or a "grammar".
    offers: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)


class Reading:
    """A composition's order, or else every problem that shows without the model."""

    def __init__(self, given: Composition, form: Form, studio: Studio, shelf: Shelf) -> None:
        self.composition, self.form, self._studio, self._shelf = given, form, studio, shelf
        self.problems: list[Remark] = []
        with using_options(ReadOptions(*(given.fields[name] for name in ReadOptions._fields))):
            self.settings = self._settings()  # those of the form that are sound
            built = ((card.id, self._method(card)) for card in given.cards)
            self.methods = {id: method for id, method in built if method}
        self.problems += self._unused_or_lacking()

    def order(self) -> Order:
        """Only where there are no problems. It may yet raise for what concerns the whole."""
        methods = {"processors": self.processors, "workflow": self.workflow}
        with only_inline():
            recipe = Recipe.from_settings(self.settings | methods)
        # A File's value is a path on the shelf. Any other was typed, and the studio refuses it.
        uploads = frozenset(
            getattr(self.methods[card.id], each.name)
            for card in self.composition.cards
            for each in controls_of(type(self.methods[card.id]))
            if isinstance(each, File)
        )
        return Order(recipe, uploads - {None}, self.composition.fields[MAPS])

    @property
    def processors(self) -> list[Settings]:
        return [each for each in self.methods.values() if not isinstance(each, Workflow)]

    @property
    def workflow(self) -> Workflow | None:
        return next((x for x in self.methods.values() if isinstance(x, Workflow)), None)

    def _settings(self) -> dict[str, Any]:
        controls = [each for name, each in self.form.controls.items() if name != MAPS]
        values = self._values(controls, self.composition.fields, str)
        for name in GUIDES:
            scale, at = values.pop(f"{name}_scale", None), f"{name}_scale"
            if values.get(name):
                values[name] = {"image": values[name], "scale": scale or 1}
            elif scale and not self.composition.fields[name]:
                text = f"There is no `{name}` for it. Upload one."
                self.problems.append(Remark(at, text, {"Clear it": {at: ""}}))
        sound = {}
        for name, value in values.items():
            at = f"{name}_scale" if name in GUIDES else name
            if value is not None and self._built(Recipe, {name: value}, controls, _always(at)):
                sound[name] = value
        return sound

    def _method(self, card: Card) -> Settings | None:
        if not (cls := catalogue.all_classes().get(card.kind)):
            text = "This page was launched without the plugin for it. Remove it."
            self.problems.append(Remark(card.id, text))
            return None
        controls, fields = controls_of(cls), cls.model_fields
        values = self._values(controls, card.values, card.address)
        if len(values) < len(controls):
            return None
        given = {k: x for k, x in values.items() if x is not None or not fields[k].is_required()}
        return self._built(cls, given, controls, card.address)

    def _values(
        self, controls: Sequence[Control], shown: Mapping[str, Any], address: Callable[[str], str]
    ) -> dict[str, Any]:
        values = {}
        for each in controls:
            try:
                values[each.name] = each.value(shown[each.name], self._shelf)
            except DiffAttnError as error:
                self.problems.append(Remark(address(each.name), str(error)))
        return values

    def _built(
        self,
        cls: type[Settings],
        values: Mapping[str, Any],
        controls: Sequence[Control],
        address: Callable[[str], str],
    ) -> Settings | None:
        try:
            with only_inline():
                built = cls.from_settings(values)
        except DiffAttnError as error:
            labels = {each.name: each.label for each in controls}
            self.problems += [Remark(address(x), why) for x, why in _reasons(error, labels).items()]
            return None
        refused = [Remark(address(name), why) for name, why in self._studio.not_offered(built)]
        self.problems += refused
        return None if refused else built

    def _unused_or_lacking(self) -> Iterator[Remark]:
        fields, workflows = self.composition.fields, catalogue.workflow_classes()
        chosen = next(
            (workflows[x.kind] for x in self.composition.cards if x.kind in workflows), None
        )
        needs, takes = (chosen.needs, chosen.takes) if chosen else ((), ("image",))
        if not fields["model"]:
            yield Remark("model", "Choose a model.")
        if not fields["prompt"].strip():
            yield Remark("prompt", "Write a prompt first.")
        for name, empty in (("image", []), ("mask", "")):
            remove: dict[str, Any] = {"Remove it": {name: empty}}
            if chosen and name in needs and not fields[name]:
                verb = "Paint" if name == "mask" else "Upload"
                yield Remark(name, f"{chosen.__name__} needs a `{name}`. {verb} one.")
            elif fields[name] and name not in (*needs, *takes):
                who = f"{chosen.__name__} takes no" if chosen else "No workflow uses this"
                inpaint = {"Inpaint with it": {"workflow": "Inpaint"}} if name == "mask" else {}
                yield Remark(name, f"{who} `{name}`.", inpaint | remove)


def _always(address: str) -> Callable[[str], str]:
    return lambda _: address


def _reasons(error: DiffAttnError, labels: Mapping[str, str]) -> dict[str, str]:
    """By setting. The error itself tells only of the first, and in Python's names."""
    if not isinstance(invalid := error.__context__, ValidationError):
        return {"": str(error)}
    reasons: dict[str, str] = {}
    for problem in invalid.errors():
        name = str(problem["loc"][0]) if problem["loc"] else ""
        label = f"“{labels[name]}”" if name in labels else "It"
        if isinstance(cause := problem.get("ctx", {}).get("error"), SettingError):
            reason = str(cause)
        elif problem["type"] == "missing" and len(problem["loc"]) == 1:
            reason = f"Fill in {label}."
        elif problem["type"] == "missing":
            reason = f"{label} lacks a part. Write it as its help says."
        else:
            why = re.sub(
                r"^Value error, |, unable to parse.*| after validation", "", problem["msg"]
            )
            why = re.sub(r"^(Input|Tuple|String|Dictionary|List) should", "it should", why)
            why = why.replace("valid tuple", "list, with commas").replace("dictionary", "table")
            reason = f"{label} cannot take {reprlib.repr(problem['input'])}: {why}."
        reasons.setdefault(name, reason)
    return reasons
