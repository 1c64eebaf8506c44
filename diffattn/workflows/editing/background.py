"""Finding the part of a picture that belongs to no subject."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from diffattn.core.executor.inputs import fused_attention
from diffattn.extend import Call

CLUSTERS, ROUNDS = 5, 20
FOREGROUND = 0.2  # a cluster's mean in a subject's map, which runs to about 1
MOST_PATCHES = 16  # on a side


def self_attention(calls: Sequence[Call]) -> Tensor:
    """What each place gives each patch of the picture, over all calls: (rows, places, patches)."""
    _, height, width = calls[0].geometry.grid
    y, x = (torch.arange(n) * min(n, MOST_PATCHES) // n for n in (height, width))
    patches = F.one_hot((y[:, None] * min(width, MOST_PATCHES) + x).flatten())

    def of(call: Call) -> Tensor:
        q, k = (each[:, :, call.picture] for each in (call.attention.q, call.attention.k))
        v = patches.to(k).expand(*k.shape[:2], -1, -1)
        return fused_attention(q, k, v, None, call.attention.scale)[0].float().mean(1)

    return sum(map(of, calls[1:]), of(calls[0]))


def background(maps: Tensor, features: Tensor | None) -> Tensor:
    """From the subjects' maps, (subjects, places), to 1 on the clusters that none of them covers.

    Without `features` to cluster by, each place stands alone.
    """
    maps = (maps - maps.amin(1, keepdim=True)) / maps.amax(1, keepdim=True)
    if features is not None:
        members = _clusters(features)
        maps = maps @ (members / members.sum(0).clamp(min=1)) @ members.T
    return (maps.amax(0) <= FOREGROUND).float()


def _clusters(points: Tensor) -> Tensor:
    """k-means, from points that lie far apart: (points, clusters), with 1 for each member."""
    centres = points[:1]
    while len(centres) < CLUSTERS:
        farthest = torch.cdist(points, centres).amin(1).argmax()
        centres = torch.cat([centres, points[farthest, None]])
    for _ in range(ROUNDS):
        nearest = torch.cdist(points, centres).nan_to_num(math.inf).argmin(1)  # NaN once empty
        members = F.one_hot(nearest, CLUSTERS).to(points)
        centres = (members / members.sum(0)).T @ points
    return members
