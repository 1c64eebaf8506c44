"""What a visitor has entered in the page (the composition), and its parsing into a request."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from diffattn.errors import DiffAttnError, suggest
from diffattn.extend import Processor, Settings, Workflow
from diffattn.images.pictures import only_inline
from diffattn.images.reading import ReadOptions, using_options
from diffattn.prompts.words import Marked, occurrences
from diffattn.recipe import registry
from diffattn.recipe.emphasis import texts_of, without_markup
from diffattn.recipe.model import Recipe
from diffattn.ui.composing.controls import controls_of, default_of
from diffattn.ui.composing.form import GUIDES, MAPS, Form
from diffattn.ui.composing.media import Control, File
from diffattn.ui.composing.wording import Message, reasons_by_setting
from diffattn.ui.runner import Request, Runner


class Card(BaseModel):
    """Holds what was entered for one processor or workflow, which may be unfinished."""

    id: str
    kind: str  # the name of its class
    values: dict[str, Any]  # as its controls show them

    @classmethod
    def of(cls, method: Settings, id: str) -> "Card":
        kind, stored = type(method), method.model_dump(mode="json")
        # A setting may leave itself out of the stored form while it has its default.
        values = {
            each.name: each.to_browser(stored.get(each.name, default_of(kind, each.name)))
            for each in controls_of(kind)
        }
        return cls(id=id, kind=kind.__name__, values=values)

    def address(self, setting: str = "") -> str:
        """Return this card's id in the browser, or "ID.setting" for one of its input fields."""
        return f"{self.id}.{setting}" if setting else self.id


class Composition(BaseModel):
    """Holds everything entered on the web page. The browser sends it with each request.

    `fields` are the general settings. Each of `cards` holds one processor's or workflow's.
    """

    fields: dict[str, Any]  # as the form's controls show them
    cards: list[Card]

    @classmethod
    def of(cls, recipe: Recipe, form: Form) -> "Composition":
        with using_options(recipe):
            cards = [Card.of(each, f"card{n}") for n, each in enumerate(recipe.methods)]
            return cls(fields=form.to_browser(recipe), cards=cards)


class ParsedForm:
    """Parses the page's entries into settings and methods, and lists the mistakes in them."""

    def __init__(self, given: Composition, runner: Runner) -> None:
        self.composition, self._form, self._runner = given, Form(runner), runner
        self.problems: list[Message] = []
        with using_options(ReadOptions(*(given.fields[name] for name in ReadOptions._fields))):
            self.settings = self._settings()  # those of the form that are valid
            built = ((card.id, self._method(card)) for card in given.cards)
            self.methods = {id: method for id, method in built if method}
        self.problems += [*self._unused_or_lacking(), *self._absent_words()]

    def request(self) -> Request:
        """Build the request from a form without problems. Validating the recipe may still raise."""
        methods = {"processors": self.processors, "workflow": self.workflow}
        with only_inline():
            recipe = Recipe.from_settings(self.settings | methods)
        # A File's value is a path in the cache. Any other was typed, and the runner refuses it.
        uploads = frozenset(
            getattr(self.methods[card.id], each.name)
            for card in self.composition.cards
            for each in controls_of(type(self.methods[card.id]))
            if isinstance(each, File)
        )
        return Request(recipe, uploads - {None}, self.composition.fields[MAPS])

    def recipe_of(self, *names: str) -> Recipe:
        """Build a recipe of the valid processors, and of those of these settings that are valid."""
        valid = {name: x for name, x in self.settings.items() if name in names}
        return Recipe.from_settings(valid | {"processors": self.processors})

    @property
    def processors(self) -> list[Settings]:
        return [each for each in self.methods.values() if not isinstance(each, Workflow)]

    @property
    def workflow(self) -> Workflow | None:
        return next((x for x in self.methods.values() if isinstance(x, Workflow)), None)

    def locate(self, error: DiffAttnError) -> Message:
        """Return `error` as a Message, to be shown beside the input that `error.field` names."""
        name, _, setting = (error.field or "").partition(".")
        fields, cards = self.composition.fields, self.composition.cards
        if len(named := [each for each in cards if each.kind == name]) == 1:
            (card,) = named
            return Message(card.address(setting if setting in card.values else ""), str(error))
        # Without a card, Emphasis stands for the markup in the prompt.
        at = name if name in fields else "prompt" if name == "Emphasis" else ""
        is_optional = at not in ("prompt", "model") and isinstance(fields.get(at), str)
        return Message(at, str(error), {"Clear it": {at: ""}} if is_optional and fields[at] else {})

    def labels(self, at: str = "") -> dict[str, str]:
        """Return a dict from each setting's name to its label on the page.

        The general form and a processor may both have a setting of one name. The processor's label
        wins if `at`, the place of a message, lies outside the general form.
        """
        kinds, of_form = registry.all_classes(), self._form.labels
        classes = [kinds[each.kind] for each in self.composition.cards if each.kind in kinds]
        of_cards = {each.name: each.label for cls in classes for each in controls_of(cls)}
        return of_form | of_cards if at and at not in of_form else of_cards | of_form

    def to_browser(self, messages: Iterable[Message]) -> list[dict[str, Any]]:
        """Return messages as dicts for the browser, with settings called by their labels."""
        return [each.to_browser(self.labels(each.at)) for each in messages]

    def _settings(self) -> dict[str, Any]:
        controls = [each for name, each in self._form.controls.items() if name != MAPS]
        values = self._values(controls, self.composition.fields, str)
        for name in GUIDES:
            scale, at = values.pop(f"{name}_scale", None), f"{name}_scale"
            if values.get(name):
                values[name] = {"image": values[name], "scale": scale or 1}
            elif scale and not self.composition.fields[name]:
                text = f"There is no `{name}` for it. Upload one."
                self.problems.append(Message(at, text, {"Clear it": {at: ""}}))
        return {
            name: value
            for name, value in values.items()
            if value is not None
            and self._built(Recipe, {name: value}, controls, _problem_address(name))
        }

    def _method(self, card: Card) -> Settings | None:
        if not (cls := registry.all_classes().get(card.kind)):
            text = "This page was launched without the plugin for it. Remove it."
            self.problems.append(Message(card.id, text))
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
                values[each.name] = each.from_browser(shown[each.name])
            except DiffAttnError as error:
                self.problems.append(Message(address(each.name), str(error)))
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
            reasons = reasons_by_setting(error, {each.name: each.label for each in controls})
            self.problems += [Message(address(name), why) for name, why in reasons.items()]
            return None
        refused = [Message(address(name), why) for name, why in self._runner.not_offered(built)]
        self.problems += refused
        return None if refused else built

    def _absent_words(self) -> Iterator[Message]:
        """Yield a message for each card with a word that no prompt has. A run checks phrases."""
        if self.workflow or not self.settings.get("prompt"):  # a workflow may add words
            return
        try:
            recipe = self.recipe_of("prompt", "negative", "args", "emphasis")
            texts = [x for each in texts_of(recipe) for x in (each, without_markup(recipe, each))]
        except DiffAttnError:
            return
        prompts = Marked(" ".join(texts))
        for id, method in self.methods.items():
            if (
                not isinstance(method, Processor)
                or getattr(method, "branch", "positive") != "positive"
            ):
                continue
            for phrase in (each for each in method.required_words() if isinstance(each, str)):
                if absent := [word for word in phrase.split() if not occurrences(word, prompts)]:
                    held = (k for k, x in method if isinstance(x, dict | tuple) and phrase in x)
                    advice = suggest(absent[0], re.findall(r"\w+", (recipe.prompt or "").lower()))
                    text = f"{phrase!r} is not in the prompt. {advice}"
                    yield Message(".".join([id, *held][:2]), text, {"Remove the card": {id: None}})
                    break

    def _unused_or_lacking(self) -> Iterator[Message]:
        fields, workflows = self.composition.fields, registry.workflow_classes()
        chosen = next(
            (workflows[x.kind] for x in self.composition.cards if x.kind in workflows), None
        )
        needs, takes = (chosen.needs, chosen.takes) if chosen else ((), ("image",))
        if not fields["model"]:
            yield Message("model", "Choose a model.")
        if not fields["prompt"].strip():
            yield Message("prompt", "Write a prompt first.")
        for name, empty in (("image", []), ("mask", "")):
            remove: dict[str, Any] = {"Remove it": {name: empty}}
            if chosen and name in needs and not fields[name]:
                verb = "Paint" if name == "mask" else "Upload"
                yield Message(name, f"{chosen.__name__} needs a `{name}`. {verb} one.")
            elif fields[name] and name not in (*needs, *takes):
                who = f"{chosen.__name__} takes no" if chosen else "No workflow uses this"
                inpaint = {"Inpaint with it": {"workflow": "Inpaint"}} if name == "mask" else {}
                yield Message(name, f"{who} `{name}`.", inpaint | remove)


def _problem_address(name: str) -> Callable[[str], str]:
    """Return a function that always names the input at which to show errors in setting `name`.

    For a control or reference picture, that is the input for its scale.
    """
    return lambda _: f"{name}_scale" if name in GUIDES else name
