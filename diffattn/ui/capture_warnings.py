"""Captures the warnings of one thread, while other threads serve other visitors."""

import contextlib
import contextvars
import threading
import warnings
from collections.abc import Iterator
from typing import Any

_CAPTURED = contextvars.ContextVar[list[str] | None]("captured", default=None)


class _Listener:
    """Keeps one `catch_warnings` open for all threads that need it, since that is process-wide."""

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
        if (captured := _CAPTURED.get()) is None or not issubclass(category, UserWarning):
            self._usual(message, category, *a, **k)
        elif str(message) not in captured:
            captured.append(str(message))


_LISTENER = _Listener()


@contextlib.contextmanager
def capture_warnings() -> Iterator[list[str]]:
    """Yield a list that collects each distinct warning of this thread during the block."""
    captured: list[str] = []
    token = _CAPTURED.set(captured)
    try:
        with _LISTENER:
            yield captured
    finally:
        _CAPTURED.reset(token)
