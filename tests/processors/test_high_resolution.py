"""Each method of HighResolution, against the stock model changed by hand."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import diffattn
from diffattn import JEDI, RASG, DiffAttnError, HighResolution, Maps, PAIntA, Piecewise
from diffattn.extend import Processor
from tests import tiny
from tests.checks import distance, snapshot
from tests.tiny import large
from tests.trials import QUICK


def drawn(name, pipe, *processors, **arguments):
    with diffattn.attach(pipe, *processors) as run:
        latents = tiny.CASES[name].run(pipe, **QUICK | arguments)
    return latents, run.report()


def with_base(name, pipe, factor):
    """Its rotary positions, built anew on another base."""
    model = pipe.transformer
    if name == "qwen-image":
        model.pos_embed = type(model.pos_embed)(10_000 * factor, [2, 2, 4], scale_rope=True)
    elif name == "wan":
        model.rope = type(model.rope)(12, (1, 2, 2), 64, 10_000 * factor)
    elif name == "z-image":
        model.rope_embedder = type(model.rope_embedder)(256 * factor, [2, 2, 4], [128, 32, 32])
    else:
        (model.rope if name == "hunyuan video" else model.pos_embed).theta *= factor


@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("flux", 32),
        ("flux2", 32),
        ("z-image", 32),
        ("qwen-image", 128),
        ("wan", 128),
        ("hunyuan video", 128),
    ],
)
def test_ntk_is_a_larger_base(name, side):
    pipe = tiny.CASES[name].pipe()
    size = {"width": side, "height": side} | ({"num_frames": 1} if name == "wan" else {})
    if name == "flux2":  # whose axes have one pair of channels each, which NTK leaves alone
        pipe.transformer.register_to_config(axes_dims_rope=(2, 2, 4))
        pipe.transformer.pos_embed.axes_dim = (2, 2, 4)
    ntk = HighResolution(method="ntk", shift=False, entropy=False, trained_size=side // 2)
    (actual, _), (plain, _) = drawn(name, pipe, ntk, **size), drawn(name, pipe, **size)
    with_base(name, pipe, 2 ** (4 / (4 - 2)))
    expected, _ = drawn(name, pipe, **size)
    assert distance(actual, expected) < distance(plain, expected) / 20


def test_interpolation_divides_the_positions():
    pipe, size = tiny.CASES["flux"].pipe(), {"width": 32, "height": 32, "num_inference_steps": 4}
    chosen = HighResolution(method="interpolate", shift=False, trained_size=16)
    actual, _ = drawn("flux", pipe, chosen, **size)

    def divide(model, args, kwargs):
        return args, kwargs | {"img_ids": kwargs["img_ids"] / 2 ** float(kwargs["timestep"]) ** 2}

    plain, _ = drawn("flux", pipe, **size)
    pipe.transformer.register_forward_pre_hook(divide, with_kwargs=True)
    expected, _ = drawn("flux", pipe, **size)
    assert distance(actual, expected) < distance(plain, expected) / 20


def test_dype_ntk_relaxes_with_the_noise_and_the_shift_asked_for_is_twice_that_of_training():
    pipe, size = tiny.CASES["flux"].pipe(), {"width": 32, "height": 32, "num_inference_steps": 4}
    stock = type(pipe.scheduler)
    pipe.scheduler = stock(use_dynamic_shifting=True, base_image_seq_len=1, max_image_seq_len=16)
    actual, report = drawn(
        "flux", pipe, HighResolution(method="dype-ntk", shift=True, trained_size=16), **size
    )
    assert "method=dype" in str(report)

    def set_base(model, args, kwargs):
        model.pos_embed.theta = 10_000 * 4 ** (2 * float(kwargs["timestep"]) ** 2)

    pipe.scheduler = stock(shift=2 * math.exp(1.15))
    plain, _ = drawn("flux", pipe, **size)
    pipe.transformer.register_forward_pre_hook(set_base, with_kwargs=True)
    expected, _ = drawn("flux", pipe, **size)
    assert distance(actual, expected) < distance(plain, expected) / 20


@pytest.mark.parametrize("name", ["sd", "sdxl"])
@pytest.mark.parametrize("mode", ["nearest", "bicubic"])
def test_shrinking_resizes_the_inner_features_for_a_while(name, mode):
    pipe, size = tiny.CASES[name].pipe(), {"width": 48, "height": 32}
    before, maps = snapshot(pipe), Maps("cow")
    method = HighResolution(method="shrink-skip", trained_size=(24, 16), until=0.5, resize=mode)
    actual, _ = drawn(name, pipe, method, maps, **size)
    assert snapshot(pipe) == before
    assert maps["cow"].shape == (1, 16, 24)
    downs, ups = iter([0.5, 1]), iter([2, 1])
    pipe.unet.down_blocks[0].downsamplers[0].register_forward_hook(
        lambda _, __, out: F.interpolate(out, scale_factor=next(downs), mode=mode)
    )
    pipe.unet.up_blocks[0].upsamplers[0].register_forward_pre_hook(
        lambda _, args: (F.interpolate(args[0], scale_factor=next(ups), mode=mode), *args[1:])
    )
    assert distance(actual, drawn(name, pipe, **size)[0]) < 5e-5


@pytest.mark.parametrize("name", ["sd3", "pixart"])
def test_interleaved_pictures_are_the_small_ones(name):
    pipe = tiny.CASES[name].pipe()
    method = HighResolution(method="interleave", until=1, trained_size=(24, 16))
    noise = torch.randn(1, 4, 16, 24, generator=torch.Generator().manual_seed(0))

    def small(i, j):
        return drawn(name, pipe, latents=noise[..., i::2, j::2], width=24, height=16)[0]

    def whole(latents):
        return drawn(name, pipe, method, latents=latents, width=48, height=32)[0]

    alike = whole(F.interpolate(noise[..., ::2, ::2], scale_factor=2))
    assert distance(alike, F.interpolate(small(0, 0), scale_factor=2)) < 5e-5
    for path, weight in pipe.transformer.named_parameters():
        if "to_out" in path:
            weight.zero_()  # now no token hears of another
    apart = whole(noise)
    for i, j in itertools.product(range(2), repeat=2):
        assert distance(apart[..., i::2, j::2], small(i, j)) < 5e-5


@pytest.mark.parametrize("name", ["sd", "sd3", "flux"])
def test_it_stacks_with_sparsity_and_joins_side_passes(name):
    pipe, size = tiny.shared_pipe(name), {"width": 32, "height": 32}
    method = HighResolution(prefer=("shrink", "dype", "interleave"), until=1, trained_size=16)
    (dense, _), (plain, _) = drawn(name, pipe, method, **size), drawn(name, pipe, **size)
    sparse = Piecewise(0.75, min_tokens=0, warmup_steps=0, warmup_layers=0, block_size=4)
    stacked, report = drawn(name, pipe, method, sparse, **size)
    assert report.entries[1].density < 1
    assert 0 < distance(stacked, dense) < distance(plain, dense)

    class Again(Processor):
        def before_evaluation(self, now):
            predictions.append(now.run(now.inputs)[:, :, 0])

    predictions, outputs = [], []
    with tiny.denoiser(pipe).register_forward_hook(lambda *given: outputs.append(given[2][0])):
        drawn(name, pipe, Again(), method, **size)
    own = F.pixel_unshuffle(predictions[0], 2).flatten(2).mT if name == "flux" else predictions[0]
    assert distance(own, outputs[0]) < 1e-5
    assert drawn(name, pipe, JEDI(["cow", "horse"]), method, **size)[0].isfinite().all()


@pytest.mark.parametrize("other", [Maps("cow"), RASG((0, 0, 0.5, 1)), PAIntA((0, 0, 0.5, 1))])
def test_it_stacks_on_a_level_that_has_two_sizes_while_shrunk(other):
    with diffattn.attach(pipe := large.sd(attends=(0, 1, 0)), HighResolution(), other) as run:
        assert large.drawn(pipe, 256, 256, 3).isfinite().all()
    assert 0 in run.report().entries[1].steps


def test_at_the_training_size_it_says_so_and_changes_nothing():
    pipe, size = tiny.shared_pipe("sd3"), {"width": 20, "height": 12}
    latents, report = drawn("sd3", pipe, HighResolution(), **size)
    assert torch.equal(latents, drawn("sd3", pipe, **size)[0])
    assert "not above the training size" in str(report)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("sd", {"method": "ntk"}, "Set `method` to shrink or shrink-skip or none"),
        ("sd", {"shift": True}, "a flow's timesteps only"),
        ("sd controlnet", {"until": 1}, "a ControlNet or adapter"),
        ("sd3", {"method": "interleave"}, "multiples of 8 pixels"),
        ("flux kontext", {"trained_size": 16}, "reference pictures"),
        ("ltx video", {}, "Give HighResolution trained_size"),
    ],
)
def test_what_cannot_work_is_refused(name, settings, message):
    with pytest.raises(DiffAttnError, match=message):
        drawn(name, tiny.shared_pipe(name), HighResolution(**settings))
