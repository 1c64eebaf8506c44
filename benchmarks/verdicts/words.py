"""Measures of the methods that weight words, keep subjects apart, or show where a word went."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.verdicts import trials
from benchmarks.verdicts.results import Scores
from benchmarks.verdicts.trials import Bed, Method, Prompt, Run, Trial
from diffattn import Reweight
from diffattn.scores import attention_iou
from training import judge
from training.judge import Found
from training.scenes import describe

CANDIDATES = 3  # prompts that are tried for each leaky one that is kept

RIGHT = "{}% of outputs with two objects were right"
REMAINED = "{}% of pictures kept the colour of an object of weight 0"
LEAKED = "{}% of pictures of leaky prompts leaked"
RIGHT_IF_LEAKY = "{}% of pictures of leaky prompts were right"


def _areas(run: Run) -> np.ndarray:
    rows = zip(run.trials, run.clips, strict=True)
    return np.array([[judge.colour_area(c, t.prompt[0].colour) for c in row] for t, row in rows])


def _has_first_colour(prompt: Prompt, found: list[Found]) -> bool:
    return any(prompt[0].colour in each.colours for each in found)


def _names(prompt: Prompt) -> list[str]:
    return [item.name for item in prompt]


def reweighted(method: Method, bed: Bed) -> Iterator[Scores]:
    plain = trials.plain(bed.model, bed.trials(2))
    own = trials.run(bed.model, plain.trials, lambda p: [method({p[0].name: 2})])
    yield Scores("an object of weight 2 covered {} pixels", _areas(plain), _areas(own))


def emphasised(method: Method, bed: Bed) -> Iterator[Scores]:
    plain = trials.plain(bed.model, bed.trials(2))
    marked = trials.reworded(
        plain.trials, lambda p: describe(list(p)).replace(p[0].name, f"({p[0].name}:1.4)")
    )
    own = trials.run(bed.model, marked, lambda _: [method()])
    yield Scores("an (object:1.4) covered {} pixels", _areas(plain), _areas(own))


def negated(method: Method, bed: Bed) -> Iterator[Scores]:
    """The model chooses the colours. Losing an object is no way to avoid one."""

    def obeys(prompt: Prompt, found: list[Found]) -> bool:
        has_shapes = {item.shape for item in prompt} <= {each.shape for each in found}
        return has_shapes and not _has_first_colour(prompt, found)

    chosen = trials.reworded(bed.trials(2), trials.without_colours)
    plain = trials.plain(bed.model, chosen, guidance_scale=1.0)
    own = trials.run(bed.model, chosen, lambda p: [method(p[0].colour)], guidance_scale=1.0)
    yield Scores(
        "{}% of pictures obeyed a negative prompt", plain.percent(obeys), own.percent(obeys)
    )


def leaky(bed: Bed) -> list[Trial]:
    """Return the prompts of two or three objects that leak most, on seeds that are not scored."""
    mixed = [*itertools.chain(*zip(bed.prompts(2), bed.prompts(3), strict=False))]
    selecting = Bed(bed.model, CANDIDATES * bed.pairs, "select")
    candidates = _worded(selecting, mixed[: selecting.pairs // bed.seeds])
    rates = trials.plain(bed.model, candidates).leaked().mean(1)
    return _worded(bed, [candidates[n].prompt for n in np.argsort(-rates, kind="stable")])


def _worded(bed: Bed, prompts: list[Prompt]) -> list[Trial]:
    """In its usual wording demo:dit hardly ever leaks. Without "a" and "and" it does."""
    usual = bed.trials(prompts)
    return trials.reworded(usual, lambda p: " ".join(_names(p))) if bed.model == "dit" else usual


def kept_apart(method: Method, bed: Bed) -> Iterator[Scores]:
    plain = trials.plain(bed.model, leaky(bed))
    own = trials.run(bed.model, plain.trials, lambda p: [method(_names(p))])
    yield Scores(LEAKED, plain.leaked(), own.leaked(), less_is_better=True)
    yield Scores(RIGHT_IF_LEAKY, plain.right(), own.right())


def kept_apart_harmlessly(method: Method, bed: Bed) -> Iterator[Scores]:
    """Also try the usual prompts, most of which need no help."""
    yield from kept_apart(method, bed)
    plain = trials.plain(bed.model, bed.trials(2))
    own = trials.run(bed.model, plain.trials, lambda p: [method(_names(p))])
    yield Scores(RIGHT, plain.right(), own.right())


def mapped(method: Method, bed: Bed) -> Iterator[Scores]:
    """Only pictures with the right objects count, since the others have no true masks."""
    observers = {trial.prompt: method(_names(trial.prompt)) for trial in bed.trials(2)}
    run = trials.run(bed.model, bed.trials(2), lambda p: [observers[p]])
    flat, own = np.full((2, *run.clips.shape[:2]), np.nan)
    for row, seed in np.argwhere(run.right()):
        prompt, masks = run.trials[row].prompt, {x.item: x.mask for x in run.found[row][seed]}
        truth = torch.from_numpy(np.stack([masks[item] for item in prompt])).float()
        heat = torch.stack([observers[prompt][name][seed][None] for name in _names(prompt)])
        flat[row, seed] = 100 * attention_iou(torch.ones_like(heat), truth).mean()
        own[row, seed] = 100 * attention_iou(heat, truth).mean()
    yield Scores("a word's map matched its object by {}%", flat, own, "for a flat map")


def _alone(claim: str, values: np.ndarray) -> Scores:
    return Scores(claim, np.zeros_like(values), values, floor="")


def accuracy(_: object, bed: Bed) -> Iterator[Scores]:
    yield _alone(RIGHT, trials.plain(bed.model, bed.trials(2)).right())


def fairness(_: object, bed: Bed) -> Iterator[Scores]:
    """A model is a fair test of methods that steer words if it reads them, and sometimes errs."""
    yield from accuracy(_, bed)
    muted = trials.run(bed.model, bed.trials(2), lambda p: [Reweight({p[0].name: 0})])
    yield _alone(REMAINED, muted.percent(_has_first_colour))
    yield _alone(LEAKED, trials.plain(bed.model, leaky(bed)).leaked())
