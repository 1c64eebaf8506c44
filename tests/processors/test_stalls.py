"""After its first step no processor makes a GPU's host wait. This is seen on any device."""

import contextlib
import inspect
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import diffattn
from diffattn.core.generation.generation import Generation
from diffattn.recipe.registry import processor_classes
from tests import conformance, tiny
from tests.conformance import EVERY_TRIAL

READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__"}
READS |= {"nonzero", "unique", "masked_select", "equal", "allclose", "bincount"}
FROM_PYTHON = {"tensor", "as_tensor", "new_tensor", "asarray"}
INDEXING = {"__getitem__", "__setitem__"}
STEPS = 4


class Stalls(TorchFunctionMode):
    """Finds reads and uploads. A tensor that was made with no device counts as on the host."""

    def __init__(self):
        super().__init__()
        self.is_counting, self.has_counted, self.found = False, False, Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        given = tree_leaves((args, kwargs))
        tensors = [x for x in given if isinstance(x, Tensor)]
        hosted = [x for x in tensors if hasattr(x, "on_host")]
        names_device = any(isinstance(x, torch.device) for x in given)
        stays = len(hosted) == len(tensors) and not names_device
        if self.is_counting and not stays and self._stalls(name, args, hosted):
            frame = next(each for each in inspect.stack(0)[1:] if "/torch/" not in each.filename)
            self.found[f"{name} at {Path(frame.filename).name}:{frame.lineno}"] += 1
        result = function(*args, **kwargs)
        if name in ("to", "cpu") and result is args[0]:  # on a GPU it would be a copy
            result = result.view_as(result)
        for x in tree_leaves(result) if stays or name == "cpu" else ():
            if isinstance(x, Tensor) and not any(x is each for each in tensors):
                x.on_host = True
        return result

    @staticmethod
    def _stalls(name, args, hosted):
        if name in INDEXING:
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(x, list) or getattr(x, "dtype", 0) == torch.bool for x in parts):
                return True
        if name in FROM_PYTHON and not isinstance(args[-1], Tensor):
            return True
        return name in READS or any(x.ndim or name == "to" for x in hosted)


@contextlib.contextmanager
def watching(monkeypatch):
    """Counts in the attention calls of every step but the first in which a processor acted."""
    stalls, attend, first = Stalls(), Generation.attend, {}

    def watched(generation, layer, *args):
        if all(log.steps for log in generation.logs.values()):
            first.setdefault(generation, max(min(log.steps) for log in generation.logs.values()))
        stalls.is_counting = generation.step > first.get(generation, STEPS)
        stalls.has_counted |= stalls.is_counting
        with stalls:
            return attend(generation, layer, *args)

    monkeypatch.setattr(Generation, "attend", watched)
    yield stalls


def stalls_of(name, processors, monkeypatch, prompt=tiny.PROMPT, **arguments):
    pipe = tiny.shared_pipe(name)
    with watching(monkeypatch) as stalls, diffattn.attach(pipe, *processors):
        tiny.CASES[name].run(pipe, prompt, num_inference_steps=STEPS, **arguments)
    assert stalls.has_counted
    return stalls.found


@pytest.mark.parametrize(
    "stall",
    [
        lambda q: q.sum().item(),
        lambda q: q[[0]],
        lambda q: q[q > 0],
        lambda q: q.new_tensor([1.0]),
        lambda q: torch.arange(2).float().to(q.device),
        lambda q: q[torch.arange(1)],
    ],
)
def test_each_kind_of_stall_is_seen(stall, monkeypatch):
    class Stalling(diffattn.Reweight):
        def edits(self, call):
            stall(call.attention.q)
            return super().edits(call)

    assert len(stalls_of("flux", [Stalling({"cow": 2})], monkeypatch)) == 1


# OptiPrune searches before the first step, and edits no attention call after that.
EDITING = sorted(
    x for x in EVERY_TRIAL if x.split()[0] in processor_classes().keys() - {"OptiPrune"}
)


@pytest.mark.parametrize("processor", EDITING)
def test_no_attention_call_reads_or_uploads(processor, monkeypatch):
    trial = EVERY_TRIAL[processor]
    for name in trial.cases[:2] or ("sd", "flux", "hunyuan video"):
        if not conformance.refusal(name, trial):
            active, _, marked_up = conformance.stack_of(tiny.CASES[name], [processor])
            found = stalls_of(name, active, monkeypatch, marked_up(tiny.PROMPT), **trial.arguments)
            assert not found, f"{name}: {found}"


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


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("name", ["sd", "flux", "hunyuan video"])
def test_nor_with_other_settings(name, stack, monkeypatch):
    assert not stalls_of(name, STACKS[stack](), monkeypatch)
