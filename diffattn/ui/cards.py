"""The workflow and the processors in the page: one card each, which may be unfinished."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gradio as gr

from diffattn.core.vocabulary.settings import Settings
from diffattn.images.pictures import only_inline
from diffattn.jobs.recipe import Recipe
from diffattn.jobs.recipes import catalogue, verdicts
from diffattn.ui.controls import controls_of, default_of
from diffattn.ui.events import QUICK, Values
from diffattn.ui.media import File
from diffattn.workflows.base import Workflow


class Card(NamedTuple):
    cls: type[Settings]
    shown: dict[str, Any]

    @classmethod
    def new(cls, kind: type[Settings]) -> "Card":
        controls = controls_of(kind)
        return cls(kind, {each.name: each.shown(default_of(kind, each.name)) for each in controls})

    @classmethod
    def of(cls, method: Settings) -> "Card":
        kind, values = type(method), method.model_dump(mode="json")
        return cls(kind, {each.name: each.shown(values[each.name]) for each in controls_of(kind)})

    @property
    def is_workflow(self) -> bool:
        return issubclass(self.cls, Workflow)

    def method(self) -> Settings:
        """A new one each time, since some hold the state of their latest generation."""
        values = {each.name: each.value(self.shown[each.name]) for each in controls_of(self.cls)}
        with only_inline():
            return self.cls.from_settings({k: v for k, v in values.items() if v is not None})

    def uploads(self) -> set[Path]:
        files = (each for each in controls_of(self.cls) if isinstance(each, File))
        return {path for each in files if (path := each.value(self.shown[each.name]))}


def cards_of(recipe: Recipe) -> list[Card]:
    return [*map(Card.of, recipe.methods)]


def _choices(classes: dict[str, Any]) -> list[tuple[str, str]]:
    """For a drop-down list, which can then be searched by what a method does."""
    return [(f"{name}: {_summary(cls)}", name) for name, cls in classes.items()]


def _summary(cls: type[Settings]) -> str:
    return (inspect.getdoc(cls) or "\n").splitlines()[0]


class Stack:
    """The components for some cards, of which a workflow's is the first.

    Their buttons write the changed cards to `state`.
    """

    def __init__(self, cards: Sequence[Card], state: gr.State) -> None:
        self._state, self._cards = state, cards
        self._components: list[dict[str, Any]] = []
        self._moves: list[tuple[gr.Button, int, int | None]] = []
        self._first = sum(card.is_workflow for card in cards)  # of the processors
        self._workflow = gr.Dropdown(
            [("None: one generation", ""), *_choices(catalogue.workflow_classes())],
            value=cards[0].cls.__name__ if self._first else "",
            label="Workflow",
            interactive=True,
        )
        for index in range(self._first):
            self._draw(index)
        gr.Markdown("### Processors")
        for index in range(self._first, len(cards)):
            self._draw(index)
        adder = gr.Dropdown(
            _choices(catalogue.processor_classes()),
            value=None,
            label="Add a processor",
            interactive=True,
        )
        self.inputs = {each for card in self._components for each in card.values()}
        self._on(adder.change, _with_processor, adder)  # `input` fires twice for one choice
        for button, index, place in self._moves:
            self._on(button.click, functools.partial(_moved, index=index, place=place))

    def read(self, values: Values) -> list[Card]:
        return [
            Card(card.cls, {name: values[each] for name, each in components.items()})
            for card, components in zip(self._cards, self._components, strict=True)
        ]

    def on_workflow(self, also: Callable[[str], dict[Any, Any]], outputs: list[Any]) -> None:
        """In one event, since a second could arrive after these components are gone."""

        def chosen(values: Values) -> dict[Any, Any]:
            name, processors = values[self._workflow], self.read(values)[self._first :]
            own = [Card.new(catalogue.workflow_class(name))] if name else []
            return {self._state: revision([*own, *processors], values[self._state]), **also(name)}

        inputs = {*self.inputs, self._state, self._workflow}
        self._workflow.change(chosen, inputs, [self._state, *outputs], **QUICK)

    def _on(self, trigger: Any, change: Callable[..., list[Card]], *more: Any) -> None:
        def changed(values: Values) -> Any:
            cards = change(self.read(values), *(values[each] for each in more))
            return revision(cards, values[self._state])

        trigger(changed, {*self.inputs, self._state, *more}, self._state, **QUICK)

    def _draw(self, index: int) -> None:
        card = self._cards[index]
        controls = controls_of(card.cls)
        required = sum(field.is_required() for field in card.cls.model_fields.values())
        places = {} if card.is_workflow else {"↑": index - 1, "↓": index + 1, "Remove": None}
        with gr.Column(elem_classes="card"):
            with gr.Row(elem_classes="card-head"):
                gr.Markdown(f"**{card.cls.__name__}**")
                for label, place in places.items():
                    can = place is None or self._first <= place < len(self._cards)
                    button = gr.Button(label, size="sm", scale=0, min_width=0, interactive=can)
                    self._moves.append((button, index, place))
            gr.Markdown(f"{_summary(card.cls)} {verdicts.summary(card.cls)}", elem_classes="hint")
            first, more = controls[: required or 1], controls[required or 1 :]
            drawn = {each.name: each.component(card.shown[each.name]) for each in first}
            with gr.Accordion("More settings", open=False, visible=bool(more)):
                drawn |= {each.name: each.component(card.shown[each.name]) for each in more}
        self._components.append(drawn)


class Revision(NamedTuple):
    """Numbered, since loading the same cards again must redraw what the visitor has typed over."""

    number: int
    cards: list[Card]


def revision(cards: list[Card], last: Revision) -> Revision:
    return Revision(last.number + 1, cards)


def _moved(cards: list[Card], index: int, place: int | None) -> list[Card]:
    card = cards.pop(index)
    return cards if place is None else [*cards[:place], card, *cards[place:]]


def _with_processor(cards: list[Card], name: str) -> list[Card]:
    return [*cards, Card.new(catalogue.processor_class(name))]
