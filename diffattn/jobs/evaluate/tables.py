"""The tables of an evaluation: a row for each output, and a row for each variant."""

import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from diffattn.extend.report import aligned_text
from diffattn.jobs.evaluate.measuring import Measurements
from diffattn.jobs.evaluate.metrics import Estimate, estimate
from diffattn.jobs.evaluate.variants import Output, as_text, by_variant

# The heading, number format and unit of each metric on the screen. The user's scores follow them.
_SHOWN = {
    "seconds": ("time", ".3g", " s"),
    "speedup": ("speed", ".2f", "×"),
    "psnr": ("PSNR", ".1f", " dB"),
    "ssim": ("SSIM", ".3f", ""),
}
_FORMULA = re.compile(r"\s*[-+=@\uff0d\uff0b\uff1d\uff20]")  # and their full-width forms
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
_NUMBER_OR_DATE = re.compile(r"(?i)[\d\s.,:/%$e-]*\d[\s%]*|true|false")


class Tables:
    """Holds the measurements of a folder's outputs, and writes them as CSV files and as text."""

    def __init__(self, outputs: Sequence[Output], measured: Measurements) -> None:
        self._variants, (self._figures, self._errors) = by_variant(outputs), measured
        scores = {name for each in self._figures.values() for name in each} - {*_SHOWN}
        self._metrics = [*_SHOWN, *sorted(scores)]

    def write_metrics(self, path: Path) -> None:
        _write(path, lambda: (self._row(x) for each in self._variants.values() for x in each))

    def write_summary(self, path: Path) -> None:
        rows = [self._summary(label, outputs) for label, outputs in self._variants.items()]
        _write(path, lambda: rows)

    def text(self) -> str:
        """Return the summary's means and intervals as a table for the screen."""
        shown = [x for x in self._metrics if any(x in each for each in self._figures.values())]
        forms = {
            x: _SHOWN.get(x, (x, "+.4g" if x.endswith("_change") else ".4g", "")) for x in shown
        }
        rows = [["variant", "outputs", *(form[0] for form in forms.values())]]
        for label, outputs in self._variants.items():
            cells = (self._estimate(outputs, x)[0].text(*forms[x][1:]) for x in shown)
            rows.append([label, f"{len(outputs):,}", *cells])
        return aligned_text(rows)

    def _row(self, output: Output) -> dict[str, Any]:
        return {
            "file": output.files[0],
            "variant": output.variant,
            "prompt": output.prompt,
            "seed": output.seed,
            "baseline": output.baseline and output.baseline.files[0],
            **{name: self._figures[output].get(name) for name in self._metrics},
            **({"error": self._errors.get(output)} if self._errors else {}),
            "batch_size": output.notes["batch_size"],
            **output.settings,
            **{f"metadata.{name}": x for name, x in (output.notes["metadata"] or {}).items()},
        }

    def _summary(self, label: str, outputs: list[Output]) -> dict[str, Any]:
        baselines = [each.baseline.variant for each in outputs if each.baseline]
        row: dict[str, Any] = {
            "variant": label,
            "baseline": "; ".join(dict.fromkeys(baselines)),
            "outputs": len(outputs),
            "pairs": len(baselines),
            "identical": self._estimate(outputs, "psnr")[0].infinite,
        }
        for name in self._metrics:
            (mean, margin, groups, _), unit = self._estimate(outputs, name)
            values = self._values(outputs, name)
            choose = max if name == "seconds" else min
            worst, file = choose(((x, each.files[0]) for each, x in values), default=(None, None))
            figures: dict[str, Any] = {"mean": mean, "low": mean - margin, "high": mean + margin}
            figures |= {"over": f"{groups} {unit}{'s' * (groups != 1)}" if groups else None}
            figures |= {"worst": worst, "worst_file": file}
            row |= {f"{name}_{key}": value for key, value in figures.items()}
        return row

    def _values(self, outputs: list[Output], name: str) -> Iterator[tuple[Output, float]]:
        pairs = ((each, self._figures[each].get(name, math.nan)) for each in outputs)
        return (pair for pair in pairs if not math.isnan(pair[1]))

    def _estimate(self, outputs: list[Output], name: str) -> tuple[Estimate, str]:
        """Return a metric's mean over prompts, or over seeds for one prompt, and say which."""
        values = [*self._values(outputs, name)]
        found, unit = estimate(((each.text, each.given), x) for each, x in values), "prompt"
        if found.groups <= 1:
            found, unit = estimate((each.seed, x) for each, x in values), "seed"
        if name in ("seconds", "speedup") and len({x for _, x in values}) == 1:
            found = found._replace(margin=math.nan)  # one call made them all, so it is one timing
        return found, unit


def _write(path: Path, rows: Callable[[], Iterable[dict[str, Any]]]) -> None:
    """Write a CSV file. `rows` is called twice, so that no list of all rows has to be held."""
    names = dict.fromkeys(name for row in rows() for name in row)
    # Without a byte-order mark, Excel reads UTF-8 in its own code page.
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.DictWriter(file, names, quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        writer.writerows({name: _cell(name, x) for name, x in row.items()} for row in rows())


def _cell(column: str, value: Any) -> Any:
    """Round a number, or put an apostrophe before text that a spreadsheet would interpret."""
    if isinstance(value, float):
        return None if math.isnan(value) else float(f"{value:.7g}")
    if value is None or isinstance(value, int):
        return value
    text = as_text(value)
    if column in ("prompt", "negative"):
        return "'" * bool(_FORMULA.match(text) or _NUMBER_OR_DATE.fullmatch(text)) + text
    return "'" * bool(_FORMULA.match(text) and not _NUMBER.fullmatch(text)) + text
