"""Locks for threads that share a scheduler, a tokenizer or torch's global random state."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from diffattn import compat
from diffattn.hooks import INSTALLING, around
from diffattn.protocols import Pipeline

_locks: "weakref.WeakKeyDictionary[Any, threading.RLock]" = weakref.WeakKeyDictionary()
_entrance, _left = threading.RLock(), threading.Condition()
_generating: list[int] = []  # the thread of each pipeline call that is running
_alone: list[int] = []


def lock_of(shared: Any) -> "threading.RLock":
    """Return the lock that threads hold while they change this object."""
    with INSTALLING:
        return _locks.setdefault(shared, threading.RLock())


@contextlib.contextmanager
def beside_others(pipe: Pipeline) -> Iterator[None]:
    """Count a pipeline call as running, and lock its scheduler and tokenizers against others."""
    thread = threading.get_ident()
    with contextlib.ExitStack() as undo:
        with contextlib.nullcontext() if thread in _generating else _entrance, _left:
            _generating.append(thread)
        undo.callback(_leave, thread)
        if (scheduler := getattr(pipe, "scheduler", None)) is not None:
            undo.enter_context(lock_of(scheduler))
        for tokenizer in compat.fast_tokenizers(pipe):
            in_turn = functools.partial(_holding, lock_of(tokenizer))
            undo.enter_context(around(tokenizer, compat.ENCODE, in_turn, all_threads=True))
        yield


def _leave(thread: int) -> None:
    with _left:
        _generating.remove(thread)
        _left.notify_all()


def _holding(lock: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with lock:
        return call(*args, **kwargs)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Wait for other threads' generations to end, and let none begin within this context."""
    thread = threading.get_ident()
    with _entrance:
        with _left:
            _left.wait_for(lambda: set(_generating) <= {thread})
        _alone.append(thread)
        try:
            yield
        finally:
            _alone.pop()


def is_alone() -> bool:
    """Return whether this thread is within `alone`, and so has torch's global generators."""
    return threading.get_ident() in _alone
