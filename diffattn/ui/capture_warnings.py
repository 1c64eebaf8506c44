"""The warnings that one visitor's request causes, while other threads serve other visitors."""

import contextlib
import contextvars
import threading
import warnings
from collections.abc import Iterator
from typing import Any

_NOTICED: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("noticed", default=None)


class _Listener:
    """catch_warnings is for the whole process, so the first in enters it and the last leaves."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._undo.enter_context(warnings.catch_warnings())
                warnings.simplefilter("always", UserWarning)  # a second visitor has not seen it
                self._usual, warnings.showwarning = warnings.showwarning, self._show

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    def _show(self, message: Warning | str, category: type[Warning], *a: Any, **k: Any) -> None:
        if (noticed := _NOTICED.get()) is None or not issubclass(category, UserWarning):
            self._usual(message, category, *a, **k)
        elif str(message) not in noticed:
            noticed.append(str(message))


_LISTENER = _Listener()


@contextlib.contextmanager
def noticing() -> Iterator[list[str]]:
    """Yields a list that gains each warning of this thread, once."""
    noticed: list[str] = []
    token = _NOTICED.set(noticed)
    try:
        with _LISTENER:
            yield noticed
    finally:
        _NOTICED.reset(token)
