"""Bad input gets an error that names the cause, before any denoising."""

import math

import pytest
import torch

import diffattn
from diffattn import DeLeak, DiffAttnError, Emphasis, EntropyScale, Maps, Piecewise, Reweight
from tests import tiny


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Reweight({"cow": math.nan}), "nan for weights: it should be a finite"),
        (lambda: Reweight({"cow": -1}), "-1 for weights: it should be greater"),
        (lambda: Reweight({}), "weights"),
        (lambda: Reweight({" ": 2}), "must not be empty"),
        (lambda: Reweight({"cow": 2}, during=(0.6, 0.2)), "start must not come after"),
        (lambda: Reweight({"cow": 2}, heads=[-1]), "heads"),
        (lambda: DeLeak(["cow"]), "at least 2"),
        (lambda: Piecewise(density=0), "density"),
        (lambda: Piecewise(densty=0.1), "Did you mean 'density'"),
        (lambda: EntropyScale(trained_size="big"), "WIDTHxHEIGHT"),
        (lambda: Maps(["cow"])["cow"], "no maps yet"),
        (lambda: Maps(["cow"])["cows"], "Did you mean 'cow'"),
        (lambda: diffattn.attach("flux"), "Cannot attach to a str"),
        (lambda: diffattn.attach(torch.nn.Linear(1, 1)), "attention of Linear cannot be reached"),
        (lambda: diffattn.attach(tiny.unet(), Reweight({"cow": 2})), "token positions"),
        (lambda: diffattn.attach(tiny.unet(), Emphasis()), "needs the prompt's text"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(DiffAttnError, match=message):
        build()


@pytest.mark.parametrize(
    ("processors", "message"),
    [
        ([Reweight], "not a processor"),
        ([Maps("cow", layers="block.1.attn2")], "Did you mean 'blocks.1.attn2'"),
        ([Maps("cow", layers=[0, 2])], "numbered 0 to 1"),
        ([Maps("cow", layers="*.attn1")], "cross and joint attention"),
        ([Maps("cow", heads=[2])], "heads 0 to 1"),
        ([Piecewise(), Piecewise(0.5, during=(0.9, 1))], "Piecewise and Piecewise"),
        ([DeLeak(["cow", "horse"], image_image=True), Piecewise()], "DeLeak and Piecewise"),
        ([Emphasis(), Emphasis()], "both read"),
    ],
)
def test_refused_when_attaching(processors, message):
    pipe = tiny.shared_pipe("wan")
    stock = type(pipe)
    with pytest.raises(DiffAttnError, match=message):
        diffattn.attach(pipe, *processors)
    assert type(pipe) is stock


def test_two_kernels_may_take_turns():
    pipe = tiny.shared_pipe("wan")
    early, late = (
        Piecewise(d, min_tokens=0, during=w) for d, w in [(0.5, (0, 0.5)), (0.25, (0.5, 1))]
    )
    with diffattn.attach(pipe, early, late) as run:
        tiny.CASES["wan"].run(pipe)
    assert [(entry.steps, round(entry.density, 6)) for entry in run.report().entries] == [
        ((0, 1), 0.5),
        ((2, 3), 0.25),
    ]


@pytest.mark.parametrize(
    ("processor", "arguments", "message"),
    [
        (
            Reweight({"hors": 2}, during=(0.9, 1)),
            {},
            "'hors' is not in the prompt. Did you mean 'horse'",
        ),
        (Reweight({"dark": 2}), {}, "not in the prompt"),
        (Maps("cow#2"), {}, "not in the prompt"),
        (Maps("cow", branch="negative"), {}, "not in the negative prompt"),
        (Maps("dark", branch="negative"), {"guidance_scale": 1}, "guidance on"),
        (Maps("cat"), {"prompt": "a " * 30 + "cat"}, "truncated away.* 12 tokens"),
        (Emphasis(), {"prompt": "a " * 30 + "(cat:2)"}, "'cat' was truncated"),
        (Emphasis(), {"negative_prompt": "<lora:x:1>"}, "LoRA"),
        (Maps([12]), {}, "0 to 11"),
        (EntropyScale(), {}, "trained_size"),
    ],
)
def test_refused_before_the_first_step(processor, arguments, message):
    pipe = tiny.shared_pipe("wan")
    with diffattn.attach(pipe, processor), pytest.raises(DiffAttnError, match=message):
        tiny.CASES["wan"].run(
            pipe, callback_on_step_end=lambda *_: pytest.fail("it denoised"), **arguments
        )
