"""What `Piecewise` adds to its kernel: a budget across layers, a report, and defaults."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import diffattn
from benchmarks import rig
from benchmarks.tensors import Sample
from diffattn import BlockSparse, DiffAttnError, Piecewise, Recipe
from diffattn.extend import SparseCall
from tests import FROZEN, tiny
from tests.checks import distance
from tests.command import command, pixels  # noqa: F401
from tests.kernels.test_adaptive import smooth

RELEASED = FROZEN / "batch-1-sparse"


def layers(*noise, grid=(1, 32, 32)):
    """One layer for each amount of noise, which makes attention harder to approximate."""
    tensors = (smooth(torch.Size(grid).numel(), [0.5, 1]) for _ in noise)
    return [
        Sample("", q + n * torch.randn_like(q), k + n * torch.randn_like(k), v, grid)
        for n, (q, k, v) in zip(noise, tensors, strict=True)
    ]


def errors(samples, method, steps):
    outs, report = rig.run_layers(samples, [method], steps)
    exact = (F.scaled_dot_product_attention(*s[1:4]) for s in samples)
    return [*map(distance, outs, exact)], report.entries[0]


def test_later_steps_give_hard_layers_the_density_that_easy_ones_do_not_need():
    samples, method = layers(0, 0, 1), Piecewise(0.25, **rig.EVERYWHERE)
    (first, _), (second, entry) = (errors(samples, method, steps) for steps in (1, 2))
    assert second[0] > first[0]
    assert sum(second) < 0.8 * sum(first)
    assert entry.density == pytest.approx(0.25, abs=0.002)


def test_a_tolerance_is_held_in_every_layer_and_reported():
    found, entry = errors(layers(0.6, 0.8, 1), Piecewise(tolerance=0.05, **rig.EVERYWHERE), 1)
    assert all(0.5 * 0.05 < each < 1.25 * 0.05 for each in found)
    assert entry.error == pytest.approx(sum(found) / 3, rel=0.3)
    assert entry.density < 0.7


def test_a_tolerance_replaces_even_a_density_of_1():
    assert errors(layers(0), Piecewise(1, tolerance=0.05, **rig.EVERYWHERE), 1)[1].density < 0.2


@pytest.mark.parametrize("other", [{"variant": "pisa"}, {"refine": False}, {"adaptive": False}])
def test_a_tolerance_with_another_method_is_refused_at_once(other):
    with pytest.raises(DiffAttnError, match="needs the default method"):
        Piecewise(tolerance=0.05, **other)


@pytest.mark.parametrize("cls", [Piecewise, BlockSparse, diffattn.Rectified, diffattn.TokenPrune])
def test_every_sparse_run_reports_its_error_and_density_unasked(cls):
    with diffattn.attach(pipe := tiny.shared_pipe("wan"), cls(min_tokens=0)) as run:
        tiny.CASES["wan"].run(pipe)
    (entry,) = run.report().entries
    assert entry.error > 0
    assert f"{entry.error:.1%} on the checked rows, at a density of {entry.density:.3f}" in str(
        run.report()
    )


@pytest.mark.parametrize("settings", [{}, {"tolerance": 0.05}], ids=str)
@pytest.mark.parametrize("name", ["sd", "flux"])
def test_it_stacks_with_a_method_that_attends_twice_and_checks_only_the_call(
    name, settings, monkeypatch
):
    checks, audit = [], SparseCall._audit
    monkeypatch.setattr(SparseCall, "_audit", lambda *given: checks.append(audit(*given)))
    sparse = Piecewise(min_tokens=0, check_rows=8, **settings)
    with diffattn.attach(pipe := tiny.shared_pipe(name), sparse, diffattn.NAG("dark")) as run:
        assert tiny.CASES[name].run(pipe).isfinite().all()
    assert len(checks) == sum(run.report().entries[0].backends.values())


@pytest.mark.parametrize("grid", [(1, 52, 76), (1, 76, 52), (1, 48, 84), (1, 40, 96)])
def test_the_usual_sizes_of_a_megapixel_are_sparse_by_default(grid):
    assert errors(layers(0, grid=grid), Piecewise(), 1)[1].density == pytest.approx(1 / 8, abs=0.01)


@pytest.mark.parametrize("output", sorted(RELEASED.glob("out/*.png")), ids=lambda path: path.stem)
def test_an_output_of_the_equal_budget_replays_with_it(output):
    recipe, stored = Recipe.read(output), pixels(output).astype(int)
    (method,) = recipe.processors
    assert (method.adaptive, method.refine, method.regroup_every) == (False, True, 4)
    anew = recipe.changed(processors=[Piecewise(min_tokens=0)])
    replayed, other = (abs(stored - each.run("cpu").frames[0]).mean() for each in (recipe, anew))
    assert replayed < other / 20


@pytest.mark.parametrize(
    "given", [("--use", "piecewise:min_tokens=0"), ("--recipe", "stored.yaml")]
)
def test_a_batch_that_was_made_with_earlier_defaults_resumes(diffattn, given):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    before = {*Path("out").glob("*.png")}
    assert "found 2 already made" in diffattn("batch", "prompts.csv", "--out", "out", *given)[1]
    assert {*Path("out").glob("*.png")} == before


def test_heads_too_wide_for_the_native_kernels_run_on_torch():
    q, k, v = torch.randn(3, 1, 1, 256, 320)
    method = BlockSparse(density=0.5, **rig.EVERYWHERE)
    (out, expected) = (
        rig.run(Sample("", q, k, v, (1, 16, 16)), [each])[0]
        for each in (method, method.model_copy(update={"backend": "torch"}))
    )
    assert torch.equal(out, expected)
