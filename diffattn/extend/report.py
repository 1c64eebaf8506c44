"""What each processor did in a generation."""

import statistics
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from diffattn.timing import Speed, Stopwatch


@dataclass(frozen=True)
class Entry:
    """Says what one processor did in a generation, in the calls that it edited or observed."""

    processor: str
    layers: tuple[str, ...]
    steps: tuple[int, ...]
    backends: dict[str, int]  # calls, by the route that computed them
    density: float | None  # the mean share of key blocks that was exact, where it ran a kernel
    seconds: float  # of those calls, whole: stacked processors share them
    notes: tuple[str, ...]
    error: float | None = None  # relative, on the rows that were also computed exactly

    @property
    def fidelity(self) -> str | None:
        """Return a line on a sparse method's error and density, or None if it was not measured."""
        if self.error is None:
            return None
        density = "" if self.density is None else f", at a density of {self.density:.3f}"
        return f"off dense attention by {self.error:.1%} on the checked rows{density}"


@dataclass(frozen=True)
class Report:
    """Says what each processor did in a generation. Print it, or read its `entries`."""

    entries: tuple[Entry, ...]
    speed: Speed | None = None  # where a sparse method is attached

    def __str__(self) -> str:
        if not self.entries:
            return "No processor has run yet."
        table = [
            ("processor", "layers", "steps", "backend", "density", "time"),
            *map(_cells, self.entries),
        ]
        notes = [f"{entry.processor}: {note}" for entry in self.entries for note in entry.notes]
        errors = [f"{each.processor}: {each.fidelity}" for each in self.entries if each.fidelity]
        return "\n".join(
            [aligned_text(table), *errors, *notes, *([str(self.speed)] if self.speed else [])]
        )


def aligned_text(rows: Sequence[Sequence[str]]) -> str:
    """Return the rows as a text table, with each column padded to one width."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _cells(entry: Entry) -> tuple[str, ...]:
    return (
        entry.processor,
        str(len(entry.layers)),
        _ranges(entry.steps) or "none",
        ", ".join(f"{name} ×{calls}" for name, calls in entry.backends.items()) or "-",
        "-" if entry.density is None else f"{entry.density:.3f}",
        f"{entry.seconds:.2f} s",
    )


def _ranges(numbers: Iterable[int]) -> str:
    present = set(numbers)
    starts = sorted(n for n in present if n - 1 not in present)
    stops = sorted(n for n in present if n + 1 not in present)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, stops, strict=True))


@dataclass
class Log:
    """Collects what one processor does during a generation, for its entry in the report."""

    processor: str
    was_asked: bool = False
    words: set[str] = field(default_factory=set)  # that it has looked for, and a prompt has
    layers: dict[str, None] = field(default_factory=dict)
    steps: set[int] = field(default_factory=set)
    backends: Counter[str] = field(default_factory=Counter)
    densities: list[float | Tensor] = field(default_factory=list)
    errors: list[float | Tensor] = field(default_factory=list)
    stopwatches: list[Stopwatch] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)
    figures: dict[str, list[Tensor]] = field(default_factory=dict)
    # Tensors stay on the device until the report is read.
    tallies: dict[str, list[tuple[Tensor, Tensor]]] = field(default_factory=dict)

    def record(self, layer: str | None, step: int, backend: str, stopwatch: Stopwatch) -> None:
        if layer:
            self.layers[layer] = None
        self.steps.add(step)
        self.backends[backend] += 1
        self.stopwatches.append(stopwatch)

    def note(self, text: str) -> None:
        """Add a line to the processor's entry in the report, once."""
        self.notes[text] = None

    def warn(self, text: str) -> None:
        """Add a note to the report, and also give it as a warning, once."""
        if text not in self.notes:
            self.note(text)
            warnings.warn(f"{self.processor}: {text}.", stacklevel=2)

    def tally(self, event: str, happened: Tensor, among: Tensor) -> None:
        """Count for the report how often `happened` is true, out of the cases where `among` is."""
        self.tallies.setdefault(event, []).append((happened, among))

    def measure(self, name: str, value: Tensor) -> None:
        """Record a value. The report gives the mean of those of this name that are not NaN."""
        self.figures.setdefault(name, []).append(value)

    def entry(self) -> Entry:
        events = []
        for event, cases in self.tallies.items():
            happened = torch.cat([(what & among).flatten() for what, among in cases]).sum()
            total = torch.cat([among.flatten() for _, among in cases]).sum()
            if happened:
                events.append(f"{event} in {int(happened)} of {int(total)} cases")
        figures = [
            f"{name} {torch.stack(values).nanmean():.4g}" for name, values in self.figures.items()
        ]
        return Entry(
            self.processor,
            tuple(self.layers),
            tuple(sorted(self.steps)),
            dict(self.backends),
            _mean(self.densities),
            sum(stopwatch.seconds() for stopwatch in self.stopwatches),
            (*self.notes, *figures, *events),
            _mean(self.errors),
        )


def _mean(numbers: list[float | Tensor]) -> float | None:
    return (
        statistics.fmean(float(x.mean()) if isinstance(x, Tensor) else x for x in numbers)
        if numbers
        else None
    )
