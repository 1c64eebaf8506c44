"""Measuring the error and time of each sparse method, layer by layer, in dense generations."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from pydantic import PrivateAttr
from torch import Tensor

from diffattn.core.executor.execute import execute
from diffattn.errors import SettingError
from diffattn.extend import Call, Edit, Processor, Sparse
from diffattn.extend.report import Log
from diffattn.extend.settings import changed
from diffattn.extend.sparse import NO_KERNEL
from diffattn.families.base import Kind
from diffattn.fitting import Sample
from diffattn.timing import Stopwatch

SMALLEST_LAYER = 64  # in tokens: below, there are too few blocks to choose among


class Cell(NamedTuple):
    """Names one layer in one range of steps, for which the tuner chooses a method."""

    layer: str
    phase: int  # one of the run's equal ranges of steps


class Measurement(NamedTuple):
    """Holds the error and the cost of one attention call."""

    error: float  # squared, and relative to the output
    seconds: float
    work: float  # in products of an exact pair of picture tokens and a channel


@dataclass
class Findings:
    """Collects the measurements of every candidate method in one layer and range of steps."""

    calls: int = 0  # in all generations
    outcomes: dict[int | None, list[Measurement]] = field(default_factory=lambda: defaultdict(list))

    def total(self, candidate: int | None) -> Measurement:
        """Estimate a candidate's error, time and work, summed over all calls. None is dense."""
        errors, seconds, work = zip(*self.outcomes[candidate], strict=True)
        each = (statistics.fmean(errors), statistics.median(seconds), statistics.fmean(work))
        return Measurement(*(self.calls * x for x in each))


class _Surveyor(Processor):
    candidates: Any
    phases: int

    _cells: dict[Cell, Findings] = PrivateAttr(default_factory=lambda: defaultdict(Findings))
    _shapes: set[object] = PrivateAttr(default_factory=set)

    def layer_kinds(self) -> Sequence[Kind]:
        return ("self", "joint")

    def start(self) -> list[Any]:
        return [each.start() for each in self.candidates]

    def edits(self, call: Call) -> Iterable[Edit]:
        if math.prod(call.geometry.grid) < SMALLEST_LAYER:
            return ()
        phase = call.step * self.phases // call.steps
        cell = Cell(call.layer.name, phase)
        self._cells[cell].calls += 1
        middle = math.ceil((phase + 0.5) * call.steps / self.phases - 0.5)
        # At the middle of each phase; and when first met, since a denoiser may stop before that.
        if call.step == middle or not self._cells[cell].outcomes:
            self._try_all(call, self._cells[cell])
        return ()

    def _try_all(self, call: Call, findings: Findings) -> None:
        a = call.attention
        is_new = a.q.shape not in self._shapes  # its first call may compile a kernel
        self._shapes.add(a.q.shape)
        work = len(a.q) * a.q.shape[1] * a.q.shape[3] * math.prod(call.geometry.grid) ** 2
        dense, seconds = _timed(a.stock, a.q, is_new)
        findings.outcomes[None].append(Measurement(0, seconds, work))
        for number, (each, state) in enumerate(zip(self.candidates, call.state, strict=True)):
            own = replace(call, state=state, log=Log(type(each).__name__))
            (out, _, density), seconds = _timed(functools.partial(_run, each, own), a.q, is_new)
            error = (out - dense).float().square().sum() / dense.float().square().sum()
            share = 1.0 if density is None else torch.as_tensor(density).mean().item()
            findings.outcomes[number].append(Measurement(error.item(), seconds, work * share))


def _run(method: Sparse, call: Call) -> Any:
    edits = [*method.edits(call)]
    for note in filter(lambda note: note.startswith(NO_KERNEL), call.log.notes):
        raise SettingError(f"Sparse methods cannot be measured here, where {note.split('. ')[0]}.")
    return execute(call.attention, edits)


def _timed(work: Callable[[], Any], like: Tensor, is_new: bool) -> tuple[Any, float]:
    if is_new:
        work()
    stopwatch = Stopwatch(like.device)
    result = work()
    stopwatch.stop()
    return result, stopwatch.seconds()


def survey(
    samples: Iterable[Sample], candidates: Sequence[Sparse], phases: int
) -> tuple[dict[Cell, Findings], list[Tensor]]:
    """Generate densely, measuring each candidate method's error and cost in every layer.

    Return the measurements by layer and by range of steps, of which there are `phases`, and each
    sample's output.
    """
    # Unchecked, a candidate keeps its density in every layer.
    unchecked = [changed(each, check_rows=0) for each in candidates]
    surveyor = _Surveyor(candidates=unchecked, phases=phases)
    outputs = [sample([surveyor]) for sample in samples]
    return dict(surveyor._cells), outputs
