"""Processors on stock pipelines, against the naive float64 implementation."""

import dataclasses

import pytest

import diffattn
from diffattn import DeLeak, Emphasis, EntropyScale, Maps, Reweight
from diffattn.core.executor import execute
from diffattn.kernels.planning.selection import GROUPED
from tests import naive, tiny
from tests.checks import check, distance, orders_formed
from tests.conformance import sparse
from tests.kernels.conftest import settings_of


def all_five(case):
    return [
        Reweight({"spotted": 3, "brown": 0}),
        DeLeak(["cow", "horse"], smoothing=0, exclusive=True),
        EntropyScale(trained_size=case.trained_size),
        sparse(),
        Maps(["cow", "horse", "spotted", "brown"]),
    ]


def all_five_naive():
    words = ("cow", "horse", "spotted", "brown")
    return naive.Stack(
        {"spotted": 3, "brown": 0},
        entities=words[:2],
        entropy_power=0.5,
        density=0.25,
        mapped=words,
    )


def test_all_five_together(family):
    case, pipe = family
    together = check(family, all_five(case), all_five_naive())
    for left_out in range(4):
        with diffattn.attach(pipe, *(p for n, p in enumerate(all_five(case)) if n != left_out)):
            assert distance(case.run(pipe), together) > 2e-5


@pytest.mark.parametrize("variant", GROUPED)
def test_all_five_together_in_blocks_formed_by_content(family, variant):
    case, pipe = family
    processors = all_five(case)
    processors[3] = sparse("grouped", regroup_every=1, **settings_of(variant))
    with orders_formed() as orders, diffattn.attach(pipe, *processors):
        case.run(pipe)
    assert len({str(each) for each in orders}) > 1
    reference = dataclasses.replace(all_five_naive(), variant=variant, orders=iter(orders))
    check(family, processors, reference)


def test_the_order_of_processors_does_not_matter(family):
    case, pipe = family
    with diffattn.attach(pipe, *all_five(case)):
        forwards = case.run(pipe)
    with diffattn.attach(pipe, *reversed(all_five(case))):
        assert distance(case.run(pipe), forwards) < 1e-6


@pytest.mark.parametrize("folding_ratio", [0, 100], ids=["key split", "mask"])
def test_reweight(family, folding_ratio, monkeypatch):
    monkeypatch.setattr(execute, "FOLDING_RATIOS", {"cpu": folding_ratio})
    weights = {"horse": 4, "spotted cow": 0.5, "cow": 3, "and": 0}
    check(
        family,
        [Reweight(weights), Maps(["horse", "a"])],
        naive.Stack(weights, mapped=("horse", "a")),
    )


def test_reweight_without_renormalising(family):
    processors = [Reweight({"cow": 3}, renormalize=False), Maps(["cow"])]
    check(family, processors, naive.Stack({"cow": 3}, renormalize=False, mapped=("cow",)))


def test_pasta_steers_chosen_heads(family):
    stack = naive.Stack({"cow": 1}, others=0.01, heads=(1,))
    check(family, [Reweight({"cow": 1}, others=0.01, heads=[1])], stack, [tiny.PROMPT, "a cat"])


def test_reweight_in_the_negative_prompt(family):
    check(
        family,
        [Reweight({"dark": 5}, branch="negative")],
        naive.Stack(negative_weights={"dark": 5}),
    )


def test_emphasis_in_both_prompts(family):
    marked_up = {
        "prompt": "a (spotted (cow:2):1.5) and a brown (horse:0.2)",
        "negative_prompt": "(blurry:3) dark",
    }
    stack = naive.Stack({"spotted": 1.5, "cow": 3, "horse": 0.2}, {"blurry": 3})
    check(family, [Emphasis(weighting="attention")], stack, marked_up=marked_up)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"image_image": True},
        {"image_image": True, "heads": (1,), "strength": 2, "exclusive": False},
    ],
)
def test_deleak_with_three_entities(family, settings, monkeypatch):
    monkeypatch.setattr("diffattn.kernels.dense.CHUNK_ELEMENTS", 300)
    entities = ("cow", "horse", "cat")
    stack = naive.Stack(entities=entities, mapped=("cat",), **settings)
    check(
        family,
        [DeLeak(entities, **{"smoothing": 0, "exclusive": True} | settings), Maps("cat")],
        stack,
        "a cow beside a horse and a cat",
    )


@pytest.mark.parametrize(("form", "power"), [("sqrt", 0.5), ("ssmax", 1.0)])
def test_entropy_scale(family, form, power):
    case, _ = family
    is_recorded = case not in (tiny.CASES["flux"], tiny.CASES["wan"])
    processor = EntropyScale(form=form, trained_size=None if is_recorded else case.trained_size)
    check(family, [processor], naive.Stack(entropy_power=power))


def test_piecewise_on_the_torch_backend(family):
    check(family, [sparse(backend="torch")], naive.Stack(density=0.25))
