"""RegionalPrompts."""

import contextlib
import dataclasses
import math

import diffattn
from diffattn.families import family_in
from diffattn.hooks import inputs_of
from diffattn.processors.layout.regional_prompts import RegionalPrompts
from tests import naive, tiny
from tests.checks import distance
from tests.trials import QUICK, WITH_TEXT, Trial
from tests.trials.layout import LEFT, RIGHT, TOP, share, weigh

COW, HORSE = "spotted cow", "a brown horse and a cat"
STRENGTH = 0.8


class Confined(naive.Hooks):
    def __init__(self, box, end):
        self.box, self.end = box, end

    def bias(self, at, logits):
        inside = share(self.box, at.grid, self.end)
        return weigh(at, logits, dict.fromkeys(at.keys_of(at.prompt), inside))


def first_positive(case, pipe, generate):
    """The denoiser's first output for the prompt, as a grid in float64."""
    model, family, seen = tiny.denoiser(pipe), family_in(pipe), []

    def keep(_, args, kwargs, output):
        seen.append(family.to_grid(output[0], family.latent_size(inputs_of(model, args, kwargs))))

    def listen(*_):  # as late as this, to come after the hooks of the generation
        hooks.enter_context(model.register_forward_hook(keep, with_kwargs=True))

    with contextlib.ExitStack() as hooks, model.register_forward_pre_hook(listen):
        generate()
    return seen[0][case.evaluations[0].index("+"), : family.latent_channels(model.config)].double()


def blended(case, pipe, stack):
    """(1 − Σ s) · base + Σ s · own, where s = strength · cover / max(1, Σ cover)."""

    def of(prompt, *hooks):
        own = dataclasses.replace(stack, hooks=hooks)
        return first_positive(case, pipe, lambda: naive.run(case, pipe, own, prompt, **QUICK))

    base = of(tiny.PROMPT)
    places = {COW: (LEFT, TOP if case.grid[0] > 1 else None), HORSE: (RIGHT, None)}
    covers = [share(box, base.shape[1:], end).view(base.shape[1:]) for box, end in places.values()]
    parts = [of(prompt, Confined(*place)) - base for prompt, place in places.items()]
    total = sum(covers).clamp(min=1)
    return base, base + sum(STRENGTH * c / total * x for c, x in zip(covers, parts, strict=True))


def regional(case, cow=COW, **settings):
    place = {0: LEFT, 1: TOP} if case.grid[0] > 1 else LEFT
    return RegionalPrompts({cow: place, HORSE: RIGHT}, **{"strength": STRENGTH, **settings})


def check_regional(name, *others, cow=COW, prompt=tiny.PROMPT, **stack):
    case, pipe = tiny.CASES[name], tiny.shared_pipe(name)
    base, expected = blended(case, pipe, naive.Stack(**stack))

    def generate():
        with diffattn.attach(pipe, regional(case, cow, alone=0), *others):
            assert math.isfinite(case.run(pipe, prompt, **QUICK).sum())

    actual = first_positive(case, pipe, generate)
    assert distance(actual, expected) < min(5e-5, distance(base, expected) / 20)


TRIALS = {"RegionalPrompts": Trial(WITH_TEXT, regional, check=check_regional)}
