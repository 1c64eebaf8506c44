"""Requests on several threads share one model's weights, and each gets what it gets alone."""

import asyncio
import copy
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import peft
import pytest
import torch

import diffattn
from diffattn import (
    JEDI,
    NAG,
    DeLeak,
    DiffAttnError,
    Emphasis,
    HighResolution,
    Maps,
    Recipe,
    RegionalPrompts,
    Reweight,
    families,
)
from tests import tiny
from tests.checks import distance, snapshot
from tests.trials import QUICK, sparse

THREADS, REQUESTS = 8, int(os.environ.get("DIFFATTN_REQUESTS", 48))
WAIT = 120  # seconds, after which a thread counts as stuck
LEFT = (0, 0, 0.5, 1)


class _Failing(Reweight):
    def edits(self, call):
        if call.step == 1:
            raise DiffAttnError("it failed")
        return super().edits(call)


# Each kind gives its processors, and arguments of the call.
KINDS = {
    "no processors": lambda: ([], {}),
    "words": lambda: ([Reweight({"cow": 5}), Maps(["horse"])], {}),
    "one layer": lambda: ([Reweight({"horse": 0}, layers=0)], {}),
    "markup": lambda: (
        [Emphasis(grammar="a1111")],
        {"prompt": "a (cow:3) beside a [horse:cow:0.5]"},
    ),
    "long prompt": lambda: ([Reweight({"cow": 3})], {"prompt": "a cow, " + "a brown horse, " * 9}),
    "sparse": lambda: ([sparse("grouped"), DeLeak(["cow", "horse"], preset="compact")], {}),
    "stochastic": lambda: ([Reweight({"cow": 2})], {}),
    "side passes": lambda: ([NAG("brown")], {}),
    "gradients": lambda: ([JEDI(["cow", "horse"])], {}),
    "positions": lambda: ([HighResolution(until=1)], {"height": 32, "width": 32}),
    "lora": lambda: ([RegionalPrompts({"a cat <lora:style:3>": LEFT})], {}),
    "missing word": lambda: ([Reweight({"zebra": 2})], {}),
    "failing": lambda: ([_Failing({"cow": 2})], {}),
}


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(before)


def own_pipe(base, scheduler=None):
    pipe = type(base)(**base.components | {"scheduler": scheduler or copy.deepcopy(base.scheduler)})
    pipe.set_progress_bar_config(disable=True)
    return pipe


def stochastic():
    return diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)


def with_lora(name):
    pipe = tiny.CASES[name].pipe()
    settings = peft.LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False)
    tiny.denoiser(pipe).add_adapter(settings, "style")
    return pipe


def in_threads(work, items):
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(work, items, timeout=WAIT * (1 + len(items) // 50)))


def test_mixed_requests_each_get_what_they_get_alone_and_leave_nothing_behind():
    bases = {name: with_lora(name) for name in ("sd3", "flux")}

    def serve(request):
        name, kind, seed = request
        (processors, arguments), case = KINDS[kind](), tiny.CASES[name]
        pipe = own_pipe(bases[name], stochastic() if kind == "stochastic" else None)
        arguments |= {"generator": torch.Generator().manual_seed(seed), **QUICK}
        try:
            with diffattn.attach(pipe, *processors) as run:
                out = case.run(pipe, **arguments)
        except DiffAttnError as error:
            return str(error)
        maps = [each["horse"].tolist() for each in processors if isinstance(each, Maps)]
        return out.tolist(), maps, [(x.layers, x.steps, x.backends) for x in run.report().entries]

    def held(pipe):
        is_trained = [each.requires_grad for each in pipe.transformer.parameters()]
        return snapshot(pipe), is_trained, {*vars(pipe.tokenizer)}

    kinds = [(name, kind) for name in bases for kind in KINDS]
    requests = [(*kinds[n % len(kinds)], n // 200) for n in range(REQUESTS)]
    random.Random(0).shuffle(requests)
    before = [*map(held, bases.values())]
    alone = {request: serve(request) for request in dict.fromkeys(requests)}
    failed = {kind for (_, kind, _), result in alone.items() if isinstance(result, str)}
    assert failed == {"missing word", "failing"}, [x for x in alone.values() if isinstance(x, str)]
    results = in_threads(serve, requests)
    assert [x for x, result in zip(requests, results, strict=True) if result != alone[x]] == []
    assert [*map(held, bases.values())] == before


def in_lockstep(case, base, stacks):
    """Run a request for each stack, all of which are in the same step at the same time."""
    barrier = threading.Barrier(len(stacks), timeout=WAIT)

    def wait(_pipe, _step, _time, tensors):
        barrier.wait()
        return tensors

    def serve(stack):
        with diffattn.attach(pipe := own_pipe(base), *stack):
            return case.run(pipe, callback_on_step_end=wait, **QUICK)

    async def gathered():
        return await asyncio.gather(*(asyncio.to_thread(serve, each) for each in stacks))

    return asyncio.run(gathered())


@pytest.mark.parametrize("is_in_place", [False, True])
def test_asyncio_tasks_share_a_compiled_denoiser_without_compiling_it_again(is_in_place):
    torch.compiler.reset()
    case, graphs = tiny.CASES["flux"], []
    base, stacks = (
        case.pipe(),
        [[Reweight({"cow": 5})], [DeLeak(["cow", "horse"], preset="compact")], [sparse()]],
    )
    expected = [in_lockstep(case, base, [stack])[0] for stack in stacks]
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    if is_in_place:
        base.transformer.compile(**options)
    else:
        base.transformer = torch.compile(base.transformer, **options)
    in_lockstep(case, base, stacks[:1])
    assert max(map(distance, in_lockstep(case, base, stacks), expected)) < 1e-5
    assert len(graphs) == 1


def test_an_unknown_model_is_probed_while_others_use_it(monkeypatch):
    case, stacks = tiny.CASES["wan"], [[Reweight({"cow": weight})] for weight in (0, 2, 5)]
    expected = [in_lockstep(case, tiny.shared_pipe("wan"), [stack])[0] for stack in stacks]
    monkeypatch.delitem(families.FAMILIES, "WanTransformer3DModel")
    assert max(map(distance, in_lockstep(case, case.pipe(), stacks), expected)) < 1e-5


def test_a_pipeline_without_processors_never_sees_a_regions_lora():
    case, base, seen = tiny.CASES["sd3"], with_lora("sd3"), []
    stock = case.run(base, **QUICK)

    class _Pausing(RegionalPrompts):
        def _draw(self, *arguments):
            seen.extend(in_threads(lambda pipe: case.run(pipe, **QUICK), [own_pipe(base)]))
            return super()._draw(*arguments)

    with diffattn.attach(base, _Pausing({"a cat <lora:style:3>": LEFT})):
        case.run(base, num_inference_steps=1)
    assert seen
    assert all(torch.equal(each, stock) for each in seen)


def test_a_regions_lora_compiles_whole():
    torch.compiler.reset()
    case, pipe = tiny.CASES["flux"], with_lora("flux")
    with diffattn.attach(pipe, RegionalPrompts({"a cat <lora:style:3>": LEFT})):
        eager = case.run(pipe, num_inference_steps=1)
        pipe.transformer.compile_repeated_blocks(backend="eager", fullgraph=True)
        assert distance(case.run(pipe, num_inference_steps=1), eager) < 1e-5


def test_pipelines_that_share_a_scheduler_take_turns():
    case, base = tiny.CASES["flux"], tiny.shared_pipe("flux")

    def serve(steps):
        with diffattn.attach(pipe := own_pipe(base, base.scheduler), Reweight({"cow": 5})):
            return case.run(pipe, num_inference_steps=steps)

    assert all(map(torch.equal, in_threads(serve, [2, 3, 4, 5]), map(serve, [2, 3, 4, 5])))


def test_recipes_with_a_stochastic_sampler_take_turns():
    base = tiny.shared_pipe("flux")

    def serve(seed):
        recipe = Recipe(prompt=tiny.PROMPT, seed=seed, steps=3, size=(16, 16))
        return recipe.run(pipe=own_pipe(base, stochastic())).frames[0].tobytes()

    alone = [*map(serve, range(4))]
    assert len({*alone}) == 4
    assert in_threads(serve, range(4)) == alone
