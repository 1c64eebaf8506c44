"""Means with 95% confidence intervals, as the cells of a table."""

import numpy as np
from scipy import stats
from torch import Tensor

from benchmarks.effects.trials import Run


def interval(scores: np.ndarray) -> tuple[float, float, float]:
    """The mean of (prompts, seeds) and its bounds. NaN scores do not count.

    The bootstrap draws whole prompts, since the seeds of one prompt are not independent.
    """
    sums, counts = np.nansum(scores, 1), np.isfinite(scores).sum(1)
    if not counts.any():
        return np.nan, np.nan, np.nan
    drawn = np.random.default_rng(0).integers(len(scores), size=(10_000, len(scores)))
    means = sums[drawn].sum(1) / counts[drawn].sum(1).clip(min=1)
    low, high = np.quantile(means, (0.025, 0.975))
    return sums.sum() / counts.sum(), low, high


def mean(scores: np.ndarray, form: str = ".1f") -> str:
    middle, low, high = interval(scores)
    return f"{middle:{form}} [{low:{form}}, {high:{form}}]"


def share(outcomes: np.ndarray) -> str:
    """In percent. The bootstrap has no width at 0% and 100%, so it is widened to Wilson's."""
    middle, low, high = interval(outcomes)
    if np.isnan(middle):
        return "-"
    test = stats.binomtest(int(np.nansum(outcomes)), int(np.isfinite(outcomes).sum()))
    wilson = test.proportion_ci(method="wilson")
    return f"{middle:.1%} [{100 * min(low, wilson.low):.0f}, {100 * max(high, wilson.high):.0f}]"


def psnr(clips: Tensor, dense: Tensor) -> np.ndarray:
    """Of each clip (prompts, seeds, ...) in [0, 1], in dB."""
    return -10 * (clips - dense).square().flatten(2).mean(2).clamp(min=1e-10).log10().numpy()


def against(run: Run, plain: Run, *verdicts: str) -> dict[str, str]:
    """Each verdict's share, and in points how it differs from the plain run on the same pairs."""
    if run is plain:
        return {name: share(run.verdicts(name)) for name in verdicts}
    changes = {name: 100 * (run.verdicts(name) - plain.verdicts(name)) for name in verdicts}
    return {
        name: f"{run.verdicts(name).mean():.1%}: {mean(points, '+.1f')}"
        for name, points in changes.items()
    }
