"""The attention maps of one generation, averaged and by step, layer or head."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from diffattn.extend import Call, Layer, index_of
from diffattn.families.base import Branch, Grid
from diffattn.processors.analysis.running_maps import RunningMaps

Axis = Literal["step", "layer", "head"]
AXES: tuple[Axis, ...] = ("step", "layer", "head")
Tick = int | str  # a place on an axis: a step's number, a layer's name or a head's number
# The maps of each place can take gigabytes, which a GPU needs for the model. They go to the host,
# in loads of this size, since each copy stalls the GPU.
MOST_WAITING_BYTES = 2**28


class _Slots(NamedTuple):
    """Says where a batch of maps is to be added: these are arguments of `RunningMaps.put`."""

    outputs: list[int]
    size: int
    is_new: bool


class _CacheAwareMaps(RunningMaps):
    """Averages maps without the steps in which a block cache ran only the first block.

    That block would outweigh the others, so its maps are subtracted where no deeper one followed.
    """

    def __init__(self) -> None:
        super().__init__()
        self._first: dict[Hashable, tuple[Tensor, _Slots]] = {}  # that nothing has followed yet
        self._followed: set[Hashable] = set()

    def put_from(self, layer: Layer, maps: Tensor, slots: _Slots) -> None:
        if layer.block > 0:
            self._followed |= self._first.keys()
            self._first.clear()
        else:
            if (place := (layer, *slots.outputs)) in self._first:
                self._remove_cached_steps()
            self._first[place] = (maps, slots)
        self.put(maps, *slots)

    def mean(self, grid: Grid | None = None) -> Tensor:
        self._remove_cached_steps()
        return super().mean(grid)

    def _remove_cached_steps(self) -> None:
        for place, (maps, slots) in self._first.items():
            if place in self._followed:
                self.put(-maps, slots.outputs, slots.size, is_new=False)
                self._counts[index_of(slots.outputs, maps.device)] -= int(slots.is_new)
        self._first.clear()


class Recording:
    """Stores the mean attention maps of one guidance branch.

    It also keeps separate maps along the axes in `per`: "step", "layer" or "head".
    """

    def __init__(self, branch: Branch, per: Sequence[Axis]) -> None:
        self.branch, self.per, self.is_video = branch, per, False
        self._whole = _CacheAwareMaps()
        self._cells: dict[tuple[Tick, ...], RunningMaps] = defaultdict(RunningMaps)
        self._waiting: list[tuple[tuple[Tick, ...], Tensor, _Slots]] = []
        self._waiting_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._whole)

    def add(self, call: Call, values: Tensor, is_new: bool = True) -> None:
        """Add `values`, (batch, picture tokens, maps), already averaged over heads, to the record.

        Without `is_new` they add to an earlier sample, so the mean's divisor does not grow.
        """
        self._add(call, values, {0: values}, is_new)

    def add_heads(self, call: Call, values: Tensor) -> None:
        """Record maps (batch, heads, picture tokens, maps), using only the processor's heads."""
        by_head = {}
        if "head" in self.per:
            whole = of_all_heads(call, values)
            by_head = {head: whole[:, head] for head in call.once(_chosen_heads)}
        mean = mean_of_heads(call, values)
        self._add(call, mean, by_head or {0: mean}, is_new=True)

    def _add(self, call: Call, mean: Tensor, by_head: dict[int, Tensor], is_new: bool) -> None:
        rows = {n: row.output for n, row in enumerate(call.batch.rows) if row.part == self.branch}
        if not rows:
            return
        self.is_video = call.geometry.family.is_video

        slots = _Slots([*rows.values()], call.batch.outputs, is_new)

        def maps(values: Tensor) -> Tensor:
            return values[index_of(rows, values.device)].mT.unflatten(-1, call.geometry.grid)

        self._whole.put_from(call.layer, maps(mean), slots)
        for head, values in by_head.items() if self.per else ():
            place: dict[Axis, Tick] = {"step": call.step, "layer": call.layer.name, "head": head}
            self._waiting.append((tuple(place[axis] for axis in self.per), maps(values), slots))
            self._waiting_bytes += values.nbytes
        if self._waiting_bytes > MOST_WAITING_BYTES:
            self._move_to_host()

    def _move_to_host(self) -> None:
        for cell, maps, slots in self._waiting:
            self._cells[cell].put(maps.cpu(), *slots)
        self._waiting, self._waiting_bytes = [], 0

    def mean(self) -> Tensor:
        """Return the mean maps on the finest grid: (outputs, maps, frames, height, width)."""
        return self._whole.mean().float().cpu()

    def ticks(self) -> dict[Axis, list[Tick]]:
        """Return the steps, layers and heads that were recorded, with layers in running order."""
        self._move_to_host()
        seen = {
            axis: list(dict.fromkeys(cell[n] for cell in self._cells))
            for n, axis in enumerate(self.per)
        }
        return {axis: each if axis == "layer" else sorted(each) for axis, each in seen.items()}

    def split(self, index: int, ticks: dict[Axis, list[Tick]]) -> Tensor:
        """Return map `index` at each combination of the steps, layers and heads in `ticks`.

        The shape is (outputs, *axes, frames, height, width). What was not recorded is NaN.
        """
        self._move_to_host()
        outputs, _, frames, height, width = self.mean().shape
        sizes = [len(each) for each in ticks.values()]
        table = torch.full((outputs, math.prod(sizes), frames, height, width), math.nan)
        for n, cell in enumerate(itertools.product(*ticks.values())):
            if cell in self._cells:
                table[:, n] = self._cells[cell].mean((frames, height, width))[:, index]
        return table.unflatten(1, sizes)


def mean_of_heads(call: Call, values: Tensor) -> Tensor:
    """Average (batch, heads, tokens, n) over the processor's heads, on all devices."""
    return call.attention.across_devices(call.in_heads(values, 0.0).sum(1)) / call.head_count


def of_all_heads(call: Call, values: Tensor) -> Tensor:
    """Gather (batch, this device's heads, …) from all devices, for all of the layer's heads."""
    a = call.attention
    if a.group is None:
        return values
    whole = values.new_zeros(len(values), call.once(_head_count), *values.shape[2:])
    whole[:, a.heads] = values
    return a.across_devices(whole)


def _head_count(call: Call) -> int:
    q = call.attention.q
    return int(call.attention.across_devices(torch.tensor(q.shape[1], device=q.device)))


def _chosen_heads(call: Call) -> list[int]:
    """Return the numbers of the processor's heads, on all devices."""
    q = call.attention.q
    is_chosen = call.in_heads(torch.ones(1, q.shape[1], 1, 1, device=q.device), 0.0)
    return of_all_heads(call, is_chosen).flatten().nonzero().flatten().tolist()
