"""Measuring outputs by PSNR, SSIM and a user's score, and averaging with confidence intervals."""

import math
import runpy
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from diffattn.errors import SettingError

SSIM_WINDOW = 7
Score = Callable[[list[Image.Image], str], Any]


def similarity(plain: Sequence[Image.Image], other: Sequence[Image.Image]) -> tuple[float, float]:
    """Return the PSNR over all frames of two outputs, and their mean SSIM (Wang et al., 2004)."""
    from skimage.metrics import mean_squared_error, structural_similarity

    if [each.size for each in plain] != [each.size for each in other]:
        raise SettingError("These runs differ in size or number, so they cannot be compared.")
    errors, ssims = [], []
    for a, b in zip(map(np.asarray, plain), map(np.asarray, other), strict=True):
        errors.append(mean_squared_error(a, b))
        fits = min(a.shape[:2]) >= SSIM_WINDOW
        ssims.append(structural_similarity(a, b, channel_axis=-1) if fits else math.nan)
    error = statistics.fmean(errors)
    return 10 * math.log10(255**2 / error) if error else math.inf, statistics.fmean(ssims)


def read_score(path: Path) -> Score:
    """Run a user's file, and return its function `score(frames, prompt)`."""
    path = path.expanduser()
    if path.suffix == ".py" and path.is_file():
        sys.path.append(str(path.resolve().parent))  # for the files that it imports
        if callable(score := runpy.run_path(str(path)).get("score")):
            return score
    raise SettingError(f"{path} should be a .py file that defines score(frames, prompt).")


class Estimate(NamedTuple):
    """The mean of some measurements, with its 95% confidence interval."""

    mean: float
    margin: float  # half the interval's width, or NaN for a single group
    groups: int
    infinite: int  # how many values were left out as infinite, as an identical picture's PSNR is

    def text(self, form: str, unit: str = "") -> str:
        """Return the mean and its margin in this number format, as in "21.4 ± 1.2 dB"."""
        if not self.groups:
            return "identical" if self.infinite else "-"
        margin = f" ± {self.margin:{form.lstrip('+')}}" if self.margin >= 0 else ""
        identical = f" ({self.infinite:,} identical)" if self.infinite else ""
        return f"{self.mean:{form}}{margin}{unit}{identical}"


def estimate(values: Iterable[tuple[Hashable, float]]) -> Estimate:
    """Average (group, value) pairs within each group, and then over groups with Student's interval.

    A group's values, such as one prompt's seeds, are not independent, so they count as one sample.
    """
    from scipy.special import stdtrit

    groups, infinite = defaultdict(list), 0
    for group, value in values:
        infinite += math.isinf(value)
        if math.isfinite(value):
            groups[group].append(value)
    if not (means := [*map(statistics.fmean, groups.values())]):
        return Estimate(math.inf if infinite else math.nan, math.nan, 0, infinite)
    count = len(means)
    spread = statistics.stdev(means) if count > 1 else math.nan
    margin = float(stdtrit(count - 1, 0.975)) * spread / math.sqrt(count)
    return Estimate(statistics.fmean(means), margin, count, infinite)
