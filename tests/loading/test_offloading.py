"""Offloading is the fastest that fits and works, and processors keep to it."""

import functools

import diffusers as d
import pytest
import torch
from accelerate.hooks import CpuOffload
from PIL import Image

import diffattn
from diffattn import DiffAttnError, Recipe, compat
from diffattn.jobs import generate, preparing
from diffattn.loading import offloading
from diffattn.loading.offloading import GIB
from diffattn.loading.pipeline_interface import interface_of
from tests import replicas as r
from tests import tiny
from tests.conformance import QUICK
from tests.replicas import hub_fixture  # noqa: F401

CPU, GPU = torch.device("cpu"), torch.device("cuda")
JEDI = diffattn.JEDI(["cow", "horse"], rate=0.1)
HALVES = {"cow": (0, 0, 0.5, 1), "horse": (0.5, 0, 1, 1)}
REFERENCES = diffattn.IRDiffusion(HALVES, images=[Image.new("RGB", (16, 16), "red")] * 2)
SMALL = Recipe(model=r.FLUX, prompt=tiny.PROMPT, seed=1, steps=2, size=(32, 32))
SDXL_UNET = {
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "block_out_channels": (320, 640, 1280),
    "transformer_layers_per_block": (1, 2, 10),
    "cross_attention_dim": 2048,
    "sample_size": 128,
}
# The pipeline, its denoiser at the published size, and the GiB of its largest text encoder.
PUBLISHED = {
    "flux": (d.FluxPipeline, d.FluxTransformer2DModel, {}, 8.9),
    "sdxl": (d.StableDiffusionXLPipeline, d.UNet2DConditionModel, SDXL_UNET, 1.3),
    "wan 14b": (d.WanPipeline, d.WanTransformer3DModel, {}, 10.6),
}


@functools.cache
def published(name):
    cls, denoiser, config, encoder_gib = PUBLISHED[name]
    with torch.device("meta"):
        encoder = torch.nn.Linear(int(encoder_gib * GIB / 4), 1)
        role = "unet" if name == "sdxl" else "transformer"
        models = {role: denoiser(**config).half(), "text_encoder": encoder}
    return models, interface_of(cls)


@pytest.mark.parametrize(
    ("name", "settings", "free", "expected"),
    [
        ("sdxl", {}, 23.5, "none"),
        ("sdxl", {}, 7, "model"),
        ("sdxl", {}, 5, "group"),
        ("flux", {}, 39, "none"),
        ("flux", {}, 26, "model"),
        ("flux", {}, 23.5, "group"),
        ("flux", {"processors": "nag:dark"}, 23.5, "group"),
        ("flux", {"size": (4096, 4096)}, 26, "group"),
        ("flux", {"processors": [REFERENCES]}, 26, "group"),
        ("flux", {"processors": [JEDI]}, 44, "model"),
        ("flux", {"processors": [JEDI]}, 31, "group"),
        ("flux", {"workflow": diffattn.Cast(["cow", "horse"])}, 26, "group"),
        ("wan 14b", {}, 39, "model"),
        ("wan 14b", {"size": (1280, 720)}, 39, "group"),
        ("wan 14b", {"size": (1280, 720), "frames": 17}, 39, "model"),
    ],
)
def test_offloading_is_the_fastest_that_fits(name, settings, free, expected):
    needs = offloading.needs_of(*published(name), Recipe(**settings))
    assert needs.fastest(free * GIB) == expected


@pytest.mark.parametrize(("name", "strength"), [("sdxl", 0.1), ("flux", 0)])
def test_inpaint_at_its_default_is_left_room_for_gradients_where_it_takes_them(name, strength):
    usual, stated, other = (
        offloading.needs_of(*published(name), Recipe(workflow=diffattn.Inpaint(strength=x)))
        for x in (None, strength, 0.1 - strength)
    )
    assert usual == stated != other


def test_the_estimate_is_of_the_real_number_of_tokens():
    plain, more = (
        offloading.needs_of(*published("flux"), Recipe(processors=x)) for x in ([], [REFERENCES])
    )
    assert more.denoising - plain.denoising == 2 * 2 * 57 * 4096 * 3072 * 2


@pytest.mark.parametrize(
    ("size", "free", "expected"), [(1024, 39, 4), (4096, 79, 4), (4096, 48, 2), (4096, 40, 1)]
)
def test_a_call_takes_no_more_rows_than_fit_with_the_offloading_of_one(size, free, expected):
    needs = offloading.needs_of(*published("flux"), Recipe(size=(size, size)))
    assert needs.most_rows(free * GIB, 4) == expected


def test_every_family_has_an_estimate():
    for name in tiny.CASES:
        pipe = tiny.shared_pipe(name)
        models = {k: x for k, x in pipe.components.items() if isinstance(x, torch.nn.Module)}
        needs = offloading.needs_of(models, interface_of(pipe), Recipe(size=(64, 64)))
        assert needs.fastest(80 * GIB) == "none", name


def test_a_later_job_gets_more_offloading_and_that_is_printed(hub, monkeypatch, capsys):
    monkeypatch.setattr(offloading, "free_bytes", lambda *_: free)
    free = 2 * offloading.PICTURE_HEADROOM
    pipe, placed = (preparing.load_for(SMALL, "cpu", mode) for mode in (None, "none"))
    expected = generate.generate(pipe, SMALL).frames
    assert "offloading" not in capsys.readouterr().err
    for free, mode in [(2 * offloading.SPARE, "model"), (0, "group")]:
        assert [generate.generate(pipe, SMALL).frames for _ in range(2)] == [expected] * 2
        assert compat.offloading_of(pipe.transformer) == mode
        said = capsys.readouterr().err
        assert (
            said.count(f"Using {mode} offloading") == said.count(f"{free / GIB:.2f} GiB free") == 1
        )
    assert compat.offloading_of(pipe.vae) == "none"
    generate.generate(placed, SMALL)
    assert compat.offloading_of(placed.transformer) == "none"


def test_gguf_takes_groups_and_never_sequential_offloading(hub):
    pipe = preparing.load_for(recipe := SMALL.changed(model=r.GGUF), "cpu")
    expected = generate.generate(pipe, recipe).frames
    with pytest.raises(DiffAttnError, match=r"transformer is quantised\. Use .*group"):
        offloading.place(pipe, CPU, "sequential", recipe)
    assert "to model or else group, or" in offloading.remedy(pipe, GPU)
    offloading.place(pipe, CPU, "group", recipe)
    assert generate.generate(pipe, recipe).frames == expected
    assert "offload" not in offloading.remedy(pipe, GPU)


def test_a_model_without_groups_is_offloaded_sequentially():
    pipe = tiny.CASES["flux"].pipe()
    pipe.transformer._supports_group_offloading = False
    pipe.enable_model_cpu_offload(device="cpu")
    assert "to sequential, or" in offloading.remedy(pipe, GPU)
    assert "offload" not in offloading.remedy(pipe, CPU)


def test_weights_that_do_not_fit_name_the_remedy(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    pipe = tiny.CASES["flux"].pipe()
    monkeypatch.setattr(pipe, "to", fail)
    with pytest.raises(DiffAttnError, match=r"does not fit on cuda\. Set `offload` to model"):
        offloading.place(pipe, GPU, "none", Recipe())


def drawn(name, pipe, *processors, **arguments):
    with diffattn.attach(pipe, *processors):
        return tiny.CASES[name].run(pipe, **QUICK | arguments)


@pytest.mark.parametrize(
    ("processor", "prompt", "arrivals"),
    [
        (diffattn.RegionalPrompts(HALVES), tiny.PROMPT, 2),
        (diffattn.NAG("dark", during=(0.5, 1)), tiny.PROMPT, 2),
        (diffattn.Emphasis(grammar="a1111"), "[cow:horse:0.5]", 3),  # a pass for each branch
        (REFERENCES, tiny.PROMPT, 1),
    ],
)
def test_no_text_encoder_joins_an_offloaded_denoiser(processor, prompt, arrivals, monkeypatch):
    pipe, present, seen = tiny.CASES["flux"].pipe(), set(), []

    def arrive(hook, module, *args, **kwargs):  # as accelerate does on a GPU
        present.discard(hook.prev_module_hook and hook.prev_module_hook.model)
        if module not in present:
            present.add(module)
            seen.append((module, {*present}))
        return args, kwargs

    monkeypatch.setattr(CpuOffload, "pre_forward", arrive)
    monkeypatch.setattr(CpuOffload, "init_hook", lambda _, x: present.discard(x) or x)
    pipe.enable_model_cpu_offload(device="cpu")
    drawn("flux", pipe, processor, prompt=prompt)
    assert sum(module is pipe.text_encoder_2 for module, _ in seen) > 1
    assert sum(module is pipe.transformer for module, _ in seen) == arrivals
    assert not any({pipe.transformer, pipe.text_encoder_2} <= each for _, each in seen)


@pytest.mark.parametrize("name", ["sd", "flux"])
def test_gradients_work_under_group_offloading(name, tmp_path):
    pipe = tiny.CASES[name].pipe()
    expected = drawn(name, pipe, JEDI)
    # From a disk, since only then are the weights gone after use on a CPU too.
    options = {"offload_type": "leaf_level", "offload_to_disk_path": str(tmp_path)}
    tiny.denoiser(pipe).enable_group_offload(CPU, **options)
    torch.testing.assert_close(drawn(name, pipe, JEDI), expected, rtol=0, atol=1e-5)
