"""A bare denoiser's passes each keep their own state, also when checkpointing repeats them."""

import dataclasses
import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import diffattn
from diffattn import DeLeak, DiffAttnError, EntropyScale, Maps, Piecewise, Regions, Reweight
from diffattn.extend import Processor, Scale
from tests import conformance, tiny
from tests.checks import distance
from tests.conformance import FORCED, METHODS

CASE, STEPS = tiny.CASES["cogvideox"], 16
STACKS = {
    **{name: functools.partial(trial.active, CASE) for name, trial in METHODS.items()},
    "Piecewise": lambda: Piecewise(0.25, check_rows=8, **FORCED),
    "Piecewise pisa": lambda: Piecewise(0.25, variant="pisa", **FORCED),
    "Piecewise tolerance": lambda: Piecewise(tolerance=0.2, **FORCED),
    "Reweight": lambda: Reweight({3: 5}, during=(0.3, 0.6)),
    "DeLeak": lambda: DeLeak([3, 7], preset="compact"),
    "DeLeak paper": lambda: DeLeak([3, 7], smoothing=0, exclusive=True, gather=(0, 0.35)),
    "Regions": lambda: Regions({3: (0, 0, 0.5, 1), 7: (0.5, 0, 1, 1)}),
    "stack": lambda: [
        Reweight({3: 5}),
        DeLeak([3, 7], preset="compact"),
        EntropyScale(),
        Piecewise(0.25, **FORCED),
        Maps([3]),
    ],
}


def new_model():
    return tiny.denoiser(CASE.pipe()).requires_grad_()


def sample(seed, step=0):
    """The inputs of one sample, whose latents drift a little from step to step."""
    generator = torch.Generator().manual_seed(seed)
    latents, drift = torch.randn(2, 1, 3, 4, 6, 10, generator=generator)
    text = torch.randn(1, 12, 16, generator=generator)
    return latents + 0.2 * step * drift, text, torch.tensor([9])


def trained(model, processors, backward=torch.Tensor.backward):
    """The gradients and the report after three steps of one sample, and three other samples."""
    with diffattn.attach(model, *conformance.listed(processors)) as run:
        loss = 0
        for seed, step in [(0, 4), (0, 5), (0, 6), (1, 6), (2, 0), (3, 9)]:
            run.set_step(step, STEPS)
            loss = loss + model(*sample(seed, step)).sample.square().mean()
        backward(loss)
    gradients = torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])
    return gradients, [dataclasses.replace(each, seconds=0) for each in run.report().entries]


@pytest.mark.parametrize("name", STACKS)
def test_checkpointing_changes_neither_gradients_nor_report(name):
    expected, report = trained(new_model(), STACKS[name]())
    (model := new_model()).enable_gradient_checkpointing()
    gradients, checkpointed = trained(model, STACKS[name]())
    assert distance(gradients, expected) < 1e-6 < distance(trained_plain(), expected) / 100
    assert checkpointed == report


@functools.cache
def trained_plain():
    return trained(new_model(), [])[0]


def test_checkpointing_keeps_a_guided_unets_gradients():
    unet, results = tiny.CASES["sd"].pipe().unet, []
    latents = torch.randn(2, 4, 8, 12, requires_grad=True)
    text = torch.randn(2, 12, unet.config.cross_attention_dim)
    for switch in (unet.disable_gradient_checkpointing, unet.enable_gradient_checkpointing):
        switch()
        with diffattn.attach(unet, *STACKS["stack"]()) as run:
            x = latents
            for step in (4, 5, 6):  # through the sampling loop
                run.set_step(step, STEPS, ("negative", "positive"))
                x = x - 0.1 * unet(x, 9, text).sample
            results += torch.autograd.grad(x.square().sum(), latents)
    assert distance(*results) < 1e-6


def reentrant(model):
    model.enable_gradient_checkpointing(functools.partial(checkpoint, use_reentrant=True))


def wrapped_blocks(model):
    for n, block in enumerate(model.transformer_blocks):
        model.transformer_blocks[n] = checkpoint_wrapper(block)


def compiled_blocks(model):
    torch.compiler.reset()
    model.enable_gradient_checkpointing()
    model.transformer_blocks[1].compile(backend="eager")


def twice_on_another_thread(loss):
    with ThreadPoolExecutor(1) as pool:  # as autograd does on a GPU
        for _ in range(2):
            pool.submit((loss / 2).backward, retain_graph=True).result()


@pytest.mark.parametrize("switch_on", [reentrant, wrapped_blocks, compiled_blocks])
def test_torchs_other_ways_of_checkpointing_work_on_any_thread(switch_on):
    expected, _ = trained(new_model(), STACKS["stack"]())
    switch_on(model := new_model())
    assert distance(trained(model, STACKS["stack"](), twice_on_another_thread)[0], expected) < 1e-5


def test_a_recomputation_adds_nothing_to_the_maps():
    (model := new_model()).enable_gradient_checkpointing()
    with diffattn.attach(model, maps := Maps([3], per="layer")):
        out = model(*sample(0)).sample
        before = maps[3], maps.split(3)
        out.sum().backward()
    assert all(map(torch.equal, before, (maps[3], maps.split(3))))


def test_a_backward_pass_after_detaching_is_refused_only_with_checkpointing():
    model = new_model()
    with diffattn.attach(model, Reweight({3: 5})):
        kept = model(*sample(0)).sample.sum()
        model.enable_gradient_checkpointing()
        dropped = model(*sample(0)).sample.sum()
    kept.backward()
    with pytest.raises(DiffAttnError, match="while attached"):
        dropped.backward()


def test_a_checkpoint_around_the_whole_denoiser_is_refused():
    model = new_model()
    with diffattn.attach(model, Reweight({3: 5})):
        loss = checkpoint(model, *sample(0), use_reentrant=False).sample.sum()
        with pytest.raises(DiffAttnError, match="checkpoint its blocks"):
            loss.backward()


class _Counting(Processor):
    def start(self):
        return torch.ones(())

    def edits(self, call):
        yield Scale(float(call.state.add_(1)))


def test_state_that_is_changed_in_place_is_refused():
    (model := new_model()).enable_gradient_checkpointing()
    with diffattn.attach(model, _Counting()), pytest.raises(DiffAttnError, match="in place"):
        model(*sample(0)).sample.sum().backward()


def test_what_was_kept_for_a_pass_goes_with_its_graph():
    seen = []

    class _Keeping(Processor):
        def start(self):
            return []

        def edits(self, call):
            call.state.extend([call.attention.q.sum(), kept := torch.zeros(1)])
            seen.append(weakref.ref(kept))
            return ()

    (model := new_model()).enable_gradient_checkpointing()
    with diffattn.attach(model, _Keeping()):
        model(*sample(0))
        gc.collect()
        assert seen[0]() is not None
        model(*sample(1))
        gc.collect()
        assert seen[0]() is None


@torch.no_grad()
def last_output(name, *passes):
    model = tiny.denoiser(tiny.shared_pipe("cogvideox"))
    with diffattn.attach(model, STACKS[name]()) as run:
        for step, inputs in passes:
            run.set_step(step, STEPS)
            out = model(*inputs).sample
    return out


@pytest.mark.parametrize("name", ["Piecewise", "Rettention", "DeLeak paper"])
def test_state_goes_on_to_a_samples_next_step_and_nowhere_else(name):
    first, (latents, text, time) = (4, sample(0, 4)), sample(0, 5)
    other_latents, other_text, _ = sample(1, 5)
    for step, inputs, is_reused in [
        (5, (latents, text, time), True),
        (4, (latents, text, time), False),
        (7, (latents, text, time), False),
        (5, (other_latents, text, time), False),
        (5, (latents, other_text, time), False),
    ]:
        alone, after = last_output(name, (step, inputs)), last_output(name, first, (step, inputs))
        assert torch.equal(after, alone) != is_reused


@torch.no_grad()
def test_branches_that_run_in_turn_belong_to_one_generation():
    model = tiny.denoiser(tiny.shared_pipe("cogvideox"))
    with diffattn.attach(model, STACKS["Piecewise"]()) as run:
        for step in (4, 5, 6):
            for seed, branch in enumerate(["positive", "negative"]):
                run.set_step(step, STEPS, [branch])
                model(sample(0, step)[0], *sample(seed)[1:])
    assert run.report().entries[0].steps == (4, 5, 6)
