"""The measured effect of each method at its defaults, from `python -m benchmarks.verdicts`."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

from diffattn.recipe import registry

FILE = Path(__file__).parents[1] / "verdicts.json"
RECOMMENDED = {
    "Weight words": ["Reweight", "Emphasis", "NAG"],
    "Place subjects and keep them apart": ["DeLeak", "Regions", "RegionalPrompts"],
    "Draw at other sizes": ["HighResolution", "EntropyScale"],
    "Edit a picture": ["PromptToPrompt", "Inpaint"],
    "Run faster": ["Piecewise"],
    "See where a word went": ["Maps"],
}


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


def groups() -> dict[str, list[str]]:
    """Return the methods' names under their headings, of which "Research methods" is the last."""
    recommended = {name for names in RECOMMENDED.values() for name in names}
    rest = {name: cls for name, cls in registry.all_classes().items() if name not in recommended}
    research = [name for name, cls in rest.items() if cls.__module__.startswith("diffattn.")]
    own = [name for name in rest if name not in research]
    return RECOMMENDED | ({"Your methods": own} if own else {}) | {"Research methods": research}


def summary(method: type) -> str:
    """Return one plain sentence on the evidence for a method."""
    if not (found := of(method)):
        return "Its effect has not been measured."
    first = found[0]
    return f"On {first.model} it went from {first.plain:.3g} to {first.own:.3g} {first.measure}."
