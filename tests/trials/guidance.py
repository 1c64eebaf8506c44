"""JEDI, OptiPrune, NAG and AnomalyDiffusion."""

import contextlib
import functools
from unittest import mock

import diffusers as d
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

import diffattn
from diffattn.processors.guidance.jedi import JEDI
from diffattn.processors.guidance.nag import NAG
from diffattn.processors.guidance.optiprune import OptiPrune
from diffattn.processors.inpainting.anomaly import AnomalyDiffusion
from tests import naive, naive_guidance, tiny
from tests.checks import check, distance
from tests.naive_guidance import attentions, evaluations, latents_in, with_latents
from tests.trials import QUICK, WITH_TEXT, Trial

SUBJECTS = ("spotted cow", "horse")
UNWANTED = "brown cat"
FIRST_STEP = {"during": (0, 0.5)}


def first_inputs(name, *processors):
    """The stock denoiser's first arguments, and the latents that the processors make of them."""
    case, pipe = tiny.CASES[name], tiny.shared_pipe(name)
    plain = evaluations(case, pipe, **QUICK)[1][0]
    model, given = tiny.denoiser(pipe), []

    def keep(_, args, kwargs, output):  # after all hooks that come before the pass
        given.append(args[0] if args else kwargs["hidden_states"])

    with diffattn.attach(pipe, *processors), model.register_forward_hook(keep, with_kwargs=True):
        case.run(pipe, **QUICK)
    changed = torch.stack(given[0]) if isinstance(given[0], list) else given[0]
    return plain, changed, case.evaluations[0].index("+")


def input_scale(name):
    """Only Stable Audio's scheduler scales the latents, by 1 / √(σ² + 1/4) at σ = 2."""
    return (2**2 + 0.25) ** -0.5 if name == "stable audio" else 1


def check_jedi(name):
    case, pipe = tiny.CASES[name], tiny.shared_pipe(name)
    jedi = JEDI(SUBJECTS, rate=0.05, **FIRST_STEP)
    plain, changed, row = first_inputs(name, jedi)

    def formula(latents):
        layers = attentions(case, pipe, with_latents(pipe, plain, latents), (1 / 6, 2 / 3))
        return naive_guidance.jedi(layers, SUBJECTS)

    latents = latents_in(pipe, plain).clone().requires_grad_()
    gradient = torch.autograd.grad(formula(latents)[0], latents)[0][row]
    is_clear = gradient.abs() > 1e-3 * gradient.abs().mean()  # elsewhere rounding sets the sign
    expected = (latents - 0.05 * input_scale(name) * gradient.sign()).detach()
    assert is_clear.float().mean() > 0.98
    torch.testing.assert_close(changed[:, is_clear], expected[:, is_clear])
    torch.testing.assert_close(jedi.score[0].double(), formula(changed)[1], rtol=2e-3, atol=1e-6)


def check_optiprune(name, *others, **stack):
    case, pipe = tiny.CASES[name], tiny.shared_pipe(name)
    search = OptiPrune(
        SUBJECTS, tries=1, iterations=2, final_iterations=0, divergence=2e-5, neglect=0
    )
    plain, changed, row = first_inputs(name, search, *others)
    noise = latents_in(pipe, plain)
    spread = input_scale(name) * getattr(pipe.scheduler, "init_noise_sigma", 1)
    mean, log_variance = (torch.zeros_like(noise[row]).requires_grad_() for _ in range(2))
    adam, tried = torch.optim.Adam([mean, log_variance], 0.01, eps=0.001), {}
    for _ in range(3):
        latents = spread * mean + (log_variance / 2).exp() * noise
        layers = attentions(case, pipe, with_latents(pipe, plain, latents), (1 / 4, 5 / 8), **stack)
        neglect, conflict = naive_guidance.initno(layers, SUBJECTS)
        tried[float((neglect + conflict).detach())] = latents.detach()
        adam.zero_grad()
        (neglect + (0 if neglect > 0.5 else conflict)).backward()
        adam.step()
        with torch.no_grad():
            divergence = (mean**2 + log_variance.double().exp() - 1 - log_variance).mean() / 2
            for each in (mean, log_variance):
                each *= min(1, (2e-5 / divergence) ** 0.5)
    assert distance(changed - noise, tried[min(tried)] - noise) < 0.02


def check_nag(name):
    case, pipe = tiny.CASES[name], tiny.shared_pipe(name)
    negative = evaluations(case, pipe, UNWANTED, **QUICK)[1][0]
    hooks = naive_guidance.NAG(attentions(case, pipe, negative), 5, 1.5, 0.25)
    nag = NAG(UNWANTED, limit=1.5, **FIRST_STEP)
    check((case, pipe), [nag], naive.Stack(hooks=(hooks,)), **QUICK)
    assert any(hooks.capped)


@functools.cache
def with_vae(name):
    pipe = tiny.CASES[name].pipe()
    if name == "qwen-image":
        spread = {"latents_mean": [0.1, -0.2, 0.3, 0], "latents_std": [0.5, 1, 2, 3]}
        pipe.vae = d.AutoencoderKLQwenImage(3, 4, [1, 1, 1, 1], 1, **spread)
    elif name == "sana":
        levels = {"block_out_channels": (4,) * 6, "layers_per_block": (1,) * 6}
        both = {f"{side}_{key}": levels[key] for side in ("encoder", "decoder") for key in levels}
        scales = {"encoder_qkv_multiscales": ((),) * 6, "decoder_qkv_multiscales": ((),) * 6}
        pipe.vae = d.AutoencoderDC(latent_channels=4, scaling_factor=0.4, **both, **scales)
    elif name == "flux2":
        pipe.vae.bn.running_mean.normal_()
        pipe.vae.bn.running_var.uniform_(0.5, 2)
    return pipe


def encoded(name, pipe, picture):
    """(channels, height, width), as each family's image-to-image pipeline does it."""
    pixels = 2 * torch.from_numpy(np.asarray(picture) / 255).float().permute(2, 0, 1)[None] - 1
    config = pipe.vae.config
    if name == "flux2":
        return pipe._unpatchify_latents(pipe._encode_vae_image(pixels, None))[0]
    if name == "qwen-image":
        z = pipe.vae.encode(pixels[:, :, None]).latent_dist.mean[0, :, 0].permute(1, 2, 0)
        z = (z - torch.tensor(config.latents_mean)) / torch.tensor(config.latents_std)
        return z.permute(2, 0, 1)
    z = pipe.vae.encode(pixels)
    return (z.latent if name == "sana" else z.latent_dist.mean)[0] * config.scaling_factor


def anomaly(case, **settings):
    size = (case.arguments.get("width", 16), case.arguments.get("height", 16))
    mask = Image.new("L", size)
    mask.paste(255, (0, 0, size[0] * 2 // 7 if size[0] % 7 == 0 else size[0] // 2, size[1]))
    return AnomalyDiffusion(
        SUBJECTS, image=tiny.picture(*size), mask=mask, dilation=0.5, **settings
    )


@torch.no_grad()
def check_anomaly(name):
    case, pipe, scheduler = tiny.CASES[name], with_vae(name), with_vae(name).scheduler
    size = (case.arguments["width"], case.arguments["height"])
    original = encoded(name, pipe, tiny.picture(*size)).double()
    _, height, width = original.shape
    inside = width * 2 // 7 if width % 7 == 0 else width // 2
    is_packed, latest, noise = name in ("flux", "flux2", "qwen-image"), [], []

    def unpacked(x):
        if is_packed:
            x = x.view(height // 2, width // 2, -1, 2, 2).permute(2, 0, 3, 1, 4)
        return x.reshape(original.shape).double()

    def level(step):
        if hasattr(scheduler, "sigmas"):
            return 1 - scheduler.sigmas[step], scheduler.sigmas[step]
        kept = scheduler.alphas_cumprod[scheduler.timesteps[step]] if step < 2 else 1
        return kept**0.5, (1 - kept) ** 0.5

    def mask(step):
        return torch.arange(width) < inside + int(0.5 * min(height, width) * (1 - step / 2))

    def look(_, args, kwargs):
        latest[:] = [unpacked((args[0] if args else kwargs["hidden_states"])[0])]
        noise[:] = noise or [(latest[0] - level(0)[0] * original) / level(0)[1]]

    def weights():
        inverse = mask(len(steps)) / (latest[0] - original).square().mean(0)
        return (height * mask(len(steps)).sum() * inverse / inverse.sum()).clamp(1, 3)

    steps, stock = [], scheduler.step

    @functools.wraps(stock)
    def step(*args, **kwargs):
        result, *rest = stock(*args, **kwargs)
        steps.append(None)
        alpha, sigma = level(len(steps))
        x = torch.where(mask(len(steps)), unpacked(result[0]), alpha * original + sigma * noise[0])
        x = F.pixel_unshuffle(x, 2).flatten(1).T if is_packed else x
        return x[None].float(), *rest

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(mock.patch.object(scheduler, "step", step))
        hooks.enter_context(tiny.denoiser(pipe).register_forward_pre_hook(look, with_kwargs=True))
        stack = naive.Stack(hooks=(naive_guidance.Anomaly(SUBJECTS, weights),))
        expected, _ = naive.run(case, pipe, stack, **QUICK)
    results = []
    for strength in (3, 1):
        with diffattn.attach(pipe, anomaly(case, strength=strength)):
            results.append(distance(case.run(pipe, **QUICK), expected))
    assert results[0] < min(5e-5, results[1] / 20)


def makes_no_pictures(name):
    is_other = tiny.CASES[name].grid[0] > 1 or "audio" in name
    return "needs a model of pictures" if is_other else None


TRIALS = {
    "JEDI": Trial(WITH_TEXT, lambda _: JEDI(SUBJECTS), check=check_jedi),
    "OptiPrune": Trial(WITH_TEXT, lambda _: OptiPrune(SUBJECTS), check=check_optiprune),
    "NAG": Trial(WITH_TEXT, lambda _: NAG(UNWANTED), check=check_nag),
    "AnomalyDiffusion": Trial(WITH_TEXT, anomaly, refused=makes_no_pictures, check=check_anomaly),
}
