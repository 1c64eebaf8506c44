"""Copies of classes whose methods see patched globals, while the original modules stay intact."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch


class PatchedCopies:
    """Makes subclasses whose methods see patched module globals, leaving the real modules alone.

    Each global value is replaced by `swap(value)`. Only methods from modules for which
    `wanted(module_globals)` is true are patched.
    """

    def __init__(
        self, swap: Callable[[Any], Any], wanted: Callable[[dict[str, Any]], bool]
    ) -> None:
        self._swap, self._is_wanted = swap, wanted
        self._modules: dict[int, tuple[dict[str, Any], types.ModuleType]] = {}
        self._of_function = functools.cache(self._copy_function)

    def refresh(self) -> None:
        """Update the copied globals from the real modules, to follow later monkey patches."""
        for real, private in list(self._modules.values()):
            self._fill(private, real)

    def of_class(self, cls: type) -> type:
        """Return a subclass with patched copies of the methods, which `super()` reaches too."""
        own_bases = [base for base in cls.__bases__ if base not in (object, torch.nn.Module)]
        methods = {
            name: self._of_function(member) if self._is_wanted(member.__globals__) else member
            for name, member in vars(cls).items()
            if isinstance(member, types.FunctionType) and (name == "__call__" or name[:2] != "__")
        }
        return type(cls.__name__, (cls, *map(self.of_class, own_bases)), methods)

    def _copy_function(self, function: types.FunctionType) -> Callable[..., Any]:
        namespace = vars(self._module(function.__globals__))
        copy = types.FunctionType(
            function.__code__, namespace, None, function.__defaults__, function.__closure__
        )
        copy.__kwdefaults__ = function.__kwdefaults__
        return functools.update_wrapper(copy, function)

    def _module(self, real: dict[str, Any]) -> types.ModuleType:
        if id(real) not in self._modules:
            # torch.compile finds globals through sys.modules, so the copy needs a name there.
            private = types.ModuleType(f"_diffattn_private_{len(self._modules)}")
            self._modules[id(real)], sys.modules[private.__name__] = (real, private), private
            self._fill(private, real)
        return self._modules[id(real)][1]

    def _fill(self, private: types.ModuleType, real: dict[str, Any]) -> None:
        for name, value in list(real.items()):
            is_local = isinstance(value, types.FunctionType) and value.__globals__ is real
            if name != "__name__":
                setattr(private, name, self._of_function(value) if is_local else self._swap(value))
