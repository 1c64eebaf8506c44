"""The report's account of what sparse attention gained. No test here depends on a clock."""

import dataclasses
import re

import pytest

import diffattn
from diffattn.extend import Report
from diffattn.jobs import compare
from diffattn.recipe.model import Recipe
from diffattn.timing import Calls, Speed, speed_of
from tests import tiny
from tests.trials import sparse


def speed(dense, sparse, rest, backend="cpu"):
    return speed_of([Calls(5000, dense, sparse, backend)], sum(dense + sparse) + rest, 2**30)


def test_the_ratio_counts_sparse_calls_at_the_dense_price_and_leaves_out_setting_up():
    found = speed([9, 1], [7, *[0.25] * 7], rest=2)
    assert found == Speed(pytest.approx(10 / 12), pytest.approx(12 / 6), 2**30, None)
    assert str(found) == (
        "Attention is 83% of a step; denoising ran at 2.00× the dense speed; peak memory 1.00 GiB."
    )


@pytest.mark.parametrize(
    ("found", "reason"),
    [
        (speed([1] * 2, [0.2] * 8, rest=190), "attention takes only 5% of the time"),
        (speed([1] * 19, [0.2], rest=2), "95% of attention stayed dense"),
        (speed([1] * 2, [1.25] * 8, rest=2), "5,000 tokens a sparse call runs at 0.80×.*density"),
        (speed([1] * 2, [2] * 8, rest=2, backend="torch"), "slow torch backend"),
        (speed([1] * 10, [], rest=2), "every attention call stayed dense"),
    ],
)
def test_a_small_gain_is_explained(found, reason):
    assert found.ratio < 1.1
    assert re.search(f"Little is gained, since .*{reason}", str(found))


def test_no_ratio_is_made_up_without_a_dense_call():
    assert speed([], [1, 1], rest=2) == Speed(0.5, None, 2**30, None)


@pytest.mark.parametrize("processor", [sparse(), sparse(during=(0.5, 1)), diffattn.Piecewise()])
def test_a_generation_with_a_sparse_method_reports_its_speed(family, processor):
    case, pipe = family
    with diffattn.attach(pipe, processor) as run:
        case.run(pipe)
    found = run.report().speed
    assert 0 < found.attention_share < 1
    assert found.ratio > 0
    assert str(found) in str(run.report())
    if processor.min_tokens:
        assert (found.ratio, found.reason) == (1, "every attention call stayed dense")


def test_other_generations_report_none():
    with diffattn.attach(pipe := tiny.shared_pipe("sd"), diffattn.Reweight({"cow": 2})) as run:
        tiny.CASES["sd"].run(pipe)
    assert run.report().speed is None


def test_compare_gives_the_figures_and_explains_only_a_small_gain():
    recipe = Recipe(prompt="a red circle", steps=2, processors=["piecewise"])
    plain, column = compare.compare(diffattn.load("demo:dit", "cpu"), compare.variants(recipe))
    assert column.ratio == plain.seconds / column.seconds
    assert re.search("share +total +speed +peak memory", compare.table([plain, column]))
    slow, fast = (dataclasses.replace(column, ratio=ratio) for ratio in (1.09, 1.1))
    assert compare.why_no_faster(slow, plain) == "every attention call stayed dense"
    assert compare.why_no_faster(fast, plain) is compare.why_no_faster(plain, plain) is None

    result = dataclasses.replace(slow.result, report=Report((), Speed(0.5, None, None, None)))
    slow = dataclasses.replace(slow, result=result, attention_seconds=1)
    for seconds, reason in [((4, 100), "only 4% of the time"), ((0.9, 1), "ran at 0.90×")]:
        timed = dataclasses.replace(plain, attention_seconds=seconds[0], seconds=seconds[1])
        assert reason in compare.why_no_faster(slow, timed)
