"""Under torch.compile: one graph, whatever the step."""

import pytest
import torch

import diffattn
from diffattn import DeLeak, Reweight
from tests import conformance, tiny
from tests.checks import attached, before_and_after, distance
from tests.conformance import ALL_FIVE


def wrapped(pipe, **options):
    name = "unet" if hasattr(pipe, "unet") else "transformer"
    setattr(pipe, name, torch.compile(getattr(pipe, name), **options))


def in_place(pipe, **options):
    tiny.denoiser(pipe).compile(**options)


def by_block(pipe, **options):
    tiny.denoiser(pipe).compile_repeated_blocks(**options)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@before_and_after
@pytest.mark.parametrize(
    ("name", "how"),
    [("flux", wrapped), ("cogvideox", in_place), ("wan", by_block), ("sd", by_block)],
)
def test_it_compiles_whole_and_once(name, how, is_first):
    case = tiny.CASES[name]
    pipe, graphs = case.pipe(), []
    processors = [*conformance.stack_of(case, ALL_FIVE)[0], Reweight({"cow": 5}, during=(0.3, 0.6))]
    stock = case.run(pipe)
    with diffattn.attach(pipe, *processors):
        eager = case.run(pipe)

    def switch_on(pipe):
        how(pipe, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)

    with attached(pipe, processors, switch_on, is_first):
        assert distance(case.run(pipe), eager) < 1e-5
        compiled = len(graphs)
        case.run(pipe, "the brown cow beside a spotted horse", num_inference_steps=9)
    assert len(graphs) == compiled == 1 + (name == "sd")  # its blocks have two sizes
    if is_first:
        assert distance(case.run(pipe), stock) < 1e-5


def test_inductor_gives_the_eager_result():
    case = tiny.CASES["wan"]
    pipe = case.pipe()
    with diffattn.attach(
        pipe, Reweight({"cow": 5}, during=(0, 0.5)), DeLeak(["cow", "horse"], preset="compact")
    ):
        eager = case.run(pipe)
        by_block(pipe, fullgraph=True)
        assert distance(case.run(pipe), eager) < 1e-4
