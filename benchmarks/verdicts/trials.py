"""Prompts and seeds, and the clips that a bundled model draws for them."""

import functools
import hashlib
import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import filelock
import numpy as np
import torch
from torch import Tensor

import diffattn
from diffattn.extend import Processor, Report, Workflow
from training import judge
from training.scenes import COLOURS, DIRECTIONS, PICTURES, STILLS, VIDEOS, Item, World, describe

WORLDS = {"dit": PICTURES, "unet": PICTURES, "flux": STILLS, "video": VIDEOS}
STEPS = {"dit": 8, "unet": 8, "flux": 20, "video": 10}  # only demo:flux gets all its default steps
FIRST_SEEDS = {"tune": 0, "select": 1_000_000, "report": 2_000_000}

Prompt = tuple[Item, ...]
Stack = Callable[[Prompt], Sequence[Processor]]
Method = functools.partial[Any]  # a method's class, with any settings that are being tried
Score = Callable[[Prompt, list[judge.Found]], float]

cache_folder: Path | None = None


def shared(compute: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Keep a function's results in `cache_folder`, so that only one process computes each."""

    def cached(*arguments: Any, **named: Any) -> Tensor:
        if cache_folder is None:
            return compute(*arguments, **named)
        key = repr((compute.__name__, arguments, sorted(named.items())))
        path = cache_folder / hashlib.sha256(key.encode()).hexdigest()
        with filelock.FileLock(path.with_suffix(".lock")):
            if not path.exists():
                torch.save(compute(*arguments, **named), unfinished := path.with_suffix(".part"))
                unfinished.rename(path)
        return torch.load(path, weights_only=True, mmap=True)

    return cached


class Trial(NamedTuple):
    """Holds a prompt and the seeds that run with it as one batch."""

    prompt: Prompt  # the objects that the judge looks for
    seeds: range
    text: str


class Bed(NamedTuple):
    """Says where a method is measured, and on how many pairs of prompt and seed."""

    model: str
    pairs: int
    split: str = "report"  # settings are tried on "tune" alone

    @property
    def seeds(self) -> int:
        """Return the seeds for each prompt. Few pairs are spread over more prompts."""
        return min(4, max(2, self.pairs // 8))

    def prompts(self, objects: int) -> list[Prompt]:
        """List prompts whose objects differ in colour and in shape, so that a word names one.

        The splits share no prompt, except of one object, where there are too few to divide.
        """
        world = WORLDS[self.model]
        every = [
            tuple(map(Item, colours, shapes, ways))
            for colours in itertools.permutations(COLOURS, objects)
            for shapes in itertools.permutations(world.shapes, objects)
            for ways in itertools.permutations(
                DIRECTIONS if world.speed else [None] * objects, objects
            )
        ]
        every = [*dict.fromkeys(every)]
        random.Random(0).shuffle(every)
        return every if objects == 1 else every[self.split == "tune" :: 2]

    def trials(self, prompts: int | Sequence[Prompt]) -> list[Trial]:
        """Give seeds to these prompts, or to the usual ones with this many objects."""
        chosen = self.prompts(prompts) if isinstance(prompts, int) else prompts
        starts = itertools.count(FIRST_SEEDS[self.split], self.seeds)
        return [
            Trial(prompt, range(start, start + self.seeds), describe(list(prompt)))
            for prompt, start in zip(chosen[: self.pairs // self.seeds], starts, strict=False)
        ]


def reworded(chosen: Sequence[Trial], text: Callable[[Prompt], str]) -> list[Trial]:
    return [trial._replace(text=text(trial.prompt)) for trial in chosen]


def without_colours(prompt: Prompt) -> str:
    return describe([item._replace(colour="") for item in prompt])


@functools.cache
def pipeline(model: str, scheduler: str | None = None) -> Any:
    pipe = diffattn.load(f"demo:{model}", "cpu")
    pipe.set_progress_bar_config(disable=True)
    if scheduler:
        pipe.scheduler = getattr(diffusers, scheduler).from_config(pipe.scheduler.config)
    return pipe


def arguments(model: str, trial: Trial) -> dict[str, Any]:
    """Return the arguments of a pipeline's call that draws a trial."""
    return {
        "prompt": [trial.text] * len(trial.seeds),
        "generator": [torch.Generator().manual_seed(seed) for seed in trial.seeds],
        "num_inference_steps": STEPS[model],
    }


def generate(
    model: str,
    trial: Trial,
    processors: Sequence[Processor],
    scheduler: str | None = None,
    **call: Any,
) -> tuple[Tensor, Report]:
    """Return a trial's clips, (seeds, frames, 3, height, width) in [0, 1], and the report."""
    pipe = pipeline(model, scheduler)
    with diffattn.attach(pipe, *processors) as attached:
        clips, *_ = pipe(**arguments(model, trial) | call, output_type="pt", return_dict=False)
    return clips.reshape(len(clips), -1, *clips.shape[-3:]), attached.report()


def through(model: str, trial: Trial, workflow: Workflow, **call: Any) -> Tensor:
    """Return a workflow's pictures for a trial: (pictures, 1, 3, height, width) in [0, 1]."""
    pictures = workflow.run(pipeline(model), **arguments(model, trial) | call).pictures
    return torch.from_numpy(np.array(pictures)).movedim(-1, 1)[:, None] / 255


@dataclass
class Run:
    """Holds what one setting drew for all trials. Its scores have the shape (prompts, seeds)."""

    model: str
    trials: Sequence[Trial]
    clips: Tensor  # (prompts, seeds, frames, 3, height, width)
    reports: Sequence[Report] = field(default_factory=list)

    @property
    def world(self) -> World:
        usual = WORLDS[self.model]
        factor = self.clips.shape[-2] // usual.size
        return usual.enlarged(factor) if factor > 1 else usual

    @functools.cached_property
    def found(self) -> list[list[list[judge.Found]]]:
        return [[judge.find_objects(self.world, clip) for clip in row] for row in self.clips]

    def percent(self, score: Score) -> np.ndarray:
        rows = zip(self.trials, self.found, strict=True)
        return 100 * np.array([[score(t.prompt, each) for each in row] for t, row in rows], float)

    def leaked(self) -> np.ndarray:
        return self.percent(lambda prompt, found: judge.judge(prompt, found).leaked)

    def duplicated(self) -> np.ndarray:
        return self.percent(lambda prompt, found: judge.judge(prompt, found).duplicated)

    def right(self) -> np.ndarray:
        """Return 100 where a clip has the objects asked for and nothing else, and no haze."""
        rows = (zip(*row, strict=True) for row in zip(self.clips, self.found, strict=True))
        is_hazy = np.array([[judge.is_hazy(self.world, *each) for each in row] for row in rows])
        return self.percent(lambda prompt, found: judge.judge(prompt, found).correct) * ~is_hazy


def run(model: str, chosen: Sequence[Trial], stack: Stack, **call: Any) -> Run:
    drawn = [generate(model, trial, stack(trial.prompt), **call) for trial in chosen]
    clips, reports = zip(*drawn, strict=True)
    return Run(model, chosen, torch.stack(clips), reports)


@shared
def _plain_clips(model: str, trial: Trial, **call: Any) -> Tensor:
    return generate(model, trial, [], **call)[0]


def plain(model: str, chosen: Sequence[Trial], **call: Any) -> Run:
    return Run(model, chosen, torch.stack([_plain_clips(model, each, **call) for each in chosen]))


def psnr(clips: Tensor, others: Tensor) -> np.ndarray:
    """Return the PSNR in dB between clips in [0, 1]: (prompts, seeds)."""
    return -10 * (clips - others).square().flatten(2).mean(2).clamp(min=1e-10).log10().numpy()
