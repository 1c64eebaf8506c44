"""Does DeLeak stop attributes from passing between objects?"""

import itertools
from typing import Any

from benchmarks.effects import intervals, trials
from benchmarks.effects.trials import Options, Prompt, Run, Trial
from benchmarks.measure import table
from diffattn import DeLeak

HARD = 0.2  # the share of a prompt's pictures that leak, on the seeds that select it
SELECTING_SEEDS = 5

SETTINGS: dict[str, dict[str, Any]] = {"DeLeak": {}, 'preset="paper"': {"preset": "paper"}}


def _trials(model: str, prompts: list[Prompt], pairs: int, split: str) -> tuple[Trial, ...]:
    """In its usual wording demo:dit hardly ever leaks. Without "a" and "and" it does."""
    chosen = trials.trials(prompts, pairs, split)
    return tuple(each._replace(is_terse=model == "dit") for each in chosen)


def by_leakiness(model: str, options: Options) -> dict[str, tuple[Trial, ...]]:
    """Prompts, by how the plain model fares on seeds that are not scored."""
    objects = 2 if model == "flux" else 3  # with three, demo:flux leaks in half its pictures
    candidates = trials.prompts(model, objects, options.split)[: max(2, options.pairs // 4)]
    selecting = _trials(model, candidates, SELECTING_SEEDS * len(candidates), "select")
    rates = trials.plain(model, selecting).verdicts("leaked").mean(1)
    groups = {"leaky": rates >= HARD, "sound": rates < HARD}
    return {
        name: _trials(model, prompts, 4 * len(prompts), options.split)
        for name, is_in in groups.items()
        if len(prompts := [*itertools.compress(candidates, is_in)]) > 1
    }


def deleaked(plain: Run, **settings: Any) -> Run:
    return trials.run(
        plain.model, plain.trials, lambda p: [DeLeak([item.name for item in p], **settings)]
    )


def score(options: Options) -> None:
    verdicts = ("leaked", "missing", "duplicated", "malformed", "correct")
    for model in (each for each in options.models if each in ("dit", "flux")):
        for group, chosen in by_leakiness(model, options).items():
            plain = trials.plain(model, chosen)
            runs = {"plain": plain} | {n: deleaked(plain, **each) for n, each in SETTINGS.items()}
            rows = [
                {"run": n, **intervals.against(run, plain, *verdicts)} for n, run in runs.items()
            ]
            table(f"DeLeak on demo:{model}: {len(chosen)} {group} prompts, 4 seeds each", rows)
            trials.contact_sheet(options.out / f"deleak-{model}-{group}", runs)
