"""Hooks on one object, which leave its class, other objects and other threads alone.

Threads share one installed dispatcher, which calls the hooks of the calling thread. The last
thread to leave removes it.
"""

import contextlib
import copy
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from diffattn import compat
from diffattn.compat import uncompiled
from diffattn.protocols import Denoiser

Hook = Callable[..., Any]
Installed = contextlib.AbstractContextManager[None]  # leaving it removes the hook
INSTALLING = threading.RLock()  # held while anything is put on a shared object, or taken off


class _ThreadHooks(threading.local):
    def __init__(self) -> None:
        self.hooks: list[Hook] = []


class _Dispatcher:
    """Holds all threads' hooks on one method, or one forward hook, of one object."""

    remove: Callable[[], object]

    def __init__(self) -> None:
        self.own, self.common, self.users = _ThreadHooks(), list[Hook](), 0


_dispatchers: "weakref.WeakValueDictionary[object, _Dispatcher]" = weakref.WeakValueDictionary()


@contextlib.contextmanager
def _dispatched(
    place: object, install: Callable[[], _Dispatcher], hook: Hook, all_threads: bool
) -> Iterator[None]:
    with INSTALLING:
        dispatcher = _dispatchers.get(place) or _dispatchers.setdefault(place, install())
        dispatcher.users += 1
        hooks = dispatcher.common if all_threads else dispatcher.own.hooks
        hooks.append(hook)
    try:
        yield
    finally:
        with INSTALLING:
            hooks.remove(hook)
            dispatcher.users -= 1
            if not dispatcher.users:
                _dispatchers.pop(place, None)
                dispatcher.remove()


class _Method(_Dispatcher):
    def __init__(self, owner: Any, name: str) -> None:
        method, attributes = getattr(owner, name), vars(owner)
        functools.update_wrapper(self, method)  # pipelines inspect the scheduler's signature
        super().__init__()
        self._method, self._owner = method, owner
        self.remove = functools.partial(attributes.pop, name, None)
        if name in attributes:
            self.remove = functools.partial(attributes.update, {name: method})
        attributes[name] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._method
        for wrapper in self.common + self.own.hooks:
            call = functools.partial(wrapper, call)
        return call(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Return the plain method if the owner itself is being copied, and else this wrapper."""
        return copy.deepcopy(self._method, memo) if id(self._owner) in memo else self


def around(owner: Any, name: str, wrapper: Hook, all_threads: bool = False) -> Installed:
    """Within this context, let `owner.name(...)` call `wrapper(the method, ...)` on this thread."""
    return _dispatched((id(owner), name), lambda: _Method(owner, name), wrapper, all_threads)


def override(owner: Any, **members: Any) -> None:
    """Replace attributes of this one object, by changing its class to a subclass with `members`.

    Unlike `setattr`, this works for special methods such as `__call__`.
    """
    stock = type(owner)
    own = type(stock.__name__, (stock,), {"__module__": stock.__module__, **members})
    object.__setattr__(owner, "__class__", own)


def as_instance_of(cls: type, owner: Any) -> Any:
    """Return a new object of the class `cls` with the same attributes as `owner`."""
    instance: Any = object.__new__(cls)
    vars(instance).update(vars(owner))
    return instance


class _Forward(_Dispatcher):
    """A torch forward hook or pre-hook that runs the shared hooks and the calling thread's own.

    A copy of it runs none, so that a copied module is not hooked.
    """

    def __init__(self, register: Callable[..., Any] | None = None) -> None:
        super().__init__()
        if register:
            self.remove = register(self, with_kwargs=True).remove

    def __call__(self, module: Any, *call: Any) -> Any:
        # torch leaves the keywords out while another thread adds or removes this hook.
        has_keywords = len(call) > 1 and isinstance(call[1], dict)
        hooks = self.common + self.own.hooks
        return self._run(hooks, module, *call) if hooks and has_keywords else None

    @torch.compiler.disable
    def _run(self, hooks: list[Hook], module: Any, args: Any, kwargs: Any, *output: Any) -> Any:
        for hook in hooks:
            if not output:
                args, kwargs = hook(module, args, kwargs) or (args, kwargs)
            elif (changed := hook(args, kwargs, *output)) is not None:
                output = (changed,)
        return output[0] if output else (args, kwargs)

    def __reduce__(self) -> Any:
        return _Forward, ()


def before_forward(
    module: Any, hook: Hook, is_first: bool = False, all_threads: bool = False
) -> Installed:
    """Call hook(module, args, kwargs) before this thread's forward passes, outside any graph.

    The hook returns None, or other (args, kwargs).
    """
    if getattr(module, compat.COMPILED_CALL, None) is None:
        register = functools.partial(module.register_forward_pre_hook, prepend=is_first)
        return _dispatched((id(module), is_first), lambda: _Forward(register), hook, all_threads)

    def call(compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        return compiled(*args, **kwargs)

    return around(module, compat.COMPILED_CALL, call, all_threads)  # it compiles hooks too


def after_forward(module: Any, hook: Hook, all_threads: bool = False) -> Installed:
    """Call hook(args, kwargs, output) after this thread's forward passes, outside any graph.

    The hook returns None, or another output.
    """
    if getattr(module, compat.COMPILED_CALL, None) is None:
        register = module.register_forward_hook
        return _dispatched(id(module), lambda: _Forward(register), hook, all_threads)

    def call(compiled: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = compiled(*args, **kwargs)
        return output if (changed := hook(args, kwargs, output)) is None else changed

    return around(module, compat.COMPILED_CALL, call, all_threads)  # it compiles hooks too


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
