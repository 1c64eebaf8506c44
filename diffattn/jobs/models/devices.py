"""Choosing a device, a dtype and how much to offload."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch

from diffattn.errors import SettingError, suggest
from diffattn.protocols import Pipeline

Offload = Literal["none", "model", "sequential"]

GIB = 2**30
# Kept free beside the weights, for activations and for decoding.
PICTURE_HEADROOM, VIDEO_HEADROOM = 4 * GIB, 10 * GIB


def choose_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise SettingError(
            f"The device {name!r} is unknown or not available here. "
            f"Leave it out to use {choose_device(None)}."
        ) from None


def check_offload(offload: str | None, device: torch.device) -> None:
    if offload not in (None, *get_args(Offload)):
        raise SettingError(
            f"There is no offload mode {offload!r}. {suggest(str(offload), get_args(Offload))}"
        )
    if offload not in (None, "none") and device.type == "cpu":
        raise SettingError(
            "Offloading moves weights off a GPU, and the device is the CPU. Leave it out."
        )


def choose_offload(part_sizes: Sequence[int], free: int, headroom: int) -> Offload:
    """The fastest mode that fits, given the bytes of each of the pipeline's models."""
    if sum(part_sizes) + headroom <= free:
        return "none"
    return "model" if max(part_sizes) + headroom <= free else "sequential"


def place(pipe: Pipeline, device: torch.device, offload: str | None, is_video: bool) -> None:
    if offload is None and device.type == "cuda":
        parts = [part for part in pipe.components.values() if isinstance(part, torch.nn.Module)]
        sizes = [sum(weight.nbytes for weight in part.parameters()) for part in parts]
        headroom = VIDEO_HEADROOM if is_video else PICTURE_HEADROOM
        offload = choose_offload(sizes, torch.cuda.mem_get_info(device)[0], headroom)
    if offload in (None, "none"):
        pipe.to(device)
        return
    getattr(pipe, f"enable_{offload}_cpu_offload")(device=device)
    if is_video:  # where the weights are a squeeze, decoding a whole clip at once is too
        pipe.vae.enable_tiling()
