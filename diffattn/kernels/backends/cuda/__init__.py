"""The Triton backend, for NVIDIA GPUs."""

# ruff: noqa: F401  (these imports are the backend's interface)

import torch

from diffattn.kernels.backends.cuda.attention import attend, gradients
from diffattn.kernels.backends.cuda.block_planning import plan_grouped, probe_peak
from diffattn.kernels.backends.cuda.explicit_keys import merge, merged_lse, probabilities
from diffattn.kernels.backends.cuda.launching import INTERPRETED
from diffattn.kernels.backends.cuda.selection import best
from diffattn.kernels.backends.cuda.summaries import covariance, moments
from diffattn.kernels.backends.cuda.token_grouping import by_content, into_blocks


def why_unavailable(device: torch.device) -> str | None:
    """Return why the Triton programs cannot run on this device, or None if they can."""
    if INTERPRETED:
        return None
    if device.type != "cuda":
        return f"the tensors are on {device}"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or more"
    return None
