"""Choosing the backend that runs an attention call, and falling back if it fails its self-check."""

import functools
import importlib.util
import sys
import warnings
from typing import Any, cast

import torch
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.kernels.backends import cpu, selfcheck
from diffattn.kernels.checks import MAX_HEAD_SIZE, check_choice
from diffattn.kernels.planning.plan import Backend

_MODULES = {"cuda": "cuda", "cpu": "cpu", "torch": "torch_backend"}
BACKENDS = tuple(_MODULES)
TRITON_DEVICES = {"cuda", "cpu"}  # a CPU can interpret it
_HAS_TRITON = importlib.util.find_spec("triton") is not None


@torch.compiler.assume_constant_result
def why_unavailable(backend: str, device: torch.device) -> str | None:
    """Return why a backend cannot serve tensors on this device, or None if it can."""
    if backend == "cpu":
        if device.type != "cpu":
            return f"the tensors are on {device}"
        if cpu.library() is None and sys.platform == "win32":
            return "the C++ kernel is not available on Windows, where the torch backend serves"
        if cpu.library() is None:
            return "the C++ kernel is not built: install a C++ compiler, then reinstall diffattn"
    if backend == "cuda":
        if device.type not in TRITON_DEVICES:
            return f"it needs an NVIDIA GPU, and the tensors are on {device}"
        if not _HAS_TRITON:
            package = "triton-windows" if sys.platform == "win32" else "triton"
            return f"Triton is not installed: `pip install {package}`"
        return _import_failure() or cast(Any, get("cuda")).why_unavailable(device)
    return None


@functools.cache
def _import_failure() -> str | None:
    try:
        get("cuda")
    except Exception as error:  # a Triton built for another torch or system can raise anything
        return f"Triton fails to import ({error!r:.200}): reinstall the version that torch requires"
    return None


def choose(
    asked: str | None,
    q: Tensor,
    v: Tensor,
    block_size: tuple[int, int],
    feature: str = "",
    precision: str = "full",
) -> tuple[str, str | None]:
    """Return the name of the backend for one call, the one `asked` or else the fastest, and None.

    If a GPU is left with the torch backend, which is slower there than dense attention, return
    "torch" and the reason. Raise if a backend that was asked for fails its self-check. `feature`
    names what that tests; see `selfcheck.failure`.
    """
    backend = for_device(asked, q.device)
    if backend == "torch":
        return backend, None if asked or q.is_cpu else why_unavailable("cuda", q.device)
    if max(q.shape[3], v.shape[3]) > MAX_HEAD_SIZE:  # which the native kernels have no room for
        return "torch", None if q.is_cpu else f"the heads are wider than {MAX_HEAD_SIZE}"
    reason = selfcheck.failure(backend, q, v, block_size, feature, precision)
    if reason and asked:
        raise SettingError(f"backend={asked!r} cannot be used: {reason}. Try backend='torch'.")
    return "torch" if reason else backend, reason


def choose_or_warn(asked: str | None, *problem: Any) -> str:
    """Return the name of the backend that `choose` picks, and warn if that is a slow fallback."""
    backend, reason = choose(asked, *problem)
    if reason:
        _warn(reason)
    return backend


@torch.compiler.assume_constant_result
def for_device(backend: str | None, device: torch.device) -> str:
    """Return `backend` if it can run on the device, or for None the fastest that can."""
    if backend is None:
        native = "cpu" if device.type == "cpu" else "cuda"
        return "torch" if why_unavailable(native, device) else native
    check_choice("backend", backend, BACKENDS)
    if reason := why_unavailable(backend, device):
        raise SettingError(f"backend={backend!r} cannot run because {reason}. Or leave it unset.")
    return backend


@torch.compiler.assume_constant_result
def _warn(reason: str) -> None:
    warnings.warn(
        f"The Triton kernel is set aside, since {reason}. The torch backend takes over, and on a "
        "GPU it is slower than dense attention.",
        stacklevel=4,
    )


def get(backend: str) -> Backend:
    """Import and return the module of the backend with this name."""
    module: Backend = importlib.import_module(f"{__package__}.{_MODULES[backend]}")
    return module
