"""Comparing a plain run with a recipe's, or with a sweep of one setting, on the same seeds."""

import contextlib
import dataclasses
import itertools
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from diffattn import compat, timing
from diffattn.errors import SettingError, suggest
from diffattn.extend import Processor
from diffattn.extend.report import aligned_text
from diffattn.families import denoisers_of
from diffattn.images import reading
from diffattn.images.sheet import sheet
from diffattn.jobs.batch.plan import applied
from diffattn.jobs.batch.rows.columns import read_sweep
from diffattn.jobs.evaluate.metrics import Estimate, estimate, similarity
from diffattn.jobs.evaluate.variants import as_text
from diffattn.jobs.generate import generate, warm_up
from diffattn.jobs.outputs import naming, saving
from diffattn.jobs.outputs.result import Result
from diffattn.jobs.plain import PLAIN, acting_in, plain_of
from diffattn.protocols import Pipeline
from diffattn.recipe.model import Recipe
from diffattn.timing import WORTHWHILE, Stopwatch, small_share

SWEEPABLE = ("steps", "guidance", "true_cfg", "strength", "scheduler", "guider")  # same noise
MOST_SEEDS = 32
SHEET_SIDE = 8192  # pixels, at the most, that the pictures take along a side of the sheet


@dataclass(frozen=True)
class Column:
    """One run of a comparison, with its measurements against the plain run of the same seed."""

    label: str
    result: Result
    overlays: dict[str, list[Image.Image]]  # frames, by word
    psnr: float  # in dB, against the plain run; infinite where nothing changed
    ssim: float
    attention_seconds: float  # in all attention layers, their projections included
    seconds: float
    ratio: float = 1.0  # the plain run's seconds over these
    peak_bytes: int | None = None  # on the model's device, the model included

    @property
    def seed(self) -> int | None:
        return self.result.recipe.seed


def variants(recipe: Recipe, sweep: str | None = None) -> dict[str, Recipe]:
    """Return the recipes to compare, by label. The first is the baseline, from `plain_of`.

    It is followed by `recipe` itself or, with a `sweep`, by one recipe for each swept value.
    """
    acting = acting_in(recipe)
    if sweep is not None:
        return {PLAIN: plain_of(recipe), **_swept(recipe, sweep)}
    if not acting:
        raise SettingError(
            "There is nothing to compare with the plain run. Add a processor with --use or "
            "--recipe, or give a --sweep."
        )
    return {PLAIN: plain_of(recipe), " + ".join(acting): recipe}


def _swept(recipe: Recipe, sweep: str) -> dict[str, Recipe]:
    """Return a recipe for each value of a sweep, which is written as for a batch, by label."""
    (key, values), *implied = read_sweep([sweep]).items()
    if key == "seed":
        raise SettingError("Seeds make the sheet's rows. Give them as --seeds 0-3.")
    if "." not in key and key not in SWEEPABLE:
        raise SettingError(
            f"Cannot sweep {key!r}. {suggest(key, SWEEPABLE)} For a processor's setting, put its "
            "name first, as in piecewise.density=0.5,0.25."
        )
    fixed = {name: value for name, (value,) in implied}
    return {
        f"{key}={as_text(x)}": applied(recipe, {key: None if x == "none" else x, **fixed})
        for x in values
    }


def checked_seeds(seeds: Iterable[int]) -> list[int]:
    """Return the seeds as a list. Raise if there are none, too many, or repeated ones."""
    listed = [*itertools.islice(seeds, MOST_SEEDS + 1)]
    if not 0 < len(listed) <= MOST_SEEDS:
        raise SettingError(f"A sheet holds from 1 to {MOST_SEEDS} seeds. For more, run a batch.")
    if len(set(listed)) < len(listed):
        raise SettingError("A seed is given twice, which would only repeat its row. Keep one.")
    for seed in listed:
        Recipe(seed=seed)
    return listed


def compare(
    pipe: Pipeline, recipes: dict[str, Recipe], seeds: Iterable[int] | None = None
) -> list[Column]:
    """Run each recipe with each seed, and return a Column of measurements for each run.

    `recipes` is what `variants()` returns. Without `seeds` there is one seed: the recipe's own, or
    a new one.
    """
    listed: Sequence[int | None] = [] if seeds is None else checked_seeds(seeds)
    first = warm_up(pipe, [*recipes.values()][-1:])  # which also finds mistakes early
    with reading.using_options():
        return [x for seed in listed or [first.recipe.seed] for x in _row(pipe, recipes, seed)]


def timed_run(
    pipe: Pipeline, recipe: Recipe, observers: Sequence[Processor] = ()
) -> tuple[Result, float]:
    """Run a recipe with these further observers, and return its result and its seconds."""
    start = time.perf_counter()
    return generate(pipe, recipe, observers), time.perf_counter() - start


def _row(pipe: Pipeline, recipes: dict[str, Recipe], seed: int | None) -> list[Column]:
    columns: list[Column] = []
    device = compat.execution_device(pipe)
    for label, recipe in recipes.items():
        is_reset = timing.reset_peak(device)
        with _timing_attention(pipe) as stopwatches:
            result, seconds = timed_run(pipe, recipe.changed(seed=seed))
        peak = timing.peak_bytes(device) if is_reset else None
        ratio = columns[0].seconds / seconds if columns else 1.0
        in_attention = sum(each.seconds() for each in stopwatches)
        both = (columns[0].result if columns else result, result)
        frames = ([x for output in each.outputs for x in output.frames] for each in both)
        figures = (*similarity(*frames), in_attention, seconds, ratio, peak)
        columns.append(Column(label, result, _overlays(result), *figures))
    return columns


def by_seed(columns: Sequence[Column]) -> list[list[Column]]:
    """Group the runs into one list for each seed, each with its plain run first."""
    return [[*row] for _, row in itertools.groupby(columns, lambda column: column.seed)]


def averaged(columns: Sequence[Column]) -> list[Column]:
    """Return one Column for each compared recipe, with its measurements averaged over the seeds.

    Its pictures are those of the first seed, and its peak memory is the highest of any seed.
    """
    means: list[Column] = []
    for runs in zip(*by_seed(columns), strict=True):
        names = ("psnr", "ssim", "attention_seconds", "seconds")
        figures: dict[str, Any] = {name: _estimate(runs, name).mean for name in names}
        figures["ratio"] = means[0].seconds / figures["seconds"] if means else 1.0
        figures["peak_bytes"] = max(each.peak_bytes or 0 for each in runs) or None
        means.append(dataclasses.replace(runs[0], **figures))
    return means


def _estimate(runs: Sequence[Column], name: str) -> Estimate:
    return estimate((each.seed, getattr(each, name)) for each in runs)


def why_no_faster(column: Column, plain: Column) -> str | None:
    """Return why a run with a sparse method gained little speed, or None if it gained enough."""
    if (speed := column.result.report.speed) is None or column.ratio >= WORTHWHILE:
        return None
    if speed.reason:
        return speed.reason
    share = plain.attention_seconds / plain.seconds
    ratio = plain.attention_seconds / column.attention_seconds
    if share < 1 - 1 / ratio:
        return small_share(share)
    return (
        f"the attention layers ran at {ratio:.2f}× their plain speed; a lower density or a larger "
        "output would help"
    )


@contextlib.contextmanager
def _timing_attention(pipe: Pipeline) -> Iterator[list[Stopwatch]]:
    """Yield a list that gains a stopwatch for each call of an attention layer, edited or not."""
    stopwatches: list[Stopwatch] = []

    def start(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
        stopwatches.append(Stopwatch((args[0] if args else kwargs["hidden_states"]).device))

    def stop(*_: Any) -> None:
        stopwatches[-1].stop()

    models = denoisers_of(pipe).values()
    with contextlib.ExitStack() as undo:
        for layer in (m for model in models for m in model.modules() if hasattr(m, "processor")):
            undo.enter_context(layer.register_forward_pre_hook(start, with_kwargs=True))
            undo.enter_context(layer.register_forward_hook(stop))
        yield stopwatches


def _overlays(result: Result) -> dict[str, list[Image.Image]]:
    return {
        label: result.strip(observer, label)
        for observer in result.observers
        if observer.has_maps
        for label in observer.labels
    }


def table(columns: Sequence[Column]) -> str:
    """Return a text table with a line for each variant, averaged over the seeds."""
    seeds = by_seed(columns)
    title = f"run, over {len(seeds)} seeds" if seeds[1:] else "run"
    rows = [[title, "PSNR", "SSIM", "attention", "share", "total", "speed", "peak memory"]]
    for mean, runs in zip(averaged(columns), zip(*seeds, strict=True), strict=True):
        share = mean.attention_seconds / mean.seconds
        times = [f"{mean.attention_seconds:.2f} s", f"{share:.0%}", f"{mean.seconds:.2f} s"]
        memory = timing.format_bytes(mean.peak_bytes)
        rows.append([mean.label, *_likeness(runs), *times, f"{mean.ratio:.2f}×", memory])
    rows[1][1:3] = "-", "-"
    return aligned_text(rows)


def _likeness(runs: Sequence[Column]) -> tuple[str, str]:
    return _estimate(runs, "psnr").text(".1f", " dB"), _estimate(runs, "ssim").text(".3f")


def sheets(columns: Sequence[Column]) -> list[Image.Image]:
    """Return a comparison image for each frame: a row of runs per seed, and rows of word maps."""
    rows, titles = [], []
    for runs in by_seed(columns):
        rows.append([(_caption(each, each is runs[0]), each.result.strip()) for each in runs])
        titles.append(f"seed {runs[0].seed}: {runs[-1].result.recipe.prompt}")
        for word in dict.fromkeys(word for each in runs for word in each.overlays):
            rows.append([("", each.overlays.get(word, [])) for each in runs])
            titles.append(f'map of "{word}"')
    clip = rows[0][0][1]
    longest = max(clip[0].width * len(rows[0]), clip[0].height * len(rows))
    if (shrink := -(-longest // SHEET_SIDE)) > 1:
        warnings.warn(
            f"The sheet shows the pictures at 1/{shrink} of their size. Compare fewer at once.",
            stacklevel=2,
        )
    return [
        sheet([[(a, b[n].reduce(shrink) if b else None) for a, b in x] for x in rows], None, titles)
        for n in range(len(clip))
    ]


def _caption(run: Column, is_plain: bool) -> str:
    times = f"attention {run.attention_seconds:.2f} s of {run.seconds:.2f} s"
    if is_plain:
        return f"{run.label}\n{times}"
    psnr, ssim = _likeness([run])
    return f"{run.label}\n{psnr}, SSIM {ssim}\n{times}, {run.ratio:.2f}x"  # the font has no ×


def save(columns: Sequence[Column], path: Path | None = None, inputs: Sequence[Path] = ()) -> Path:
    """Write the sheet or the side-by-side video with the last run's recipe. Return its path."""
    plain, last = columns[0].result, columns[-1].result
    seeds = "-".join(map(str, dict.fromkeys((plain.recipe.seed, last.recipe.seed))))
    stem = f"{naming.slug(plain.recipe.prompt or '')}-{seeds}-compare"
    return saving.save(last.showing(sheets(columns)), path, inputs=inputs, stem=stem)[0]
