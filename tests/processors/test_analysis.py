"""Observers' axes and exports, the quantiser, and the scores of maps."""

import json
import math

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from transformers.audio_utils import mel_filter_bank

import diffattn
from diffattn import DeLeak, Maps, Piecewise, Reweight
from diffattn.errors import SettingError
from diffattn.processors.analysis.entropy import Entropy
from diffattn.processors.analysis.log_quantize import LogQuantize
from diffattn.processors.analysis.rollout import Rollout
from diffattn.scores import alignment, attention_iou, mel_band, time_frequency
from tests import FROZEN, naive, naive_sparse, tiny
from tests.checks import check
from tests.processors.test_masks_and_maps import Largest
from tests.trials import FORCED, QUICK, analysis

STORED = FROZEN / "maps-1.safetensors"
PROMPTS = [tiny.PROMPT, "horse beside cow"]
EVERY_AXIS = ("step", "layer", "head")


def recorded(name, observer, *others, **arguments):
    pipe = tiny.shared_pipe(name)
    with diffattn.attach(pipe, observer, *others):
        tiny.CASES[name].run(pipe, **QUICK, **arguments)
    return observer


@pytest.mark.parametrize("name", ["sd", "flux", "mochi"])
def test_maps_for_each_step_layer_and_head_equal_the_reference(name):
    maps, grid = Maps("horse", per=("head", "step", "layer")), tiny.CASES[name].grid
    seen = analysis.observed(name, maps, prompt=PROMPTS)
    expected = [
        naive.mean_map([head[at.picture][:, at.keys_of("horse")].sum(-1).view(at.grid)], grid)
        for steps in seen
        for calls in steps
        for at, p in calls
        if at.kind != "self"
        for head in p
    ]
    layers = [at.layer for at, _ in seen[0][0] if at.kind != "self"]
    assert maps.axes == {"step": [0, 1], "layer": layers, "head": [0, 1]}
    assert maps.split("horse").shape == (2, 2, len(layers), 2, *maps["horse"].shape[1:])
    analysis.assert_maps(maps.split("horse"), torch.stack(expected))


def test_axes_that_are_not_kept_are_averaged_and_gaps_are_nan():
    whole = recorded("flux", Maps("cow", per=EVERY_AXIS)).split("cow")
    for axis, others in zip(EVERY_AXIS, [(2, 3), (1, 3), (1, 2)], strict=True):
        torch.testing.assert_close(
            recorded("flux", Maps("cow", per=axis)).split("cow"), whole.mean(others)
        )
    some = recorded("flux", Maps("cow", per=EVERY_AXIS, heads={0: 1, 1: (0, 1)}))
    whole[:, :, 0, 0] = math.nan
    torch.testing.assert_close(some.split("cow"), whole[:, :, :2], equal_nan=True)
    with pytest.raises(SettingError, match="nothing ran there"):
        some.overlay("cow", layer=some.axes["layer"][0], head=0)


def test_observers_see_the_edits_of_others(monkeypatch):
    monkeypatch.setattr("diffattn.kernels.dense.CHUNK_ELEMENTS", 2000)
    edits = (
        Reweight({"cow": 4}, renormalize=False),
        DeLeak(["cow", "horse"], smoothing=0, exclusive=True),
    )
    reference = {"weights": {"cow": 4}, "renormalize": False, "entities": ("cow", "horse")}
    analysis.entropy_holds("flux", "self", *edits, **reference)
    analysis.entropy_holds("pixart", "cross", *edits, prompt=PROMPTS, **reference)
    analysis.rollout_holds("mochi", *edits, prompt=PROMPTS, **reference)


def test_rollout_follows_a_sparse_kernel():
    method = diffattn.BlockSparse(density=0.25, **FORCED)
    analysis.rollout_holds("flux", method, method=naive_sparse.top_k)


def test_rollout_begins_anew_in_each_evaluation_of_a_step():
    pipe, rollout, inputs = tiny.shared_pipe("flux"), Rollout([2]), []
    with pipe.transformer.register_forward_pre_hook(
        lambda _, args, kwargs: inputs.append(kwargs), with_kwargs=True
    ):
        tiny.CASES["flux"].run(pipe, num_inference_steps=1)
    with diffattn.attach(pipe.transformer, rollout) as run:
        run.set_step(0, 1)
        pipe.transformer(**inputs[0])
        once = rollout[2]
        pipe.transformer(**inputs[0])
    torch.testing.assert_close(rollout[2], once)


class QuantisedInOneHead(naive.Hooks):
    def output(self, at, out, p, v):
        if at.part == "-" and at.kind == "cross":
            out[1:] = analysis.quantised(p[1:], 1, exact=0) @ v[1:]
        return out


def test_quantising_keeps_to_its_heads_and_branch_and_to_the_padding_mask(monkeypatch):
    monkeypatch.setattr("diffattn.kernels.dense.CHUNK_ELEMENTS", 500)
    scope = {"heads": 1, "branch": "negative", "layers": "*attn2"}
    family = tiny.CASES["pixart"], tiny.shared_pipe("pixart")
    quantise = LogQuantize(bits=1, start_token=False, **scope)
    check(family, [quantise], naive.Stack(hooks=(QuantisedInOneHead(),)), PROMPTS, **QUICK)


def test_no_picture_by_picture_matrix_is_built(monkeypatch):
    monkeypatch.setattr("diffattn.kernels.dense.CHUNK_ELEMENTS", 1 << 17)
    pipe, stack = tiny.shared_pipe("flux"), [Entropy(), Rollout("cow"), LogQuantize()]
    with diffattn.attach(pipe, *stack) as run, Largest() as largest:
        tiny.CASES["flux"].run(pipe, height=128, width=128, num_inference_steps=1, true_cfg_scale=1)
    assert all(entry.layers for entry in run.report().entries)
    assert "LogQuantize: a simulation" in str(run.report())
    assert largest.elements < 1024**2 / 3


@pytest.mark.parametrize("dense", [Entropy(), LogQuantize()])
def test_what_needs_every_probability_is_refused_on_a_sparse_layer(dense):
    with pytest.raises(SettingError, match="different attention kernels"):
        diffattn.attach(tiny.shared_pipe("flux"), dense, Piecewise())


def brightest(picture, grid):
    return np.asarray(picture.convert("L").resize(grid[::-1], Image.Resampling.NEAREST)).argmax()


def test_pictures_and_films_show_the_chosen_maps():
    maps = recorded("flux", Maps("cow", per=("step", "head")), prompt=PROMPTS)
    split = maps.split("cow")[1]
    for step, head in np.ndindex(2, 2):
        drawn = maps.overlay("cow", output=1, step=step, head=head)
        assert brightest(drawn, (5, 7)) == split[step, head].argmax()
    film, steps = maps.over_steps("cow", output=1), split.mean(1).flatten(1)
    assert [brightest(frame, (5, 7)) for frame in film] == steps.argmax(1).tolist()
    peaks = [np.asarray(frame.convert("L")).max() for frame in film]
    assert np.argsort(peaks).tolist() == steps.amax(1).argsort().tolist()
    assert peaks[0] != peaks[1]


def test_every_observer_exports_video_through_the_same_calls(tmp_path):
    video = np.zeros((9, 48, 80, 3))
    for observer in (Maps("cow", per="step"), Rollout("cow", per="step"), Entropy(per="step")):
        (label,) = recorded("wan", observer).labels
        assert [frame.size for frame in observer.overlay(label, video)] == [(80, 48)] * 9
        assert [frame.size for frame in observer.over_steps(label, video)] == [(80, 48)] * 2
        observer.save(tmp_path / "maps")
        assert torch.equal(read(tmp_path / "maps")[1][f"split/{label}"], observer.split(label))


def read(path):
    with safe_open(path, "pt") as file:
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return json.loads(file.metadata()["diffattn"]), arrays


def write_sample(path):
    maps = Maps(["cow", "brown horse"], per=EVERY_AXIS, layers=(0, 1))
    recorded("flux", maps, prompt=PROMPTS[::-1]).save(path, output=1)
    return maps


def test_the_file_keeps_its_format(tmp_path):
    maps = write_sample(tmp_path / "maps")
    (header, arrays), (frozen_header, frozen) = read(tmp_path / "maps"), read(STORED)
    assert header == frozen_header
    assert {n: (x.shape, x.dtype) for n, x in arrays.items()} == {
        n: (x.shape, x.dtype) for n, x in frozen.items()
    }
    assert torch.equal(arrays["mean/cow"], maps["cow"][1:])


def test_collected_generations_become_outputs():
    maps = Maps("cow", per="step")
    alone = [recorded("flux", maps, prompt=prompt).split("cow") for prompt in PROMPTS]
    with maps.collecting():
        for prompt in PROMPTS:
            recorded("flux", maps, prompt=prompt)
    assert torch.equal(maps.split("cow"), torch.cat(alone))
    assert len(recorded("flux", maps)["cow"]) == 1


def test_mistakes_with_observers(tmp_path):
    mean, by_step = recorded("flux", Maps("cow")), recorded("flux", Entropy(per="step"))
    for mistake, message in [
        (lambda: Maps("cow", per="token"), "'step', 'layer' or 'head'"),
        (lambda: Rollout("cow", per="head"), "should be 'step'"),
        (lambda: LogQuantize(bits=0), "bits"),
        (lambda: Entropy().save(tmp_path / "maps"), "no maps yet"),
        (lambda: mean.split("cow"), "Give it `per=`"),
        (lambda: mean.over_steps("cow"), "per='step'"),
        (lambda: mean.save(tmp_path / "maps", output=1), "no output 1"),
        (lambda: by_step["entrpy"], "Did you mean 'entropy'"),
        (lambda: by_step.overlay("entropy", step=2), "no map of step 2"),
        (lambda: by_step.overlay("entropy", stp=0), "Did you mean 'step'"),
    ]:
        with pytest.raises(SettingError, match=message):
            mistake()
    with pytest.raises(OSError, match="Cannot write"):
        mean.save(tmp_path / "absent" / "maps")


def test_attention_iou():
    a, b = torch.zeros(2, 4, 4, 6)
    a[:3, :, :3], b[0, :, :3], b[1, :, 3:], b[2:, :, 2:5] = 1, 7, 1, 1
    # Binary masks of one area give 2I / (area + I).
    expected = torch.tensor([1, 0, 2 * 4 / (12 + 4), math.nan], dtype=torch.float64)
    torch.testing.assert_close(attention_iou(a, b), expected, equal_nan=True)
    graded = torch.tensor([[[1.0, 3.0]]])
    assert attention_iou(graded, graded.flip(2)) == pytest.approx(0.375 / 0.5)
    thin = Image.new("L", (48, 32))
    thin.paste(255, (0, 0, 1, 32))
    assert attention_iou(a[:1], thin) > 0.3


def test_alignment_equals_its_definitions():
    rng = np.random.default_rng(0)
    maps, target = rng.integers(2, 11, (3, 20, 8)), rng.random((3, 20, 8)) < 0.3
    maps[0, 3, 3] = maps[1, 4, 4] = 12
    target[0, 3, 3], target[1, 4, 4] = True, False
    scores = alignment(maps, target, threshold=0.45)
    for n, (heat, y) in enumerate(zip(maps, target, strict=True)):
        chosen = (heat - heat.min()) / np.ptp(heat) >= 0.45
        expected = [
            (chosen & y).sum() / (chosen | y).sum(),
            y[chosen].mean(),
            chosen[y].mean(),
            np.mean([y[heat >= value].mean() for value in heat[y]]),
            np.corrcoef(heat.mean(0), y.mean(0))[0, 1],
            y[heat == heat.max()].mean(),
            y.mean(),
        ]
        assert [float(score[n]) for score in scores] == pytest.approx(expected)


@pytest.mark.parametrize("band", [(40, 250), (700, 2500), (5000, 8000)])
def test_a_band_holds_the_mel_filters_that_peak_in_it(band):
    hertz = mel_filter_bank(8001, 64, 0, 8000, 16000, mel_scale="slaney").argmax(0)
    assert mel_band(*band, (5, 64)).tolist() == [list((band[0] <= hertz) & (hertz <= band[1]))] * 5


def test_an_audio_models_maps_lie_on_its_spectrogram():
    pipe, maps = tiny.shared_pipe("audioldm2"), Maps("cow")
    with diffattn.attach(pipe, maps):
        mel = pipe.vae.decode(tiny.CASES["audioldm2"].run(pipe, **QUICK)).sample
    heat = time_frequency(maps["cow"], mel.shape[2:])
    assert heat.shape == (1, 24, pipe.vocoder.config.model_in_dim)
    assert (heat.min(), heat.max()) == (0, 1)
    time, frequency = np.unravel_index(heat.argmax(), (24, 12))
    assert time // 2 * 6 + frequency // 2 == maps["cow"].argmax()
    assert alignment(maps["cow"], heat >= 0.5).iou == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: attention_iou(x[0], x[0]), "should have the shape"),
        (lambda x: attention_iou(x, -x), "negative"),
        (lambda x: attention_iou(x, "mask.png"), "array of numbers"),
        (lambda x: attention_iou(x, x[:2]), "has 2 outputs"),
        (lambda x: alignment(x, 0 * x), "some cell set"),
        (lambda x: alignment(x, x.cumsum(1)), "two values"),
        (lambda x: alignment(x, x, threshold=2), "from 0 to 1"),
        (lambda x: time_frequency(x[None], (8, 8)), "time, frequency"),
        (lambda _: mel_band(300, 200, (8, 64)), "low < high"),
        (lambda _: mel_band(1, 2, (8, 64)), "Widen the band"),
    ],
)
def test_mistakes_with_scores(mistake, message):
    with pytest.raises(SettingError, match=message):
        mistake(torch.ones(3, 4, 4))
