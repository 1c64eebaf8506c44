"""Stopping on Ctrl-C or SIGTERM, with every `finally` run, whatever catches the interruption."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any

_SIGNALS = [getattr(signal, x) for x in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, x)]
received: list[int] = []


@contextlib.contextmanager
def handled() -> Iterator[None]:
    """Raise KeyboardInterrupt on each signal to stop, and then exit with 128 plus its number."""

    def interrupt(number: int, _: Any) -> None:
        received.append(number)
        raise KeyboardInterrupt

    with contextlib.ExitStack() as undo:
        undo.callback(received.clear)
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                undo.callback(signal.signal, number, signal.signal(number, interrupt))
        try:
            yield
        finally:
            if received:
                raise SystemExit(128 + received[0]) from None


def check() -> None:
    """Raise KeyboardInterrupt again if a library turned it into another error, as loaders do."""
    if received:
        raise KeyboardInterrupt
