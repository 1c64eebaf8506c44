"""Running processors on the simulated device, and counting the work of each attention call."""

import functools
from typing import NamedTuple
from unittest import mock

import torch

import diffattn
from diffattn.core.generation.generation import Generation
from diffattn.extend import Sparse
from diffattn.extend.settings import changed
from diffattn.recipe.registry import processor_classes
from tests import conformance, tiny
from tests.conformance import EVERY_TRIAL
from tests.simulated import device

PROCESSORS = sorted(x for x in EVERY_TRIAL if x.split()[0] in processor_classes())
STEPS = 3
# Settings that take other routes than the trials do.
STACKS = {
    "narrowed": lambda: [
        diffattn.Reweight({"cow": 2}, others=0.5, heads=1, branch="positive"),
        diffattn.Reweight({"dark": 2}, renormalize=False, branch="negative"),
        diffattn.EntropyScale(trained_tokens=9, heads=0, branch="positive"),
        diffattn.Maps(["cow", "horse"], per=("step", "layer", "head")),
    ],
    "tolerance": lambda: [conformance.sparse("grouped", tolerance=0.05)],
    "grouped": lambda: [
        conformance.sparse("grouped", regroup_every=2, precision="int8"),
        diffattn.Delta(),
        diffattn.DeLeak(["cow", "horse"], preset="compact"),
        diffattn.Maps(["cow"]),
    ],
}


def processors_of(method, case, **of_sparse):
    """Return a trial's or a stack's processors, its prompt and its other arguments."""
    if method in STACKS:
        processors, arguments = STACKS[method](), {}
    else:
        trial = EVERY_TRIAL[method]
        processors = conformance.listed(trial.active(case))
        arguments = {"prompt": trial.markup(tiny.PROMPT), **trial.arguments}
    if method == "OptiPrune":  # whose usual search takes a hundred passes
        processors = [changed(processors[0], tries=2, iterations=1, final_iterations=0)]
    own = [changed(x, **of_sparse) if isinstance(x, Sparse) else x for x in processors]
    return own, arguments


@functools.cache
def placed(name, where):
    """Return a tiny pipeline in half precision, on the "cpu", on the "device", or "offloaded"."""
    pipe = tiny.CASES[name].pipe().to(dtype=torch.float16 if name == "sd" else torch.bfloat16)
    if where == "offloaded":
        pipe.enable_model_cpu_offload(device=device.NAME)
    return pipe.to(device.NAME) if where == "device" else pipe


class Run(NamedTuple):
    """Holds a generation's output and report, and the work of its attention calls."""

    output: torch.Tensor
    report: diffattn.extend.Report
    calls: list[device.Work]
    later_calls: list[device.Work]  # after the first step in which every processor had acted

    @property
    def later_waits(self):
        return {place for work in self.later_calls for place in work.waits}

    @property
    def most_launches(self):
        return max(work.launches.total() for work in self.calls)


def run(case, pipe, processors, **arguments):
    attend, calls = Generation.attend, []

    def counted(generation, *given):
        with device.counting() as work:
            calls.append((generation.step, work))
            return attend(generation, *given)

    with mock.patch.object(Generation, "attend", counted), diffattn.attach(pipe, *processors) as on:
        output = case.run(pipe, **{"num_inference_steps": STEPS, **arguments})
    report = on.report()
    first = max(min(entry.steps, default=0) for entry in report.entries)
    return Run(output, report, [x for _, x in calls], [x for step, x in calls if step > first])
