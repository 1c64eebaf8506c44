"""DeLeak's masks, Maps' pictures, the model's own masks, and memory."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import diffattn
from diffattn import DeLeak, DiffAttnError, EntropyScale, Maps, Piecewise, Reweight
from diffattn.core.executor.execute import execute
from diffattn.extend import AttentionInputs, Bias, Gain, Kernel, Observe
from diffattn.kernels import piecewise_attention
from diffattn.processors.words.subject_masks import _smoothed
from tests import tiny

FLUX = tiny.CASES["flux"]


def test_smoothing_removes_specks_and_fills_holes():
    mask = torch.zeros(1, 1, 1, 20, 32, dtype=torch.bool)
    mask[..., :9, 4:14] = True
    clean = mask.clone()
    mask[..., 4, 8], mask[..., 15:17, 25:27] = False, True
    assert torch.equal(_smoothed(mask, 1), clean)


@pytest.mark.parametrize(("size", "same_as"), [((48, 48), 0), ((128, 128), 1), ((64, 256), 1)])
def test_smoothing_follows_the_grid_if_asked_to(size, same_as):
    pipe, results = tiny.shared_pipe("flux"), []
    for smoothing in (None, same_as, 1 - same_as):
        with diffattn.attach(pipe, DeLeak(["cow", "horse"], smoothing=smoothing)):
            results.append(FLUX.run(pipe, height=size[0], width=size[1], num_inference_steps=1))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


def test_an_empty_mask_is_reported():
    pipe = tiny.shared_pipe("flux")
    with diffattn.attach(pipe, DeLeak(["cow", "horse"], preset="compact", mask_threshold=9)) as run:
        FLUX.run(pipe, ["a cow", "a cow and a horse"])
    assert run.report().entries[0].notes == (
        "preset=compact",
        "the mask of 'cow' was empty in 14 of 14 cases",
        "the mask of 'horse' was empty in 7 of 7 cases",
    )


def test_overlay_is_brightest_where_the_map_peaks():
    pipe, maps = tiny.shared_pipe("flux"), Maps(["cow"])
    with diffattn.attach(pipe, maps):
        FLUX.run(pipe, height=12, width=48)
    assert maps["Cow"].shape == (1, 3, 12)
    overlay = maps.overlay("cow", Image.new("RGB", (36, 9)))
    assert np.asarray(overlay.convert("L"))[1::3, 1::3].argmax() == maps["cow"].argmax()


def test_video_overlays_cover_every_frame():
    pipe, maps = tiny.shared_pipe("wan"), Maps(["cow"])
    with diffattn.attach(pipe, maps):
        (video,) = tiny.CASES["wan"].run(pipe, output_type="np")
    assert [frame.size for frame in maps.overlay("cow", video)] == [(80, 48)] * 9


def test_stored_maps_do_not_grow_with_steps():
    pipe, maps, stored = tiny.shared_pipe("sd"), Maps(["cow", "horse"]), []
    for steps in (2, 8):
        with diffattn.attach(pipe, maps):
            tiny.CASES["sd"].run(pipe, num_inference_steps=steps)
        stored.append(sum(each.numel() for each in maps._recordings[0]._whole._sums.values()))
    assert stored[0] == stored[1] <= 3 * 2 * (96 + 24)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for x in result if isinstance(result, tuple) else [result]:
            if isinstance(x, torch.Tensor):
                self.elements = max(self.elements, x.untyped_storage().nbytes() // x.itemsize)
        return result


@pytest.mark.parametrize(
    "last", [Piecewise(backend="torch"), DeLeak(["cow", "horse"], image_image=True, smoothing=0)]
)
def test_no_picture_by_picture_matrix_is_built(last):
    pipe = tiny.shared_pipe("flux")
    stack = [
        Reweight({"spotted": 2}),
        DeLeak(["cow", "horse"], preset="compact"),
        EntropyScale(trained_size=64),
        Maps("cow"),
        last,
    ]
    with diffattn.attach(pipe, *stack) as run, Largest() as largest:
        FLUX.run(pipe, height=256, width=256, num_inference_steps=1, true_cfg_scale=1)
    assert all(entry.layers for entry in run.report().entries)
    assert largest.elements < 4096**2 / 3


def sparse_kernel(q, k, v, key_mask, scale):
    settings = {"exact_keys": slice(0, 6), "block_size": 4, "return_lse": True}
    return piecewise_attention(q, k, v, 1.0, key_mask=key_mask, scale=scale, **settings)


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("route", ["mask", "key split", "sparse"])
def test_padding_masks_are_honoured_on_every_route(additive, route):
    q, k, v = torch.randn(3, 2, 2, 30, 8)
    kept = torch.ones(2, 1, 1, 30, dtype=torch.bool)
    kept[0, ..., 3:6] = kept[1, ..., 20:] = False
    attention = AttentionInputs(
        q, k, v, torch.where(kept, 0.0, -1e4) if additive else kept, 0.4, run=None
    )
    seen = []
    edits = [Bias((1, 4), torch.tensor([1.0, 2.0])), Observe((4, 5), seen.append)]
    edits += {
        "mask": [],
        "key split": [Gain((1,), torch.ones(1))],
        "sparse": [Kernel(sparse_kernel, "any", 1)],
    }[route]
    out = execute(attention, edits).out

    logits = 0.4 * q.double() @ k.double().mT
    logits[..., [1, 4]] += torch.tensor([1.0, 2.0])
    p = logits.masked_fill(~kept, -math.inf).softmax(-1)
    torch.testing.assert_close(out, (p @ v.double()).float())
    torch.testing.assert_close(seen[0], p[..., 4:6].float())
    if route == "sparse":
        with pytest.raises(DiffAttnError, match="padding masks only"):
            execute(replace(attention, mask=torch.rand(30, 30) < 0.5), edits)


@pytest.mark.parametrize(
    ("blocks", "settings", "preset"),
    [
        ((1, 1), {}, "paper"),
        ((1, 1), {"preset": "auto"}, "compact"),
        ((19, 38), {"preset": "auto"}, "paper"),
    ],
)
def test_deleak_follows_the_paper_unless_another_preset_is_named(blocks, settings, preset):
    pipe = tiny.CASES["flux"].pipe()
    pipe.transformer.register_to_config(num_layers=blocks[0], num_single_layers=blocks[1])
    with diffattn.attach(pipe, DeLeak(["cow", "horse"], **settings)) as run:
        tiny.CASES["flux"].run(pipe, num_inference_steps=1)
    assert f"preset={preset}" in run.report().entries[0].notes


def test_the_papers_settings_of_deleak_need_its_preset():
    with pytest.raises(diffattn.DiffAttnError, match='`gather` only with preset="paper"'):
        DeLeak(["cow", "horse"], preset="compact", gather=(0, 1))
