"""Counting what a call launches, on any machine. The Triton programs are not run meanwhile."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# These allocate, relabel or decide on the host, and launch nothing.
FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
FREE |= {"_fused_sdp_choice"}


class _Operators(TorchDispatchMode):
    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self.names = names

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if func.namespace == "diffattn":  # count what is inside it
            with self:
                return func.redispatch(
                    torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs or {}
                )
        if not (func.is_view or name in FREE):
            self.names.append(name)
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def counting() -> Iterator[list[str]]:
    """The names of the torch operators and Triton programs that the block launches."""
    from triton.runtime.jit import KernelInterface

    from diffattn.kernels.backends.cuda import programs

    names: list[str] = []

    def note(name: str, *_: Any, **__: Any) -> None:
        names.append(name)

    with contextlib.ExitStack() as undo:
        for name, program in vars(programs).items():
            if isinstance(program, KernelInterface):
                undo.enter_context(mock.patch.object(program, "run", functools.partial(note, name)))
        undo.enter_context(_Operators(names))
        yield names
