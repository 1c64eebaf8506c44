"""Choosing a device, a dtype and how much to offload, and recovering when memory runs out."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

import psutil
import torch

from diffattn.errors import ModelError, SettingError, suggest
from diffattn.hooks import around
from diffattn.loading.pipeline_interface import interface_of
from diffattn.protocols import Pipeline

Offload = Literal["none", "model", "group", "sequential"]

GIB = 2**30
# Kept free beside the weights, for activations and for decoding.
PICTURE_HEADROOM, VIDEO_HEADROOM = 4 * GIB, 10 * GIB
ENCODER_HEADROOM = GIB  # a text's activations are few
# What a CPU, MPS or a CUDA library says in a plain RuntimeError.
_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")


def choose_device(name: str | torch.device | None, offload: str | None = None) -> torch.device:
    """Return the named device, or else the best one. Raise if it cannot offload as asked."""
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = device if name is None else torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise SettingError(
            f"The device {name!r} is unknown or not available here. Leave it out to use {device}."
        ) from None
    if offload not in (None, *get_args(Offload)):
        raise SettingError(
            f"There is no offload mode {offload!r}. {suggest(str(offload), get_args(Offload))}"
        )
    if offload not in (None, "none") and device.type == "cpu":
        raise SettingError(
            "Offloading moves weights off a GPU, and the device is the CPU. Leave it out."
        )
    return device


def native_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return `dtype`, or float16 in place of a bfloat16 that the GPU would only emulate."""
    if dtype == torch.bfloat16 and device.type == "cuda" and torch.cuda.is_available():
        with torch.cuda.device(device):
            if not torch.cuda.is_bf16_supported(including_emulation=False):
                return torch.float16
    return dtype


def choose_offload(
    sizes: Mapping[str, int], free: int, headroom: int, spare_ram: int = 0
) -> Offload:
    """Return the fastest mode that fits, given the bytes of each of the pipeline's models."""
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
    """Move a pipeline to a device, by default with the least offloading that fits.

    Group offloading bars gradients, so it is chosen by default only if `may_group`.
    """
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
    interface_of(pipe).offload(device, str(offload))
    if is_video:  # where the weights are a squeeze, decoding a whole clip at once is too
        pipe.vae.enable_tiling()


def is_out_of_memory(error: BaseException) -> bool:
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or any(words in str(error).lower() for words in _NO_MEMORY)


def free_memory() -> None:
    gc.collect()
    if torch.accelerator.is_available():
        torch.get_device_module().empty_cache()


def guarded_decoding(pipe: Pipeline) -> contextlib.AbstractContextManager[None]:
    """Make the VAE refuse latents that overflowed, and retry in tiles if memory runs out."""
    if not hasattr(vae := getattr(pipe, "vae", None), "decode"):
        return contextlib.nullcontext()
    return around(vae, "decode", functools.partial(_guarded_decode, vae))


def _guarded_decode(vae: Any, decode: Callable[..., Any], z: Any, *args: Any, **kwargs: Any) -> Any:
    if not z.isfinite().all():
        raise ModelError(
            "The model's numbers overflowed, so the picture would be black. Use the dtype bfloat16 "
            "or float32, or milder settings."
        )
    try:
        return decode(z, *args, **kwargs)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error) or getattr(vae, "use_tiling", True):
            raise
    free_memory()  # only here has the traceback let go of the tensors
    warnings.warn("Decoding ran out of memory, so it is done again in tiles.", stacklevel=2)
    with contextlib.ExitStack() as undo:
        for switch in ("use_tiling", "use_slicing"):
            undo.callback(setattr, vae, switch, getattr(vae, switch, False))
        vae.enable_tiling()
        vae.enable_slicing()
        return decode(z, *args, **kwargs)
