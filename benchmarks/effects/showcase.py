"""Is the README's stack better than plain on average, and which of its pictures is typical?"""

import collections

from benchmarks.effects import intervals, trials
from benchmarks.effects.trials import Options, Run, Trial
from benchmarks.measure import table
from diffattn.demo import showcase
from training.scenes import Item

SHOWN = Trial((Item("red", "circle"), Item("blue", "square")), range(12))


def _runs(chosen: tuple[Trial, ...], steps: int) -> tuple[Run, Run]:
    call = {**showcase.SIZE, "num_inference_steps": steps}
    plain = trials.run("dit", chosen, lambda _: [], **call)
    return plain, trials.run(
        "dit", chosen, lambda p: showcase.stack(p[0].colour, [x.name for x in p]), **call
    )


def score(options: Options) -> None:
    plain, stacked = _runs(trials.usual_trials("dit", 2, options), trials.STEPS["dit"])
    verdicts = ("correct and clear", "duplicated", "malformed")
    runs = {"plain": plain, "stacked": stacked}
    rows = [{"run": n, **intervals.against(run, plain, *verdicts)} for n, run in runs.items()]
    table(f"The README's stack, on {plain.verdicts('correct').size} pairs", rows)
    trials.contact_sheet(options.out / "showcase", runs)

    shown = (run.verdicts(verdicts[0])[0] for run in _runs((SHOWN,), steps=20))
    outcomes = [tuple(map(bool, pair)) for pair in zip(*shown, strict=True)]
    rows = [
        {"plain, stacked": str(each), "seeds": str(count), "first": str(outcomes.index(each))}
        for each, count in collections.Counter(outcomes).most_common()
    ]
    table("Which of its own prompt's pictures are correct", rows)


SECTIONS = {"showcase": score}
