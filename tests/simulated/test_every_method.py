"""Every processor and workflow runs on a GPU in half precision, with and without offloading."""

import numpy as np
import pytest
import torch

import diffattn
from diffattn.recipe.registry import workflow_classes
from tests import conformance, tiny
from tests.checks import distance
from tests.conformance import EVERY_TRIAL, QUICK
from tests.simulated import runs

pytestmark = pytest.mark.usefixtures("nvidia")
WITH_GRADIENTS = ("JEDI", "OptiPrune", "RASG")


def cases_of(method):
    trial = EVERY_TRIAL.get(method)
    names = (trial and trial.cases[:2]) or ("sd", "hunyuan video")
    return [name for name in names if not (trial and conformance.refusal(name, trial))]


@pytest.mark.parametrize("method", [*runs.PROCESSORS, *runs.STACKS])
def test_a_processor_gives_what_it_does_on_the_cpu_and_waits_only_at_first(method):
    names = cases_of(method)
    for name, where in [(names[0], "offloaded"), (names[-1], "device")]:
        case = tiny.CASES[name]
        processors, arguments = runs.processors_of(method, case, backend="torch", layers=0)
        expected, found = (
            runs.run(case, runs.placed(name, each), processors, **QUICK | arguments)
            for each in ("cpu", where)
        )
        assert all(entry.steps for entry in found.report.entries)
        output, wanted = found.output.cpu().float(), expected.output.float()
        if name == "sd" and method in WITH_GRADIENTS:  # whose backward pass rounds otherwise here
            plain = case.run(runs.placed(name, "cpu"), **QUICK).float()
            assert distance(output, wanted) < distance(plain, wanted) / 4
        else:
            assert torch.equal(output, wanted), (name, where)
        # That backend stands in for Triton's, whose waits are counted at real shapes.
        assert not {x for x in found.later_waits if "torch_backend.py" not in x}, (name, where)


TARGET, SHEET = "a cat and a horse", tiny.picture(32, 32)
HOLE = {"image": SHEET, "mask": tiny.left_half(32, 32)}
WORKFLOWS = {
    "Cast": (diffattn.Cast(["cow"]), {}),
    "DPL": (
        diffattn.DPL(TARGET, subjects=["cow", "horse"], iterations=1, null_text=1),
        {"image": SHEET},
    ),
    "Inpaint": (diffattn.Inpaint(strength=0.1), HOLE),
    "Insert": (diffattn.Insert(SHEET, any_model=True), HOLE),
    "Multiview": (diffattn.Multiview([SHEET, SHEET]), {}),
    "PromptToPrompt": (diffattn.PromptToPrompt(TARGET, words="cow"), {}),
    "SecondPass": (diffattn.SecondPass(scale=1.5), {}),
    "Story": (diffattn.Story(["and apples", "and a cat"], any_model=True), {}),
}


@pytest.mark.parametrize("method", workflow_classes())
def test_a_workflow_draws_what_it_does_on_the_cpu(method):
    workflow, pictures = WORKFLOWS[method]
    call = {"prompt": "a cow and a horse", "height": 32, "width": 32, **QUICK, **pictures}
    call["max_sequence_length"] = 16
    expected, *found = (
        workflow.run(runs.placed("sd3", x), generator=torch.manual_seed(0), **call).pictures
        for x in ("cpu", "device", "offloaded")
    )
    for each in found:
        assert all(np.array_equal(*pair) for pair in zip(each, expected, strict=True))
