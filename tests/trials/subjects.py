"""IRDiffusion, with references that are moved by hand and replayed through the stock denoiser."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from diffattn.processors.layout.ir_diffusion import IRDiffusion
from tests import naive, tiny
from tests.checks import check
from tests.naive_guidance import attentions, evaluations, latents_in, with_latents
from tests.trials import QUICK, WITH_ITSELF, Trial
from tests.trials.guidance import encoded, makes_no_pictures, with_vae

STRENGTH = 3


def layout(case):
    """Each subject's columns and rows of tokens, and how far its reference has it to the right."""
    _, height, width = case.grid
    return {"cow": (0, 0, 4, height - 1, 2), "horse": (2, 2, width, height, -2)}


def portrait(case, seed):
    size = (case.arguments.get("height", 16), case.arguments.get("width", 16), 3)
    return np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8)


def subjects(case, **settings):
    _, height, width = case.grid

    def box(x0, y0, x1, y1, shift=0):
        return (x0 + shift) / width, y0 / height, (x1 + shift) / width, y1 / height

    places = layout(case)
    return IRDiffusion(
        {word: box(*place[:4]) for word, place in places.items()},
        images=[portrait(case, seed) for seed in range(2)],
        masks=[box(*place) for place in places.values()],
        **{"strength": STRENGTH} | settings,
    )


class Subjects(naive.Hooks):
    def __init__(self, references):
        self.references = references  # by subject, step and layer: the naive.At

    def tokens(self, at):
        """Those that each subject's reference shows, and those that are the subject's own."""
        boxes = torch.zeros(2, *at.case.grid)
        for box, (x0, y0, x1, y1, _) in zip(boxes, layout(at.case).values(), strict=True):
            box[:, y0:y1, x0:x1] = 1
        cow, horse = F.adaptive_avg_pool3d(boxes, at.grid).flatten(1) >= 0.5
        return [[at.picture[x] for x in pair] for pair in ((cow, horse), (cow, horse & ~cow))]

    def logits(self, at, logits):
        if at.kind != "cross":
            cow, horse = self.tokens(at)[1]
            logits[:, cow[:, None], horse] = logits[:, horse[:, None], cow] = -math.inf
        return logits

    def extra(self, at, q):
        if at.kind == "cross":
            return None
        parts = []
        for word, shown, own in zip(layout(at.case), *self.tokens(at), strict=True):
            reference = self.references[word, at.step, at.layer]
            k, v = (x[:, shown - at.picture[0] + reference.picture[0]] for x in reference.qkv[1:])
            logits = torch.full((*q.shape[:2], len(shown)), -math.inf, dtype=torch.float64)
            logits[:, own] = at.scale * q[:, own] @ k.mT + math.log(STRENGTH)
            parts.append((logits, v))
        return torch.cat([x for x, _ in parts], 2), torch.cat([v for _, v in parts], 1)


@torch.no_grad()
def replayed(name):
    case, pipe, seen = tiny.CASES[name], with_vae(name), {}
    for seed, (word, (*_, shift)) in enumerate(layout(case).items()):
        pixels = portrait(case, seed)
        width = pixels.shape[1]
        columns = (np.arange(width) + shift * width // case.grid[2]).clip(0, width - 1)
        clean = encoded(name, pipe, Image.fromarray(pixels[:, columns]))
        noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
        given = evaluations(case, pipe, word, **QUICK)[1][:: len(case.evaluations)]
        for step, arguments in enumerate(given):
            if hasattr(scheduler := pipe.scheduler, "sigmas"):
                x = torch.lerp(clean, noise, scheduler.sigmas[step])
            else:
                x = scheduler.add_noise(clean[None], noise, scheduler.timesteps[step])[0]
            like = latents_in(pipe, arguments)
            x = F.pixel_unshuffle(x, 2).flatten(1).T if like.ndim == 3 else x
            arguments = with_latents(pipe, arguments, x.view_as(like[0]).expand_as(like))
            for at in attentions(case, pipe, arguments, prompt=word):
                seen[word, step, at.layer] = at
    return seen


def subjects_hold(name, *others, **stack):
    case, hooks = tiny.CASES[name], (Subjects(replayed(name)),)
    processors = [subjects(case), *others]
    check((case, with_vae(name)), processors, naive.Stack(hooks=hooks, **stack), **QUICK)


def _refused(name):
    return "needs a model of pictures" if name == "ddpm" else makes_no_pictures(name)


def _plain(case):
    regions = {"cow": (0, 0, 1, 1)}
    return IRDiffusion(regions, images=[portrait(case, 0)])


TRIALS = {"IRDiffusion": Trial(WITH_ITSELF, _plain, refused=_refused, check=subjects_hold)}
