"""What each processor must do on every family.

A processor without a trial, or a family without a case, fails `test_conformance.py`.
"""

import dataclasses
import functools
import importlib
import math
import pkgutil
import tempfile
from pathlib import Path

import diffattn
from diffattn import DeLeak, Emphasis, EntropyScale, Maps, Piecewise, Reweight
from diffattn.processors.sparse.learned import LayerTensors
from tests import naive, naive_sparse, tiny, trials
from tests.trials import FORCED, QUICK, WITH_ITSELF, WITH_TEXT, Trial, sparse

__all__ = ["FORCED", "QUICK", "sparse"]

ALL_FIVE = ["Reweight", "DeLeak", "EntropyScale", "Piecewise", "Maps"]
# What tests/families holds against stock runs on the pipelines of tests/tiny/newer.py.
ON_NEWER = [
    "DeLeak", "Emphasis", "HighResolution", "Maps", "NAG", "Piecewise", "RegionalPrompts",
    "Regions", "Reweight",
]  # fmt: skip
WORDS = ("cow", "horse", "spotted", "brown")


def trained(case, grid):
    """EntropyScale for a model that was trained at this grid, or one with as many tokens."""
    if case.trained_size and grid == case.trained_grid:
        return EntropyScale(trained_size=case.trained_size)
    return EntropyScale(trained_tokens=math.prod(grid))


_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def stored_file(method, name):
    """A file with the same numbers in every layer as the reference uses."""
    pipe, stored = tiny.shared_pipe(name), LayerTensors(method)
    parts = {
        part: model for part, model in pipe.components.items() if model in tiny.denoisers(pipe)
    }
    for part, model in parts.items():
        for path, module in naive.attention_modules(model):
            dim = module.inner_dim // module.heads
            stored.layers[f"{part}.{path}" if len(parts) > 1 else path] = {
                "BlockThreshold": {"thresholds": 4 * naive_sparse.thresholds()},
                "TopTheta": {"thresholds": naive_sparse.thresholds()},
                "SLA": naive_sparse.sla_weights(dim),
                "ReHyAt": naive_sparse.rehyat_weights(dim),
            }[method]
    stored.write(path := Path(_FOLDER.name, f"{method} {name}"))
    return path


def method(name, reference, file_setting=None, needs_video=False, **settings):
    def build(case, **changes):
        case_name = next(each for each in tiny.CASES if tiny.CASES[each].build is case.build)
        file = {file_setting: stored_file(name, case_name)} if file_setting else {}
        return getattr(diffattn, name)(**FORCED | settings | file | changes)

    neutral = functools.partial(build, warmup_steps=1)
    return Trial(WITH_ITSELF, build, {"method": reference}, neutral, needs_video=needs_video)


TRIALS = {
    "Reweight": Trial(
        WITH_TEXT,
        lambda _: Reweight({"spotted": 3, "brown": 0}),
        {"weights": {"spotted": 3, "brown": 0}},
        lambda _: Reweight({"cow": 1}),
    ),
    "Emphasis": Trial(
        WITH_TEXT,
        lambda _: Emphasis(weighting="attention"),
        {"weights": {"horse": 4}},
        lambda _: Emphasis(),
        lambda prompt: prompt.replace("horse", "(horse:4)"),
    ),
    "DeLeak": Trial(
        WITH_TEXT,
        lambda _: DeLeak(WORDS[:2], smoothing=0, exclusive=True),
        {"entities": WORDS[:2]},
        lambda _: DeLeak(WORDS[:2], strength=1, image_text=False),
    ),
    "EntropyScale": Trial(
        WITH_ITSELF,
        lambda case: trained(case, case.trained_grid),
        {"entropy_power": 0.5},
        lambda case: trained(case, case.grid),
    ),
    "Piecewise": Trial(
        WITH_ITSELF, lambda _: sparse(), {"density": 0.25}, lambda _: Piecewise(1, min_tokens=0)
    ),
    "Maps": Trial(WITH_TEXT, lambda _: Maps(WORDS), {"mapped": WORDS}, lambda _: Maps(WORDS)),
}
STACKED = list(TRIALS)
# Each of these takes Piecewise's place.
METHODS = {
    "BlockSparse": method("BlockSparse", naive_sparse.top_k, density=0.25),
    "Rettention": method("Rettention", naive_sparse.rettention, density=0.25, refresh_every=3),
    "Rectified": method("Rectified", naive_sparse.rectified),
    "BlockThreshold": method("BlockThreshold", naive_sparse.block_threshold, "calibration"),
    "TopTheta": method("TopTheta", naive_sparse.top_theta, "calibration"),
    "TokenPrune": method("TokenPrune", naive_sparse.token_prune),
    "SLA": method("SLA", naive_sparse.sla, "checkpoint", density=0.25),
    "ReHyAt": method("ReHyAt", naive_sparse.rehyat, "checkpoint", True, chunk=1, overlap=1),
}
METHODS["Delta"] = Trial(
    WITH_ITSELF,
    lambda case: [METHODS["BlockSparse"].active(case), diffattn.Delta(stride=naive_sparse.BLOCK)],
    {"method": naive_sparse.with_delta(naive_sparse.top_k)},
    lambda case: [METHODS["BlockSparse"].neutral(case), diffattn.Delta()],
)
TRIALS |= METHODS
# Those of tests/trials/. "Name variant" is a further trial of Name.
FOUND = {
    name: trial
    for module in pkgutil.iter_modules(trials.__path__)
    for name, trial in importlib.import_module(f"{trials.__name__}.{module.name}").TRIALS.items()
}
EVERY_TRIAL = TRIALS | FOUND


def listed(processors):
    return processors if isinstance(processors, list) else [processors]


@functools.cache
def kinds_of(name):
    model = tiny.denoiser(tiny.shared_pipe(name))
    return {tiny.CASES[name].kind(path) for path, _ in naive.attention_modules(model)}


def refusal(name, trial):
    """The pattern of the error that it must give on this case, or None where it must work."""
    if reason := trial.refused(name):
        return reason
    if not trial.kinds & kinds_of(name) or (trial.needs_video and tiny.CASES[name].grid[0] == 1):
        return r"needs .*(linear|no text|video model)"
    return None


def fitting(name, among=TRIALS):
    """The processors that must work on this case. The others must be refused."""
    return [processor for processor, trial in among.items() if not refusal(name, trial)]


def stack_of(case, names):
    """The processors, their reference, and the markup that they expect in a prompt."""
    chosen, reference = [EVERY_TRIAL[name] for name in names], naive.Stack()
    for trial in chosen:
        weights = reference.weights | trial.reference.get("weights", {})
        hooks = (*reference.hooks, *trial.reference.get("hooks", ()))
        fields = {**trial.reference, "weights": weights, "hooks": hooks}
        reference = dataclasses.replace(reference, **fields)

    def marked_up(prompt):
        if isinstance(prompt, list):
            return [*map(marked_up, prompt)]
        return functools.reduce(lambda text, trial: trial.markup(text), chosen, prompt)

    return [each for trial in chosen for each in listed(trial.active(case))], reference, marked_up
