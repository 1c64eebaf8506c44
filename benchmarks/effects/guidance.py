"""Do NAG, JEDI, OptiPrune and AnomalyDiffusion do what they are for?"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from diffusers import UniPCMultistepScheduler
from scipy import stats

from benchmarks.effects import inpaint, intervals, trials
from benchmarks.effects.trials import Options, Prompt, Run, Trial
from benchmarks.measure import table
from diffattn import JEDI, NAG, AnomalyDiffusion, OptiPrune, TokenPrune
from training.scenes import describe

Settings = dict[str, Any]
Score = Callable[[Run], np.ndarray]

# All that is called tuned was chosen on the tune split, for that model alone.
NAG_SETTINGS: dict[str, Settings] = {"defaults": {}, "blend=0.5": {"blend": 0.5}}
JEDI_TUNED: dict[str, Settings] = {
    "dit": {"rate": 0.05, "during": (0.375, 0.9), "layers": (1, 2)},
    "flux": {"rate": 0.03},
    "unet": {"rate": 0.03, "layers": (0, 1)},
}
SEARCH: Settings = {"tries": 1, "iterations": 8, "final_iterations": 0, "neglect": 0.02}
OPTIPRUNE_TUNED: dict[str, Settings] = {
    "dit": {"layers": 1},
    "flux": {},
    "unet": {"layers": 1, "rate": 0.04, "divergence": 0.02},
}
PRUNING = TokenPrune(ratio=0.25, min_tokens=0, warmup_steps=0)
ANOMALY_SETTINGS: list[Settings] = [
    {"dilation": 0.25, "strength": 1.5},
    {"dilation": 0, "strength": 3},
]


class Colourless(Trial):
    """The model chooses the colours."""

    @property
    def text(self) -> str:
        return describe([item._replace(colour="") for item in self.prompt])


class FirstAlone(Trial):
    @property
    def text(self) -> str:
        return describe([self.prompt[0]])


def _picture_models(options: Options) -> Iterator[str]:
    return (model for model in options.models if model != "video")


def _change(of: Score, run: Run, first: Run) -> str:
    outcomes, plain = of(run), of(first)
    if run is first:
        return intervals.share(outcomes)
    return f"{outcomes.mean():.1%}: {intervals.mean(100 * (outcomes - plain), '+.1f')}"


def _rows(runs: dict[str, Run], scores: Mapping[str, Score]) -> list[dict[str, str]]:
    """Each score of each run, against that of the first."""
    first = next(iter(runs.values()))
    return [
        {"run": label, **{name: _change(of, run, first) for name, of in scores.items()}}
        for label, run in runs.items()
    ]


def _show(options: Options, name: str, runs: dict[str, Run], rows: list[dict[str, str]]) -> None:
    first = next(iter(runs.values()))
    table(f"{name} on demo:{first.model}; {first.clips.shape[:2].numel()} pairs", rows)
    trials.contact_sheet(options.out / f"{name.lower()}-{first.model}", runs)


def _has_shapes(run: Run) -> np.ndarray:
    return run.score(lambda p, found: {each.shape for each in p} <= {each.shape for each in found})


def _negated(plain: Run, settings: Settings) -> Run:
    return trials.run(
        plain.model, plain.trials, lambda p: [NAG(p[0].colour, **settings)], guidance_scale=1.0
    )


def nag(options: Options) -> None:
    for model in _picture_models(options):
        chosen = [Colourless(*each) for each in trials.usual_trials(model, 2, options)]
        plain = trials.run(model, chosen, lambda _: [], guidance_scale=1.0)
        runs = {"plain": plain} | {n: _negated(plain, each) for n, each in NAG_SETTINGS.items()}
        scores = {"the colour appears": inpaint.has_colour, "both shapes appear": _has_shapes}
        _show(options, "NAG", runs, _rows(runs, scores))


def crowded(model: str, options: Options) -> list[Trial]:
    """Three objects. In its usual wording demo:dit hardly ever loses or mixes one."""
    chosen = trials.usual_trials(model, 3, options)
    return [each._replace(is_terse=model == "dit") for each in chosen]


def subjects(prompt: Prompt) -> list[str]:
    return [item.name for item in prompt]


def _is_spoilt(run: Run) -> np.ndarray:
    return np.maximum(run.verdicts("missing"), run.verdicts("leaked"))


def _verdict_rows(runs: dict[str, Run]) -> list[dict[str, str]]:
    first = next(iter(runs.values()))
    return [
        row | intervals.against(run, first, "duplicated", "malformed", "correct")
        for row, run in zip(
            _rows(runs, {"missing or mixed": _is_spoilt}), runs.values(), strict=True
        )
    ]


def _with_jedi(model: str, chosen: list[Trial], settings: Settings) -> Run:
    """A second JEDI only measures, so that every run's score is of the same layers and steps."""
    return trials.run(
        model,
        chosen,
        lambda p: [JEDI(subjects(p), iterations=0), JEDI(subjects(p), **settings)],
    )


def _disentanglement(run: Run) -> np.ndarray:
    return np.array([each.score.tolist() for each, _ in run.stacks if isinstance(each, JEDI)])


def _score_jedi(options: Options, name: str, model: str, settings: dict[str, Settings]) -> None:
    chosen = crowded(model, options)
    settings = {"plain": {"iterations": 0}, **settings, "tuned": JEDI_TUNED[model]}
    runs = {label: _with_jedi(model, chosen, each) for label, each in settings.items()}
    rows = _verdict_rows(runs)
    for row, run in zip(rows, runs.values(), strict=True):
        scores, is_spoilt = _disentanglement(run), _is_spoilt(run) > 0
        row["disentanglement"] = intervals.mean(scores, ".3f")
        if 0 < is_spoilt.mean() < 1:
            wins = stats.mannwhitneyu(scores[~is_spoilt], scores[is_spoilt]).statistic
            row["a sound picture outscores a spoilt one"] = (
                f"{wins / is_spoilt.sum() / (~is_spoilt).sum():.0%}"
            )
    _show(options, name, runs, rows)


def jedi(options: Options) -> None:
    for model in _picture_models(options):
        _score_jedi(options, "JEDI", model, {"defaults": {}})


def jedi_under_unipc(options: Options) -> None:
    pipe = trials.pipeline("dit")
    stock = pipe.scheduler
    pipe.scheduler = UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=stock.config.shift
    )
    try:
        _score_jedi(options, "JEDI-UniPC", "dit", {})
    finally:
        pipe.scheduler = stock


def _searched(model: str, chosen: list[Trial], *others: TokenPrune) -> Run:
    settings = SEARCH | OPTIPRUNE_TUNED[model]
    return trials.run(model, chosen, lambda p: [OptiPrune(subjects(p), **settings), *others])


def optiprune(options: Options) -> None:
    for model in _picture_models(options):
        chosen = crowded(model, options)
        runs = {
            "plain": trials.run(model, chosen, lambda _: []),
            "search": _searched(model, chosen),
            "pruning": trials.run(model, chosen, lambda _: [PRUNING]),
            "both": _searched(model, chosen, PRUNING),
        }
        _show(options, "OptiPrune", runs, _verdict_rows(runs))


def painted(model: str, chosen: list[Trial], settings: Settings) -> Run:
    tasks = {trial.prompt: inpaint.Task.of(model, trial) for trial in chosen}
    return trials.run(
        model,
        chosen,
        lambda p: [
            AnomalyDiffusion(p[0].name, image=tasks[p].picture, mask=tasks[p].hole, **settings)
        ],
    )


def anomaly(options: Options) -> None:
    for model in _picture_models(options):
        chosen: list[Trial] = [FirstAlone(*each) for each in trials.usual_trials(model, 2, options)]
        scores = {
            "the mask shows the object": inpaint.has_object,
            "or its colour": inpaint.has_colour,
        }
        runs: dict[str, Run] = {}
        rows: list[dict[str, str]] = []
        for settings in ANOMALY_SETTINGS:
            pair = {
                "dilation={dilation}, strength={strength}".format(**each): painted(
                    model, chosen, each
                )
                for each in (settings | {"strength": 1}, settings)
            }
            runs, rows = runs | pair, rows + _rows(pair, scores)
        _show(options, "AnomalyDiffusion", runs, rows)


SECTIONS = {
    "nag": nag,
    "jedi": jedi,
    "jedi-unipc": jedi_under_unipc,
    "optiprune": optiprune,
    "anomaly": anomaly,
}
