"""Comparing a plain run with a recipe's, or with a sweep of one setting, on the same seeds."""

import contextlib
import dataclasses
import itertools
import math
import statistics
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from diffattn import compat, timing
from diffattn.errors import SettingError, suggest
from diffattn.extend import Processor
from diffattn.extend.report import aligned_text
from diffattn.families import denoisers_of
from diffattn.images import reading
from diffattn.images.sheet import sheet
from diffattn.jobs.generate import generate
from diffattn.jobs.outputs import naming, saving
from diffattn.jobs.outputs.result import Result
from diffattn.loading.adapters import without_regional_loras
from diffattn.processors.analysis.observer import Observer
from diffattn.prompts.words import Marked, occurrences
from diffattn.protocols import Pipeline
from diffattn.recipe import registry
from diffattn.recipe.emphasis import stack_of, unweighted
from diffattn.recipe.model import Recipe
from diffattn.timing import WORTHWHILE, Stopwatch, small_share

PLAIN = "plain"
SWEEPABLE = ("steps", "guidance", "true_cfg", "strength", "scheduler", "guider")  # same noise
WARM_UP_STEPS = 2
SSIM_WINDOW = 7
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

    def figures(self) -> dict[str, str]:
        """Return the measurements as text, by their headings in the table."""
        return {
            "PSNR": "identical" if math.isinf(self.psnr) else f"{self.psnr:.1f} dB",
            "SSIM": f"{self.ssim:.3f}",
            "attention": f"{self.attention_seconds:.2f} s",
            "share": f"{self.attention_seconds / self.seconds:.0%}",
            "total": f"{self.seconds:.2f} s",
            "speed": f"{self.ratio:.2f}×",
            "peak memory": timing.format_bytes(self.peak_bytes),
        }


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


def acting_in(recipe: Recipe) -> list[str]:
    """Return the class names of the workflow and processors that change the recipe's output.

    "cache" is added if the recipe uses one. A comparison's baseline runs without all of these.
    """
    stack = [each for each in stack_of(recipe) if not isinstance(each, Observer)]
    workflow = recipe.workflow
    methods = [*([workflow] if workflow and workflow.baseline() != workflow else []), *stack]
    return [*(type(each).__name__ for each in methods), *(["cache"] if recipe.cache else [])]


def plain_of(recipe: Recipe) -> Recipe:
    """Return the recipe without its methods, cache and prompt weights. Observers are kept."""
    bare = unweighted(recipe)
    watching: list[Processor] = [each for each in recipe.processors if isinstance(each, Observer)]
    if any(each.drawn_prompts() for each in recipe.processors):  # their words go with them
        watching = [
            *filter(None, (_without_absent_words(bare.prompt or "", each) for each in watching))
        ]
    workflow = bare.workflow and bare.workflow.baseline()
    loras = without_regional_loras(recipe)
    return bare.changed(processors=watching, workflow=workflow, cache=None, loras=loras)


def _without_absent_words(prompt: str, observer: Processor) -> Processor | None:
    words = (each for each in observer.required_words() if isinstance(each, str))
    absent = [word for word in words if not occurrences(word, Marked(prompt))]
    return registry.without_words(observer, absent) if absent else observer


def _swept(recipe: Recipe, sweep: str) -> dict[str, Recipe]:
    """Return a recipe for each value of a sweep, [NAME:]KEY=VALUE,VALUE,..., by label."""
    setting, _, listed = sweep.partition("=")
    name, colon, key = (each.strip() for each in setting.partition(":"))
    values = {text.strip(): registry.parse_value(text.strip()) for text in registry.split(listed)}
    if not values or (colon and not key):
        raise SettingError(
            f"Cannot read the sweep {sweep!r}. Write it as reweight:red=0,1,2 or guidance=2,4."
        )
    if colon:
        known = registry.all_classes()
        if registry.plain_name(name) != "workflow":
            name = registry.named(name, known, "processor").__name__
        return {
            f"{name} {key}={text}": recipe.with_setting(name, key, value)
            for text, value in values.items()
        }
    if name in ("seed", "seeds"):
        raise SettingError("Seeds make the sheet's rows. Give them as --seeds 0-3.")
    if (key := name.replace("-", "_")) not in SWEEPABLE:
        raise SettingError(
            f"Cannot sweep {name!r}. {suggest(name, SWEEPABLE)} For a processor's setting, put its "
            "name first, as in piecewise:density=0.5,0.25."
        )
    return {f"{key}={text}": recipe.changed(**{key: value}) for text, value in values.items()}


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
    # A short run finds mistakes early, and keeps set-up out of the times.
    with warnings.catch_warnings(action="ignore"):  # so few steps can miss a processor's window
        warm_up = generate(pipe, [*recipes.values()][-1].changed(steps=WARM_UP_STEPS))
    with reading.using_options():
        return [x for seed in listed or [warm_up.recipe.seed] for x in _row(pipe, recipes, seed)]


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
        similarity = _similarity(columns[0].result if columns else result, result)
        figures = (*similarity, in_attention, seconds, ratio, peak)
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
        figures: dict[str, Any] = {
            name: statistics.fmean(getattr(each, name) for each in runs)
            for name in ("ssim", "attention_seconds", "seconds")
        }
        # Of the mean error, since that of one unchanged picture is infinite.
        error = statistics.fmean(10 ** (-each.psnr / 10) for each in runs)
        figures["psnr"] = -10 * math.log10(error) if error else math.inf
        figures["ratio"] = means[0].seconds / figures["seconds"] if means else 1.0
        figures["peak_bytes"] = max(each.peak_bytes or 0 for each in runs) or None
        means.append(dataclasses.replace(runs[0], **figures))
    return means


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


def _similarity(*results: Result) -> tuple[float, float]:
    """Return the PSNR over all frames of two results, and their mean SSIM (Wang et al., 2004)."""
    from skimage import metrics

    plain, other = ([x for output in each.outputs for x in output.frames] for each in results)
    if [each.size for each in plain] != [each.size for each in other]:
        raise SettingError("These runs differ in size or number, so they cannot be compared.")
    pairs = [(np.asarray(a), np.asarray(b)) for a, b in zip(plain, other, strict=True)]
    error = np.mean([metrics.mean_squared_error(*pair) for pair in pairs])
    psnr = 10 * math.log10(255**2 / error) if error else math.inf
    if min(plain[0].size) < SSIM_WINDOW:
        return psnr, math.nan
    ssims = [metrics.structural_similarity(*pair, channel_axis=-1) for pair in pairs]
    return psnr, float(np.mean(ssims))


def _overlays(result: Result) -> dict[str, list[Image.Image]]:
    return {
        label: result.strip(observer, label)
        for observer in result.recipe.processors
        if isinstance(observer, Observer) and observer.has_maps
        for label in observer.labels
    }


def table(columns: Sequence[Column]) -> str:
    """Return a text table with a line for each variant, averaged over the seeds."""
    seeds, columns = len(by_seed(columns)), averaged(columns)
    title = f"run, over {seeds} seeds" if seeds > 1 else "run"
    rows = [[title, *columns[0].figures()], *([c.label, *c.figures().values()] for c in columns)]
    rows[1][1:3] = "-", "-"
    return aligned_text(rows)


def sheets(columns: Sequence[Column]) -> list[Image.Image]:
    """Return a comparison image for each frame: a row of runs per seed, and rows of word maps."""
    seeds = by_seed(columns)
    rows = [row for each in seeds for row in _cells(each, names_seed=len(seeds) > 1)]
    clip = rows[0][0][1]
    longest = max(clip[0].width * len(rows[0]), clip[0].height * len(rows))
    if (shrink := -(-longest // SHEET_SIDE)) > 1:
        warnings.warn(
            f"The sheet shows the pictures at 1/{shrink} of their size. Compare fewer at once.",
            stacklevel=2,
        )
    return [
        sheet([[(label, frames[n].reduce(shrink)) for label, frames in row] for row in rows])
        for n in range(len(clip))
    ]


def _cells(
    columns: Sequence[Column], names_seed: bool
) -> list[list[tuple[str, list[Image.Image]]]]:
    """Lay out one seed's runs as rows of (caption, frames) cells for the comparison image.

    The first row has the outputs, and each further row has one word's attention maps. With
    `names_seed`, the outputs' captions state the seed.
    """
    blank = [Image.new("RGB", each.size, "white") for each in columns[0].result.strip()]
    captions = [_caption(column, is_plain=column is columns[0]) for column in columns]
    if names_seed:
        captions = [f"seed {columns[0].seed}: {caption}" for caption in captions]
    rows = [[(caption, c.result.strip()) for caption, c in zip(captions, columns, strict=True)]]
    for word in dict.fromkeys(word for column in columns for word in column.overlays):
        rows.append(
            [
                (f'map of "{word}"', c.overlays[word]) if word in c.overlays else ("", blank)
                for c in columns
            ]
        )
    return rows


def _caption(column: Column, is_plain: bool) -> str:
    figures = column.figures()
    similarity = "" if is_plain else "{PSNR}, SSIM {SSIM}\n"
    times = "attention {attention} of {total}"
    if not is_plain:
        times += f", {column.ratio:.2f}x"  # the sheet's font has no ×
    return f"{column.label}\n" + (similarity + times).format(**figures)


def save(columns: Sequence[Column], path: Path | None = None, inputs: Sequence[Path] = ()) -> Path:
    """Write the sheet or the side-by-side video with the last run's recipe. Return its path."""
    plain, last = columns[0].result, columns[-1].result
    seeds = "-".join(map(str, dict.fromkeys((plain.recipe.seed, last.recipe.seed))))
    stem = f"{naming.slug(plain.recipe.prompt or '')}-{seeds}-compare"
    return saving.save(last.showing(sheets(columns)), path, inputs=inputs, stem=stem)[0]
