"""Processors, schedules and families drawn at random. DIFFATTN_DRAWS asks for more draws."""

import functools
import gc
import os
import random
import re
import sys

import pytest
import torch
import torch.nn.functional as F

import diffattn
from diffattn import DiffAttnError
from diffattn.extend.settings import changed
from diffattn.recipe import registry
from tests import conformance, naive, tiny
from tests.checks import distance, snapshot
from tests.conformance import EVERY_TRIAL, METHODS, QUICK, listed

DRAWS = int(os.environ.get("DIFFATTN_DRAWS", 40))
SPARSE = ["Piecewise", *METHODS]
# The references of the first two count from the start of the run, and the third acts only there.
UNSCHEDULED = {"DeLeak", "Rettention", "OptiPrune"}
REASONS = (
    "Separate them with|separate the two with|Choose whole blocks|starts from a picture|has no VAE"
    "|which a UNet does not have"
)
# These have a reference only where they act alone. LogQuantize rounds, which magnifies any
# difference, and the others run the denoiser themselves.
ALONE = {name for name, trial in EVERY_TRIAL.items() if trial.check} | {"LogQuantize"}
ALONE -= {"Entropy", "Rollout", "Views"}


def layer_names(name, trial):
    case, model = tiny.CASES[name], tiny.denoiser(tiny.shared_pipe(name))
    return [path for path, _ in naive.attention_modules(model) if case.kind(path) in trial.kinds]


def draw(seed):
    """A case, and for each chosen trial its `during` and `layers`."""
    dice = random.Random(seed)
    name = dice.choice(list(tiny.CASES))
    fitting = [
        each
        for each in conformance.fitting(name, EVERY_TRIAL)
        if each in registry.processor_classes()
        and (each != "HighResolution" or name in EVERY_TRIAL[each].cases)  # others are not large
    ]
    left_out = {*SPARSE, *(ALONE if dice.random() < 0.7 else ())}
    others = [each for each in fitting if each not in left_out]
    chosen = dice.sample(others, min(len(others), dice.randint(1, 4)))
    if (sparse := [each for each in fitting if each in SPARSE]) and dice.random() < 0.5:
        chosen.append(dice.choice(sparse))
    schedules = {}
    for each in sorted(chosen, key="Maps".__eq__):
        schedules[each] = schedule = {}
        if each not in UNSCHEDULED and dice.random() < 0.5:
            schedule["during"] = dice.choice([(0, 0.1), (0, 0.5), (0.3, 0.6), (0.5, 1)])
        if each not in UNSCHEDULED and dice.random() < 0.4:
            names = layer_names(name, EVERY_TRIAL[each])
            schedule["layers"] = dice.sample(names, dice.randint(1, len(names)))
    return name, schedules


def has_reference(names):
    # The reference cannot share a sparse method's correction out between subject and scene.
    return not (names & ALONE or ("InContextBrush" in names and names & set(SPARSE)))


def scheduled(case, schedules):
    """The reference, with a stack of its own for each step and layer."""

    reference_of = functools.cache(lambda names: conformance.stack_of(case, names)[1])

    class Scheduled(naive.Naive):
        def attend(self, *row):
            def is_due(during=(0, 1), layers=(self.layer,)):
                return during[0] <= self.step / self.steps < during[1] and self.layer in layers

            due = [each for each in schedules if is_due(**schedules[each])]
            self.stack = reference_of(tuple(due))
            return super().attend(*row)

    return Scheduled


@pytest.mark.parametrize("seed", range(DRAWS))
def test_a_random_stack_is_right_or_refused_and_leaves_nothing_behind(seed, monkeypatch):
    name, schedules = draw(seed)
    case, pipe = tiny.CASES[name], tiny.shared_pipe(name)
    _, reference, marked_up = conformance.stack_of(case, schedules)
    processors = [
        changed(processor, **schedule)
        for each, schedule in schedules.items()
        for processor in listed(EVERY_TRIAL[each].active(case))
    ]
    outputs = 3 if "Views" in schedules else 1
    prompts = [tiny.PROMPT] * outputs
    arguments = QUICK if case.streams else {**QUICK, "batch_size": outputs}

    def generate():
        with diffattn.attach(pipe, *processors):
            return case.run(pipe, marked_up(prompts), **arguments)

    before, refusal = snapshot(pipe), None
    try:
        actual = generate()
    except DiffAttnError as error:
        refusal = str(error)
    assert snapshot(pipe) == before

    if refusal:
        assert re.search(REASONS, refusal)
    elif not has_reference(schedules.keys()):
        assert torch.equal(actual, generate())  # which NaN is not
    else:
        monkeypatch.setattr(naive, "Naive", scheduled(case, schedules))
        expected, maps = naive.run(case, pipe, reference, prompts, **arguments)
        assert distance(actual, expected) < 5e-5
        for word, want in maps.items():
            have = processors[-1][word].double()
            have = have.view(*want.shape[:2], *have.shape[-2:])
            have = F.interpolate(have, want.shape[2:], mode="bilinear")  # if its layers are coarse
            torch.testing.assert_close(have, want, atol=2e-5, rtol=1e-3)


def test_memory_stays_flat_over_200_generations(caplog):
    caplog.set_level("ERROR", "diffusers")  # pytest keeps every warning
    case, pipe = tiny.CASES["sd3"], tiny.shared_pipe("sd3")
    processors, _, _ = conformance.stack_of(case, [*conformance.ALL_FIVE, "Regions"])

    def held():
        gc.collect()
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        return sum(each.nbytes for each in tensors), sys.getallocatedblocks()

    def generate(numbers):
        for number in numbers:
            prompt = f"{'a ' * (number % 3)}{tiny.PROMPT} {number}"
            case.run(pipe, prompt, num_inference_steps=1)

    with diffattn.attach(pipe, *processors):
        generate(range(20))
        tensor_bytes, blocks = held()
        generate(range(20, 110))
        during = held()
    for number in range(110, 200):
        with diffattn.attach(pipe, *processors):
            generate([number])
    for now in (during, held()):
        assert now[0] <= tensor_bytes + 4096
        assert now[1] <= blocks + 1000
