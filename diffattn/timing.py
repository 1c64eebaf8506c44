"""Time and peak memory for the report, and what sparse attention gained in a generation."""

import re
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

WORTHWHILE = 1.1  # the least speed-up that needs no explanation
TIMED_DEVICES = ("cpu", "cuda")  # elsewhere the host's clock does not wait for the work
_PROCESS = Path("/proc/self")


class Stopwatch:
    """Times work on a device, without making the host wait for a GPU. The last `stop` counts."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._stop = self._now()

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self._device).record_event(
            torch.cuda.Event(enable_timing=True)
        )

    def stop(self) -> None:
        self._stop = self._now()

    def seconds(self) -> float:
        if self._device.type != "cuda":
            return self._stop - self._start
        self._stop.synchronize()
        return self._start.elapsed_time(self._stop) / 1000


@dataclass(frozen=True)
class Speed:
    """Says how much faster sparse attention made the denoising, and why if it gained little."""

    attention_share: float  # of a step, with all those calls dense if any was
    ratio: float | None  # of a dense generation's time to this one's; None if no call was dense
    peak_bytes: int | None  # of the whole process so far, on the denoiser's device
    reason: str | None  # why the ratio is below WORTHWHILE

    def __str__(self) -> str:
        ratio = "no call was dense, so for a ratio use `diffattn compare`"
        if self.ratio is not None:
            ratio = f"denoising ran at {self.ratio:.2f}× the dense speed"
        figures = (
            f"Attention is {self.attention_share:.0%} of a step; {ratio}; "
            f"peak memory {format_bytes(self.peak_bytes)}."
        )
        return f"{figures}\nLittle is gained, since {self.reason}." if self.reason else figures


class Calls(NamedTuple):
    """Holds the seconds that each dense and each sparse attention call of one shape took."""

    tokens: int
    dense: list[float]
    sparse: list[float]
    backend: str | None = None


class Timing:
    """Accumulates attention timings during one generation."""

    def __init__(self) -> None:
        self._device = torch.device("cpu")
        self._evaluations: list[Stopwatch] = []
        self._calls: dict[tuple[int, ...], list[tuple[str | None, Stopwatch]]] = defaultdict(list)

    def begin_evaluation(self, device: torch.device) -> None:
        self._evaluations.append(Stopwatch(device))

    def extend_evaluation(self) -> None:
        """Record that the latest forward pass has lasted until now."""
        if self._evaluations:
            self._evaluations[-1].stop()

    def add(self, q: Tensor, k: Tensor, backend: str | None, stopwatch: Stopwatch) -> None:
        """Record one attention call. `backend` is that of its sparse kernel, or None if dense."""
        self._device = q.device
        self._calls[*q.shape[:3], k.shape[2]].append((backend, stopwatch))
        self.extend_evaluation()

    def speed(self) -> Speed | None:
        """Return the speed-up and peak memory so far, or None if no call could be timed."""
        if not self._calls or self._device.type not in TIMED_DEVICES:
            return None
        shapes = [
            Calls(
                shape[2],
                [watch.seconds() for backend, watch in calls if not backend],
                [watch.seconds() for backend, watch in calls if backend],
                next((backend for backend, _ in calls if backend), None),
            )
            for shape, calls in self._calls.items()
        ]
        seconds = sum(each.seconds() for each in self._evaluations)
        return speed_of(shapes, seconds, peak_bytes(self._device))


def speed_of(shapes: list[Calls], seconds: float, peak_bytes: int | None) -> Speed:
    """Return a Speed that estimates the gain of sparse over dense attention.

    `shapes` holds the timed attention calls, grouped by tensor shape. `seconds` is the total time
    of the denoiser's forward passes.
    """
    rest = max(0.0, seconds - sum(sum(each.dense + each.sparse) for each in shapes))
    stayed = sum(len(each.dense) * _warm_mean(each.dense) for each in shapes)
    sparse = sum(len(each.sparse) * _warm_mean(each.sparse) for each in shapes)
    if not all(each.dense for each in shapes):
        return Speed((stayed + sparse) / (rest + stayed + sparse), None, peak_bytes, None)
    replaced = sum(len(each.sparse) * _warm_mean(each.dense) for each in shapes)
    share = (stayed + replaced) / (rest + stayed + replaced)
    ratio = (rest + stayed + replaced) / (rest + stayed + sparse)
    if ratio >= WORTHWHILE:
        return Speed(share, ratio, peak_bytes, None)
    if not replaced:
        return Speed(share, ratio, peak_bytes, "every attention call stayed dense")

    # The time saved is the product of three shares, and the smallest is to blame.
    longest = max((each for each in shapes if each.sparse), key=lambda each: each.tokens)
    remedy = "a lower density or a larger output would help"
    if longest.backend == "torch":
        remedy = "it runs on the slow torch backend, and `diffattn doctor` says why"
    reasons = [
        (share, small_share(share)),
        (
            replaced / (stayed + replaced),
            f"{stayed / (stayed + replaced):.0%} of attention stayed dense; see warmup_steps, "
            "warmup_layers, min_tokens, during and layers",
        ),
        (
            1 - sparse / replaced,
            f"on {longest.tokens:,} tokens a sparse call runs at {replaced / sparse:.2f}× the "
            f"dense speed; {remedy}",
        ),
    ]
    return Speed(share, ratio, peak_bytes, min(reasons)[1])


def small_share(share: float) -> str:
    return f"attention takes only {share:.0%} of the time; it takes more in a larger output"


def _warm_mean(seconds: list[float]) -> float:
    """Return the mean without the first call, which compiles and sets things up."""
    return statistics.fmean(seconds[1:] or seconds or [0.0])


def peak_bytes(device: torch.device) -> int | None:
    """Return the process's peak memory on the device since `reset_peak`, or None if unknown."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type != "cpu" or not _PROCESS.exists():
        return None
    found = re.search(r"VmHWM:\s*(\d+)", (_PROCESS / "status").read_text())
    return 1024 * int(found[1]) if found else None


def reset_peak(device: torch.device) -> bool:
    """Reset the device's peak memory to what is held now, and return whether that worked."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return True
    try:
        (_PROCESS / "clear_refs").write_text("5")
    except OSError:
        return False
    return True


def format_bytes(count: int | None) -> str:
    return "unknown" if count is None else f"{count / 2**30:.2f} GiB"
