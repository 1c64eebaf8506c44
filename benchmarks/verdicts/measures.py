"""What each method is for, as a score of each pair of prompt and seed. More is better."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import diffattn
from benchmarks.effects import (
    analysis,
    editing,
    guidance,
    inpaint,
    intervals,
    layout,
    references,
    resolution,
    reweight,
    story,
    subjects,
    trials,
)
from benchmarks.effects.trials import Options, Run, Trial
from benchmarks.methods import generations
from diffattn.extend import Processor

Scores = tuple[np.ndarray, np.ndarray]  # without it and with it: (prompts, seeds)
PICTURES, JOINT = ("dit", "unet", "flux"), ("dit", "flux")
CORRECT = "% correct"
CROWDED = f"{CORRECT}, of three objects, or two on demo:flux"


class Measure(NamedTuple):
    text: str  # its unit, and what is counted
    models: Sequence[str]
    scores: Callable[..., Scores]  # from the model, the Options and any settings
    cost: int = 1  # it gets this many times fewer pairs


MEASURES: dict[str, Measure] = {}


def measure(text: str, models: Sequence[str], *methods: str, cost: int = 1) -> Callable[..., Any]:
    """The function takes the method's class first."""

    def register(scores: Callable[..., Scores]) -> Callable[..., Scores]:
        for name in methods:
            own = functools.partial(scores, getattr(diffattn, name))
            MEASURES[name] = Measure(text, models, own, cost)
        return scores

    return register


def _paired(
    model: str, chosen: Sequence[Trial], stack: trials.Stack, score: Callable[[Run], np.ndarray]
) -> Scores:
    plain = _plain(model, tuple(chosen), type(chosen[0]).__name__)
    return score(plain), score(trials.run(model, chosen, stack))


@functools.cache
def _plain(model: str, chosen: tuple[Trial, ...], wording: str) -> Run:
    """Trials of two classes are equal as tuples, so the cache needs `wording` to part them."""
    return trials.run(model, chosen, lambda _: [])


def _correct(run: Run) -> np.ndarray:
    return 100 * run.verdicts("correct and clear")


@measure("pixels of an object whose weight is 2", PICTURES, "Reweight")
def _reweighted(cls: Any, model: str, options: Options) -> Scores:
    chosen = trials.usual_trials(model, 2, options)
    return _paired(model, chosen, lambda p: [cls({p[0].name: 2})], reweight.areas_of)


class _Emphasised(Trial):
    @property
    def text(self) -> str:
        return super().text.replace(self.prompt[0].name, f"({self.prompt[0].name}:2)")


@measure("pixels of an object whose weight is 2", ("dit",), "Emphasis")
def _emphasised(cls: Any, model: str, options: Options) -> Scores:
    chosen = trials.usual_trials(model, 2, options)
    marked = trials.run(model, [_Emphasised(*each) for each in chosen], lambda _: [cls()])
    return reweight.areas_of(_plain(model, chosen, "Trial")), reweight.areas_of(marked)


@measure(CROWDED, PICTURES, "DeLeak")
@measure(CROWDED, JOINT, "JEDI", cost=2)
@measure(CROWDED, ("flux",), "OptiPrune", cost=4)
def _kept_apart(cls: Any, model: str, options: Options, **settings: Any) -> Scores:
    is_weak = model == "flux"  # it seldom gets three right, so little change would show
    chosen = trials.usual_trials(model, 2, options) if is_weak else guidance.crowded(model, options)
    return _paired(model, chosen, lambda p: [cls(guidance.subjects(p), **settings)], _correct)


@measure(f"{CORRECT}, of two objects", ("dit",), "HeadScale", "LogQuantize")
def _as_it_is(cls: Any, model: str, options: Options, **settings: Any) -> Scores:
    chosen = trials.usual_trials(model, 2, options)
    return _paired(model, chosen, lambda _: [cls(**settings)], _correct)


@functools.cache
def _large(model: str, chosen: tuple[Trial, ...]) -> Run:
    return resolution.in_one_pass(model, chosen)


@measure(f"{CORRECT}, at twice the side", PICTURES, "EntropyScale", "HighResolution", cost=3)
def _enlarged(cls: Any, model: str, options: Options, **settings: Any) -> Scores:
    chosen = trials.usual_trials(model, 1, options)
    own = resolution.in_one_pass(model, chosen, cls(**settings))
    return _correct(_large(model, chosen)), _correct(own)


@measure("dB to the ideal picture, against bicubic", PICTURES, "SecondPass", cost=3)
def _redrawn(cls: Any, model: str, options: Options, **settings: Any) -> Scores:
    chosen = trials.usual_trials(model, 1, options)
    runs = (resolution.in_two_passes(model, chosen, **x) for x in ({"strength": 0}, settings))
    bicubic, own = map(resolution.closeness, runs)
    return bicubic + 0 * own, own + 0 * bicubic  # where both are correct


@measure("% with both objects in their halves", PICTURES, "Regions", cost=2)
def _placed(cls: Any, model: str, options: Options, **settings: Any) -> Scores:
    plain = _plain(model, trials.usual_trials(model, 2, options), "Trial")
    own = layout.in_halves(plain, settings)
    return 100 * plain.score(layout.is_placed), 100 * own.score(layout.is_placed)


@measure("% of objects in their own region", (*PICTURES, "video"), "RegionalPrompts", cost=3)
def _prompted(cls: Any, model: str, options: Options, **settings: Any) -> Scores:
    plain = _plain(model, trials.usual_trials(model, 2, options), "Trial")
    own = layout.prompted(plain, **settings)
    return 100 * plain.score(layout.share_in_place), 100 * own.score(layout.share_in_place)


@measure("% in which both actors do their own action", ("video",), "SocialDirector", cost=3)
def _directed(cls: Any, model: str, options: Options, **settings: Any) -> Scores:
    plain = _plain(model, trials.usual_trials(model, 2, options), "Trial")
    own = layout.directed(plain, **settings)
    return 100 * plain.score(layout.has_both_actions), 100 * own.score(layout.has_both_actions)


@measure("% without the unwanted colour", PICTURES, "NAG")
def _negated(cls: Any, model: str, options: Options, **settings: Any) -> Scores:
    chosen = [guidance.Colourless(*each) for each in trials.usual_trials(model, 2, options)]
    plain = trials.run(model, chosen, lambda _: [], guidance_scale=1.0)
    own = trials.run(model, chosen, lambda p: [cls(p[0].colour, **settings)], guidance_scale=1.0)
    return 100 * (1 - inpaint.has_colour(plain)), 100 * (1 - inpaint.has_colour(own))


@functools.cache
def _filled(model: str, chosen: tuple[Trial, ...], **settings: Any) -> np.ndarray:
    return 100 * inpaint.has_object(inpaint.inpainted(model, chosen, **settings))


@measure("% of holes that show the object", PICTURES, "Inpaint", "PAIntA", "RASG", cost=2)
def _inpainted(cls: Any, model: str, options: Options, **settings: Any) -> Scores:
    chosen = trials.usual_trials(model, 2, options)
    others_off: dict[str, dict[str, Any]] = {"PAIntA": {"strength": 0}, "RASG": {"painta": False}}
    plain = _filled(model, chosen, painta=False, strength=0)
    return plain, _filled(model, chosen, **others_off.get(cls.__name__, {}) | settings)


@measure("% of masks that show the object", ("dit",), "AnomalyDiffusion")
def _painted(cls: Any, model: str, options: Options, **settings: Any) -> Scores:
    chosen: list[Trial] = [guidance.FirstAlone(*x) for x in trials.usual_trials(model, 2, options)]
    plain, own = (guidance.painted(model, chosen, each) for each in ({"strength": 1}, settings))
    return 100 * inpaint.has_object(plain), 100 * inpaint.has_object(own)


@measure("% of subjects as in their references", JOINT, "IRDiffusion", cost=2)
def _referenced(cls: Any, model: str, options: Options, **settings: Any) -> Scores:
    chosen = [subjects.Uncoloured(*each) for each in trials.usual_trials(model, 2, options)]
    plain, own = (
        subjects.likeness(trials.run(model, chosen, functools.partial(subjects.stack, model, each)))
        for each in (subjects.VARIANTS["Regions alone"], settings)
    )
    return 100 * plain, 100 * own


@functools.cache
def _inserted(model: str, chosen: tuple[Trial, ...], **settings: Any) -> np.ndarray:
    clips = torch.stack([references.inserted(model, trial, **settings) for trial in chosen])
    return 100 * Run(model, chosen, clips, []).score(references.has_its_colour)


@measure("% with the subject's colour", JOINT, "Insert", "InContextBrush")
def _copied(cls: Any, model: str, options: Options, **settings: Any) -> Scores:
    chosen = trials.usual_trials(model, 1, options)
    plain = _inserted(model, chosen, **references.INSERTING["plain"])
    return plain, _inserted(model, chosen, **settings)


@functools.cache
def _agreement(model: str, chosen: tuple[Trial, ...], **settings: Any) -> np.ndarray:
    views = ((trial.prompt, references.viewed(model, trial, **settings)) for trial in chosen)
    return 100 * np.array([[references.agreement(model, p, v) for v in row] for p, row in views])


@measure("% of objects on which two views agree", JOINT, "Multiview", "Views", cost=3)
def _viewed(cls: Any, model: str, options: Options, **settings: Any) -> Scores:
    chosen, alone = trials.usual_trials(model, 2, options), cls is diffattn.Views
    plain = _agreement(model, chosen, **references.VIEWING["plain"])
    return plain, _agreement(model, chosen, **({"merge": 0} if alone else {}) | settings)


@measure("% of pairs of scenes with the subject's colour kept", JOINT, "Story", "Cast", cost=3)
def _told(cls: Any, model: str, options: Options, **settings: Any) -> Scores:
    def kept(tale: story.Tale, is_plain: bool) -> list[float]:
        given = {"subjects": [tale.shape]} if cls is diffattn.Cast else {}
        workflow = cls(scenes=tale.words, **given, **settings)
        told = story.tell(
            model, tale, diffattn.Story(tale.words).baseline() if is_plain else workflow
        )
        return [100 * story.scores_of(model, tale, clips)["same colour"] for clips in told]

    tales = story.tales(model, options)
    return np.array([kept(x, True) for x in tales]), np.array([kept(x, False) for x in tales])


def _edits(model: str, options: Options, own: bool, *methods: editing.Method) -> Scores:
    chosen = trials.usual_trials(model, 2, options)
    plain, edited = (
        editing.scored(editing.edit_all(model, chosen, "colour", each, own)) for each in methods
    )
    return 100 * plain[1] * plain[3], 100 * edited[1] * edited[3]


@measure("% recoloured in place, with the other object kept", PICTURES, "PromptToPrompt", cost=2)
def _edited(cls: Any, model: str, options: Options, **settings: Any) -> Scores:
    return _edits(model, options, False, editing.regenerate, editing.with_blend(**settings))


@measure("% recoloured in place, against inversion alone; null_text=0", ("flux",), "DPL", cost=6)
def _learnt(cls: Any, model: str, options: Options, **settings: Any) -> Scores:
    def method(**own: Any) -> editing.Method:
        return lambda source, target: cls(
            trials.describe(list(target)),
            subjects=[item.name for item in source],
            null_text=0,
            **own,
        )

    return _edits(model, options, True, method(iterations=0), method(**settings))


_watched = functools.cache(analysis.watched)


def _observed(model: str, options: Options, cls: type, *names: str) -> list[np.ndarray]:
    run = _watched(model, options)
    scores = analysis.scores_of(run, [*map(type, run.stacks[0])].index(cls))
    return [scores[name] for name in names]


@measure("% overlap with its object, against a flat map", JOINT, "Maps", "Rollout", cost=3)
def _mapped(cls: Any, model: str, options: Options) -> Scores:
    flat, own = _observed(model, options, cls, "of a flat map", "IoU with its object")
    return 100 * flat, 100 * own


@measure("nats on the ground, against those on objects", JOINT, "Entropy", cost=3)
def _gauged(cls: Any, model: str, options: Options) -> Scores:
    on_objects, on_ground = _observed(model, options, cls, "on objects", "on the ground")
    return on_objects, on_ground


@functools.cache
def _clips(chosen: tuple[Trial, ...], *processors: Processor) -> torch.Tensor:
    return trials.run("video", chosen, lambda _: processors).clips


@measure(
    "dB to the dense clip, against dropping as many blocks",
    ("video",),
    *("BlockThreshold", "Delta", "Piecewise", "Rectified", "ReHyAt", "Rettention", "SLA"),
    *("TokenPrune", "TopTheta"),
    cost=4,
)
def _thinned(cls: Any, model: str, options: Options) -> Scores:
    chosen, stack = trials.usual_trials(model, 2, options), generations.fitted(cls.__name__)
    (first := generations.Clips(options.split, 0, 1))(stack)
    blocks = math.ceil((first.report.entries[0].density or 1) * generations.BLOCKS - 1e-3)
    rival = diffattn.BlockSparse(density=blocks / generations.BLOCKS, **generations.FORCED)
    dropping, own = (intervals.psnr(_clips(chosen, *x), _clips(chosen)) for x in ([rival], stack))
    return dropping, own


@measure(f"{CORRECT}, against dense attention", ("video",), "BlockSparse", cost=3)
def _dropped(cls: Any, model: str, options: Options) -> Scores:
    chosen = trials.usual_trials(model, 2, options)
    return _paired(model, chosen, lambda _: generations.fitted(cls.__name__), _correct)
