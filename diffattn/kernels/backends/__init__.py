"""Choosing the backend that runs an attention call, and falling back if it fails its self-check."""

import functools
import importlib.util
import sys
import warnings
from typing import Any

import torch
from torch import Tensor

from diffattn.errors import SettingError
from diffattn.kernels.backends import cpu, selfcheck
from diffattn.kernels.checks import MAX_HEAD_SIZE, check_choice
from diffattn.kernels.planning.plan import Backend

_MODULES = {"cuda": "cuda", "cpu": "cpu", "torch": "torch_backend"}
BACKENDS = tuple(_MODULES)
_HAS_TRITON = importlib.util.find_spec("triton") is not None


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
        if not _HAS_TRITON:
            package = "triton-windows" if sys.platform == "win32" else "triton"
            return f"Triton is not installed: `pip install {package}`"
        from diffattn.kernels.backends import cuda

        return cuda.why_unavailable(device)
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

    If that backend fails its self-check, return "torch" and a message that says why. `feature`
    names what the self-check tests; see `selfcheck.failure`.
    """
    backend = for_device(asked, q.device)
    if max(q.shape[3], v.shape[3]) > MAX_HEAD_SIZE:  # which the native kernels have no room for
        return "torch", None
    failure = selfcheck.failure(backend, q, v, block_size, feature, precision)
    return "torch" if failure else backend, failure


def choose_or_warn(asked: str | None, *problem: Any) -> str:
    """Return the name of the backend to use, which is "torch" if `choose`'s pick fails its check.

    Such a failure raises if the caller named a backend in `asked`, and warns otherwise.
    """
    backend, failure = choose(asked, *problem)
    if failure and asked:
        raise SettingError(f"backend={asked!r} cannot be used: {failure}. Try backend='torch'.")
    if failure:
        warnings.warn(f"The Triton kernel is set aside for torch: {failure}.", stacklevel=3)
    return backend


@torch.compiler.assume_constant_result
def for_device(backend: str | None, device: torch.device) -> str:
    """Return `backend` if it can run on the device, or for None the fastest that can."""
    if backend is None:
        native = device.type
        if native not in BACKENDS:
            return "torch"
        if (reason := why_unavailable(native, device)) and native == "cuda":
            _warn_once(reason)
        return "torch" if reason else native
    check_choice("backend", backend, BACKENDS)
    if reason := why_unavailable(backend, device):
        raise SettingError(f"backend={backend!r} cannot run because {reason}. Or leave it unset.")
    return backend


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"diffattn's GPU kernels cannot run, since {reason}. Without them word controls are "
        "slower, and sparse attention seldom beats dense.",
        stacklevel=2,
    )


def get(backend: str) -> Backend:
    """Import and return the module of the backend with this name."""
    module: Backend = importlib.import_module(f"{__package__}.{_MODULES[backend]}")
    return module
