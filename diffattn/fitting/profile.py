"""Finding the heads that are worth steering, as PASTA does (Zhang et al., arXiv 2311.02262)."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from diffattn.core.generation.stack import Stack
from diffattn.errors import ModelError, SettingError
from diffattn.extend import Processor, SelectiveProcessor
from diffattn.extend.settings import changed
from diffattn.families import denoisers_of
from diffattn.fitting import Sample
from diffattn.protocols import Pipeline

Head = tuple[str, int]  # a layer's name, and a number
# Generates from fixed seeds with these processors added, and rates the result. Higher is better.
Score = Callable[[Sequence[Processor]], float]
Task = tuple[Processor, Score]


@dataclass(frozen=True)
class Profile:
    """Holds how much steering each attention head improved each task's score."""

    heads: tuple[Head, ...]
    gains: Tensor  # (tasks, heads): the score with one head steered, less that with none

    def best(self, count: int, by: Literal["mean", "agreement"] = "mean") -> dict[str, list[int]]:
        """Return the best `count` heads as {layer name: head numbers}, for a `heads=` setting.

        "mean" ranks by the mean gain. "agreement" is PASTA's intersection of each task's k best
        heads, for the least k that gives enough; it suits tasks whose scores have different units.
        """
        check_count(count, self.heads)
        if by not in ("mean", "agreement"):
            raise SettingError(f"Heads are ranked by 'mean' or 'agreement', not {by!r}.")
        costs = -self.gains.mean(0)
        if by == "agreement":  # the worst rank, and the mean one where that ties
            ranks = (self.gains[:, None] > self.gains[..., None]).sum(-1).double()
            costs = ranks.amax(0) + ranks.mean(0) / len(self.heads)
        return as_table(self.heads[n] for n in costs.argsort(stable=True)[:count].tolist())


def profile_heads(pipe: Pipeline, tasks: Iterable[Task]) -> Profile:
    """Score each task with one head steered at a time, and return every head's gain.

    A task is a (processor, score) pair. Only the layers and heads that the processor selects are
    searched. The score is a function that generates from fixed seeds with the processors that it
    is given, and returns a number. Higher is better.
    """
    tasks = list(tasks)
    searched = {heads_of(pipe, steering) for steering, _ in tasks}
    if len(searched) != 1:
        raise SettingError("Give one task or more, all with the same layers and heads.")
    (heads,) = searched

    def gains(steering: Processor, score: Score) -> list[float]:
        plain = _finite(score([]))
        alone = (changed(steering, heads=as_table([head])) for head in heads)
        return [_finite(score([each])) - plain for each in alone]

    table = torch.tensor([gains(*task) for task in tasks], dtype=torch.float64)
    if not table.any():
        raise SettingError(
            "No head changed any score, so they cannot be ranked. Steer harder, score finer, and "
            "see that the score attaches the processors that it is given."
        )
    return Profile(heads, table)


def likeness(sample: Sample, steering: Processor) -> Score:
    """Return a function that generates with a list of processors and scores their effect.

    The score is the output's position on the line from the unsteered output (0) to the output with
    `steering` on all its heads (1).
    """
    plain = sample([])
    way = sample([steering]) - plain
    length = way.square().sum().clamp(min=1e-12)
    return lambda added: float(((sample(added) - plain) * way).sum() / length) if added else 0.0


def heads_of(pipe: Pipeline, steering: Processor) -> tuple[Head, ...]:
    """Return every (layer name, head number) that a processor acts on in this pipeline."""
    if not isinstance(steering, SelectiveProcessor):
        raise SettingError(
            f"{type(steering).__name__} cannot be kept to some heads. Profile a processor that "
            "has `heads`, such as Reweight."
        )
    (placement,) = Stack(denoisers_of(pipe), [steering]).placements
    if unknown := [layer.name for layer in placement.heads if not layer.heads]:
        raise ModelError(f"{unknown[0]} does not say how many heads it has. Leave it out.")
    return tuple(
        (layer.name, head)
        for layer, chosen in placement.heads.items()
        for head in chosen or range(layer.heads or 0)
    )


def check_count(count: int, heads: Sequence[Head]) -> None:
    if not 1 <= count <= len(heads):
        raise SettingError(f"Ask for 1 to {len(heads)} heads, not {count}.")


def as_table(heads: Iterable[Head]) -> dict[str, list[int]]:
    table: dict[str, list[int]] = {}
    for layer, head in sorted(heads):
        table.setdefault(layer, []).append(head)
    return table


def _finite(score: Any) -> float:
    try:
        if math.isfinite(number := float(score)):
            return number
    except (TypeError, ValueError, RuntimeError):
        pass
    raise SettingError(f"A score must be one finite number, not {score!r:.80}.")
