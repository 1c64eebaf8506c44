"""Telling whether a bare denoiser's forward pass continues the previous sample or starts anew."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from diffattn.core.generation.generation import Generation
from diffattn.core.generation.stack import Stack
from diffattn.extend.tensors import tensors_in
from diffattn.families.base import Branch
from diffattn.families.streams import Arguments

LEAST_CORRELATION = 0.5  # of one sample's latents in two steps; unrelated ones have about 0


class OwnLoop(threading.local):
    """Follows this thread's `set_step` calls and forward passes."""

    def __init__(self) -> None:
        self.position: tuple[int, int, tuple[Branch, ...]] | None = None  # step, steps, branches
        self._latest: Generation | None = None
        self._latents: list[Tensor] = []
        self._seen: dict[tuple[Branch, ...], tuple[int, list[Tensor]]] = {}  # step, and text

    def generation(self, stack: Stack, inputs: Arguments) -> Generation:
        """Return the latest generation if these inputs continue its sample, or else a new one."""
        if self.position is None:
            return Generation(stack)
        (step, steps, branches), latest, rows = self.position, self._latest, inputs["latents"]
        latents = [*map(_detail, rows[: len(rows) // len(branches)])]
        text = [x.detach().clone() for x in tensors_in(inputs.get(stack.family.text_input))]
        last_step, last_text = self._seen.get(branches, (None, text))
        is_next = latest and latest.steps == steps and step - latest.step in (0, 1)
        is_next = is_next and step != last_step and _are_alike(latents, self._latents)
        if not (latest and is_next and all(map(torch.equal, text, last_text))):
            latest, self._seen = Generation(stack), {}
        latest.step, latest.steps = step, steps
        self._latest, self._latents, self._seen[branches] = latest, latents, (step, text)
        return latest


def _detail(row: Tensor) -> Tensor:
    """Return one sample's latents minus their means along each of the last two axes.

    Different samples often have similar means, so what remains tells them apart better.
    """
    row = row.detach().float().squeeze()
    for axis in range(row.ndim)[-2:]:
        row = row - row.mean(axis, keepdim=True)
    return row


def _are_alike(rows: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    return [x.shape for x in rows] == [x.shape for x in others] and all(
        (a * b).sum() >= LEAST_CORRELATION * a.norm() * b.norm()
        for a, b in zip(rows, others, strict=True)
    )
