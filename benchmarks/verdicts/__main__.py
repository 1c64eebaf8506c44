"""Measure the methods at their defaults: `python -m benchmarks.verdicts [METHOD ...]`.

Each result goes into benchmarks/verdicts/results.json as it finishes. `make reference` then writes
the manual's tables, and the sentences that `diffattn list` and the web UI show.
"""

import argparse
import functools
import json
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import diffattn
from benchmarks.verdicts import pages, results, trials
from benchmarks.verdicts.measures import MEASURES, MODELS, PLAIN, Measure
from diffattn.loading import pipelines


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verdicts", description=__doc__)
    add = parser.add_argument
    add("methods", nargs="*", metavar="METHOD", help=f"all by default; {PLAIN} is the models alone")
    add("--model", action="append", choices=MODELS, help="by default each method's own")
    add("--pairs", type=int, help="of prompt and seed, in place of each measure's own number")
    add("--missing", action="store_true", help="skip what has a result already")
    add("--jobs", type=int, default=1, help="processes, of one thread each if there are several")
    add("--split", choices=("report", "tune"), default="report", help="tune only prints")
    add("--set", type=json.loads, default={}, metavar="JSON", help="settings to try on tune")
    add("--cache", type=Path, help="keep plain runs here; empty it when a model changes")
    add("--out", type=Path, default=results.FILE)
    given = parser.parse_args(arguments)
    names = sorted({each.method for each in MEASURES})
    if unknown := set(given.methods) - set(names):
        parser.error(f"nothing measures {', '.join(unknown)}; choose from {', '.join(names)}")
    if given.set and given.split != "tune":
        parser.error("verdicts are of the defaults; try settings with --split tune")
    if given.pairs is not None and given.pairs < 4:
        parser.error("an interval needs --pairs of 4 or more")
    return given


def chosen(given: argparse.Namespace) -> list[Measure]:
    done = {each[:2] for each in results.read(given.out) if given.missing}
    return [
        each._replace(model=model, pairs=given.pairs or each.pairs)
        for each in MEASURES
        for model in given.model or [each.model]
        if each.method in (given.methods or [each.method])
        and model in (each.model, *each.also.split())
        and (each.method, model) not in done
    ]


@torch.no_grad()
def attempt(given: argparse.Namespace, measure: Measure) -> bool:
    """Measure, print and record one method. Return whether that worked."""
    name, start = f"{measure.method} on {MODELS[measure.model]}", time.process_time()
    trials.cache_folder = given.cache
    pipelines.hide_loading_bars()
    try:
        cls = object if measure.method == PLAIN else getattr(diffattn, measure.method)
        bed = trials.Bed(measure.model, measure.pairs, given.split)
        scores = measure.scores(functools.partial(cls, **given.set), bed)
        found = [results.Result.of(measure.method, measure.model, each) for each in scores]
    except Exception:
        print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        return False
    if given.split == "report":
        results.record(found, given.out)
    verdict = "measured" if measure.method == PLAIN else results.verdict(found)
    heading = f"{name}: {verdict}, in {time.process_time() - start:.0f} s of processor time"
    print(heading, *map(pages.in_full, found), sep="\n  ", flush=True)
    return True


def main(arguments: list[str] | None = None) -> None:
    given = parse(arguments)
    if not (measures := chosen(given)):
        print("There is nothing to measure with these options.")
        return
    with tempfile.TemporaryDirectory() as folder:
        given.cache = given.cache or Path(folder)
        given.cache.mkdir(parents=True, exist_ok=True)
        work = functools.partial(attempt, given)
        if given.jobs == 1:
            worked = [*map(work, measures)]
        else:
            with ProcessPoolExecutor(given.jobs, None, torch.set_num_threads, (1,)) as pool:
                worked = [*pool.map(work, measures)]
    if given.split == "report":
        print(pages.targets_table(results.read(given.out)))
    if failed := [each.method for each, ok in zip(measures, worked, strict=True) if not ok]:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
