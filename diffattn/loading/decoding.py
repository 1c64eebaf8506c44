"""Keeping a run from being lost in its last step."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable
from typing import Any

import torch

from diffattn.errors import ModelError
from diffattn.hooks import around
from diffattn.protocols import Pipeline

# What a CPU, MPS or a CUDA library says in a plain RuntimeError.
_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")


def is_out_of_memory(error: BaseException) -> bool:
    is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_typed or any(words in str(error).lower() for words in _NO_MEMORY)


def free_memory() -> None:
    gc.collect()
    if torch.accelerator.is_available():
        torch.get_device_module().empty_cache()


def guarded(pipe: Pipeline) -> contextlib.AbstractContextManager[None]:
    """Within it, latents that overflowed are refused, and a lack of memory leads to tiles."""
    if not hasattr(vae := getattr(pipe, "vae", None), "decode"):
        return contextlib.nullcontext()
    return around(vae, "decode", functools.partial(_decoded, vae))


def _decoded(vae: Any, decode: Callable[..., Any], z: Any, *args: Any, **kwargs: Any) -> Any:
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
