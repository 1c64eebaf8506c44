"""The Triton backend."""

import torch

from diffattn.kernels.backends.cuda.attention import attend, gradients
from diffattn.kernels.backends.cuda.explicit import merge, merged_lse, probabilities
from diffattn.kernels.backends.cuda.grouping import by_content, into_blocks
from diffattn.kernels.backends.cuda.launching import INTERPRETED
from diffattn.kernels.backends.cuda.planning import plan_grouped, probe_mass, probe_peak
from diffattn.kernels.backends.cuda.selection import best
from diffattn.kernels.backends.cuda.summaries import covariance, moments

__all__ = [
    "attend",
    "best",
    "by_content",
    "covariance",
    "gradients",
    "into_blocks",
    "merge",
    "merged_lse",
    "moments",
    "obstacle",
    "plan_grouped",
    "probabilities",
    "probe_mass",
    "probe_peak",
]


def obstacle(device: torch.device) -> str | None:
    if INTERPRETED:
        return None
    if device.type != "cuda":
        return f"the tensors are on {device}"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or more"
    return None
