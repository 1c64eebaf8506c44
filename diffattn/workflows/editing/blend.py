"""Keeping the target's latents those of the source, outside a mask."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.extend import PARTS, Call, Edit, Evaluation, Observe, Processor, Stepped, Word
from diffattn.families.base import Kind
from diffattn.images.regions import Region, stretches
from diffattn.processors.analysis.running_maps import RunningMaps
from diffattn.workflows.editing.levels import is_coarse


class MaskBlend(Processor):
    """Within a mask that the user gives."""

    mask: Region

    def after_step(self, now: Evaluation, stepped: Stepped) -> Tensor:
        for warning in stretches([self.mask], now.geometry.latent_size):
            now.log.warn(warning)
        return _blended(stepped.latents, self.mask.cover(now.geometry.latent_size) > 0)


class LocalBlend(Processor):
    """Within the place where either picture has attended to some words so far."""

    words: tuple[Word, ...]
    threshold: float

    def layer_kinds(self) -> Sequence[Kind]:
        return ("cross", "joint")

    def required_words(self) -> Sequence[Word]:
        return self.words

    def start(self) -> RunningMaps:
        return RunningMaps()

    def edits(self, call: Call) -> Iterator[Edit]:
        keys = call.find(self.words)
        keys = keys._replace(members=keys.members.amax(-1, keepdim=True))
        if is_coarse(call) and keys.positions:
            yield Observe(keys.positions, lambda p: call.state.add(call, call.word_maps(p, keys)))

    def after_step(self, now: Evaluation, stepped: Stepped) -> Tensor:
        maps = now.state.mean()[PARTS.index("positive") :: len(PARTS)]
        maps = F.max_pool3d(maps, (1, 3, 3), stride=1, padding=(0, 1, 1))
        low, high = maps.amin((2, 3, 4), keepdim=True), maps.amax((2, 3, 4), keepdim=True)
        source, target = (maps - low > self.threshold * (high - low)).chunk(2)
        mask = F.interpolate((source | target).float(), stepped.latents.shape[2:])
        return _blended(stepped.latents, mask > 0)


def _blended(latents: Tensor, mask: Tensor) -> Tensor:
    source, target = latents.chunk(2)
    return torch.cat([source, torch.where(mask.to(source.device), target, source)])
