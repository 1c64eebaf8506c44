"""Timing, memory and tables."""

import ctypes
import math
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from diffattn.kernels.backends.cpu import native
from diffattn.timing import peak_bytes, reset_peak

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
DTYPE = getattr(torch, os.environ.get("DTYPE") or ("bfloat16" if ON_GPU else "float32"))

Work = Callable[[], object]


def machine() -> str:
    if ON_GPU:
        name = torch.cuda.get_device_name()
    else:
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        name = f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"
        name += f", {native.instructions_for(DTYPE)}"
    return f"{name}; torch {torch.__version__}; {str(DTYPE).removeprefix('torch.')}"


def _once(work: Work, clock: Callable[[], float] = time.perf_counter) -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    start = clock()
    work()
    if ON_GPU:
        torch.cuda.synchronize()
    return clock() - start


def race(
    contenders: dict[str, Work], rounds: int = 5, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    """Median seconds. They take turns, so that a change in the machine's load hits all alike."""
    first = {name: _once(work, clock) for name, work in contenders.items()}
    # Warming up hardly matters to a call that takes this long, and repeating it would take ages.
    slow = {name: seconds for name, seconds in first.items() if seconds > 8 and not ON_GPU}
    times = [
        {name: _once(work, clock) for name, work in contenders.items() if name not in slow}
        for _ in range(rounds)
    ]
    return {
        name: slow.get(name) or statistics.median(each[name] for each in times)
        for name in contenders
    }


def peak_flops() -> float:
    """Of a large matrix product."""
    side = 8192 if ON_GPU else 2048
    x = torch.randn(side, side, device=DEVICE, dtype=DTYPE)
    return 2 * side**3 / min(_once(lambda: x @ x) for _ in range(8))


def extra_bytes(work: Work) -> float:
    """The most memory that the call adds, its output included. NaN where that cannot be read."""
    # On a CPU it is the process's own figure, since torch does not see what the C++ kernel takes.
    if not ON_GPU and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    if not reset_peak(DEVICE):
        return math.nan
    before = peak_bytes(DEVICE) or 0
    work()
    return (peak_bytes(DEVICE) or 0) - before


def table(title: str, rows: Iterable[dict[str, str]]) -> None:
    """Print as Markdown. Rows from a generator come out one by one, in the first one's columns."""
    names = [*dict.fromkeys(n for row in rows for n in row)] if isinstance(rows, list) else []
    print(f"\n### {title}\n")
    for number, row in enumerate(rows):
        names = names or [*row]
        header = [] if number else [names, ["---"] * len(names)]
        for line in [*header, [row.get(name, "-") for name in names]]:
            print(f"|{'|'.join(line)}|", flush=True)
