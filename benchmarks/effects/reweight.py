"""Does a word's object grow, or appear more often, with its weight?"""

import numpy as np

from benchmarks.effects import intervals, trials
from benchmarks.effects.trials import Options, Run
from benchmarks.measure import table
from diffattn import Reweight
from training import judge

WEIGHTS = (0, 0.5, 1, 2, 4)


def _weighted(plain: Run, words: str, weight: float) -> Run:
    if weight == 1:
        return plain
    return trials.run(
        plain.model, plain.trials, lambda p: [Reweight({getattr(p[0], words): weight})]
    )


def areas_of(run: Run) -> np.ndarray:
    rows = zip(run.trials, run.clips, strict=True)
    return np.array([[judge.colour_area(c, t.prompt[0].colour) for c in row] for t, row in rows])


def _shows(run: Run, index: int) -> np.ndarray:
    return run.score(lambda p, found: any(p[index].colour in each.colours for each in found))


def score(options: Options) -> None:
    rows = []
    # A moving object's phrase is longer than its name, and the difference matters.
    cases = [(model, "phrase") for model in options.models]
    for model, words in cases + [("video", "name")] * ("video" in options.models):
        plain = trials.plain(model, trials.usual_trials(model, 2, options))
        runs = {f"weight {weight}": _weighted(plain, words, weight) for weight in WEIGHTS}
        areas = [areas_of(run) for run in runs.values()]
        rows += [
            {
                "model": f"demo:{model}, its {words}",
                "weight": str(WEIGHTS[n]),
                "pixels of its colour": f"{areas[n].mean():.1f}",
                "over the row above": intervals.mean(areas[n] - areas[n - 1], "+.1f") if n else "-",
                "it appears": f"{_shows(run, 0).mean():.1%}",
                "the other appears": f"{_shows(run, 1).mean():.1%}",
                **intervals.against(run, plain, "correct"),
            }
            for n, run in enumerate(runs.values())
        ]
        trials.contact_sheet(options.out / f"reweight-{model}-{words}", runs)
    table('Reweight on the first of two objects, as in Reweight({"red circle": 2})', rows)
