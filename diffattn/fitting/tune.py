"""Choosing a sparse method and a density for each layer and range of steps.

The loss at the end of a run is modelled as Σ w_phase · u_layer · (the attention's own error²),
where a phase is a range of steps. w and u are measured by making one phase, or one group of layers,
sparse at a time. Each (layer, phase), called a cell, is then made sparser in the order of least
loss per saving, and whole generations decide where to stop.
"""

import bisect
import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression
from torch import Tensor

from diffattn.errors import ModelError, SettingError
from diffattn.extend import Processor, Sparse
from diffattn.extend.settings import changed
from diffattn.fitting import Sample, psnr, psnrs
from diffattn.fitting.survey import SMALLEST_LAYER, Cell, Measurement, survey
from diffattn.processors.sparse.block_sparse import BlockSparse
from diffattn.processors.sparse.piecewise import Piecewise
from diffattn.processors.sparse.rectified import Rectified

PHASES, LAYER_GROUPS, MOST_PER_PHASE = 5, 6, 12
WORTHWHILE = 0.75  # of dense attention's cost; a smaller saving may be the clock's noise
STOPS = 31  # places on the way from dense to cheapest, of which a search tries five
DENSITIES = (1 / 32, 1 / 16, 3 / 32, 1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2)
EVERYWHERE = {"warmup_steps": 0, "warmup_layers": 0, "min_tokens": SMALLEST_LAYER}

Goal = Literal["psnr", "speedup", "density"]
Choices = dict[Cell, int]  # the candidate of each cell that is not dense


class Tuned(NamedTuple):
    processors: list[Processor]
    density: float  # of all the attention that could be sparse
    # These are from the checking samples, against dense attention.
    worst_psnr: float
    mean_psnr: float
    speedup: float


def candidates() -> list[Sparse]:
    """Return the sparse settings to try, none of which needs a file or state between steps."""
    makers: list[Callable[..., Sparse]] = [
        functools.partial(Piecewise, regroup_every=1),
        functools.partial(Piecewise, variant="pisa"),
        Rectified,
        BlockSparse,
    ]
    return [make(density=density, **EVERYWHERE) for make in makers for density in DENSITIES]


class Tuner:
    """Measures a model once, and then chooses sparse methods for a PSNR, speed-up or density."""

    def __init__(self, samples: Sequence[Sample], progress: Callable[[str], None] = lambda _: None):
        self.samples, self.progress, self.candidates = samples, progress, candidates()
        progress(f"Trying {len(self.candidates)} settings in every layer")
        self.cells, self.dense = survey(samples, self.candidates, PHASES)
        if not self.cells:
            raise ModelError(f"No layer has {SMALLEST_LAYER} picture tokens. Use a larger size.")
        self.weights = self._sensitivities()

    def meet(self, goal: Goal, value: float, checks: Sequence[Sample]) -> Tuned:
        """Return the processors that reach `value` for this goal, with their PSNR and speed-up.

        For a speed-up or a density they are the closest to dense attention. For a PSNR they are the
        cheapest with which every generation in `checks` reaches it.
        """
        if goal == "density":
            path = [self.at_density(value)]
        else:
            path = self._path("seconds")
            path = [
                path[n]
                for n in sorted({round(n * (len(path) - 1) / STOPS) for n in range(STOPS + 1)})
            ]
        (dense, seconds), stops = _run(checks, []), range(len(path))

        @functools.cache
        def check(stop: int) -> Tuned:
            processors = self.processors(path[stop])
            outputs, took = _run(checks, processors) if processors else (dense, seconds)
            scores, density = psnrs(outputs, dense), self.density(path[stop])
            worst, mean = scores.min().item(), scores.mean().item()
            found = Tuned(processors, density, worst, mean, seconds / took)
            self.progress(
                f"Density {density:.3f}: {worst:.1f} dB at worst, {found.speedup:.2f}× as fast"
            )
            return found

        if goal == "speedup":
            stop = bisect.bisect(stops, False, key=lambda n: check(n).speedup >= value)
            if stop == len(path):
                raise SettingError(
                    f"A speed-up of {value:g} is out of reach here: the most that sparse attention "
                    f"gave is {check(stop - 1).speedup:.2f}×. Ask for less."
                )
            return check(stop)
        return check(bisect.bisect(stops, False, 1, key=lambda n: check(n).worst_psnr < value) - 1)

    def at_density(self, density: float) -> Choices:
        path = self._path("work")
        stop = bisect.bisect(path, False, key=lambda each: self.density(each) <= density)
        if stop == len(path):
            least = self.density(path[-1])
            raise SettingError(
                f"A density of {density:g} is out of reach. The least is {least:.3f}."
            )
        return path[stop]

    def density(self, choices: Choices) -> float:
        work = [
            sum(found.total(each.get(cell)).work for cell, found in self.cells.items())
            for each in (choices, {})
        ]
        return work[0] / work[1]

    def processors(self, choices: Choices) -> list[Processor]:
        """Return processors for the chosen methods, merging adjacent step ranges that agree."""
        layers: dict[tuple[int, int], list[str]] = defaultdict(list)
        for cell in filter(choices.__contains__, self.cells):
            layers[choices[cell], cell.phase].append(cell.layer)
        processors = []
        for number, candidate in enumerate(self.candidates):
            for names, run in itertools.groupby(range(PHASES), lambda n: layers[number, n]):  # noqa: B023
                if names:
                    phases = [*run]
                    during = (phases[0] / PHASES, (phases[-1] + 1) / PHASES)
                    processors.append(changed(candidate, layers=names, during=during))
        return sorted(processors, key=lambda each: each.during)

    def _sensitivities(self) -> dict[Cell, float]:
        probe = DENSITIES.index(1 / 8)
        errors = {cell: found.total(probe).error + 1e-12 for cell, found in self.cells.items()}
        weights = dict.fromkeys(self.cells, 1.0)
        layers = list(dict.fromkeys(cell.layer for cell in self.cells))
        group_of = {name: n * LAYER_GROUPS // len(layers) for n, name in enumerate(layers)}
        groupings: dict[str, Callable[[Cell], int]] = {
            "range of steps": lambda cell: cell.phase,
            "group of layers": lambda cell: group_of[cell.layer],
        }
        for name, key in groupings.items():
            self.progress(f"Finding how much each {name} matters")
            for _, members in itertools.groupby(sorted(self.cells, key=key), key):
                group = dict.fromkeys(members, probe)
                outputs, _ = _run(self.samples, self.processors(group))
                loss = 10 ** (-psnr(outputs, self.dense) / 10)
                predicted = sum(weights[cell] * errors[cell] for cell in group)
                weights |= {cell: weights[cell] * loss / predicted for cell in group}
        return weights

    def _path(self, cost: str) -> list[Choices]:
        """Return a list of method assignments, from all dense to the lowest `cost`.

        Each differs from the previous one by a cheaper method in one layer and range of steps. The
        changes that add the least error per cost saved come first.
        """
        totals = {
            cell: {number: found.total(number) for number in found.outcomes}
            for cell, found in self.cells.items()
        }
        moves = []
        for phase in {cell.phase for cell in totals}:
            own = {cell: each for cell, each in totals.items() if cell.phase == phase}
            # Only what serves the phase as a whole, or noise would fill the recipe with methods.
            whole = {
                number: Measurement(
                    *map(sum, zip(*(each[number] for each in own.values()), strict=True))
                )
                for number in [None, *range(len(self.candidates))]
            }
            most = WORTHWHILE * getattr(whole[None], cost)
            whole = {
                n: each for n, each in whole.items() if n is None or getattr(each, cost) < most
            }
            useful = [None, *(number for _, number in _lower_hull(whole, cost))][
                : 1 + MOST_PER_PHASE
            ]
            for cell, each in own.items():
                hull = _lower_hull({number: each[number] for number in useful}, cost)
                moves += [(slope * self.weights[cell], cell, number) for slope, number in hull]
        path: list[Choices] = [{}]
        for _, cell, number in sorted(moves, key=lambda move: move[0]):
            path.append({**path[-1], cell: number})
        return path


def _lower_hull(totals: dict[int | None, Measurement], cost: str) -> list[tuple[float, int]]:
    """Return (error added per cost saved, candidate) along the lower hull of error against cost."""
    best: dict[float, int] = {}  # by the cost saved
    for number in sorted(totals, key=lambda n: totals[n].error):
        saved = getattr(totals[None], cost) - getattr(totals[number], cost)
        if number is not None and saved > 0:
            best.setdefault(saved, number)
    if not best:
        return []
    savings, numbers = zip(*sorted(best.items()), strict=True)
    steps = np.diff([0, *savings])
    added = np.diff([totals[number].error for number in (None, *numbers)])
    # The slopes of a lower convex hull are the isotonic regression of those between its points.
    hull = isotonic_regression(added / steps, weights=steps)
    return [(float(hull.x[stop - 1]), numbers[stop - 1]) for stop in hull.blocks[1:]]


def _run(samples: Sequence[Sample], processors: Sequence[Processor]) -> tuple[list[Tensor], float]:
    start = time.perf_counter()
    outputs = [sample(processors) for sample in samples]
    return outputs, time.perf_counter() - start
