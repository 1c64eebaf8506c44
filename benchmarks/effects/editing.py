"""Does an edit change the attribute that it names, and leave the rest of the picture alone?"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.effects import intervals, trials, truth
from benchmarks.effects.trials import Options, Prompt, Trial
from benchmarks.measure import table
from diffattn.workflows.editing.dpl import DPL
from diffattn.workflows.editing.prompt_to_prompt import PromptToPrompt
from training import judge, scenes
from training.scenes import COLOURS, SHAPES, World, describe

Method = Callable[[Prompt, Prompt], PromptToPrompt]  # from the source and the target
MODELS = ("dit", "unet", "flux")


class Edited(NamedTuple):
    source: Prompt
    target: Prompt
    before: Tensor  # (1, 3, height, width)
    after: Tensor
    world: World


def changed(prompt: Prompt, attribute: str, index: int) -> Prompt:
    """With one object's colour or shape replaced by one that the prompt does not have."""
    taken = {getattr(item, attribute) for item in prompt}
    new = next(
        each for each in {"colour": COLOURS, "shape": SHAPES}[attribute] if each not in taken
    )
    return tuple(
        item._replace(**{attribute: new}) if n == index else item for n, item in enumerate(prompt)
    )


def edit(model: str, trial: Trial, target: Prompt, method: Method, own: bool) -> list[Edited]:
    def call(seeds: Sequence[int], **arguments: Any) -> list[Edited]:
        outcome = method(trial.prompt, target).run(
            trials.pipeline(model),
            prompt=trial.text,
            generator=[torch.Generator().manual_seed(seed) for seed in seeds],
            num_images_per_prompt=len(seeds),
            num_inference_steps=trials.STEPS[model],
            output_type="pt",
            **arguments,
        )
        pairs: Any = zip(outcome.extras.values(), outcome.pictures, strict=True)
        return [
            Edited(trial.prompt, target, before[None], after[None], trials.WORLDS[model])
            for before, after in pairs
        ]

    if not own:
        return call(trial.seeds)
    return [
        call([seed], image=truth.of_two(model, trial.prompt, seed)[0])[0] for seed in trial.seeds
    ]


def edit_all(
    model: str, chosen: Sequence[Trial], attribute: str, method: Method, own: bool
) -> list[list[Edited]]:
    return [
        edit(model, trial, changed(trial.prompt, attribute, n % 2), method, own)
        for n, trial in enumerate(chosen)
    ]


def scores(each: Edited) -> tuple[float, ...]:
    """Changed, changed in place, dB outside the object, the other is kept, and dB on the other.

    All are NaN where the source does not show both objects, since there is nothing to edit.
    """
    before, after = (judge.find_objects(each.world, clip) for clip in (each.before, each.after))
    index = next(n for n, item in enumerate(each.source) if item != each.target[n])
    olds, others = ([x for x in before if x.item == each.source[n]] for n in (index, 1 - index))
    if not (olds and others):
        return (np.nan,) * 5
    news = [x for x in after if x.item == each.target[index]]
    is_changed = bool(news) and not any(x.item == each.source[index] for x in after)
    errors = (each.after - each.before).square().mean(1)

    def psnr(where: Tensor) -> float:  # at most what 8 bits can show
        return float(-10 * errors[where].mean().clamp(min=1 / 12 / 255**2).log10())

    return (
        is_changed,
        is_changed and _meet(news, olds),
        psnr(~_around(olds, each.world)),
        _meet([x for x in after if x.item == each.source[1 - index]], others),
        psnr(_around(others, each.world)),
    )


def _meet(some: Sequence[judge.Found], others: Sequence[judge.Found]) -> bool:
    gaps = (np.abs(a.centres - b.centres).max() for a in some for b in others)
    return any(gap < scenes.PICTURES.lattice / 2 for gap in gaps)


def _around(objects: Sequence[judge.Found], world: World) -> Tensor:
    """The squares in which they lie, whatever their shape, with one pixel to spare."""
    centres = torch.zeros(1, world.size, world.size)
    for each in objects:
        x, y = each.centres[0].round().astype(int)
        centres[0, y - 1 : y + 1, x - 1 : x + 1] = 1
    return F.max_pool2d(centres, 2 * world.radii[1] + 1, 1, world.radii[1]) > 0


def scored(edits: list[list[Edited]]) -> np.ndarray:
    """(scores, prompts, seeds)"""
    return np.array([[scores(each) for each in row] for row in edits], float).transpose(2, 0, 1)


def regenerate(source: Prompt, target: Prompt) -> PromptToPrompt:
    return PromptToPrompt(describe(list(target))).baseline()


def with_blend(cls: type[PromptToPrompt] = PromptToPrompt, **settings: Any) -> Method:
    def method(source: Prompt, target: Prompt) -> PromptToPrompt:
        words = [item.name for item in {*source} ^ {*target}]
        return cls(describe(list(target)), **{"words": sorted(words), **settings})

    return method


def save_sheet(path: Any, runs: dict[str, list[list[Edited]]]) -> None:
    first = [row[0] for row in next(iter(runs.values()))[:8]]
    rows = [[(describe(list(each.source)), each.before) for each in first]]
    for label, edits in runs.items():
        rows.append([(f"{label}\n{describe(list(r[0].target))}", r[0].after) for r in edits[:8]])
    trials.save_sheet(path, rows)


def tuned(cls: type[PromptToPrompt] = PromptToPrompt, **settings: Any) -> Method:
    """For demo:dit: attention is taken over throughout, and the new word counts double."""

    def method(source: Prompt, target: Prompt) -> PromptToPrompt:
        (new,) = {word for item in target for word in item} - {w for item in source for w in item}
        chosen = {"cross_attention": 1, "self_attention": 1, "weights": {new: 2}} | settings
        return with_blend(cls, **chosen)(source, target)

    return method


def _row(label: str, scores: np.ndarray, plain: np.ndarray) -> dict[str, str]:
    def in_db(n: int) -> str:
        gain = "" if scores is plain else f": {intervals.mean(scores[n] - plain[n], '+.1f')}"
        return f"{np.nanmean(scores[n]):.1f}{gain}"

    is_higher = np.heaviside(scores[4] - plain[4], 0)
    return {
        "run": label,
        "changed": intervals.share(scores[0]),
        "in its place": intervals.share(scores[1]),
        "dB outside": in_db(2),
        "other kept": intervals.share(scores[3]),
        "dB on the other": in_db(4),
    } | ({} if scores is plain else {"which is higher in": intervals.share(is_higher)})


def _compare(
    options: Options, sheet: str, attribute: str, own: bool, methods: dict[str, Method]
) -> None:
    """The first method is the one that the others are measured against."""
    for model in filter(MODELS.__contains__, options.models):
        chosen = trials.usual_trials(model, 2, options)
        runs = {name: edit_all(model, chosen, attribute, m, own) for name, m in methods.items()}
        plain, *_ = results = [*map(scored, runs.values())]
        kind = "true" if own else "generated"
        table(
            f"Another {attribute} in {kind} pictures, demo:{model}; "
            f"{np.isfinite(plain[0]).sum()} of {plain[0].size} show both objects",
            [_row(name, each, plain) for name, each in zip(runs, results, strict=True)],
        )
        save_sheet(options.out / f"{sheet}-{model}", runs)


def _usual(**settings: Any) -> dict[str, Method]:
    return {"regenerated": regenerate, "published": with_blend(), "tuned": tuned(**settings)}


def learning(iterations: int, **settings: Any) -> Method:
    """Without a local blend, which would hide what happens to the other object."""

    def method(source: Prompt, target: Prompt) -> PromptToPrompt:
        chosen = {"subjects": [item.name for item in source], "words": (), "null_text": 3}
        return tuned(DPL, iterations=iterations, **chosen | settings)(source, target)

    return method


_NEW_SHAPE = _usual(mode="refine", self_attention=0)  # the picture's own attention holds shapes
_LEARNING = {"inversion alone": learning(0), "DPL": learning(5)}
SECTIONS = {
    "edit": lambda options: _compare(options, "edit", "colour", False, _usual()),
    "edit-shape": lambda options: _compare(options, "edit-shape", "shape", False, _NEW_SHAPE),
    "edit-own": lambda options: _compare(options, "edit-own", "colour", True, _usual()),
    "dpl": lambda options: _compare(options, "dpl", "colour", True, _LEARNING),
}
