"""Prompt-to-Prompt and its relatives. tests/trials/editing.py takes them through the families."""

import diffusers as d
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from benchmarks.verdicts import editing as effects
from benchmarks.verdicts import trials, truth
from diffattn import BlockSparse, DiffAttnError, Reweight
from diffattn.prompts.tokens import TokenizedPrompt
from diffattn.prompts.words import Marked, Span
from diffattn.workflows.editing.dpl import DPL
from diffattn.workflows.editing.injection import alignment
from diffattn.workflows.editing.prompt_to_prompt import PromptToPrompt
from tests import naive, naive_sparse, tiny
from tests.checks import distance, snapshot
from tests.naive_guidance import latents_in
from tests.trials import FORCED, QUICK
from tests.trials.editing import (
    SOURCE,
    TARGET,
    check_injection,
    clean_latents,
    edited,
    given_to_denoiser,
    is_coarse,
    reference,
    row_of,
)
from tests.trials.guidance import encoded, with_vae
from training.scenes import Item

ALONE = {"cross_attention": 0, "self_attention": 0}


@pytest.mark.parametrize("name", ["sd", "flux"])
def test_refining_stacks_with_word_weights_and_sparsity(name):
    pipe = tiny.shared_pipe(name)
    before = snapshot(pipe)
    others = [Reweight({"cow": 3}), BlockSparse(density=0.25, **FORCED)]
    check_injection(name, "refine", *others, weights={"cow": 3}, method=naive_sparse.top_k)
    assert snapshot(pipe) == before


def test_a_replaced_word_shares_its_attention_among_the_new_tokens():
    def encoding(*pieces):
        ends = torch.tensor([0, *map(len, pieces)]).cumsum(0).tolist()
        spans = dict(enumerate(map(Span, ends, ends[1:])))
        return [
            TokenizedPrompt(Marked("".join(pieces)), spans, 0, 4, slice(None), False, frozenset())
        ]

    prompts = encoding("a", "cow"), encoding("a", "hor", "se")
    replaced = torch.tensor([[1, 0, 0, 0], [0, 0.5, 0.5, 0], [0, 0, 0, 1], [0, 0, 0, 0]])
    assert torch.equal(alignment(*prompts, 4, replaces=True), replaced)
    assert torch.equal(alignment(*prompts, 4, replaces=False), replaced.floor())


@pytest.mark.parametrize("name", ["sd", "wan"])
def test_an_unchanged_prompt_gives_the_stock_pictures_twice(name):
    case, pipe = tiny.CASES[name], tiny.shared_pipe(name)
    stock = case.run(pipe, [SOURCE] * 2, **QUICK)
    copies = {"num_videos_per_prompt" if name == "wan" else "num_images_per_prompt": 2}
    both = edited(name, PromptToPrompt(SOURCE), **copies)
    assert torch.allclose(both[:2], both[2:], atol=1e-4)
    assert distance(both[0], both[1]) > 0.1
    assert distance(both[:2], stock) < 1e-4


def test_the_local_blend_keeps_the_source_outside_the_words_maps():
    maps = {0: [], 1: []}

    class Seen(naive.Hooks):
        def output(self, at, out, p, v):
            if at.part == "+" and at.kind == "cross" and is_coarse(at):
                keys = at.keys_of("brown") + at.keys_of("green")
                maps[at.output].append(p[..., keys].sum(-1).mean(0).view(at.grid))
            return out

    one = {"num_inference_steps": 1}
    source, target = reference("sd", Seen(), arguments=one)
    pooled = [F.max_pool2d(sum(each), 3, 1, 1) for each in maps.values()]
    inside = sum((m - m.min()) / (m.max() - m.min()) > 0.8 for m in pooled) > 0
    inside = inside.repeat_interleave(2, 1).repeat_interleave(2, 2)
    assert 0.1 < inside.float().mean() < 0.9
    blend = PromptToPrompt(TARGET, words=["brown", "green"], threshold=0.8, **ALONE)
    assert distance(edited("sd", blend, **one)[1], torch.where(inside, target, source)) < 5e-5


@pytest.mark.parametrize("name", ["sd", "flux"])
def test_a_mask_limits_the_edit(name):
    size = (tiny.CASES[name].arguments[side] for side in ("width", "height"))
    source, target = edited(name, PromptToPrompt(TARGET), mask=tiny.left_half(*size))
    changed = (source != target).any(0) if name == "sd" else (source != target).any(1).view(5, 7)
    assert changed[:, :3].all()
    assert not changed[:, (changed.shape[1] + 1) // 2 :].any()


@pytest.mark.parametrize(
    "scheduler",
    [d.EulerAncestralDiscreteScheduler, d.UniPCMultistepScheduler, d.PNDMScheduler],
)
def test_inversion_gives_the_picture_back_with_any_solver(scheduler):
    pipe, picture = tiny.CASES["sd"].pipe(), tiny.picture(24, 16)
    options = {"skip_prk_steps": True} if scheduler is d.PNDMScheduler else {}
    pipe.scheduler = scheduler.from_config(pipe.scheduler.config, **options)
    both = edited("sd", PromptToPrompt(SOURCE), pipe=pipe, image=picture, num_inference_steps=3)
    for each in both:
        assert distance(each, encoded("sd", pipe, picture)) < 1e-3


@pytest.mark.parametrize("name", ["sd", "flux"])
def test_null_text_goes_down_the_gradient_of_the_guided_step(name):
    """In a single step, the guided prediction should be the one that leads to the picture."""
    case, pipe = tiny.CASES[name], with_vae(name)
    (_, plain), (_, tuned) = (
        given_to_denoiser(name, PromptToPrompt(TARGET, null_text=n), num_inference_steps=1)
        for n in (0, 1)
    )
    (turn, negative), (_, positive) = row_of(name, "-", 0), row_of(name, "+", 0)
    text = plain[turn][case.text_input].clone().requires_grad_()
    first, last = (
        tiny.denoiser(pipe)(**each)[0].double()
        for each in (plain[0], plain[turn] | {case.text_input: text})
    )
    guided = last[negative] + 2 * (first[positive] - last[negative])
    x = latents_in(pipe, plain[0])[positive]
    if name == "sd":
        kept = pipe.scheduler.alphas_cumprod[pipe.scheduler.timesteps[0]]
        reached = (x - (1 - kept).sqrt() * guided) / kept.sqrt()
    else:
        reached = x - pipe.scheduler.sigmas[0] * guided
    (gradient,) = torch.autograd.grad((reached - clean_latents(name)).square().mean(), text)
    expected = -0.01 * gradient[negative] / (gradient[negative].abs() + 1e-8)
    change = tuned[turn][case.text_input] - text
    assert distance(change[negative : negative + 2], expected.expand(2, -1, -1)) < 0.01


def test_dpl_lowers_its_losses_and_leaves_nothing_behind():
    pipe, picture = with_vae("sd"), tiny.picture(24, 16)
    before = snapshot(pipe)

    def balance(iterations):
        dpl = DPL(TARGET, subjects=["cow", "cat"], iterations=iterations, null_text=0)
        noise = torch.Generator().manual_seed(0)
        outcome = dpl.run(pipe, prompt=SOURCE, image=picture, generator=noise, **QUICK)
        return float(outcome.report.entries[-1].notes[0].removeprefix("balance loss"))

    assert balance(4) < balance(1)
    assert snapshot(pipe) == before
    assert not pipe.text_encoder.get_input_embeddings()._forward_hooks


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"image": None}, "needs `image`"),
        ({"subjects": "green cat"}, {}, "not in the prompt of the picture"),
        ({}, {"guidance_scale": 1}, "null_text=0"),
        ({"layers": "*attn1", "cross_attention": 0}, {}, "attends to the text"),
    ],
)
def test_mistakes_with_dpl(settings, arguments, message):
    dpl = DPL(TARGET, **{"subjects": "cow", **settings})
    with pytest.raises(DiffAttnError, match=message):
        edited("sd", dpl, **{"image": tiny.picture(24, 16), **arguments})


def test_a_colour_of_a_true_picture_changes_and_the_rest_stays():
    prompt = (Item("red", "circle"), Item("blue", "square"))
    trial = trials.Trial(prompt, range(1), "a red circle and a blue square")
    workflow = PromptToPrompt(
        "a green circle and a blue square",
        words=["green circle", "red circle"],
        weights={"green": 2},
        cross_attention=1,
        self_attention=1,
    )
    (picture,) = truth.of_two("dit", prompt, 0)
    ((before, after),) = effects.edit("dit", trial, workflow, image=picture)
    assert torch.allclose(before, picture, atol=0.005)
    assert effects.is_recoloured_in_place("dit", prompt, before, after) == 1
    y, x = (picture[0] > 0.5).nonzero().float().mean(0).add(0.5).round().long()
    errors = (after - before).square().mean(0)
    errors[max(0, y - 8) : y + 8, max(0, x - 8) : x + 8] = torch.nan  # the circle's square
    assert errors.nanmean() < 1e-3


@pytest.mark.parametrize(
    ("name", "settings", "arguments", "message"),
    [
        ("sd", {"weights": {"brown": 2}}, {}, "not in the target"),
        ("sd", {"weights": {"green": 2}, "cross_attention": 0}, {}, "raise that"),
        ("sd", {"words": ["horse"]}, {}, "not in the prompt"),
        ("sd", {"words": ["cow"]}, {"mask": tiny.left_half(24, 16)}, "Keep one"),
        ("sd", {}, {"mask": tiny.left_half(16, 48)}, "does not fit"),
        ("sd", {}, {"prompt": [SOURCE] * 2}, "one `prompt`"),
        ("sd", {"null_text": 5}, {}, "inverting an `image`"),
        ("sdxl", {}, {"prompt_2": SOURCE}, "Leave `prompt_2` out"),
        ("sd img2img", {}, {}, "starts from text alone"),
        ("wan", {}, {"image": Image.new("RGB", (80, 48))}, "text-to-image"),
        ("sana", {"cross_attention": 0}, {}, "linear"),
    ],
)
def test_mistakes(name, settings, arguments, message):
    with pytest.raises(DiffAttnError, match=message):
        edited(name, PromptToPrompt(TARGET, **settings), **arguments)
