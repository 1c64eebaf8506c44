"""What do the analysis tools show where the truth is known, and what does LogQuantize cost?"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.effects import intervals, trials
from benchmarks.effects.trials import Options, Prompt, Run
from benchmarks.measure import table
from diffattn.processors.analysis.entropy import Entropy
from diffattn.processors.analysis.log_quantize import LogQuantize
from diffattn.processors.analysis.maps import Maps
from diffattn.processors.analysis.observer import Observer
from diffattn.processors.analysis.rollout import Rollout
from diffattn.scores import attention_iou

BITS = (8, 4, 3, 2)
Scores = dict[str, np.ndarray]  # each (prompts, seeds), and NaN where the picture is not correct


def watched(model: str, options: Options) -> Run:
    def observers(prompt: Prompt) -> list[Observer]:
        names = [item.name for item in prompt]
        rollout = [] if model == "unet" else [Rollout(names)]
        return [Entropy(per=("step",)), Maps(names), *rollout]

    return trials.run(model, trials.usual_trials(model, 2, options), observers)


def _of_picture(observer: Observer, seed: int, masks: list[Tensor]) -> dict[str, float]:
    """`masks` are those of the prompt's objects: (frames, height, width)."""
    maps = [observer[label][seed] for label in observer.labels]
    maps = [each.view(-1, *each.shape[-2:]) for each in maps]
    touched = [F.adaptive_max_pool2d(mask, maps[0].shape[1:]) > 0 for mask in masks]
    if isinstance(observer, Entropy):
        steps, on_object = observer.split("entropy")[seed], touched[0] | touched[1]
        return {
            "first step": float(steps[0].mean()),
            "last step": float(steps[-1].mean()),
            "on objects": float(maps[0][on_object].mean()),
            "on the ground": float(maps[0][~on_object].mean()),
        }
    heat, truth = torch.stack(maps), torch.stack(masks)
    peaks = [on.flatten()[each.argmax()] for each, on in zip(maps, touched, strict=True)]
    return {
        "peak on its object": float(np.mean(peaks)),
        "IoU with its object": float(attention_iou(heat, truth).mean()),
        "with the other": float(attention_iou(heat, truth.flip(0)).mean()),
        "of a flat map": float(attention_iou(torch.ones_like(heat), truth).mean()),
    }


def scores_of(run: Run, index: int) -> Scores:
    correct, scores = run.verdicts("correct"), Scores()
    for row, seed in np.argwhere(correct):
        found = {each.item: torch.from_numpy(each.mask).float() for each in run.found[row][seed]}
        masks, observer = [found[item] for item in run.trials[row].prompt], run.stacks[row][index]
        assert isinstance(observer, Observer)
        for name, value in _of_picture(observer, seed, masks).items():
            scores.setdefault(name, np.full(correct.shape, np.nan))[row, seed] = value
    return scores


def _quantised(plain: Run, bits: int) -> Run:
    return trials.run(plain.model, plain.trials, lambda _: [LogQuantize(bits=bits)])


def score(options: Options) -> None:
    entropies: list[dict[str, str]] = []
    words: list[dict[str, str]] = []
    quantised: list[dict[str, str]] = []
    for model in options.models:
        plain, named = watched(model, options), {"model": f"demo:{model}"}
        count = {"correct pictures": f"{plain.verdicts('correct').sum():.0f}"}
        for index, observer in enumerate(plain.stacks[0]):
            cells = {name: intervals.mean(x, ".2f") for name, x in scores_of(plain, index).items()}
            rows = entropies if isinstance(observer, Entropy) else words
            rows.append({**named, "map": type(observer).__name__, **count, **cells})
        runs = {"exact": plain} | {f"{bits} bits": _quantised(plain, bits) for bits in BITS}
        for label, run in runs.items():
            psnr = "-" if run is plain else intervals.mean(intervals.psnr(run.clips, plain.clips))
            verdicts = intervals.against(run, plain, "correct")
            quantised.append({**named, "attention": label, "PSNR, dB": psnr, **verdicts})
        trials.contact_sheet(options.out / f"quantised-{model}", runs)
    table("Maps and Rollout, scored by Attention-IoU", words)
    table("Entropy, in nats", entropies)
    table("LogQuantize", quantised)


SECTIONS = {"analysis": score}
