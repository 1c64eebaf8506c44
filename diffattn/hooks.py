"""Hooks on one object, which leave its class and all others of that class alone."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from diffattn import compat
from diffattn.compat import uncompiled
from diffattn.protocols import Denoiser


class _Wrapped:
    def __init__(self, method: Any, wrapper: Callable[..., Any], owner: Any) -> None:
        functools.update_wrapper(self, method)  # pipelines inspect the scheduler's signature
        self._method, self._wrapper, self._owner = method, wrapper, owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._method, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Give a copy of the owner the plain method, but a copy of its attributes the wrapper."""
        return copy.deepcopy(self._method, memo) if id(self._owner) in memo else self


@contextlib.contextmanager
def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Within this context, let `owner.name(...)` call `wrapper(the method, ...)`."""
    method, attributes = getattr(owner, name), vars(owner)
    own = {name: method} if name in attributes else {}

    try:
        attributes[name] = _Wrapped(method, wrapper, owner)
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(own)


def override(owner: Any, **members: Any) -> None:
    """Give the object a class of its own, since Python looks up the likes of `__call__` there."""
    stock = type(owner)
    own = type(stock.__name__, (stock,), {"__module__": stock.__module__, **members})
    object.__setattr__(owner, "__class__", own)


def as_instance_of(cls: type, owner: Any) -> Any:
    """Return a new object of the class `cls` with the same attributes as `owner`."""
    instance: Any = object.__new__(cls)
    vars(instance).update(vars(owner))
    return instance


ForwardHook = Callable[[Any, Any, Any], Any]


class _UncopiedHook:
    """Wraps a forward hook, so that it does nothing in copies and pickles of its module."""

    def __init__(self, hook: ForwardHook | None = None) -> None:
        self._hook = hook

    @torch.compiler.disable
    def __call__(self, module: Any, args: Any, kwargs: Any) -> Any:
        return self._hook(module, args, kwargs) if self._hook else None

    def __reduce__(self) -> Any:
        return _UncopiedHook, ()


def before_forward(
    module: Any, hook: ForwardHook, is_first: bool = False
) -> contextlib.AbstractContextManager[Any]:
    """Call hook(module, args, kwargs) before each forward pass, outside any compiled graph.

    The hook returns None, or other (args, kwargs). Leaving the returned context removes it.
    """
    if getattr(module, compat.COMPILED_CALL, None) is None:
        return module.register_forward_pre_hook(
            _UncopiedHook(hook), prepend=is_first, with_kwargs=True
        )

    def call(compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        return compiled(*args, **kwargs)

    return around(module, compat.COMPILED_CALL, call)  # module.compile() compiles hooks too


def after_forward(module: Any, hook: ForwardHook) -> contextlib.AbstractContextManager[Any]:
    """Call hook(args, kwargs, output) after each forward pass, outside any compiled graph.

    The hook returns None, or another output. Leaving the returned context removes it.
    """

    if getattr(module, compat.COMPILED_CALL, None) is None:
        seen = torch.compiler.disable(lambda _, *call: hook(*call))
        return module.register_forward_hook(seen, with_kwargs=True)

    def call(compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = compiled(*args, **kwargs)
        return output if (changed := hook(args, kwargs, output)) is None else changed

    return around(module, compat.COMPILED_CALL, call)  # module.compile() compiles hooks too


def inputs_of(model: Denoiser, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a forward pass by name, with the first of them as "latents"."""
    names = _parameters(model)
    inputs = {**dict(zip(names, args, strict=False)), **kwargs}
    return {"latents": inputs.pop(names[0], ()), **inputs}


def keywords_of(model: Denoiser, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the inputs as keywords for the model, with "latents" under the model's own name."""
    first = _parameters(model)[0]
    return {first if name == "latents" else name: value for name, value in inputs.items()}


def _parameters(model: Denoiser) -> list[str]:
    return list(inspect.signature(type(uncompiled(model)).forward).parameters)[1:]
