"""Does a word's map peak on its object?"""

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.effects import intervals, trials
from benchmarks.effects.trials import Options, Run
from benchmarks.measure import table
from diffattn import Maps
from diffattn.images.heat import as_image

KINDS = ("name", "colour", "shape", "direction")  # of words, as attributes of an Item


def _hits(run: Run, kind: str) -> tuple[np.ndarray, float]:
    """For each object of each correct clip, whether the peak's token holds any of its pixels.

    Also the share of tokens that do, which is what a random peak would score.
    """
    correct = run.verdicts("correct")
    hits, chances = np.full((*correct.shape, 2), np.nan), []
    for row, seed in np.argwhere(correct):
        (maps,), prompt = run.stacks[row], run.trials[row].prompt
        assert isinstance(maps, Maps)
        for n, item in enumerate(prompt):
            if len({getattr(each, kind) for each in prompt}) == 1:  # the word names both
                continue
            heat = maps[getattr(item, kind)][seed]
            mask = next(each.mask for each in run.found[row][seed] if each.item == item)
            on_it = F.adaptive_max_pool2d(torch.from_numpy(mask).float(), heat.shape[-2:])
            hits[row, seed, n] = on_it.flatten()[heat.argmax()]
            chances.append(on_it.mean().item())
    return hits.reshape(len(hits), -1), float(np.mean(chances or np.nan))


def _sheet(run: Run, options: Options, count: int = 4) -> None:
    rows = []
    for trial, (maps,), clips in list(zip(run.trials, run.stacks, run.clips, strict=True))[:count]:
        assert isinstance(maps, Maps)
        frames = [as_image(frame) for frame in clips[0].movedim(1, -1)]
        rows.append([(trial.text, clips[0])])
        for word in maps.words:
            drawn = (
                maps.overlay(word, frames) if len(frames) > 1 else [maps.overlay(word, frames[0])]
            )
            rows[-1].append((f'"{word}"', torch.from_numpy(np.array(drawn)).movedim(-1, 1) / 255))
    trials.save_sheet(options.out / f"maps-{run.model}", rows)


def _watch_late(prompt: trials.Prompt) -> list[Maps]:
    """Leaves out the early steps, in which an object's place may still be open."""
    words = (getattr(item, kind) for item in prompt for kind in KINDS)
    return [Maps(list(dict.fromkeys(filter(None, words))), during=(0.5, 1))]


def _row(label: str, run: Run) -> dict[str, str]:
    hits = {kind: _hits(run, kind) for kind in KINDS}
    return {
        "model": label,
        "correct pictures": f"{run.verdicts('correct').sum():.0f}",
        **{kind: intervals.share(each) for kind, (each, _) in hits.items()},
        "by chance": f"{hits['name'][1]:.1%}",
    }


def score(options: Options) -> None:
    rows = []
    for model in options.models:
        run = trials.plain(model, trials.usual_trials(model, 2, options))
        rows.append(_row(f"demo:{model}", run))
        if model == "video":
            rows.append(_row("the same, second half", trials.run(model, run.trials, _watch_late)))
        _sheet(run, options)
    table("Maps: the peak lies on the named object", rows)
