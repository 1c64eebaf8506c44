"""Every processor at its defaults, in bfloat16, on the grids and step counts that people use."""

import contextlib
import copy
import functools

import numpy as np
import pytest
import torch

import diffattn
from diffattn.extend import Sparse
from diffattn.processors.analysis.observer import Observer
from diffattn.processors.sparse.learned import LayerTensors
from diffattn.recipe import registry
from tests import tiny
from tests.checks import distance
from tests.public_names import built_in_methods
from tests.tiny import large

# The pipeline, its landscape size, and the rest of its call.
MODELS = {
    "flux": (lambda: large.flux((4, 6, 6), single_layers=0), (1216, 832), {}),
    "flux, small": (lambda: large.flux((4, 6, 6), single_layers=0), (768, 512), {}),
    "flux, large": (lambda: large.flux((4, 6, 6), single_layers=0), (1536, 1024), {}),
    "sd": (lambda: large.sd(8, (0, 0, 0), layers=1, side=64), (768, 512), {}),
    "ltx": (large.ltx_video, (704, 480), {"num_frames": 97, "guidance_scale": 1}),
}
ROUNDING = 2**-8  # the most by which bfloat16 rounds a number
SUBJECTS, LEFT, RIGHT = ("cow", "horse"), (0, 0.2, 0.5, 1), (0.5, 0.2, 1, 1)
PLACES = dict(zip(SUBJECTS, (LEFT, RIGHT), strict=True))


def views(size):
    shape = (2, size[1] // 64, size[0] // 64, 3)
    return {"positions": list(np.random.default_rng(0).integers(1, 255, shape, np.uint8))}


# For each processor, the settings that it requires, and the models that it runs on.
WORDS, SPARSE = ("flux, small", "sd"), ("flux",)
TABLE = {
    "AnomalyDiffusion": (
        lambda size: {"words": "cow", "image": tiny.picture(*size), "mask": tiny.left_half(*size)},
        ("sd",),
    ),
    "BlockSparse": ({}, SPARSE),
    "BlockThreshold": ({}, SPARSE),
    "DeLeak": ({"subjects": SUBJECTS}, WORDS),
    "Delta": ({}, SPARSE),
    "Emphasis": ({}, ("flux, small",)),
    "Entropy": ({}, ("flux, small",)),
    "EntropyScale": ({}, WORDS),
    "HeadScale": ({}, ("flux, small",)),
    "HighResolution": ({}, ("flux, large", "sd")),
    "InContextBrush": ({}, ("flux, small",)),
    "IRDiffusion": (
        lambda size: {"regions": PLACES, "images": [tiny.picture(512, 512)] * 2},
        ("sd",),
    ),
    "JEDI": ({"subjects": SUBJECTS}, ("flux, small",)),
    "LogQuantize": ({}, ("sd",)),
    "Maps": ({"words": SUBJECTS}, ("flux, small",)),
    "NAG": ({"negative": "blurry dark"}, WORDS),
    "OptiPrune": ({"subjects": SUBJECTS}, ("sd",)),
    "PAIntA": ({"mask": LEFT}, ("sd",)),
    "Piecewise": ({}, ("flux", "ltx")),
    "RASG": ({"mask": LEFT}, ("sd",)),
    "Rectified": ({}, SPARSE),
    "RegionalPrompts": ({"regions": {"a cat": LEFT}}, ("flux, small",)),
    "Regions": ({"regions": PLACES}, WORDS),
    "ReHyAt": ({}, ("ltx",)),
    "Rettention": ({}, SPARSE),
    "Reweight": ({"weights": {"cow": 1.4}}, WORDS),
    "Rollout": ({"words": SUBJECTS}, ("flux, small",)),
    "SLA": ({}, SPARSE),
    "SocialDirector": ({"actors": PLACES}, ("ltx",)),
    "TokenPrune": ({}, SPARSE),
    "TopTheta": ({}, SPARSE),
    "Views": (views, ("sd",)),
}
CALLS = {
    "Emphasis": {"prompt": tiny.PROMPT.replace("cow", "(cow:1.4)")},
    "Views": {"num_images_per_prompt": 2},
}
TURNS = ("landscape", "portrait")
# A method with two models sees each orientation at each number of steps.
ROWS = [
    pytest.param(
        name, model, is_portrait, steps, id=f"{name}, {model}, {TURNS[is_portrait]}, {steps}steps"
    )
    for name, (_, models) in TABLE.items()
    for model in models
    for is_portrait, steps in zip(
        (False, True), (30, 4) if model in ("sd", "ltx") else (4, 30), strict=True
    )
]


def smooth_latents(model, size):
    """Random weights make specks of white noise, which DeLeak removes from its masks."""
    channels, grid = pipe_of(model).transformer.config.in_channels, (size[1] // 16, size[0] // 16)
    coarse = torch.randn(1, channels, 5, 5, generator=torch.manual_seed(0))
    return torch.nn.functional.interpolate(coarse, grid, mode="bicubic").flatten(2).mT.bfloat16()


def summed_in_float32(convolve, *tensors):
    return convolve(*(each.float() for each in tensors)).bfloat16()


@functools.cache
def pipe_of(model):
    pipe = MODELS[model][0]()
    # As in trained models, attention counts, and a few words outweigh thousands of cells.
    for name, weight in tiny.denoiser(pipe).named_parameters():
        weight *= 3 if "norm_added_k" in name or name.endswith("attn2.to_out.0.weight") else 1
        weight *= 8 if name.endswith("attentions.0.proj_out.weight") else 1
    for module in (*tiny.denoiser(pipe).modules(), *(pipe.vae.modules() if pipe.vae else ())):
        if isinstance(module, torch.nn.Conv2d):  # most CPUs convolve bfloat16 very slowly
            module._conv_forward = functools.partial(summed_in_float32, module._conv_forward)
    return pipe.to(torch.bfloat16)


def drawn(model, size, steps, *processors, **arguments):
    with diffattn.attach(pipe := pipe_of(model), *processors) as run:
        latents = large.drawn(pipe, *size, steps, **MODELS[model][2], **arguments)
    return latents.float(), run.report()


@functools.cache
def plain(model, size, steps, count):
    arguments = MODELS[model][2] | ({"num_images_per_prompt": count} if count > 1 else {})
    return large.drawn(pipe_of(model), *size, steps, **arguments).float()


@contextlib.contextmanager
def layer_changes(model):
    """How far attention layers are from stock ones on the same inputs, until one is past rounding.

    Final latents cannot tell that, since 30 steps of rounding move them as far as a word does.
    """
    changes, denoiser = [0.0], tiny.denoiser(pipe_of(model))

    def compare(stock, module, args, kwargs, out):
        if changes[-1] <= ROUNDING:
            pair = (x[0] if isinstance(x, tuple) else x for x in (out, stock(*args, **kwargs)))
            changes.append(distance(*(x.float() for x in pair)))

    with contextlib.ExitStack() as undo:
        for name in denoiser.attn_processors:
            layer = denoiser.get_submodule(name.removesuffix(".processor"))
            hook = functools.partial(compare, copy.deepcopy(layer))
            undo.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        yield changes


def with_file(name, model, path):
    """The setting that names a file of thresholds, or of untrained weights, if it needs one."""
    cls, stored = getattr(diffattn, name), LayerTensors(name)
    if "calibration" in cls.model_fields:
        logit = 8.0 if name == "TopTheta" else 14.0  # that of a whole tile's peak is higher
        key, tensors = "calibration", {"thresholds": torch.full((1, 1), logit)}
    elif "checkpoint" in cls.model_fields:
        key, tensors = (
            "checkpoint",
            {k: cls().initial(k, x) for k, x in cls().shapes(1, 16).items()},
        )
    else:
        return {}
    for layer in tiny.denoiser(pipe_of(model)).attn_processors:
        stored.layers[layer.removesuffix(".processor")] = {k: x.clone() for k, x in tensors.items()}
    stored.write(path)
    return {key: path}


def test_the_table_has_every_processor():
    assert TABLE.keys() == built_in_methods().keys() & registry.processor_classes().keys()


@pytest.mark.parametrize("model", ["flux, small", "sd", "ltx"])
def test_an_edit_of_no_effect_does_not_count_as_acting(model):
    with layer_changes(model) as changes:
        drawn(model, MODELS[model][1], 4, diffattn.Reweight({"cow": 1.0001}))
    assert 0 < max(changes) < ROUNDING


@pytest.mark.parametrize(("name", "model", "is_portrait", "steps"), ROWS)
def test_it_acts_at_its_defaults(name, model, is_portrait, steps, tmp_path):
    size, required = MODELS[model][1][:: -1 if is_portrait else 1], TABLE[name][0]
    required = required(size) if callable(required) else required
    method = getattr(diffattn, name)(**required, **with_file(name, model, tmp_path / "file"))
    beside, call = [diffattn.BlockSparse()] * (name == "Delta"), CALLS.get(name, {})
    start = {"latents": smooth_latents(model, size)} if name == "DeLeak" and model != "sd" else {}
    # JEDI's edits only watch, and HighResolution may only shrink.
    edits = method.defines("edits") and name not in ("JEDI", "HighResolution")
    is_observer = isinstance(method, Observer)
    with layer_changes(model) if edits and not is_observer else contextlib.nullcontext() as changes:
        actual, report = drawn(model, size, steps, *beside, method, **call, **start)
    assert actual.isfinite().all()
    assert report.entries[-1].steps
    if is_observer:
        for maps in map(method.__getitem__, method.labels):
            assert (maps.shape[-2] > maps.shape[-1]) == is_portrait
            assert maps.std() > 0.01 * maps.mean() > 0
        return
    if edits:
        assert max(changes) > ROUNDING
    if isinstance(method, Sparse):
        assert report.entries[-1].density < 0.6
    count = call.get("num_images_per_prompt", 1)
    if beside or start:
        without = drawn(model, size, steps, *beside, **start)[0]
    else:
        without = plain(model, size, steps, count)
    # Where attention runs as without the method, any change at all is the method's own.
    assert distance(actual, without) > (0.01 if name in ("Delta", "HighResolution") else 0)
