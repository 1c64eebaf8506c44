from collections.abc import Iterator, Sequence
from typing import Annotated, Self

import torch
from pydantic import model_validator
from torch import Tensor

from diffattn.errors import SettingError, suggest
from diffattn.extend import Call, Edit, Fraction, Keys, OneOrMore, Settings, Window, Word
from diffattn.families.base import Family
from diffattn.images.regions import frame_times, warn_if_stretched
from diffattn.processors.layout.regions import PlacedWords, Strength, WeightsByPlace, by_key

DIRECTIONS = tuple(
    way + ending for way in ("left", "right", "up", "down") for ending in ("", "ward", "wards")
)


class Event(Settings):
    """Says what one actor does, and when."""

    actor: Word
    """One of the actors' descriptions."""
    action: Word
    """The words of the prompt that say what it does."""
    when: Window = (0.0, 1.0)
    """From when to when, in fractions of the clip."""

    def frames(self, count: int) -> Tensor:
        """Return a 0/1 mask of `count` frames: 1 during the event, or else on the nearest frame."""
        times = torch.tensor(frame_times(count), dtype=torch.float64)
        away = (times - times.clamp(*self.when)).abs()
        return (away <= away.min() + 1e-9).float()


class SocialDirector(WeightsByPlace):
    """Say who does what in a video. Name each actor with its action, or list the events.

    A description alone, such as "man", leaves it to the model who does what; "man waves" does not.
    An actor's tokens see their own description, and their own actions while these last, and those
    of no other actor. Direction words within an action are strengthened. Built from the abstract
    of SocialDirector (arXiv 2605.10079), which gives no equations.
    """

    actors: PlacedWords
    """For words of the prompt, such as "red circle moving left", a box that goes along."""
    events: tuple[Event, ...] = ()
    """Each an actor, an action, and when: {actor: man, action: waves, when: [0, 0.5]}."""
    strength: Strength = 1.5
    """The multiplier on the direction words of an action, for its actor."""
    outside: Fraction = 0.0
    """The multiplier on descriptions and actions where no actor is. 1 leaves them alone there."""
    directions: Annotated[tuple[Word, ...], OneOrMore] = DIRECTIONS
    """The words that count as directions."""

    positional_settings = ("actors", "events")

    @model_validator(mode="after")
    def _actors_are_known(self) -> Self:
        for event in self.events:
            if event.actor not in self.actors:
                raise SettingError(
                    f"The event {event.action!r} names {event.actor!r}, who is not among the "
                    f"actors. {suggest(str(event.actor), map(str, self.actors))}"
                )
        return self

    def required_words(self) -> Sequence[Word]:
        return [*self.actors, *(event.action for event in self.events)]

    def unmet_requirement(self, family: Family) -> str | None:
        return None if family.is_video else "needs the frames of a video model"

    def edits(self, call: Call) -> Iterator[Edit]:
        if not self.events:
            call.log.note("without events, it directs only the actions that descriptions hold")
        return self.bias(call)

    def weights(self, call: Call) -> tuple[Keys, Tensor]:
        grid, spans = call.geometry.grid, self.required_words()
        keys = call.find([*spans, *self.directions])
        in_span, in_direction = keys.members.tensor_split([len(spans)], -1)
        warn_if_stretched(self.actors.values(), call.geometry.latent_size, call.log.warn)
        boxes = {actor: region.tokens(grid).float() for actor, region in self.actors.items()}
        acts = [boxes[each.actor] * each.frames(grid[0])[:, None, None] for each in self.events]
        places = torch.stack([*boxes.values(), *acts]).flatten(1).to(in_span.device)

        is_direction = in_direction.any(-1) & in_span[..., len(boxes) :].any(-1)
        # Where a description holds an action's words, the event's time still applies to them.
        is_action = in_span[..., len(boxes) :].any(-1, keepdim=True)
        members = torch.cat(
            [in_span[..., : len(boxes)] * ~is_action, in_span[..., len(boxes) :]], -1
        )
        weights = by_key(places, members) * torch.where(is_direction, self.strength, 1.0)[:, None]
        weights = weights.where(places.any(0)[:, None], self.outside)
        return keys, weights.where(in_span.any(-1)[:, None], 1.0)
