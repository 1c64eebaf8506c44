"""Running means of word maps, and the blur that several methods apply to them."""

import functools
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.extend import PARTS, Call, constant, index_of
from diffattn.families.base import Grid


class RunningMaps:
    """Averages word maps over layers and steps, for each output and guidance branch.

    It keeps one sum per grid size, so memory does not grow with steps.
    """

    def __init__(self) -> None:
        self._sums: dict[Grid, Tensor] = {}  # (outputs × parts, words, *grid)
        self._counts = torch.zeros(())

    def __bool__(self) -> bool:
        return bool(self._sums)

    def add(self, call: Call, maps: Tensor) -> None:
        """Add one attention call's maps, (batch, words, *grid), to the running means."""
        self.put(maps, self.slots(call), len(PARTS) * call.batch.outputs)

    def put(self, maps: Tensor, slots: list[int], size: int, is_new: bool = True) -> None:
        """Add each of `maps` to the running sum whose index `slots` gives. There are `size` sums.

        With `is_new`, the counts that divide those sums also grow by one.
        """
        if not self._sums:
            self._counts = torch.zeros(size, device=maps.device)
        frames, height, width = maps.shape[2:]
        if (grid := (frames, height, width)) not in self._sums:
            self._sums[grid] = maps.new_zeros(size, *maps.shape[1:])
        # Not in place, since gradient checkpointing goes back to earlier sums.
        self._sums[grid] = self._sums[grid].index_add(0, index_of(slots, maps.device), maps)
        if is_new:
            added = constant(tuple(n in slots for n in range(size)), maps.device)
            self._counts = self._counts + added

    def mean(self, grid: Grid | None = None) -> Tensor:
        """Return the mean on `grid` or the finest: (outputs × guidance branches, words, *grid)."""
        grid = grid or max(self._sums)
        total = functools.reduce(torch.add, (_resized(each, grid) for each in self._sums.values()))
        return total / self._counts.clamp(min=1).view(-1, 1, 1, 1, 1)

    def of_rows(self, call: Call) -> Tensor:
        """Return each sample's mean maps so far, resized to this layer: (batch, words, *grid)."""
        return self.mean(call.geometry.grid)[index_of(self.slots(call), self._counts.device)]

    @staticmethod
    def slots(call: Call) -> list[int]:
        """Return each sample's index among the sums. Each output has a sum per guidance branch."""
        return [len(PARTS) * row.output + PARTS.index(row.part) for row in call.batch.rows]


def _resized(maps: Tensor, grid: Grid) -> Tensor:
    if maps.shape[2:] == grid:
        return maps
    frames = F.interpolate(maps.flatten(1, 2), grid[1:], mode="bilinear", antialias=True)
    return frames.unflatten(1, maps.shape[1:3])


def smoothed(maps: Tensor, edges: Literal["reflect", "constant"] = "reflect") -> Tensor:
    """Blur the last two axes with Attend-and-Excite's 3×3 kernel: 0.212, 0.576 and 0.212."""
    weights = constant((-1.0, 0.0, -1.0), maps.device, maps.dtype).softmax(0)
    for _ in range(2):
        if maps.shape[-1] > 1:
            lines = F.pad(maps.reshape(-1, 1, maps.shape[-1]), (1, 1), edges)
            maps = (lines.unfold(-1, 3, 1) @ weights).view(maps.shape)
        maps = maps.mT
    return maps
