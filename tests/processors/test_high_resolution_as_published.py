"""HighResolution's defaults, against its authors' code and at the sizes of real models."""

import json
import math

import diffusers as d
import pytest
import torch

import diffattn
from diffattn import EntropyScale, HighResolution, SecondPass
from diffattn.extend import Processor
from diffattn.workflows.sizes import size_hint
from tests import FROZEN, tiny
from tests.checks import distance
from tests.command import command  # noqa: F401
from tests.tiny import large

# Final latents from DyPE's pipeline and transformer (commit 436fe61), from its positions for
# Qwen-Image, and from ComfyUI's UNet under PatchModelAddDownscale, all on these same weights.
THEIRS = json.loads((FROZEN / "resolution-by-authors.json").read_text())
RUNS = {
    "dype": (large.flux, (1536, 1152, 3), "auto"),
    "dype on one axis": (lambda: large.flux((4, 14, 14)), (768, 2048, 4), "auto"),
    "dype-ntk": (lambda: large.flux((4, 6, 6)), (1152, 1280, 2), "dype-ntk"),
    "ntk": (lambda: large.flux((4, 6, 6)), (1152, 1280, 2), "ntk"),
    "dype on qwen-image": (large.qwen_image, (1664, 1408, 1), "auto"),
    "shrink": (lambda: large.sd(timestep_spacing="leading"), (256, 256, 10), "auto"),
    "shrink with karras sigmas": (
        lambda: large.sd(attends=(1, 0, 1), use_karras_sigmas=True),
        (256, 256, 10),
        "auto",
    ),
}


@pytest.mark.parametrize("name", THEIRS)
def test_it_gives_what_its_authors_code_gives(name):
    build, size, method = RUNS[name]
    with diffattn.attach(pipe := build(), HighResolution(method=method)):
        actual = large.sample(large.drawn(pipe, *size))
    assert distance(actual, torch.tensor(THEIRS[name])) < 2e-5  # without it, 0.01 to 0.7


class _Stop(Exception):
    pass


def first_pass(pipe, method, *size, **arguments):
    """The first evaluation as the processors leave it, without the cost of running it."""

    class Stopping(Processor):
        def before_evaluation(self, now):
            raise _Stop(now)

    with diffattn.attach(pipe, method, Stopping()), pytest.raises(_Stop) as stopped:
        large.drawn(pipe, *size, **arguments)
    return stopped.value.args[0]


def shifted(levels, mu):
    return math.exp(mu) * levels / (1 + (math.exp(mu) - 1) * levels)


@pytest.mark.parametrize("size", [(2048, 2048), (4096, 4096), (8192, 4608)])
@pytest.mark.parametrize("sigmas", [None, [1, 0.8, 0.3, 0.1]])
def test_fluxs_shift_is_held_at_any_size_in_bfloat16(size, sigmas):
    pipe = large.flux((4, 6, 6)).to(torch.bfloat16)
    now = first_pass(pipe, HighResolution(), *size, 28, sigmas=sigmas)
    assert now.geometry.grid == (1, size[1] // 16, size[0] // 16)
    expected = shifted(torch.tensor(sigmas) if sigmas else torch.linspace(1, 1 / 28, 28), 1.15)
    torch.testing.assert_close(pipe.scheduler.sigmas[:-1], expected)
    torch.testing.assert_close(pipe.scheduler.timesteps, 1000 * expected)


def test_the_shift_is_held_with_a_multistep_scheduler():
    pipe, levels = large.flux((4, 6, 6)), []
    pipe.scheduler = d.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, use_dynamic_shifting=True
    )
    shifts = {"base_shift": 0.5, "max_shift": 1.15}
    pipe.scheduler.register_to_config(base_image_seq_len=256, max_image_seq_len=4096, **shifts)
    for side in (1024, 2048):
        first_pass(pipe, HighResolution(), side, side, 8)
        levels.append(pipe.scheduler.sigmas[1:].clone())
    torch.testing.assert_close(*levels)


def test_flux2_counts_as_trained_up_to_four_megapixels():
    pipe, arguments = large.of_case("flux2", 8), {"text_encoder_out_layers": (1,)}
    pipe.scheduler = d.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    now = first_pass(pipe, HighResolution(), 2560, 1600, 4, **arguments)
    assert now.geometry.trained_grid(closest=True) == now.geometry.grid == (1, 100, 160)
    first_pass(pipe, HighResolution(), 2048, 2048, 4, **arguments)
    usual = pipe.scheduler.sigmas.clone()
    now = first_pass(pipe, HighResolution(), 4096, 4096, 4, **arguments)
    assert now.geometry.trained_grid(closest=True) == (1, 128, 128)
    torch.testing.assert_close(pipe.scheduler.sigmas, usual)
    with diffattn.attach(pipe, EntropyScale()) as run:
        large.drawn(pipe, 256, 128, 1, **arguments)
    assert "nothing to scale" in str(run.report())


def test_a_portrait_clip_is_stretched_from_the_portrait_training_size():
    def drawn(**settings):
        with diffattn.attach(pipe, HighResolution(**settings)):
            return large.drawn(pipe, 720, 1280, 1, num_frames=1, guidance_scale=1)

    pipe = large.wan()
    pipe.transformer.register_to_config(num_layers=30, num_attention_heads=12)  # Wan 1.3B's
    upright, lying = (drawn(trained_size=x, closest_size=False) for x in ((480, 832), (832, 480)))
    assert torch.equal(drawn(), upright)
    assert not torch.equal(lying, upright)


@pytest.mark.parametrize("name", ["sd3", "pixart"])
def test_without_a_published_method_only_the_logits_are_scaled(name):
    def drawn(method):
        with diffattn.attach(pipe := tiny.shared_pipe(name), method):
            return tiny.CASES[name].run(pipe, width=32, height=32)

    assert torch.equal(drawn(HighResolution()), drawn(EntropyScale()))


def test_a_run_that_starts_after_the_shrinking_says_so():
    pipe = large.sd()
    outcome = SecondPass().run(
        pipe, image=tiny.picture(128, 128), prompt="a", num_inference_steps=4
    )
    assert "shrink never acts" in str(outcome.report)


def test_the_command_hints_at_it_for_a_size_well_above_the_models_own(diffattn):
    def printed(*options):
        status, text = diffattn("generate", "a red circle", "--steps", 1, *options)
        assert status == 0
        return text

    hint = "96x96 is well above this model's 48x48, so objects may repeat. Try --use highresolution"
    assert hint in printed("--size", 96)
    assert "well above" not in printed("--size", "64x48")
    assert "well above" not in printed("--size", 96, "--use", "highresolution:method=none")


@pytest.mark.parametrize(("name", "side"), [("sana", 8192), ("ltx video", 8192), ("flux2", 512)])
def test_there_is_no_hint_where_it_could_do_nothing(name, side):
    assert size_hint(tiny.shared_pipe(name), (side, side), ()) is None
