"""Prompts and seeds, and the clips that a bundled model draws for them."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import diffattn
from diffattn.extend import Processor
from diffattn.images.heat import as_image
from diffattn.images.sheet import sheet
from training import judge
from training.scenes import (
    COLOURS,
    DIRECTIONS,
    PICTURES,
    SHAPES,
    STILLS,
    VIDEOS,
    Item,
    World,
    describe,
)

WORLDS = {"dit": PICTURES, "unet": PICTURES, "flux": STILLS, "video": VIDEOS}
STEPS = {"dit": 8, "unet": 8, "flux": 8, "video": 10}  # fewer than their defaults, to save time
FIRST_SEEDS = {"tune": 0, "select": 1_000_000, "report": 2_000_000}
MOST_PROMPTS = 50

Prompt = tuple[Item, ...]
Stack = Callable[[Prompt], Sequence[Processor]]


@dataclass(frozen=True)
class Options:
    split: str  # settings are tuned on "tune" alone, and figures reported on "report"
    pairs: int
    models: tuple[str, ...]
    out: Path


class Trial(NamedTuple):
    """One prompt with several seeds, which run as one batch."""

    prompt: Prompt
    seeds: range
    is_terse: bool = False  # without "a" and "and", which no model saw in training

    @property
    def text(self) -> str:
        names = (item.name for item in self.prompt)
        return " ".join(names) if self.is_terse else describe(list(self.prompt))


def prompts(model: str, objects: int, split: str) -> list[Prompt]:
    """Objects differ in colour and in shape, so that each word names one of them.

    The splits share no prompt, except of one object, where there are too few to divide.
    """
    directions = list(DIRECTIONS) if WORLDS[model].speed else [None]
    every = [
        tuple(map(Item, colours, shapes, ways))
        for colours in itertools.permutations(COLOURS, objects)
        for shapes in itertools.permutations(SHAPES, objects)
        for ways in itertools.product(directions, repeat=objects)
    ]
    random.Random(0).shuffle(every)
    if objects == 1:
        return every
    return every[MOST_PROMPTS:][:MOST_PROMPTS] if split == "tune" else every[:MOST_PROMPTS]


def trials(chosen: Sequence[Prompt], pairs: int, split: str) -> tuple[Trial, ...]:
    """At least `pairs` pairs of prompt and seed, with no seed used twice."""
    chosen = chosen[: max(2, pairs // 4)]
    each = math.ceil(pairs / len(chosen))
    starts = itertools.count(FIRST_SEEDS[split], each)
    return tuple(
        Trial(prompt, range(n, n + each)) for prompt, n in zip(chosen, starts, strict=False)
    )


def usual_trials(model: str, objects: int, options: Options) -> tuple[Trial, ...]:
    return trials(prompts(model, objects, options.split), options.pairs, options.split)


@functools.cache
def pipeline(model: str) -> Any:
    pipe = diffattn.load(f"demo:{model}", "cpu")
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(model: str, trial: Trial, processors: Sequence[Processor], **call: Any) -> Tensor:
    """(seeds, frames, 3, height, width) in [0, 1]."""
    pipe = pipeline(model)
    with diffattn.attach(pipe, *processors):
        (clips, *_) = pipe(
            prompt=[trial.text] * len(trial.seeds),
            generator=[torch.Generator().manual_seed(seed) for seed in trial.seeds],
            output_type="pt",
            return_dict=False,
            **{"num_inference_steps": STEPS[model], **call},
        )
    return clips.reshape(len(clips), -1, *clips.shape[-3:])


@dataclass
class Run:
    """One setting on all trials. Its arrays of scores have the shape (prompts, seeds)."""

    model: str
    trials: Sequence[Trial]
    clips: Tensor  # (prompts, seeds, frames, 3, height, width)
    stacks: list[Sequence[Processor]]  # for each prompt, with what they recorded

    @property
    def world(self) -> World:
        usual = WORLDS[self.model]
        factor = self.clips.shape[-2] // usual.size
        return usual.enlarged(factor) if factor > 1 else usual

    @functools.cached_property
    def found(self) -> list[list[list[judge.Found]]]:
        return [[judge.find_objects(self.world, c) for c in row] for row in self.clips]

    def score(self, of: Callable[[Prompt, list[judge.Found]], float]) -> np.ndarray:
        rows = zip(self.trials, self.found, strict=True)
        return np.array([[of(trial.prompt, found) for found in row] for trial, row in rows], float)

    def verdicts(self, name: str) -> np.ndarray:
        """A field of the judge's Verdict, "hazy", or "correct and clear"."""
        if name == "hazy":
            rows = (zip(*row, strict=True) for row in zip(self.clips, self.found, strict=True))
            return np.array([[judge.is_hazy(self.world, *x) for x in row] for row in rows], float)
        if name == "correct and clear":
            return self.verdicts("correct") * (1 - self.verdicts("hazy"))
        return self.score(lambda prompt, found: getattr(judge.judge(prompt, found), name))


def run(model: str, chosen: Sequence[Trial], stack: Stack, **call: Any) -> Run:
    stacks = [stack(trial.prompt) for trial in chosen]
    clips = [generate(model, *pair, **call) for pair in zip(chosen, stacks, strict=True)]
    return Run(model, chosen, torch.stack(clips), stacks)


@functools.cache
def plain(model: str, chosen: tuple[Trial, ...]) -> Run:
    """Without edits. It records the maps of all words, which changes nothing."""

    def watch(prompt: Prompt) -> list[Processor]:
        words = (word for item in prompt for word in (item.name, *item) if word)
        return [diffattn.Maps(list(dict.fromkeys(words)))]

    return run(model, chosen, watch)


def contact_sheet(path: Path, runs: dict[str, Run], count: int = 8) -> None:
    """A row for each run, and a column for the first seed of each of the first prompts."""
    first = next(iter(runs.values()))
    names = [trial.text for trial in first.trials[:count]]
    rows = [
        [
            ((label if n == 0 else " ") + (f"\n{name}" if each is first else ""), each.clips[n, 0])
            for n, name in enumerate(names)
        ]
        for label, each in runs.items()
    ]
    save_sheet(path, rows)


def save_sheet(path: Path, rows: Sequence[Sequence[tuple[str, Tensor]]], side: int = 128) -> None:
    """A .png of pictures, or a .gif of videos."""
    frames, _, _, width = rows[0][0][1].shape
    pages = [
        sheet(
            [[(label, as_image(clip[n].movedim(0, -1))) for label, clip in row] for row in rows],
            zoom=math.ceil(side / width),
        )
        for n in range(frames)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    if frames == 1:
        pages[0].save(path.with_suffix(".png"))
    else:
        pages[0].save(
            path.with_suffix(".gif"), save_all=True, append_images=pages[1:], duration=125, loop=0
        )
