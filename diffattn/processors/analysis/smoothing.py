"""The 3×3 blur that methods since Attend-and-Excite apply to attention maps."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from diffattn.extend import constant


def smoothed(maps: Tensor, edges: Literal["reflect", "constant"] = "reflect") -> Tensor:
    """Over the last two axes. The weights go as exp(−x²): 0.212, 0.576 and 0.212."""
    weights = constant((-1.0, 0.0, -1.0), maps.device, maps.dtype).softmax(0)
    for _ in range(2):
        if maps.shape[-1] > 1:
            lines = F.pad(maps.reshape(-1, 1, maps.shape[-1]), (1, 1), edges)
            maps = (lines.unfold(-1, 3, 1) @ weights).view(maps.shape)
        maps = maps.mT
    return maps
