"""Each private name of torch and diffusers still means what compat.py takes it for."""

import ast
import importlib.metadata
import inspect

import accelerate
import diffusers
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers.hooks import FirstBlockCacheConfig
from diffusers.models.attention_dispatch import AttentionBackendName, attention_backend
from diffusers.models.attention_processor import AttnProcessor2_0
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import diffattn
from diffattn import compat
from tests import ROOT, tiny
from tests.core.ulysses_worker import parallelise

SOURCES = {path: ast.parse(path.read_text("utf-8")) for path in ROOT.glob("diffattn/**/*.py")}
NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}


def nodes():
    return ((path, node) for path, tree in SOURCES.items() for node in ast.walk(tree))


def used_names(node):
    match node:
        case ast.Attribute(attr=name, ctx=ast.Load()):
            return [name]
        case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]):
            return [name]
        case ast.ImportFrom(module=str(module)):
            return [*module.split("."), *(each.name for each in node.names)]
    return []


def defined_name(node):
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.keyword(arg=name):
            return name
        case ast.Name(id=name, ctx=ast.Store()) | ast.Attribute(attr=name, ctx=ast.Store()):
            return name


def test_no_other_file_uses_a_private_name_that_is_not_ours():
    ours = {defined_name(node) for _, node in nodes()} | NAMED_TUPLES
    private = {
        (path.name, name)
        for path, node in nodes()
        for name in used_names(node)
        if name.startswith("_") and not name.startswith("__") and name not in ours
    }
    assert {file for file, _ in private} == {"compat.py"}, private


def test_whatever_is_imported_is_declared():
    imported = {
        name.split(".")[0]
        for _, node in nodes()
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in [getattr(node, "module", None) or node.names[0].name]
    }
    declared = {Requirement(line).name for line in importlib.metadata.requires("diffattn")}
    known = {*map(canonicalize_name, declared), "diffattn"}
    makers = importlib.metadata.packages_distributions()
    lacking = {
        x for x in imported & makers.keys() if not known & {*map(canonicalize_name, makers[x])}
    }
    assert lacking == {"pydantic_core"}  # pinned by pydantic


@pytest.mark.parametrize(("version", "count"), [("0.43.9", 0), ("0.44.0.dev0", 1), ("1.0.0", 1)])
def test_a_newer_diffusers_gets_one_warning(version, count, monkeypatch, recwarn):
    monkeypatch.setattr(diffusers, "__version__", version)
    compat.warn_of_newer_diffusers.cache_clear()
    for _ in range(2):
        diffattn.attach(diffattn.load("demo:unet", "cpu")).detach()
    assert sum("is tested up to" in str(each.message) for each in recwarn) == count


def test_the_newest_diffusers_is_the_one_that_is_tested():
    assert f"diffusers=={compat.NEWEST_DIFFUSERS}." in (ROOT / "constraints.txt").read_text()


def test_sdpa():
    assert compat.SDPA is F.scaled_dot_product_attention


def test_compiled_modules():
    model = torch.nn.Identity()
    assert compat.uncompiled(torch.compile(model)) is compat.uncompiled(model) is model
    assert getattr(model, compat.COMPILED_CALL) is None
    setattr(model, compat.COMPILED_CALL, lambda x: x + 1)
    assert model(1) == 2


def test_sdpa_with_lse():
    (q, k, v), bias = torch.randn(3, 1, 2, 5, 8), torch.randn(1, 1, 5, 5)
    logits = 0.3 * q @ k.mT + bias
    expected = logits.softmax(-1) @ v, logits.logsumexp(-1)
    torch.testing.assert_close(compat.sdpa_with_lse(q, k, v, bias, 0.3), expected)


@pytest.mark.parametrize("kernel", ["flash", "cudnn", "efficient"])
def test_the_fused_kernels_of_a_gpu_take_and_give_what_we_pass(kernel):
    schema = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention").default._schema
    names = [each.name for each in schema.arguments]
    assert kernel == "flash" or names[3:5] == ["attn_bias", "compute_log_sumexp"]
    assert "scale" in names
    assert schema.returns[1].name.replace("_", "") == "logsumexp"


def test_attention_backends():
    assert set(compat.MASKABLE_BACKENDS) <= {each.value for each in AttentionBackendName}
    model = tiny.CASES["flux"].pipe().transformer
    processor = next(iter(model.attn_processors.values()))
    assert compat.backend_of(processor) is None
    with attention_backend("_native_math"):
        assert compat.backend_of(processor) == compat.chosen_backend(None) == "_native_math"
        assert compat.backend_of(AttnProcessor2_0()) is None
        model.set_attention_backend("_native_flash")
    assert compat.backend_of(processor) == "_native_flash"


def test_context_parallelism():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    pipe = tiny.CASES["flux"].pipe()
    processor = next(iter(pipe.transformer.attn_processors.values()))
    assert compat.parallel_config(processor) is None
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        parallelise(pipe, ulysses_degree=2)
        config = compat.parallel_config(processor).context_parallel_config
        assert compat.ulysses_group(config).size() == 2
    finally:
        dist.destroy_process_group()


def test_pag_processors():
    pipe = tiny.CASES["sd"].pipe()
    assert not compat.pag_processors(pipe)
    found = compat.pag_processors(diffusers.StableDiffusionPAGPipeline.from_pipe(pipe))
    assert [type(each).__name__[:3] for each in found] == ["PAG", "PAG"]


def test_model_hooks():
    model = tiny.CASES["wan"].pipe().transformer
    assert compat.model_hooks(model) == []
    model.enable_layerwise_casting(torch.bfloat16, torch.float32)
    assert {each.is_stateful for each in compat.model_hooks(model)} == {False}
    model.enable_cache(FirstBlockCacheConfig())
    assert {each.is_stateful for each in compat.model_hooks(model)} == {False, True}


def test_what_a_model_says_of_itself():
    assert compat.can_checkpoint(tiny.shared_pipe("wan").transformer) is True
    config = diffusers.DiffusionPipeline.load_config(ROOT / "diffattn/demo/models/dit")
    assert compat.class_name(config) == "StableDiffusion3Pipeline"


def test_single_files():
    weights = torch.empty(320, 4, 3, 3)
    kind, repository = compat.single_file_kind({"model.diffusion_model.out.2.weight": weights})
    assert (kind, "v1-5" in repository) == ("v1", True)
    assert issubclass(compat.single_file_error(), Exception)


def test_an_attention_backend_for_a_while():
    model = tiny.denoiser(tiny.shared_pipe("flux"))
    processors = [*model.attn_processors.values()]
    with compat.attention_backend([model], "_native_math") as layers:
        assert [*map(compat.backend_of, processors)] == ["_native_math"] * layers
    assert {*map(compat.backend_of, processors)} == {None}


def test_stated_settings():
    stated = compat.stated_settings(diffusers.DDIMScheduler(steps_offset=1).config)
    assert "steps_offset" in stated
    assert "timestep_spacing" not in stated


def test_repeated_blocks():
    assert compat.has_repeated_blocks(tiny.denoiser(tiny.shared_pipe("flux")))
    assert not compat.has_repeated_blocks(tiny.denoiser(tiny.shared_pipe("ddpm")))


def test_correctors():
    solvers = diffusers.UniPCMultistepScheduler, diffusers.SASolverScheduler
    assert all(map(hasattr, solvers, compat.CORRECTORS))


def test_alpha_and_sigma():
    sigma = torch.tensor(0.75)
    found = compat.alpha_and_sigma(diffusers.DPMSolverMultistepScheduler(), sigma)
    assert found == pytest.approx((0.8, 0.6))
    assert compat.alpha_and_sigma(diffusers.EulerDiscreteScheduler(), sigma) is None


def test_execution_device():
    pipe = tiny.CASES["sd"].pipe()
    accelerate.cpu_offload(pipe.unet, torch.device("cpu"))
    pipe.vae = pipe.text_encoder = None
    assert (pipe.device.type, compat.execution_device(pipe).type) == ("meta", "cpu")


def test_the_progress_bar_comes_back():
    pipe = tiny.CASES["sd"].pipe()
    pipe.set_progress_bar_config(desc="mine")
    with compat.without_progress_bar(pipe):
        assert pipe.progress_bar(total=1).disable
    with pipe.progress_bar(total=1) as bar:
        assert (bar.disable, bar.desc) == (False, "mine")


def test_cleaned_caption():
    assert compat.cleaned_caption(tiny.shared_pipe("pixart"), " A Cow ", False) == "a cow"


def test_rotary_embeddings():
    cos, sin = compat.rotary_embeddings(tiny.shared_pipe("cogvideox"), 64, 2, "cpu")
    assert len(cos) == 2 * 4 * 4
    torch.testing.assert_close(cos**2 + sin**2, torch.ones_like(cos))


def test_what_a_modular_pipeline_is_made_from():
    blocks = diffusers.FluxAutoBlocks()
    pipe = diffusers.FluxModularPipeline(blocks, "owner/name", modular_config_dict={})
    assert compat.blocks_name(pipe.config) == "FluxAutoBlocks"
    assert compat.modular_origin(pipe) == "owner/name"


def test_a_guider_tells_its_branches():
    guider = diffusers.ClassifierFreeGuidance(2.0, stop=0.5)
    guider.set_state(step=3, num_inference_steps=4, timestep=None)
    assert (guider.num_conditions, compat.reads_negative(guider)) == (1, True)
    assert not compat.reads_negative(diffusers.ClassifierFreeGuidance(1.0))
    for name in compat.GUIDER_BATCHES:
        assert {"tuple_index", "identifier"} < {
            *inspect.signature(getattr(guider, name)).parameters
        }


def test_the_blocks_of_a_modular_pipeline_are_its_own():
    pipe = diffusers.FluxModularPipeline(diffusers.FluxAutoBlocks())
    assert compat.is_modular(pipe)
    assert compat.modular_blocks(pipe)[0] is compat.modular_blocks(pipe)[0]
    assert any(hasattr(block, "loop_step") for block in compat.modular_blocks(pipe))


def test_a_guider_can_skip_a_wrapped_layer():
    model = tiny.CASES["qwen-image"].pipe().transformer
    skip = diffusers.LayerSkipConfig([0], skip_attention=False, skip_attention_scores=True)
    with diffattn.attach(model, diffattn.EntropyScale()):
        diffusers.apply_layer_skip(model, skip)
    assert [compat.skips_scores(block.attn) for block in model.transformer_blocks] == [True, False]
