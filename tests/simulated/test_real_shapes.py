"""What one attention call asks of a GPU at FLUX's and Wan's real shapes, on hollow tensors."""

import functools
import math
import warnings
from dataclasses import replace

import diffusers as d
import pytest
import torch

from diffattn.extend.settings import changed
from diffattn.kernels import backends, block_sparse_attention, piecewise_attention
from diffattn.kernels.backends import comparing, selfcheck
from diffattn.processors.sparse.learned import LayerTensors, Learned
from diffattn.processors.sparse.thresholds import Calibrated
from tests import conformance, naive, tiny
from tests.conformance import EVERY_TRIAL
from tests.simulated import device, runs

DIM, HEADS = 128, {"flux": 24, "wan": 12}
# FLUX at 1024 × 1024, whose tiny VAE shrinks a quarter as much, and Wan 1.3B's 81 frames at 480p.
SIZES = {
    "flux": ({"height": 256, "width": 256}, (1, 64, 64)),
    "wan": ({"height": 480, "width": 832, "num_frames": 81}, (21, 30, 52)),
}
# The most launches in an attention call, the first included. The stock call takes one.
USUAL_LAUNCHES = 30
LAUNCHES = {
    "Piecewise": 60, "tolerance": 85, "BlockSparse": 75, "Delta": 100, "SLA": 105,
    "Rettention": 110, "Rectified": 185, "BlockThreshold": 135, "TopTheta": 90, "TokenPrune": 90,
    "DeLeak": 65, "DeLeak compact": 125, "IRDiffusion": 50, "Views": 100, "narrowed": 70,
    "grouped": 300, "JEDI": 105, "ReHyAt": 1100,
}  # fmt: skip
# These compute every probability, so they take this many for each chunk of 2^26 of them.
PER_CHUNK = {"Entropy": 30, "LogQuantize": 65}


def hollow(x):
    dtype = torch.bfloat16 if x.is_floating_point() else x.dtype
    return device.Simulated(torch.empty_like(x, device="meta", dtype=dtype))


@functools.cache
def real(name):
    """Return a case and a pipeline whose denoiser has the real heads, and few, hollow blocks."""
    (arguments, grid), case = SIZES[name], tiny.CASES[name]
    pipe = case.pipe().to(dtype=torch.bfloat16)
    wide = {"num_attention_heads": HEADS[name], "attention_head_dim": DIM}
    wide |= {"axes_dims_rope": (16, 56, 56)} if name == "flux" else {"num_layers": 1}
    with torch.device("meta"):
        model = type(pipe.transformer).from_config({**pipe.transformer.config, **wide})
    pipe.transformer = model.eval().requires_grad_(False)
    pipe.scheduler = d.FlowMatchEulerDiscreteScheduler()
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            part._apply(hollow)
    arguments = case.arguments | arguments | {"max_sequence_length": 512}
    return replace(case, arguments=arguments, grid=grid), pipe


def with_fitting_file(processor, name, folder):
    if isinstance(processor, Learned):
        setting, shapes = "checkpoint", processor.shapes(HEADS[name], DIM)
    elif isinstance(processor, Calibrated):
        setting, shapes = "calibration", {"thresholds": (1, HEADS[name])}
    else:
        return processor
    stored = LayerTensors(type(processor).__name__)
    for path, _ in naive.attention_modules(real(name)[1].transformer):
        stored.layers[path] = {key: torch.zeros(shape) for key, shape in shapes.items()}
    stored.write(folder / "file")
    return changed(processor, **{setting: folder / "file"})


def run(name, method, folder=None):
    case, pipe = real(name)
    processors, arguments = runs.processors_of(method, case, block_size=None)
    if method not in ("narrowed", "HeadScale negative"):  # without guidance it takes half the time
        arguments |= {"true_cfg_scale" if name == "flux" else "guidance_scale": 1}
    if method in PER_CHUNK:  # which are slow even to count
        arguments["num_inference_steps"] = 1
    processors = [with_fitting_file(each, name, folder) for each in processors]
    return runs.run(case, pipe, processors, **arguments)


FITTING = [
    (name, method)
    for method in [*runs.PROCESSORS, *runs.STACKS]
    for name in SIZES
    if method in runs.STACKS or not conformance.refusal(name, EVERY_TRIAL[method])
]


@pytest.mark.parametrize(("name", "method"), FITTING)
def test_a_call_takes_few_launches_no_wait_and_only_checked_variants(
    name, method, triton, tmp_path
):
    found = run(name, method, tmp_path)
    assert all(entry.steps for entry in found.report.entries)
    assert not found.later_waits
    assert not triton.used - triton.checked
    chunks = HEADS[name] * (math.prod(SIZES[name][1]) + 512) ** 2 / 2**26
    usual = LAUNCHES.get(method, USUAL_LAUNCHES)
    assert found.most_launches <= usual + PER_CHUNK.get(method, 0) * chunks


@pytest.mark.parametrize(
    ("tokens", "text", "heads", "dim"),
    [(118_800, 256, 24, 128), (4096, 0, 16, 72), (4096, 0, 8, 40)],
    ids=["HunyuanVideo", "PixArt", "SD"],
)
def test_the_self_check_covers_other_shapes_and_the_backward_pass(tokens, text, heads, dim, triton):
    x = hollow(torch.empty(2, text + tokens, heads, dim, device="meta")).transpose(1, 2)
    key_mask = torch.ones(2, text + tokens, dtype=torch.bool, device=device.NAME)
    exact = {"exact_keys": slice(text), "exact_queries": slice(text), "groups": {}}
    for settings in ({"adaptive": False}, {}, {"key_mask": key_mask}):
        piecewise_attention(x, x, x, block_size=(128, 64), **exact, **settings)
    blocks = x.new_ones(1, 1, *[-(-x.shape[2] // 64)] * 2, dtype=torch.bool)
    out = block_sparse_attention(x.requires_grad_(), x, x, blocks)
    out.backward(torch.ones_like(out))
    assert {"attend", "split", "pull_back"} <= {variant[0] for variant in triton.used}
    assert not triton.used - triton.checked


def test_short_inputs_alone_would_leave_variants_unchecked(triton, monkeypatch):
    check, triton.checked = selfcheck._failure.__wrapped__, set()
    monkeypatch.setattr(selfcheck, "_failure", lambda *x: check(*x[:5], "short", *x[6:]))
    monkeypatch.setattr(comparing, "_compared", set())
    piecewise_attention(*[hollow(torch.empty(1, 12, 32_760, DIM, device="meta"))] * 3)
    assert {each[0] for each in triton.used - triton.checked} == {"split", "mark_for_density"}


def without_kernel(cause, request, monkeypatch):
    if cause != "NVIDIA GPU":
        request.getfixturevalue("nvidia" if cause == "pip install triton" else "triton")
    if cause == "fails to import":
        monkeypatch.setattr(backends, "get", lambda _: __import__("a_broken_triton"))
        monkeypatch.setattr(backends, "_import_failure", backends._import_failure.__wrapped__)
    if cause == "self-check":
        monkeypatch.setattr(selfcheck, "_failure", lambda *_: "its self-check was off")


CAUSES = ["NVIDIA GPU", "pip install triton", "fails to import", "self-check"]


@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize("method", ["Piecewise", "BlockSparse", "Rettention"])
def test_without_a_working_kernel_attention_stays_dense_and_says_so_once(
    method, cause, request, monkeypatch
):
    without_kernel(cause, request, monkeypatch)
    with pytest.warns(match=f"stays dense.*{cause}") as caught:
        found = run("wan", method)
    assert sum(method in str(each.message) for each in caught) == 1
    assert found.most_launches == 1


def test_a_method_that_needs_no_block_kernel_stays_sparse():
    assert run("flux", "TokenPrune").report.entries[0].steps


@pytest.mark.parametrize("cause", CAUSES[1:3])
def test_word_controls_do_without_triton(cause, request, monkeypatch):
    without_kernel(cause, request, monkeypatch)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Triton")
        assert run("flux", "Reweight").later_calls[-1].launches.total() <= 30


@pytest.mark.parametrize("method", ["Reweight", "Emphasis"])
@pytest.mark.parametrize("name", ["flux", "wan"])
def test_on_an_apple_gpu_word_weights_keep_the_stock_kernel(name, method):
    launches = run(name, method).later_calls[-1].launches
    assert launches["_scaled_dot_product_flash_attention_for_cpu"] == 1
    assert launches.total() <= 5


@pytest.mark.parametrize("method", ["Regions", "DeLeak", "Maps"])
def test_on_an_apple_gpu_other_controls_take_few_large_chunks(method):
    assert run("flux", method).most_launches <= 250
