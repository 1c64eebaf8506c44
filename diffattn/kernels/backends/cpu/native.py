"""Calling the C++ library, which knows nothing of torch: it takes pointers and strides."""

import ctypes
import functools
import importlib.util
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

FLOAT_INSTRUCTIONS = ("baseline", "avx2", "avx512")
BFLOAT16_INSTRUCTIONS = ("avx512_bf16", "amx", "avx512_bf16 model", "amx model")
INSTRUCTIONS = (*FLOAT_INSTRUCTIONS, *BFLOAT16_INSTRUCTIONS)  # in the order of native.cpp
_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.bool)


class _Array(ctypes.Structure):
    """Describes a tensor to the C++ library, and mirrors `Array` in array.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int64),
        ("shape", ctypes.c_int64 * 4),
        ("stride", ctypes.c_int64 * 4),
    )


@functools.cache
def library() -> ctypes.CDLL | None:
    """Return the compiled library, or None where diffattn was installed without a compiler."""
    spec = importlib.util.find_spec(f"{__package__}._native")
    try:
        return ctypes.CDLL(spec.origin) if spec else None
    except OSError:
        return None


def call(
    name: str, tensors: Sequence[Tensor | None], number: float = 0, instructions: str = ""
) -> None:
    """Run the C++ kernel `name`, which takes one scalar `number` and writes into `tensors`.

    `instructions` names the instruction set. The default is the widest one for float32.
    """
    arrays = (_Array * len(tensors))()
    for array, x in zip(arrays, tensors, strict=True):
        if x is not None:
            x = x if x.ndim == 4 else x[..., None]
            array.data, array.dtype = x.data_ptr(), _DTYPES.index(x.dtype)
            array.shape[:], array.stride[:] = x.shape, x.stride()
    kernel = getattr(library(), f"diffattn_{name}")
    code = INSTRUCTIONS.index(instructions or float_instructions())
    if kernel(arrays, ctypes.c_double(number), torch.get_num_threads(), code):
        raise MemoryError("The C++ attention kernel could not allocate its working memory.")


def instructions_for(dtype: torch.dtype) -> str:
    """Name the instructions that multiply matrices of this dtype on this processor."""
    return (dtype == torch.bfloat16 and bfloat16_instructions()) or float_instructions()


@functools.cache
def float_instructions() -> str:
    """Name the widest vector instruction set that torch reports. ATEN_CPU_CAPABILITY limits it."""
    found = torch.backends.cpu.get_cpu_capability().lower()
    return found if found in FLOAT_INSTRUCTIONS else "baseline"


@functools.cache
def bfloat16_instructions() -> str | None:
    """Name the processor's bfloat16 instructions, if it has any and they pass a self-check."""
    compiled = library()
    if compiled is None or float_instructions() != "avx512":
        return None
    found = (None, "avx512_bf16", "amx")[compiled.diffattn_bfloat16_support()]
    return found if found and passes_self_check(found) else None


def passes_self_check(instructions: str) -> bool:
    """Return whether these instructions agree with float32 on one attention call. Warn if not."""
    generator, on_cpu = torch.Generator().manual_seed(0), torch.device("cpu")
    q, k, v = torch.randn(3, 1, 1, 80, 72, generator=generator, device=on_cpu).bfloat16()
    blocks = torch.arange(80, dtype=torch.int32, device=on_cpu).view(1, 1, 2, 40)
    exact, lse = q.new_ones(1, 1, 2, 2, dtype=torch.bool), q.new_empty(1, 1, 80).float()
    found, expected = q.new_zeros(2, *q.shape).float()
    for out, each in ((found, instructions), (expected, float_instructions())):
        call("attend", [q, k, v, blocks, blocks, exact, *[None] * 8, out, lse], 0.1, each)
    if (found - expected).norm() < 0.01 * expected.norm():
        return True
    warnings.warn(
        f"diffattn's {instructions} kernel failed its self-check, so sparse attention multiplies "
        "in float32, which is slower. Please report this with the output of `diffattn doctor`.",
        stacklevel=2,
    )
    return False
