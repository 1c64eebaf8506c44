"""The measured effect of each method at its defaults, from `python -m benchmarks.verdicts`."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

FILE = Path(__file__).parents[1] / "verdicts.json"


class Verdict(NamedTuple):
    """Holds one metric's value on one model, without a method and with it."""

    method: str
    model: str
    measure: str  # of which more is better
    pairs: int  # of prompt and seed
    plain: float
    own: float
    low: float  # of the 95% interval of the change
    high: float

    @property
    def effect(self) -> str:
        return "helps" if self.low > 0 else "harms" if self.high < 0 else "shows no effect"

    @property
    def change(self) -> str:
        return f"{self.plain:.3g} to {self.own:.3g} [{self.low:+.3g}, {self.high:+.3g}]"

    def __str__(self) -> str:
        return f"{self.effect} on {self.model}: {self.change} {self.measure}"


def read(path: Path) -> list[Verdict]:
    return [Verdict(**each) for each in json.loads(path.read_text("utf-8"))]


@functools.cache
def of(method: type) -> list[Verdict]:
    """Return the benchmark results that diffattn ships for a method, or [] for a user's class."""
    is_ours = method.__module__.startswith("diffattn.")
    return [each for each in read(FILE) if is_ours and each.method == method.__name__]


def summary(method: type) -> str:
    """Return a sentence on a method's measured effects, with 95% intervals."""
    if not (found := of(method)):
        return "Its effect has not been measured."
    effects = "; ".join(f"{each.effect} on {each.model}, {each.change}" for each in found)
    return f"It {effects} ({found[0].measure})."
