"""From paired scores to results with intervals and verdicts, and the file that keeps them."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np
from scipy import stats

FILE = Path(__file__).with_name("results.json")
FEWEST_GROUPS = 6  # with fewer, even all of them agreeing is chance more than one time in twenty


class Scores(NamedTuple):
    """Holds one quantity at the floor and with a method, as arrays (groups, members).

    A group is a prompt with its seeds, or a layer with its clips. NaN does not count.
    """

    claim: str  # with {} for the value, as in "{}% of pictures leaked"
    at_floor: np.ndarray
    own: np.ndarray
    floor: str = "without it"
    less_is_better: bool = False


class Result(NamedTuple):
    method: str
    model: str
    claim: str
    floor: str
    less_is_better: bool
    pairs: int
    groups: int
    at_floor: float
    own: float
    low: float  # of the 95% interval of own - at_floor
    high: float

    @classmethod
    def of(cls, method: str, model: str, scores: Scores) -> "Result":
        """Average each group, and take Student's interval over the groups' paired differences."""
        counts = np.isfinite(scores.own - scores.at_floor)
        members = counts.sum(1)
        at_floor, own = (
            np.where(counts, each, 0).sum(1)[members > 0] / members[members > 0]
            for each in (scores.at_floor, scores.own)
        )
        if len(own) < 2:
            raise ValueError(f"Fewer than two prompts could be scored for {scores.claim!r}.")
        change = own - at_floor
        margin = stats.t.ppf(0.975, len(own) - 1) * change.std(ddof=1) / len(own) ** 0.5
        figures = at_floor.mean(), own.mean(), change.mean() - margin, change.mean() + margin
        about = method, model, scores.claim, scores.floor, scores.less_is_better
        return cls._make(
            [*about, int(members.sum()), len(own), *(round(float(x), 2) for x in figures)]
        )

    @property
    def direction(self) -> int:
        """Return 1 if it is clearly better than its floor, -1 if clearly worse, and otherwise 0."""
        sign = (self.low > 0) - (self.high < 0) if self.groups >= FEWEST_GROUPS else 0
        return -sign if self.less_is_better else sign


def verdict(results: Sequence[Result]) -> str:
    """Judge a method on one model. The first result is its purpose, and any other can veto that."""
    if any(each.direction < 0 for each in results):
        return "harms"
    return "helps" if results[0].direction > 0 else "inconclusive"


def read(path: Path = FILE) -> list[Result]:
    return [Result(**each) for each in json.loads(path.read_text("utf-8"))] if path.exists() else []


def record(results: Sequence[Result], path: Path) -> None:
    """Replace what the file holds for this method and model. Processes may do so at once."""
    with filelock.FileLock(Path(tempfile.gettempdir(), "diffattn-verdicts.lock")):
        kept = [each for each in read(path) if each[:2] != results[0][:2]]
        ordered = sorted([*kept, *results], key=lambda each: each[:2])
        path.write_text("[\n" + ",\n".join(json.dumps(x._asdict()) for x in ordered) + "\n]\n")
