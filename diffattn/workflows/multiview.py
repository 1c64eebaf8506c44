"""Several views of one object, from one prompt."""

import inspect
from typing import Any

import torch
from torch import Tensor

from diffattn.core.attach import attach
from diffattn.errors import ModelError
from diffattn.extend import Evaluation, Fraction, Processor, Stepped, Workflow, WorkflowOutput
from diffattn.processors.layout.views import Views, ViewSettings, places_of
from diffattn.protocols import Pipeline
from diffattn.workflows.pipelines import checked_pictures

CELLS_AT_ONCE = 1024


class Multiview(ViewSettings, Workflow):
    """Draw one picture for each position map, together, so that they agree where they meet.

    It calls the pipeline once, with Views, and merges the views' latents after each step. The maps
    do not give the object its outline. Built from the abstract of GenesisTex2 (arXiv 2409.18401).
    """

    merge: Fraction = 0.75
    """The share of the run in which the views are averaged where they meet. 0 turns it off."""

    def baseline(self) -> Workflow:
        return self.model_copy(update={"strength": 0.0, "merge": 0.0})

    def run(self, pipe: Pipeline, *processors: Processor, **arguments: Any) -> WorkflowOutput:
        checked_pictures(self, pipe, arguments)
        if "num_images_per_prompt" not in inspect.signature(pipe.__call__).parameters:
            raise ModelError(
                f"Multiview needs a text-to-image pipeline, not a {type(pipe).__name__}."
            )
        arguments |= {"num_images_per_prompt": len(self.positions), "output_type": "pil"}
        own: list[Processor] = [Views(self.positions, radius=self.radius, strength=self.strength)]
        if self.merge:
            own.append(MergeViews(positions=self.positions, during=(0, self.merge)))
        with attach(pipe, *processors, *own) as run:
            pictures = pipe(**arguments).images
        return WorkflowOutput(pictures, run.report())


class MergeViews(Processor):
    """Sets x₀ to its mean over the views that see a cell's point, with ε unchanged."""

    positions: tuple[str, ...]

    def start(self) -> list[Tensor]:
        return []

    def after_step(self, now: Evaluation, stepped: Stepped) -> Tensor:
        schedule = now.schedule
        seen = schedule.clean(stepped.before, stepped.prediction, schedule.index)
        if not now.state:
            places = places_of(self.positions, now.geometry, size := seen.shape[-2:])
            now.state.extend(_matches(places.to(seen.device), 1 / min(size)))
        nearest, is_match = now.state
        cells = seen.flatten(2)  # (views, channels, cells)
        theirs = torch.stack([each[:, index] for each, index in zip(cells, nearest, strict=True)])
        total = (theirs * is_match[:, None]).sum(0).transpose(0, 1)
        counts = is_match.sum(0)[:, None]
        merged = torch.where(counts > 0, total / counts.clamp(min=1), cells).reshape_as(seen)
        return stepped.latents + schedule.level(schedule.index + 1).alpha * (merged - seen)


def _matches(places: Tensor, reach: float) -> tuple[Tensor, Tensor]:
    """Match latent cells between views by their 3D positions. Return (indices, is_match).

    `indices[a, b, i]` is the cell of view a that is nearest to cell i of view b. `is_match` says
    whether cell i is on the object and the two are within `reach`.
    """
    points, on_object = places[..., :3], places[..., 3] > 0
    nearest, is_match = [], []
    for view, own in enumerate(points):
        candidates = on_object[view].nonzero()[:, 0]
        parts = points.flatten(0, 1).split(CELLS_AT_ONCE)
        found = [torch.cdist(part, own[candidates]).min(1) for part in parts]
        distances, indices = (
            torch.cat(each).view_as(on_object) for each in zip(*found, strict=True)
        )
        nearest.append(candidates[indices])
        nearest[view][view] = torch.arange(len(own), device=own.device)
        is_match.append(on_object & (distances <= reach))
    return torch.stack(nearest), torch.stack(is_match)
