"""Do the heads that profiling finds steer better than as many random ones?"""

import itertools
import random
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from benchmarks.effects import intervals, trials
from benchmarks.effects.trials import Options, Prompt, Trial
from benchmarks.measure import table
from diffattn import Reweight
from diffattn.extend import Processor
from diffattn.fitting.profile import Score, as_table, likeness, profile_heads
from training import judge

COUNT = 4
PROFILED_PROMPTS, PROFILED_SEEDS = 4, 2


def _stack(prompt: Prompt, heads: Any = None) -> list[Reweight]:
    """PASTA's, towards the first object."""
    return [Reweight({prompt[0].name: 1}, others=0.01, heads=heads)]


def _leads(prompt: Prompt, clips: Tensor) -> list[float]:
    """The pixels of the first object's colour, less those of the second's."""
    first, second = (item.colour for item in prompt)
    return [judge.colour_area(clip, first) - judge.colour_area(clip, second) for clip in clips]


def _scores(model: str, trial: Trial) -> dict[str, Score]:
    drawn: dict[str, Tensor] = {}  # both scores rate the same pictures

    def sample(added: Sequence[Processor]) -> Tensor:
        if repr(added) not in drawn:
            drawn[repr(added)] = trials.generate(model, trial, added)
        return drawn[repr(added)]

    return {
        "the judge": lambda added: float(np.mean(_leads(trial.prompt, sample(added)))),
        "likeness": likeness(sample, _stack(trial.prompt)[0]),
    }


def _rows(model: str, options: Options) -> list[dict[str, str]]:
    # Always on prompts of the tuning split, and on seeds of neither split.
    prompts = trials.prompts(model, 2, "tune")[-PROFILED_PROMPTS:]
    starts = itertools.count(trials.FIRST_SEEDS["select"], PROFILED_SEEDS)
    scores = {
        prompt: _scores(model, Trial(prompt, range(n, n + PROFILED_SEEDS)))
        for prompt, n in zip(prompts, starts, strict=False)
    }
    plain = trials.plain(model, trials.usual_trials(model, 2, options))
    runs = {"none": plain}
    for name in ("the judge", "likeness"):
        tasks = [(_stack(prompt)[0], own[name]) for prompt, own in scores.items()]
        profile = profile_heads(trials.pipeline(model), tasks)
        print(f"\nThe best heads of demo:{model}, by {name}: {(best := profile.best(COUNT))}")
        runs[f"found by {name}"] = trials.run(model, plain.trials, partial(_stack, heads=best))

    def at_random(prompt: Prompt) -> list[Reweight]:
        return _stack(prompt, as_table(random.Random(str(prompt)).sample(profile.heads, COUNT)))

    runs["random"] = trials.run(model, plain.trials, at_random)
    runs[f"all {len(profile.heads)}"] = trials.run(model, plain.trials, _stack)
    leads = {
        name: np.array([_leads(t.prompt, c) for t, c in zip(run.trials, run.clips, strict=True)])
        for name, run in runs.items()
    }
    trials.contact_sheet(options.out / f"heads-{model}", runs)
    return [
        {
            "model": f"demo:{model}",
            "heads": name,
            "lead, pixels": intervals.mean(leads[name], "+.0f"),
            "over random": intervals.mean(leads[name] - leads["random"], "+.0f"),
            "malformed": f"{run.verdicts('malformed').mean():.1%}",
        }
        for name, run in runs.items()
    ]


def of_profiling(options: Options) -> None:
    if rows := [row for each in options.models if each != "video" for row in _rows(each, options)]:
        table(f"StepHooks {COUNT} heads towards the first of two objects", rows)


SECTIONS = {"heads": of_profiling}
