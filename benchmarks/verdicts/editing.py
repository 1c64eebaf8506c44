"""Measures of the methods that change one part of a picture."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.verdicts import trials, truth
from benchmarks.verdicts.results import Scores
from benchmarks.verdicts.trials import Bed, Method, Prompt, Run, Trial
from diffattn import Inpaint, PromptToPrompt
from diffattn.images.heat import as_image
from training import judge
from training.judge import Found
from training.scenes import COLOURS, PICTURES, describe

AROUND = 3  # pixels from an object to the edge of its hole
FILLED = "{}% of holes got their object"
MASKED = "for masking alone"


def recoloured(prompt: Prompt) -> Prompt:
    """Give the first object a colour that the prompt does not have."""
    new = next(each for each in COLOURS if each not in {item.colour for item in prompt})
    return prompt[0]._replace(colour=new), *prompt[1:]


def edit(model: str, trial: Trial, workflow: PromptToPrompt, **call: Any) -> list[tuple[Any, Any]]:
    """Return each seed's picture before and after the edit: (3, height, width) in [0, 1]."""
    call |= {"prompt": trial.text, "num_images_per_prompt": len(trial.seeds), "output_type": "pt"}
    outcome = workflow.run(trials.pipeline(model), **trials.arguments(model, trial) | call)
    return [*zip(outcome.extras.values(), outcome.pictures, strict=True)]


def is_recoloured_in_place(model: str, prompt: Prompt, before: Tensor, after: Tensor) -> float:
    """Return 1 if only the first object's colour changed, or NaN if there was nothing to edit."""
    old, new = (judge.find_objects(trials.WORLDS[model], each[None]) for each in (before, after))
    if not set(prompt) <= {each.item for each in old}:
        return np.nan
    have_stayed = (
        any(
            np.abs(a.centres - b.centres).max() < PICTURES.lattice / 2
            for a in old
            for b in new
            if (a.item, b.item) == (source, target)
        )
        for source, target in zip(prompt, recoloured(prompt), strict=True)
    )
    return float(all(have_stayed) and all(each.item != prompt[0] for each in new))


def edited(method: Method, bed: Bed) -> Iterator[Scores]:
    def scores(trial: Trial, is_floor: bool) -> list[float]:
        workflow = method(describe(list(recoloured(trial.prompt))))
        pairs = edit(bed.model, trial, workflow.baseline() if is_floor else workflow)
        return [100 * is_recoloured_in_place(bed.model, trial.prompt, *each) for each in pairs]

    floor, own = (np.array([scores(each, x) for each in bed.trials(2)]) for x in (True, False))
    yield Scores("{}% of edits changed only one colour", floor, own, "for the same seed")


def _task(model: str, prompt: Prompt) -> dict[str, Any]:
    """Return a true picture of the second object, and the mask of a hole for the first."""
    world, places = truth.world_of(model), truth.centres(model)
    half_side = world.radius + AROUND
    clear = half_side + world.radius + 2  # between the hole's centre and the other object's
    pairs = ((places[:, None] - places).abs().amax(-1) >= clear).nonzero().tolist()
    empty, taken = random.Random(str(prompt)).choice(pairs)
    (frame,) = truth.picture(model, [(prompt[1], taken)])
    x, y = ((torch.arange(world.size) + 0.5 - each).abs() < half_side for each in places[empty])
    return {"image": as_image(frame.movedim(0, -1)), "mask": (y[:, None] & x).numpy()}


def _of_first_object(bed: Bed) -> Sequence[Trial]:
    return trials.reworded(bed.trials(2), lambda prompt: describe([prompt[0]]))


def _has_first_object(prompt: Prompt, found: list[Found]) -> bool:
    """The other object has another colour and shape, so a match lies in the hole."""
    return any(each.item == prompt[0] for each in found)


@trials.shared
def _inpainted(model: str, trial: Trial, **settings: Any) -> Tensor:
    return trials.through(model, trial, Inpaint(**settings), **_task(model, trial.prompt))


def _filled(bed: Bed, **settings: Any) -> np.ndarray:
    chosen = _of_first_object(bed)
    clips = torch.stack([_inpainted(bed.model, trial, **settings) for trial in chosen])
    return Run(bed.model, chosen, clips).percent(_has_first_object)


def inpainted(method: Method, bed: Bed) -> Iterator[Scores]:
    """RASG needs a masked generation around it, so it runs inside Inpaint, without PAIntA."""
    settings = method.keywords | ({} if method.func is Inpaint else {"painta": False})
    yield Scores(FILLED, _filled(bed, painta=False, strength=0), _filled(bed, **settings), MASKED)


def painted(method: Method, bed: Bed) -> Iterator[Scores]:
    def filled(**settings: float) -> np.ndarray:
        return trials.run(
            bed.model,
            _of_first_object(bed),
            lambda p: [method(p[0].name, **_task(bed.model, p), **settings)],
        ).percent(_has_first_object)

    yield Scores(FILLED, filled(strength=1), filled(), MASKED)
