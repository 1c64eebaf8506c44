"""Choosing a device, a dtype and how much to offload."""

from collections.abc import Mapping
from typing import Literal, get_args

import psutil
import torch

from diffattn import compat
from diffattn.errors import SettingError, suggest
from diffattn.protocols import Pipeline

Offload = Literal["none", "model", "group", "sequential"]

GIB = 2**30
# Kept free beside the weights, for activations and for decoding.
PICTURE_HEADROOM, VIDEO_HEADROOM = 4 * GIB, 10 * GIB
ENCODER_HEADROOM = GIB  # a text's activations are few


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


def check_offload(offload: str | None, device: torch.device, is_modular: bool = False) -> None:
    if offload not in (None, *get_args(Offload)):
        raise SettingError(
            f"There is no offload mode {offload!r}. {suggest(str(offload), get_args(Offload))}"
        )
    if offload not in (None, "none") and device.type == "cpu":
        raise SettingError(
            "Offloading moves weights off a GPU, and the device is the CPU. Leave it out."
        )
    if is_modular and offload == "sequential":
        raise SettingError("A modular pipeline has no sequential offloading. Use group.")


def native(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Cards before Ampere only emulate bfloat16."""
    if dtype == torch.bfloat16 and device.type == "cuda" and torch.cuda.is_available():
        with torch.cuda.device(device):
            return (
                dtype if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
            )
    return dtype


def choose_offload(
    sizes: Mapping[str, int], free: int, headroom: int, spare_ram: int = 0
) -> Offload:
    """The fastest mode that fits, given the bytes of each of the pipeline's models."""
    if sum(sizes.values()) + headroom <= free:
        return "none"
    needs = (
        size + (ENCODER_HEADROOM if "encoder" in name else headroom) for name, size in sizes.items()
    )
    if max(needs) <= free:
        return "model"
    # Streams pin a second copy of the weights.
    return "group" if spare_ram >= 2 * sum(sizes.values()) else "sequential"


def place(
    pipe: Pipeline,
    device: torch.device,
    offload: str | None,
    is_video: bool,
    may_group: bool = False,
) -> None:
    """`may_group` if nothing will ask for gradients, which group offloading bars."""
    if offload is None and device.type == "cuda":
        models = {name: x for name, x in pipe.components.items() if isinstance(x, torch.nn.Module)}
        weights = {name: [*model.parameters()] for name, model in models.items()}
        sizes = {name: sum(each.nbytes for each in own) for name, own in weights.items()}
        there = sum(each.nbytes for own in weights.values() for each in own if each.is_cuda)
        free, ram = torch.cuda.mem_get_info(device)[0] + there, psutil.virtual_memory().available
        headroom = VIDEO_HEADROOM if is_video else PICTURE_HEADROOM
        offload = choose_offload(sizes, free, headroom, ram if may_group else 0)
    if offload in (None, "none"):
        pipe.to(device)
        return
    if compat.is_modular(pipe):
        _offload_modular(pipe, device, str(offload))
    elif offload == "group":
        pipe.enable_group_offload(
            device, offload_type="leaf_level", use_stream=device.type == "cuda"
        )
    else:
        getattr(pipe, f"enable_{offload}_cpu_offload")(device=device)
    if is_video:  # where the weights are a squeeze, decoding a whole clip at once is too
        pipe.vae.enable_tiling()


def _offload_modular(pipe: Pipeline, device: torch.device, offload: str) -> None:
    """Where sequential offloading would be chosen, groups without streams need as little."""
    from diffusers import ComponentsManager
    from diffusers.hooks import apply_group_offloading

    models = {name: x for name, x in pipe.components.items() if isinstance(x, torch.nn.Module)}
    if offload == "model":
        manager = ComponentsManager()
        for name, model in models.items():
            manager.add(name, model)
        manager.enable_auto_cpu_offload(device)
        return
    use_stream = offload == "group" and device.type == "cuda"
    for model in models.values():
        apply_group_offloading(model, device, offload_type="leaf_level", use_stream=use_stream)


def release(pipe: Pipeline) -> None:
    """After a failed call, offload what it left on the device. A modular one does so as it goes."""
    if not compat.is_modular(pipe):
        pipe.maybe_free_model_hooks()
