"""Attaching and detaching, on pipelines and on bare denoisers."""

import copy
import dataclasses
import gc
import inspect
import pickle
import threading

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import AttnProcessor2_0

import diffattn
from diffattn import DeLeak, DiffAttnError, EntropyScale, Maps, Piecewise, Rettention, Reweight
from tests import tiny
from tests.checks import snapshot
from tests.kernels.conftest import DEVICES
from tests.trials import sparse

SD = tiny.CASES["sd"]


def test_maps_do_not_change_the_output_of_other_processors(family):
    case, pipe = family
    stack = [DeLeak(["cow", "horse"], preset="compact"), Piecewise(0.25, min_tokens=0)]
    with diffattn.attach(pipe, *stack):
        alone = case.run(pipe)
    with diffattn.attach(pipe, *stack, Maps(["spotted"])):
        assert torch.equal(case.run(pipe), alone)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_the_pipeline_is_as_it_was_after_an_error_inside_attention(family, error):
    case, pipe = family
    stock, before = case.run(pipe), snapshot(pipe)

    class Failing(Reweight):
        def edits(self, call):
            if call.step == 2:
                raise error
            return super().edits(call)

    with pytest.raises(error), diffattn.attach(pipe, Failing({"cow": 5})):
        case.run(pipe)
    assert snapshot(pipe) == before
    assert torch.equal(case.run(pipe), stock)


def test_calls_do_not_inherit_state(family):
    case, pipe = family

    def abort(*_):
        raise KeyboardInterrupt

    maps = Maps(["cow"])
    with diffattn.attach(pipe, DeLeak(["cow", "horse"], preset="compact"), maps):
        first, first_map = case.run(pipe), maps["cow"]
        with pytest.raises(KeyboardInterrupt):
            case.run(pipe, "a horse beside a cow", callback_on_step_end=abort)
        assert torch.equal(case.run(pipe), first)
    assert torch.equal(maps["cow"], first_map)


def test_attach_works_without_a_with_block_and_only_once():
    pipe = SD.pipe()
    stock, signature = SD.run(pipe), inspect.signature(pipe.__call__)
    run = diffattn.attach(pipe, Reweight({"cow": 5}))
    assert not torch.equal(SD.run(pipe), stock)
    assert inspect.signature(pipe.__call__) == signature
    with pytest.raises(DiffAttnError, match="already has processors"):
        diffattn.attach(pipe, Maps(["cow"]))
    run.detach()
    run.detach()
    assert type(pipe) is diffusers.StableDiffusionPipeline


def test_other_pipelines_on_the_same_denoiser_are_untouched():
    pipe = SD.pipe()
    stock, meanwhile = SD.run(pipe), []

    def on_another_thread(_pipe, step, _time, tensors):
        if step == 0:
            thread = threading.Thread(target=lambda: meanwhile.append(SD.run(twin)))
            thread.start()
            thread.join()
        return tensors

    with diffattn.attach(pipe, Reweight({"cow": 5})):
        twin = type(pipe)(
            **{**pipe.components, "scheduler": tiny.ddim()}, requires_safety_checker=False
        )
        edited = SD.run(pipe)
        assert torch.equal(SD.run(pipe, callback_on_step_end=on_another_thread), edited)
        assert torch.equal(SD.run(twin), stock)
    assert torch.equal(meanwhile[0], stock)


def test_a_second_call_during_a_generation_is_refused():
    pipe = SD.pipe()
    with (
        diffattn.attach(pipe, Maps(["cow"])),
        pytest.raises(DiffAttnError, match="already generating"),
    ):
        SD.run(pipe, callback_on_step_end=lambda *_: SD.run(pipe))


def test_saving_while_attached_saves_the_stock_pipeline(tmp_path):
    pipe = SD.pipe()
    with diffattn.attach(pipe, Reweight({"cow": 5})):
        pipe.save_pretrained(tmp_path)
    assert torch.equal(SD.run(diffattn.load(tmp_path, "cpu")), SD.run(pipe))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_stays_close_to_float32(family, autocast, device):
    case, _ = family
    pipe = case.pipe().to(device)
    piecewise = Piecewise(0.5, min_tokens=0, warmup_steps=0)
    stack = [
        Reweight({"cow": 50}),
        DeLeak(["cow", "horse"], preset="compact"),
        piecewise,
        Maps("cow"),
    ]
    noise, prepare = [], pipe.prepare_latents

    def same_noise(*args, **kwargs):
        made = prepare(*args, **kwargs)
        latents, *rest = made if isinstance(made, tuple) else [made]
        noise.append(latents)
        return (noise[0].to(latents), *rest) if rest else noise[0].to(latents)

    pipe.prepare_latents = same_noise
    stock = case.run(pipe, num_inference_steps=2)
    with diffattn.attach(pipe, *stack) as run:
        exact = case.run(pipe, num_inference_steps=2)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            half = case.run(pipe if autocast else pipe.to(torch.bfloat16), num_inference_steps=2)
    assert (half - exact).norm() < (stock - exact).norm()
    assert not any("cannot be used" in note for note in run.report().entries[2].notes)


def own_loop(unet, text, set_step=None):
    latents = torch.randn(1, 4, 8, 12, generator=torch.Generator().manual_seed(1))
    scheduler = tiny.ddim()
    scheduler.set_timesteps(4)
    for step, time in enumerate(scheduler.timesteps):
        if set_step:
            set_step(step, 4, branches=("negative", "positive"))
        negative, positive = unet(torch.cat([latents] * 2), time, text).sample.chunk(2)
        latents = scheduler.step(negative.lerp(positive, 2.0), time, latents).prev_sample
    return latents


@pytest.fixture
def bare():
    """A pipeline, its text embeddings, and what it makes with processors that name words."""
    pipe = SD.pipe()
    text = torch.cat(pipe.encode_prompt(tiny.PROMPT, "cpu", 1, True, tiny.NEGATIVE)[::-1])
    with diffattn.attach(
        pipe,
        Reweight({"spotted cow": 5}, during=(0, 0.5)),
        DeLeak(["cow", "horse"], preset="compact"),
    ):
        return pipe.unet, text, SD.run(pipe)


BY_POSITION = Reweight({(2, 3): 5}, during=(0, 0.5)), DeLeak([3, 7], preset="compact")


def test_a_bare_denoiser_in_a_loop_of_ones_own(bare):
    unet, text, expected = bare
    stock = unet.attn_processors
    with diffattn.attach(unet, *BY_POSITION) as run:
        with pytest.raises(DiffAttnError, match="set_step"):
            own_loop(unet, text)
        for _ in range(2):
            torch.testing.assert_close(
                own_loop(unet, text, run.set_step), expected, atol=1e-4, rtol=0
            )
    assert unet.attn_processors == stock
    assert not unet._forward_pre_hooks


def test_attn_processors_go_through_set_attn_processor(bare):
    unet, text, expected = bare
    stock, plain = unet.attn_processors, own_loop(unet, text)
    processors = diffattn.attn_processors(unet, *BY_POSITION)
    assert torch.equal(own_loop(unet, text), plain)
    unet.set_attn_processor(processors)
    torch.testing.assert_close(
        own_loop(unet, text, processors.set_step), expected, atol=1e-4, rtol=0
    )
    assert processors.report().entries[0].steps == (0, 1)
    unet.set_attn_processor(stock)
    assert torch.equal(own_loop(unet, text), plain)
    del processors
    gc.collect()
    assert not unet._forward_pre_hooks


def test_a_bare_denoiser_reports_replaced_processors(bare):
    unet, text, _ = bare
    with diffattn.attach(unet, Reweight({3: 2})):
        unet.set_attn_processor(replacement := AttnProcessor2_0())
        with pytest.raises(DiffAttnError, match="replaced"):
            own_loop(unet, text)
    assert set(unet.attn_processors.values()) == {replacement}


def test_gradients_flow_through_edits(bare):
    unet, text, _ = bare
    latents, direction = torch.randn(2, 2, 4, 8, 12, dtype=torch.float64)
    unet = unet.double()

    def loss(x):
        return F.mse_loss(unet(x, 10, text.double()).sample, latents.detach())

    with diffattn.attach(
        unet, Reweight({3: 4}), DeLeak([3, 7], delay=0, gather=(0, 1), smoothing=0), EntropyScale()
    ) as run:
        run.set_step(0, 1)
        x = latents.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(loss(x), x)
        slope = (loss(latents + 1e-6 * direction) - loss(latents - 1e-6 * direction)) / 2e-6
    assert (gradient * direction).sum().item() == pytest.approx(slope.item(), rel=1e-4)


@pytest.mark.parametrize("name", ["sd", "flux"])
@pytest.mark.parametrize("as_dict", [False, True])
def test_a_processor_given_to_set_attn_processor_is_refused_before_any_is_replaced(name, as_dict):
    model, wrong = tiny.denoiser(tiny.CASES[name].pipe()), Reweight({"cow": 5})
    stock = model.attn_processors
    with pytest.raises(DiffAttnError, match=r"diffattn\.attach\(pipe, Reweight\("):
        model.set_attn_processor(dict.fromkeys(stock, wrong) if as_dict else wrong)
    assert model.attn_processors == stock


def without_times(report):
    return [dataclasses.replace(entry, seconds=0) for entry in report.entries]


def test_a_pipelines_attn_processors_give_what_attach_gives(family):
    case, pipe = family
    model, before, plain = tiny.denoiser(pipe), snapshot(pipe), case.run(pipe)
    stack = (
        Reweight({"cow": 5}, during=(0, 0.5)),
        DeLeak(["cow", "horse"], preset="compact"),
        sparse("grouped"),
    )
    with diffattn.attach(pipe, *stack) as run:
        expected = case.run(pipe)
    stock, processors = model.attn_processors, diffattn.attn_processors(pipe, *stack)
    assert torch.equal(case.run(pipe), plain)
    model.set_attn_processor(processors)
    assert torch.equal(case.run(pipe), expected)
    assert without_times(processors.report()) == without_times(run.report())
    model.set_attn_processor(stock)
    assert torch.equal(case.run(pipe), plain)
    del processors
    assert snapshot(pipe) == before


@pytest.mark.parametrize("is_bare", [False, True])
def test_entries_mix_with_stock_ones_layer_by_layer(is_bare):
    pipe = SD.pipe()
    target, stock = pipe.unet if is_bare else pipe, pipe.unet.attn_processors
    name = next(each for each in stock if "attn2" in each)
    with diffattn.attach(target, Reweight({3: 5}, layers=name)):
        expected = SD.run(pipe)
    assert not torch.equal(SD.run(pipe), expected)
    ours = diffattn.attn_processors(target, Reweight({3: 5}))
    pipe.unet.set_attn_processor(stock | {name: ours[name]})
    assert torch.equal(SD.run(pipe), expected)
    assert ours.report().entries[0].layers == (name.removesuffix(".processor"),)


def test_a_pipeline_follows_whichever_of_its_dicts_is_set():
    pipe, results = SD.pipe(), []
    dicts = [diffattn.attn_processors(pipe, Reweight({"cow": weight})) for weight in (0, 5)]
    for weight in (0, 5):
        with diffattn.attach(pipe, Reweight({"cow": weight})):
            results.append(SD.run(pipe))
    for each, expected in zip(dicts, results, strict=True):
        pipe.unet.set_attn_processor({**each})
        assert torch.equal(SD.run(pipe), expected)
    with pytest.raises(DiffAttnError, match="outside a call of the pipeline"):
        SD.run(diffusers.StableDiffusionPipeline.from_pipe(pipe))
    name = next(each for each in dicts[0] if "attn2" in each)
    pipe.unet.set_attn_processor(dicts[1] | {name: dicts[0][name]})
    with pytest.raises(DiffAttnError, match="already has processors"):
        SD.run(pipe)


@pytest.mark.parametrize(
    "processor", [Piecewise(), DeLeak([3, 7], preset="compact"), Rettention(warmup_steps=0)]
)
def test_a_method_that_needs_steps_is_refused_without_them(processor):
    pipe = SD.pipe()
    pipe.unet.set_attn_processor(diffattn.attn_processors(pipe.unet, processor))
    with pytest.raises(DiffAttnError, match="set_step"):
        SD.run(pipe)


WAYS_TO_ATTACH = {
    "pipeline": lambda pipe: diffattn.attach(pipe, Reweight({3: 5})),
    "denoiser": lambda pipe: diffattn.attach(pipe.unet, Reweight({3: 5})),
    "dict": lambda pipe: pipe.unet.set_attn_processor(
        diffattn.attn_processors(pipe.unet, Reweight({3: 5}))
    ),
    "pipeline's dict": lambda pipe: pipe.unet.set_attn_processor(
        diffattn.attn_processors(pipe, Reweight({3: 5}))
    ),
}
each_way = pytest.mark.parametrize("attach", WAYS_TO_ATTACH.values(), ids=WAYS_TO_ATTACH)


@each_way
def test_detach_needs_no_handle(attach):
    pipe = SD.pipe()
    stock, before = SD.run(pipe), snapshot(pipe)
    attach(pipe)
    edited = SD.run(pipe)
    with pytest.raises(DiffAttnError, match=r"diffattn\.detach\("):
        attach(pipe)
    gc.collect()  # the refused one
    for _ in range(2):
        diffattn.detach(pipe)
        assert snapshot(pipe) == before
    assert torch.equal(SD.run(pipe), stock)
    attach(pipe)
    assert torch.equal(SD.run(pipe), edited)


@each_way
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_stock_with_a_warning_and_the_original_stays_attached(attach, copied):
    pipe = SD.pipe()
    stock = SD.run(pipe)
    attach(pipe)
    edited = SD.run(pipe)
    with pytest.warns(match="Attach them to the copy too"):
        twin = copied(pipe)
    assert type(twin) is diffusers.StableDiffusionPipeline
    assert torch.equal(SD.run(twin), stock)
    attach(twin)
    assert torch.equal(SD.run(twin), edited)
    assert torch.equal(SD.run(pipe), edited)
    assert not torch.equal(edited, stock)


def test_a_processor_states_what_it_needs():
    class _Needy(Reweight):
        def unmet_requirement(self, family):
            return "needs a moon"

    needy = _Needy({"cow": 2})
    with pytest.raises(DiffAttnError, match="_Needy needs a moon"):
        diffattn.attach(tiny.shared_pipe("sd"), needy)
