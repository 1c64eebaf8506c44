"""Comparing Triton's results with torch's, for the self-check and in an operation's own calls."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

CHECKED_DEVICES = {"cuda"}
# Relative to the result's norm. Rounding stays several times below; a wrong kernel is near 1.
TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
Results = Iterator[tuple[Any, ...]]  # a name, the Triton backend's tensor and the expected one
failures: dict[torch.device, str] = {}  # of the operations under `compared_with`
_compared: set[object] = set()


def mismatch(results: Results, device: torch.device, dtype: torch.dtype) -> str | None:
    """Compute the results, and return how the first wrong one differs or fails, or None."""
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            for name, actual, expected in results:
                size = expected.float().norm().clamp(min=1e-6)
                error = ((actual.float() - expected.float()).norm() / size).item()
                if not error <= TOLERANCE.get(dtype, 0):
                    return f"its self-check in {dtype} was off by {error:.2g} in {name}"
    except torch.OutOfMemoryError:
        raise  # no fault of the kernel, and not to be remembered
    except Exception as error:  # Triton has no common base class for compiling and launching
        return f"its self-check in {dtype} raised {type(error).__name__}: {str(error).strip():.200}"
    return None


def compared_with(twin: Callable[..., Any]) -> Callable[[Any], Any]:
    """Return a decorator that checks an operation against its `twin` in torch, in its own calls.

    Triton compiles a variant for each pattern of strides, and a processor's tensors can have any.
    So the first call of each layout is compared, and after a mismatch the twins take over.
    """

    def decorate(operation: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(operation)
        def checked(*arguments: Any) -> Any:
            first = arguments[0] if isinstance(arguments[0], Tensor) else arguments[0][0]
            device = first.device
            if device.type in CHECKED_DEVICES and device not in failures:
                layout = (operation, device, _mapped(_layout, arguments))
                results = _on_last_head(operation, twin, arguments)
                if layout not in _compared and (reason := mismatch(results, device, first.dtype)):
                    failures[device] = reason
                    warnings.warn(f"torch takes over from Triton, since {reason}.", stacklevel=2)
                _compared.add(layout)
            return (twin if device in failures else operation)(*arguments)

        return checked

    return decorate


def _on_last_head(operation: Any, twin: Any, arguments: tuple[Any, ...]) -> Results:
    """Yield both results for the last head alone, which spares the twin's time and memory."""

    def last_head(x: Tensor) -> Tensor:
        return x[:, -1:] if x.ndim > 2 else x

    both = _mapped(last_head, operation(*arguments)), twin(*_mapped(last_head, arguments))
    for pair in [both] if isinstance(both[0], Tensor) else zip(*both, strict=True):
        yield operation.__name__, *(x.nan_to_num(0, 0, 0) for x in pair)


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.dtype, x.shape, x.stride(), x.data_ptr() % 16


def _mapped(change: Callable[[Tensor], Any], value: Any) -> Any:
    """Return nested tuples, named or not, with `change` applied to each tensor in them."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_mapped(change, each) for each in value)
    return change(value) if isinstance(value, Tensor) else value
