"""Do objects land in their regions, and do the right actors do the actions?"""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.effects import intervals, trials
from benchmarks.effects.trials import Options, Prompt, Run
from benchmarks.measure import table
from diffattn.images.regions import Region
from diffattn.processors.layout.regional_prompts import RegionalPrompts
from diffattn.processors.layout.regions import Regions
from diffattn.processors.layout.social_director import Event, SocialDirector
from training.judge import Found
from training.scenes import VIDEOS, apart, describe, tracks

Box = tuple[float, ...]
HALVES = ((0, 0, 0.5, 1), (0.5, 0, 1, 1), (0, 0, 1, 0.5), (0, 0.5, 1, 1))
REGIONS: dict[str, dict[str, Any]] = {"hard": {}, "soft, outside=0.2": {"outside": 0.2}}
DIRECTING: dict[str, dict[str, Any]] = {
    "default": {},
    "strength=1": {"strength": 1},
    "outside=1": {"outside": 1},
    "no events": {"told": "nowhere"},
    "no events, actions in the descriptions": {"told": "in descriptions"},
}
MARGIN = 1  # pixels between an actor and its box


def halves(prompt: Prompt) -> tuple[Box, Box]:
    first = random.Random(str(prompt)).randrange(len(HALVES))
    return HALVES[first], HALVES[first ^ 1]


def is_placed(prompt: Prompt, found: list[Found]) -> bool:
    """Both colours appear, and every object that shows one has its centre in that one's region."""
    for item, (x0, y0, x1, y1) in zip(prompt, halves(prompt), strict=True):
        own = [each for each in found if item.colour in each.colours]
        centres = [each.centres[0] / each.mask.shape[-1] for each in own]
        if not (centres and all(x0 <= x <= x1 and y0 <= y <= y1 for x, y in centres)):
            return False
    return True


def in_halves(plain: Run, settings: dict[str, Any], **call: Any) -> Run:
    def stack(prompt: Prompt) -> list[Regions]:
        places = {item.name: box for item, box in zip(prompt, halves(prompt), strict=True)}
        return [Regions(places, **settings)]

    return trials.run(plain.model, plain.trials, stack, **call)


def of_regions(options: Options) -> None:
    rows = []
    for model in (each for each in options.models if each != "video"):
        plain = trials.plain(model, trials.usual_trials(model, 2, options))
        runs = {"plain": plain} | {name: in_halves(plain, each) for name, each in REGIONS.items()}
        if model == "unet":  # whose own guidance is only 1.5
            runs["hard, guidance 3"] = in_halves(plain, {}, guidance_scale=3)
        rows += [
            {
                "model": f"demo:{model}",
                "run": name,
                "both in place": intervals.share(run.score(is_placed)),
                **intervals.against(run, plain, "missing", "correct"),
            }
            for name, run in runs.items()
        ]
        trials.contact_sheet(options.out / f"regions-{model}", runs)
    if rows:
        table("Regions: each of two objects in a half of the picture", rows)


def paths(prompt: Prompt) -> list[Tensor]:
    """For each actor a track that the world allows: (frames, 2), in pixels."""
    allowed = apart(VIDEOS, *(item.direction for item in prompt)).nonzero().tolist()
    chosen = random.Random(str(prompt)).choice(allowed)
    return [tracks(VIDEOS, item.direction)[n] for item, n in zip(prompt, chosen, strict=True)]


def has_wrong_actor(prompt: Prompt, found: list[Found]) -> bool:
    return any(
        actor.colour in each.colours and each.direction == other.direction
        for actor, other in (prompt, prompt[::-1])
        for each in found
    )


def has_both_actions(prompt: Prompt, found: list[Found]) -> bool:
    return all(
        any(actor.colour in each.colours and each.direction == actor.direction for each in found)
        for actor in prompt
    )


def moving_boxes(prompt: Prompt) -> list[dict[int, list[float]]]:
    def box(centre: Tensor) -> list[float]:
        reach = VIDEOS.radius + MARGIN
        corners = torch.cat([centre - reach, centre + reach])
        return (corners / VIDEOS.size).clamp(0, 1).tolist()

    return [{0: box(path[0]), 1: box(path[-1])} for path in paths(prompt)]


def places(prompt: Prompt) -> Sequence[Any]:
    """A moving object cannot stay in a half, so it gets a box that moves."""
    return moving_boxes(prompt) if prompt[0].direction else halves(prompt)


def share_in_place(prompt: Prompt, found: list[Found]) -> float:
    """Of the objects, those whose colour appears, and in no frame with a centre elsewhere."""

    def is_inside(each: Found, place: Any) -> bool:
        inside = Region.of(place).cover(each.mask.shape) > 0
        seen = ((t, xy) for t, xy in enumerate(each.centres) if not np.isnan(xy).any())
        return all(inside[t, int(y), int(x)] for t, (x, y) in seen)

    verdicts = [
        [is_inside(each, place) for each in found if item.colour in each.colours]
        for item, place in zip(prompt, places(prompt), strict=True)
    ]
    return sum(bool(own) and all(own) for own in verdicts) / len(prompt)


def prompted(plain: Run, **settings: Any) -> Run:
    """Each object is its region's prompt, and the base prompt is the plain one."""

    def stack(prompt: Prompt) -> list[RegionalPrompts]:
        texts = (describe([item]) for item in prompt)
        return [RegionalPrompts(dict(zip(texts, places(prompt), strict=True)), **settings)]

    return trials.run(plain.model, plain.trials, stack)


def directed(plain: Run, told: str = "in events", **settings: Any) -> Run:
    def stack(prompt: Prompt) -> list[SocialDirector]:
        is_whole = told == "in descriptions"
        names = [f"{x.name} moving {x.direction}" if is_whole else x.name for x in prompt]
        actors = dict(zip(names, moving_boxes(prompt), strict=True))
        events = [Event(actor=item.name, action=f"moving {item.direction}") for item in prompt]
        return [SocialDirector(actors, events if told == "in events" else (), **settings)]

    return trials.run(plain.model, plain.trials, stack)


def of_director(options: Options) -> None:
    # Where both do the same, there is no wrong actor.
    differing = [p for p in trials.prompts("video", 2, options.split) if p[0][2] != p[1][2]]
    plain = trials.run(
        "video", trials.trials(differing, options.pairs, options.split), lambda _: []
    )
    runs = {"plain": plain} | {name: directed(plain, **each) for name, each in DIRECTING.items()}
    wrong = plain.score(has_wrong_actor)
    rows = [
        {
            "run": name,
            "wrong actor": intervals.share(run.score(has_wrong_actor)),
            "change": intervals.mean(100 * (run.score(has_wrong_actor) - wrong), "+.1f"),
            "both do their own": intervals.share(run.score(has_both_actions)),
            **intervals.against(run, plain, "malformed", "correct"),
        }
        for name, run in runs.items()
    ]
    table(f"SocialDirector on demo:video; {wrong.size} pairs", rows)
    trials.contact_sheet(options.out / "social-director", runs)


SECTIONS = {"regions": of_regions, "social-director": of_director}
