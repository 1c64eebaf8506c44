"""Prompt-to-Prompt, inversion and Dynamic Prompt Learning, from whole matrices."""

import contextlib
import functools
import inspect
from unittest import mock

import torch
import torch.nn.functional as F

from diffattn.workflows.editing.dpl import DPL, LOSSES
from diffattn.workflows.editing.inversion import Inversion
from diffattn.workflows.editing.prompt_to_prompt import LocalBlend, PromptToPrompt
from tests import naive, tiny
from tests.checks import distance
from tests.naive_guidance import (
    attentions,
    initno,
    latents_in,
    logits,
    on_finest_grid,
    with_latents,
)
from tests.trials import QUICK, WITH_TEXT, Trial
from tests.trials.guidance import encoded, makes_no_pictures, with_vae

SOURCE, TARGET = "a cow and a brown cat", "a spotted cow and a green cat"
BLEND = LocalBlend(words=("cow",), threshold=0.3)  # stands for the workflows where they are refused


def edited(name, workflow, *processors, pipe=None, prompt=SOURCE, **arguments):
    """The latents of source and target, with the arguments that the case gives its pipeline."""
    given = {}
    tiny.CASES[name].run(lambda **each: [given.update(each)], prompt, **QUICK | arguments)
    outcome = workflow.run(pipe or tiny.shared_pipe(name), *processors, **given)
    return torch.stack([*outcome.extras.values(), *outcome.pictures])


def reference(name, *hooks, arguments=QUICK, **stack):
    twins = [torch.Generator().manual_seed(1) for _ in range(2)]
    pipe, stack = tiny.shared_pipe(name), naive.Stack(hooks=hooks, **stack)
    return naive.run(tiny.CASES[name], pipe, stack, [SOURCE, TARGET], generator=twins, **arguments)[
        0
    ]


def is_coarse(at):
    return at.layer.startswith("mid_block") or not hasattr(at.pipe, "unet")


class Injected(naive.Hooks):
    """Words in the first two steps, and the picture in the first. "green" has a weight."""

    def __init__(self, replaces, weight):
        self.replaces, self.weight = replaces, weight

    def output(self, at, out, p, v):
        if at.part != "+":
            return out
        if at.output == 0:
            at.memory["source"] = at, p
            return out
        source, theirs = at.memory["source"]
        ours, theirs = p[:, at.picture].clone(), theirs[:, source.picture]
        if at.kind != "cross" and at.step == 0 and is_coarse(at):
            ours[..., self.not_text(at)] = theirs[..., self.not_text(source)]
        for new, old in self.links(at):
            if self.replaces or new not in at.keys_of("green"):
                ours[..., new] = theirs[..., source.text[old]] * ~at.hidden[new]
        ours[..., at.keys_of("green")] *= self.weight
        return out.index_copy(1, at.picture, ours @ v)

    def not_text(self, at):
        return [key for key in range(len(at.hidden)) if key not in at.text]

    def links(self, at):
        """Each encoder's tokens move by one, on the side of "spotted" that has the padding."""
        inserted = [key - int(at.text[0]) for key in at.keys_of("spotted")]
        ends = [tiny.CLIP_LENGTH] * (len(inserted) - 1) + [len(at.text) - 2 * at.case.before]
        pads_left = at.case.streams[0][1] < 0
        for start, place, stop in zip([0, *ends], inserted, ends, strict=False):
            for n in set(range(start, stop)) - {place}:
                yield int(at.text[n]), n + (n < place if pads_left else -(n > place))


def check_injection(name, mode="replace", *others, **stack):
    workflow = PromptToPrompt(TARGET, mode=mode, weights={"green": -2})
    actual = edited(name, workflow, *others)
    expected = reference(name, Injected(mode == "replace", -2), **stack)
    assert distance(actual, expected) < 5e-5
    plain = edited(name, workflow.baseline(), *others)
    assert distance(actual, expected) < distance(plain, expected) / 20
    assert distance(actual[0], plain[0]) < 1e-5


def own_picture(name):
    return tiny.picture(*(tiny.CASES[name].arguments[side] for side in ("width", "height")))


def given_to_denoiser(name, workflow, **arguments):
    """The edit of a picture, and the denoiser's arguments in each of the pipeline's evaluations."""
    pipe, given = with_vae(name), []
    model = tiny.denoiser(pipe)

    def keep(_, args, kwargs, output):  # side passes go round it
        names = inspect.signature(model.forward).parameters
        given.append(dict(zip(names, args, strict=False)) | kwargs)

    with model.register_forward_hook(keep, with_kwargs=True):
        return edited(name, workflow, pipe=pipe, image=own_picture(name), **arguments), given


def row_of(name, part, output):
    """Its evaluation of a step, and its place in that."""
    turn, parts = next(each for each in enumerate(tiny.CASES[name].evaluations) if part in each[1])
    return turn, 2 * parts.index(part) + output


def clean_latents(name):
    """As the pipeline holds them."""
    clean = encoded(name, with_vae(name), own_picture(name))
    is_packed = name in ("flux", "flux2", "qwen-image")
    return (F.pixel_unshuffle(clean, 2).flatten(1).T if is_packed else clean)[None].double()


@torch.no_grad()
def check_inversion(name):
    """Of three steps, the first is the reverse of the scheduler's, with the prompt alone."""
    case, pipe, three = tiny.CASES[name], with_vae(name), {"num_inference_steps": 3}
    scheduler, clean, seen = pipe.scheduler, clean_latents(name), []
    _, given = given_to_denoiser(name, PromptToPrompt(TARGET), **three)
    turns, (_, row) = len(case.evaluations), row_of(name, "+", 0)
    actual = [latents_in(pipe, each)[row].reshape(clean.shape) for each in given[::turns]]

    @functools.wraps(scheduler.step)
    def step(prediction, timestep, sample, *args, **kwargs):
        seen.append((sample.double(), prediction.double()))
        return [actual[len(seen) % 3]]

    unguided = {"true_cfg_scale": 1} if "true_cfg_scale" in case.arguments else {}
    unguided = unguided or {"guidance_scale": 0} if case.negative else {}
    with mock.patch.object(scheduler, "step", step):
        case.run(pipe, SOURCE, **three, **unguided)
    if hasattr(scheduler, "sigmas"):
        levels = [(1 - each, each) for each in scheduler.sigmas.double()]
    else:
        kept = scheduler.alphas_cumprod.double()[scheduler.timesteps]
        levels = [*zip(kept.sqrt(), (1 - kept).sqrt(), strict=True)]
    (a0, s0), (a1, s1), (a2, s2) = levels[:3]
    (noise, _), (x1, prediction), _ = seen
    if hasattr(scheduler, "sigmas"):
        x0 = x1 + (s0 - s1) * prediction
    else:
        x0 = a0 * (x1 - s1 * prediction) / a1 + s0 * prediction
    assert distance(actual[0], x0) < 5e-5
    assert distance(actual[2], a2 * clean + s2 * noise / noise.std()) < 5e-5


class _Seen(Exception):
    pass


def first_arguments(name):
    """The denoiser's, for source and target, with gradients by the text encoders' weights."""
    case, pipe, given = tiny.CASES[name], with_vae(name), {}
    model = tiny.denoiser(pipe)

    def keep(_, args, kwargs):
        names = inspect.signature(model.forward).parameters
        given.update(zip(names, args, strict=False), **kwargs)
        raise _Seen

    call = functools.partial(type(pipe).__call__.__wrapped__, pipe)
    with model.register_forward_pre_hook(keep, with_kwargs=True), contextlib.suppress(_Seen):
        case.run(call, [SOURCE, TARGET], num_inference_steps=1)
    return given


def background_of(maps, points):
    centres = [points[0]]
    for _ in range(4):
        centres.append(max(points, key=lambda x: min((x - c).norm() for c in centres)))
    for _ in range(20):
        nearest = (points[:, None] - torch.stack(centres)).norm(dim=2).argmin(1)
        clusters = [nearest == n for n in nearest.unique()]
        centres = [points[each].mean(0) for each in clusters]
    covered = [[(m - m.min())[c].mean() / m.max() for m in maps] for c in clusters]
    return sum(c * (max(each) <= 0.2) for c, each in zip(clusters, covered, strict=True)).double()


def dpl_loss(layers, subjects):
    p, at, selves = on_finest_grid(layers)
    a, b = (p[:, [key - at.text[0] for key in at.keys_of(word)]].sum(1) for word in subjects)
    if selves:
        rows = [logits(at)[:, at.picture][..., at.picture].softmax(2) for at in selves]
        behind = background_of([a.detach(), b.detach()], torch.cat(rows).mean(0).detach())
    else:
        behind = sum((m - m.min()) / m.max() > 0.2 for m in (a, b)).eq(0).double()
    cos = functools.partial(F.cosine_similarity, dim=0)
    balance, _ = initno(layers, subjects)
    return balance + 0.05 * cos(a, b) + 0.05 * (cos(a, behind) + cos(b, behind)) / 2


def check_dpl(name):
    """One update, made here to the encoders' own tables. Adam's first is the gradient's sign."""
    case, pipe, subjects = tiny.CASES[name], with_vae(name), ("cow", "brown cat")
    dpl = DPL(TARGET, subjects=subjects, iterations=1, null_text=0)
    with mock.patch.dict(LOSSES, balance=(1.0, 0.0, 0.5)):  # never good enough
        _, (given, *_) = given_to_denoiser(name, dpl, num_inference_steps=1)
    parts = [(part, each) for part, each in pipe.components.items() if "text_encoder" in part]
    tables = {part: each.get_input_embeddings().weight for part, each in parts if each is not None}
    stock = {part: each.clone() for part, each in tables.items()}
    try:
        for table in tables.values():
            table.requires_grad_()
        before = with_latents(pipe, first_arguments(name), latents_in(pipe, given))
        # The pooled text stays as it is.
        before |= {k: v.detach() for k, v in before.items() if k == "pooled_projections"}
        layers = attentions(case, pipe, before, (1 / 4, 5 / 8), SOURCE)
        dpl_loss([at for at in layers if at.output == 0], subjects).backward()
        for part, table in tables.items():
            if table.grad is not None:
                tokenizer = getattr(pipe, part.replace("text_encoder", "tokenizer"))
                ids = tokenizer(" cow brown cat", add_special_tokens=False).input_ids
                step = table.grad[ids] / (table.grad[ids].abs() + 1e-8)
                table.data[ids] -= 0.05 * stock[part][ids].square().mean(1, True).sqrt() * step
        after = first_arguments(name)
    finally:
        for part, table in tables.items():
            table.requires_grad_(False).copy_(stock[part]).grad = None
    for _, row in (row_of(name, "+", 0), row_of(name, "+", 1)):
        actual, old, new = (each[case.text_input][row] for each in (given, before, after))
        assert distance(actual - old, new - old) < 0.01


def of_pictures(check):
    parts = [Inversion(image=tiny.picture(8, 8)), BLEND]
    return Trial(WITH_TEXT, lambda _: parts, refused=makes_no_pictures, check=check)


TRIALS = {
    "PromptToPrompt": Trial(WITH_TEXT, lambda _: BLEND, check=check_injection),
    "PromptToPrompt of a picture": of_pictures(check_inversion),
    "DPL": of_pictures(check_dpl),
}
