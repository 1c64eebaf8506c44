"""Inpainting, on the stock inpainting and upscaling pipelines and by masked generation."""

import itertools

import diffusers as d
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

import diffattn
from diffattn import DiffAttnError
from diffattn.call_defaults import set_call_defaults
from diffattn.images.blend import blended
from diffattn.processors.inpainting.painta import PAIntA
from diffattn.processors.inpainting.rasg import RASG
from diffattn.recipe.model import Recipe
from diffattn.workflows.inpaint import Inpaint
from tests import conformance, tiny
from tests.checks import snapshot
from tests.command import command, largest_difference, pixels  # noqa: F401
from tests.tiny import pipelines
from tests.trials import QUICK, inpainting

PHOTO = np.random.default_rng(0).integers(0, 256, (37, 53, 3), dtype=np.uint8)
HOLE = np.zeros((37, 53), bool)
HOLE[9:25, 11:30] = True


def beyond(margin):
    return ~ndimage.maximum_filter(HOLE, 2 * margin + 1)


def inpainted(pipe, workflow, *processors, **more):
    arguments = {"prompt": tiny.PROMPT, "image": PHOTO, "mask": HOLE, **QUICK, **more}
    return workflow.run(pipe, *processors, generator=torch.Generator().manual_seed(0), **arguments)


def nine_channels():
    parts = pipelines.sd().components | {"unet": tiny.unet(in_channels=9)}
    return d.StableDiffusionInpaintPipeline(**parts, requires_safety_checker=False)


def upscaler():
    parts = {name: pipelines.sd().components[name] for name in ("vae", "text_encoder", "tokenizer")}
    parts["vae"].register_to_config(scaling_factor=0.08333)
    scheduler = d.DDIMScheduler(prediction_type="v_prediction", clip_sample=False)
    model = tiny.unet(in_channels=7, num_class_embeds=100)
    return d.StableDiffusionUpscalePipeline(
        **parts, unet=model, low_res_scheduler=d.DDPMScheduler(), scheduler=scheduler
    )


def built(build):
    return tiny.CASES["sd"].but(build).pipe()


@pytest.mark.parametrize("name", ["nine channels", "sdxl inpaint", "flux fill", "sd3", "flux"])
def test_each_part_changes_the_hole_and_nothing_beyond_the_margin(name):
    pipe = built(nine_channels) if name == "nine channels" else tiny.shared_pipe(name)
    more = {"width": 24, "height": 16}
    more |= {"max_sequence_length": tiny.T5_LENGTH} if name[:3] in ("flu", "sd3") else {}
    before, pictures = snapshot(pipe), []
    for settings in ({}, {"painta": True}, {"strength": 1}):
        workflow = Inpaint(**{"painta": False, "strength": 0, "margin": 2, **settings})
        (picture,) = inpainted(pipe, workflow, **more).pictures
        changed = (np.asarray(picture) != PHOTO).any(-1)
        assert changed[HOLE].mean() > 0.99
        assert not changed[beyond(2)].any()
        pictures.append(picture.tobytes())
    assert len(set(pictures)) == 3
    assert snapshot(pipe) == before


@pytest.mark.parametrize(("name", "strength"), [("sd", 0.1), ("sd3", 0)])
def test_rasg_is_on_by_default_only_in_the_unets_that_it_was_published_for(name, strength):
    usual, stated = (
        inpainted(tiny.shared_pipe(name), each, width=24, height=16)
        for each in (Inpaint(), Inpaint(strength=strength))
    )
    assert usual.pictures == stated.pictures
    assert ("RASG" in str(usual.report)) == bool(strength)


def test_masked_generation_equals_that_of_the_stock_inpainting_pipeline():
    """With the VAE's variance set to nothing, since that pipeline samples from it."""
    pipe = built(pipelines.sd)
    pipe.vae.quant_conv.weight[4:], pipe.vae.quant_conv.bias[4:] = 0, -30
    latents = torch.randn(1, 4, 8, 12)
    stock = d.StableDiffusionInpaintPipeline.from_pipe(pipe)
    ours, theirs = (
        inpainted(each, Inpaint().baseline(), width=24, height=16, latents=latents).pictures[0]
        for each in (pipe, stock)
    )
    assert np.abs(np.asarray(ours, int) - theirs).max() <= 1


def test_the_upscaler_blends_the_clean_estimate_and_keeps_its_noise():
    pipe, large, steps = built(nine_channels), built(upscaler), []
    stock = large.scheduler.step

    def step(model_output, timestep, sample, **more):
        steps.append((model_output.double(), int(timestep), sample.double()))
        return stock(model_output, timestep, sample, **more)

    large.scheduler.step = step
    outcome = inpainted(pipe, Inpaint(margin=1), upscaler=large, width=24, height=16)
    assert np.array_equal(np.asarray(outcome.pictures[0])[beyond(1)], PHOTO[beyond(1)])
    assert len(steps) == 20

    photo = np.asarray(Image.fromarray(PHOTO).resize((48, 32), Image.Resampling.LANCZOS))
    encoded = large.vae.encode(torch.tensor(photo).permute(2, 0, 1)[None] / 127.5 - 1)
    known = 0.08333 * encoded.latent_dist.mean.double()
    cells = np.asarray(Image.fromarray(HOLE * np.float32(1)).resize((24, 16), Image.Resampling.BOX))
    wider = ndimage.maximum_filter(cells > 0, 5).astype(float)
    w = torch.tensor(ndimage.gaussian_filter(wider, 3.2, mode="nearest", radius=9))
    for (v, t, z), (_, s, following) in itertools.pairwise(steps):
        now, then = large.scheduler.alphas_cumprod[[t, s]].double()
        clean, noise = now.sqrt() * z - (1 - now).sqrt() * v, now.sqrt() * v + (1 - now).sqrt() * z
        expected = then.sqrt() * (w * clean + (1 - w) * known) + (1 - then).sqrt() * noise
        torch.testing.assert_close(following, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("cells", [2**20, 2000], ids=["every pixel", "a coarser grid"])
def test_blending_solves_poissons_equation(monkeypatch, cells):
    """A linear ramp is harmonic, so a patch that is off by one is set back exactly."""
    monkeypatch.setattr("diffattn.images.blend.MOST_CELLS", cells)
    y, x = np.indices((150, 210))
    old = np.random.default_rng(0).integers(0, 120, (150, 210, 3))
    new = old + (20 + 0.3 * x + 0.3 * y).round()[..., None]
    hole = np.hypot(x - 100, y - 70) < 60
    new[60:80, 90:110] += 7
    pictures = (Image.fromarray(each.astype(np.uint8)) for each in (old, new, hole))
    old[60:80, 90:110] += 7
    assert np.abs(np.asarray(blended(*list(pictures), 3)) - old).max() <= 1


def test_a_mask_over_everything_is_plain_generation():
    picture = Image.fromarray(PHOTO)
    assert (
        blended(Image.new("RGB", picture.size), picture, Image.new("L", picture.size, 1), 0)
        == picture
    )


def test_several_prompts_each_have_their_own_scores():
    prompts = [tiny.PROMPT, "horse beside spotted cow"]
    inpainting.check_painta("sd", prompts)
    inpainting.check_rasg("sd", prompts)


def test_rasg_by_default_is_as_released_on_the_prompt_and_its_end_token():
    def keys_of(at):
        words = at.keys_of(at.prompt)
        return [*words, words[-1] + 1]

    inpainting.check_rasg("sd", keys_of=keys_of, words=None, variance=None)


def test_rasgs_updates_add_up_in_bfloat16_as_in_float32():
    """The gradient is fixed and the denoiser predicts 0, so only RASG moves the latents.

    Its updates are about 0.001, as at the default strength on Stable Diffusion.
    """

    class Fixed(RASG):
        def _score(self, now, latents):
            return (latents.flatten() * (-1) ** torch.arange(latents.numel())).sum()

    case, latents = tiny.CASES["flux"], torch.randn(1, 35, 16, generator=torch.manual_seed(0))
    pipe, latents = case.pipe(), latents.bfloat16()
    pipe.transformer.proj_out.weight.zero_(), pipe.transformer.proj_out.bias.zero_()

    def moved(dtype, **settings):
        with diffattn.attach(pipe.to(dtype), Fixed(HOLE, strength=0.003, **settings)):
            drawn = case.run(pipe, latents=latents.to(dtype), num_inference_steps=20)
        return drawn.float() - latents.float()

    expected = moved(torch.float32)
    one_rounding = 2**-8 * (latents.float() + expected).abs() + 1e-5
    assert ((moved(torch.bfloat16) - expected).abs() <= one_rounding).all()
    assert (moved(torch.bfloat16, accumulate=False) == 0).float().mean() > 0.25


def test_painta_keeps_to_the_coarser_layers_and_stacks():
    case, pipe = tiny.CASES["sd"], tiny.shared_pipe("sd")
    others, *_ = conformance.stack_of(case, conformance.ALL_FIVE)
    outputs = []
    for layers in (None, "mid*", "*"):
        with diffattn.attach(pipe, PAIntA(HOLE, layers=layers), RASG(HOLE), *others):
            outputs.append(case.run(pipe, **QUICK))
    assert [torch.equal(outputs[0], each) for each in outputs[1:]] == [True, False]


@pytest.mark.parametrize(
    ("name", "workflow", "more", "message"),
    [
        ("sd", Inpaint(), {"mask": None}, "needs `mask`"),
        ("sd", Inpaint(), {"mask": HOLE * 0}, "is empty"),
        ("sd", Inpaint(), {"mask": HOLE.T}, "does not fit the picture"),
        ("sd", Inpaint(), {"prompt": ""}, "needs a prompt"),
        ("sd", Inpaint(words="cat"), {}, "'cat' is not in the prompt"),
        ("sd", Inpaint(upscaler="a/b"), {}, r"upscaler=diffattn.load\('a/b'\)"),
        ("sd", Inpaint(), {"upscaler": object()}, "Give a StableDiffusionUpscalePipeline"),
        ("wan", Inpaint(), {}, "WanPipeline cannot work on your `image`"),
    ],
)
def test_mistakes(name, workflow, more, message):
    with pytest.raises(DiffAttnError, match=message):
        inpainted(tiny.shared_pipe(name), workflow, **more)


def test_the_released_variance_is_refused_without_betas():
    pipe = tiny.shared_pipe("flux")
    with (
        diffattn.attach(pipe, RASG(HOLE, variance="released")),
        pytest.raises(DiffAttnError, match="betas rise"),
    ):
        tiny.CASES["flux"].run(pipe)


def test_the_command_on_a_turned_photograph_with_an_upscaler_and_its_replay(diffattn):
    set_call_defaults(pipe := built(nine_channels), QUICK)
    pipe.save_pretrained("model")
    built(upscaler).save_pretrained("large")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PHOTO)).save("photo.png", exif=exif)
    Image.fromarray(HOLE).resize((106, 74)).save("hole.png")
    given = ("--model", "model", "--image", "photo.png", "--mask", "hole.png", "--out", "a.png")
    status, printed = diffattn("inpaint", "a cow", *given, "--set", "upscaler=large,margin=0")
    assert (status, "KeepKnownSharp" in printed) == (0, True)
    assert np.array_equal((pixels("a.png") != PHOTO).any(-1), HOLE)
    assert Recipe.read("a.png").workflow == Inpaint(upscaler="large", margin=0)
    diffattn("generate", "--recipe", "a.png", "--out", "b.png")
    assert largest_difference("a.png", "b.png") == 0
    assert "Inpaint needs `mask`" in diffattn("inpaint", "a cow", *given[:4])[1]
