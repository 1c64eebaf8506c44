"""Choosing a backend."""

import functools
import importlib.util
import sys
import warnings

import torch

from diffattn.errors import SettingError, suggest
from diffattn.kernels.backends import cpu
from diffattn.kernels.planning.plan import Backend

_MODULES = {"cuda": "cuda", "cpu": "cpu", "torch": "torch_backend"}
BACKENDS = tuple(_MODULES)
_HAS_TRITON = importlib.util.find_spec("triton") is not None


def obstacle(backend: str, device: torch.device) -> str | None:
    """Why a backend cannot serve tensors on this device, or None if it can."""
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

        return cuda.obstacle(device)
    return None


@torch.compiler.assume_constant_result
def choose(backend: str | None, device: torch.device) -> str:
    """The backend asked for, checked; or for None the fastest that works."""
    if backend is None:
        native = device.type
        if native not in BACKENDS:
            return "torch"
        if (reason := obstacle(native, device)) and native == "cuda":
            _warn_once(reason)
        return "torch" if reason else native
    if backend not in BACKENDS:
        raise SettingError(f"There is no backend {backend!r}. {suggest(str(backend), BACKENDS)}")
    if reason := obstacle(backend, device):
        raise SettingError(f"backend={backend!r} cannot run because {reason}. Or leave it unset.")
    return backend


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"diffattn's GPU kernels cannot run, since {reason}. Without them word controls are "
        "slower, and sparse attention seldom beats dense.",
        stacklevel=2,
    )


def named(backend: str) -> Backend:
    module: Backend = importlib.import_module(f"{__package__}.{_MODULES[backend]}")
    return module
