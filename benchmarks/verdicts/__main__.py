"""Judge the methods at their defaults: `python -m benchmarks.verdicts [METHOD ...]`.

It writes diffattn/verdicts.json, which `diffattn list`, the page and `make reference` read.
With `--split tune` it only prints, and `--set` tries other settings.
"""

import argparse
import json
import tempfile
from pathlib import Path

import filelock
import numpy as np
import torch

from benchmarks.effects import intervals
from benchmarks.effects.trials import WORLDS, Options
from benchmarks.verdicts.measures import MEASURES
from diffattn.loading import pipelines
from diffattn.recipe import verdicts
from diffattn.recipe.verdicts import Verdict


def judged(method: str, model: str, split: str, pairs: int, **settings: object) -> Verdict:
    measure = MEASURES[method]
    options = Options(split, max(2, pairs // measure.cost), (model,), Path())
    with torch.no_grad():
        plain, own = measure.scores(model, options, **settings)
    figures = (np.nanmean(plain), np.nanmean(own), *intervals.interval(own - plain)[1:])
    count = int(np.isfinite(own - plain).sum())
    rounded = (round(float(each), 2) for each in figures)
    return Verdict(method, f"demo:{model}", measure.text, count, *rounded)


def record(verdict: Verdict, path: Path) -> None:
    with filelock.FileLock(
        Path(tempfile.gettempdir(), "diffattn-verdicts.lock")
    ):  # several runs may share the work
        kept = {each[:2]: each for each in (*verdicts.read(path), verdict)}
        lines = (json.dumps(kept[key]._asdict()) for key in sorted(kept))
        path.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verdicts", description=__doc__)
    parser.add_argument("methods", nargs="*", metavar="METHOD", help="all by default")
    parser.add_argument("--model", action="append", choices=WORLDS, help="all by default")
    parser.add_argument("--split", choices=("report", "tune"), default="report")
    parser.add_argument("--pairs", type=int, default=144, help="costly methods get a share")
    parser.add_argument("--set", type=json.loads, action="append", metavar="JSON")
    parser.add_argument("--out", type=Path, default=verdicts.FILE)
    given = parser.parse_args(arguments)
    if unknown := set(given.methods) - set(MEASURES):
        parser.error(f"no method {', '.join(unknown)}; choose from {', '.join(MEASURES)}")
    if given.set and given.split != "tune":
        parser.error("verdicts are of the defaults; try settings with --split tune")
    pipelines.hide_loading_bars()
    for method in given.methods or MEASURES:
        for model in (each for each in MEASURES[method].models if each in (given.model or WORLDS)):
            for settings in given.set or [{}]:
                verdict = judged(method, model, given.split, given.pairs, **settings)
                print(method, settings or "", verdict, flush=True)
            if given.split == "report":
                record(verdict, given.out)


if __name__ == "__main__":
    main()
