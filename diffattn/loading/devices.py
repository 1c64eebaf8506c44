"""Choosing a device and a dtype, and recovering when memory runs out."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable
from typing import Any, Literal, get_args

import torch

from diffattn.errors import ModelError, SettingError, suggest
from diffattn.hooks import around
from diffattn.protocols import Pipeline

Offload = Literal["none", "model", "group", "sequential"]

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
