"""Story against its formulas, which are applied here by plain hooks on the stock pipeline."""

import contextlib
import inspect
import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from diffattn import DeLeak, DiffAttnError, Emphasis, Maps, Reweight
from diffattn.workflows.story import Story, decorrelated, reweighted
from tests import naive, tiny
from tests.checks import distance, snapshot
from tests.trials import QUICK, sparse

SUBJECT, SCENES = "a spotted cow", ("beside green apples", "brown horse")
LONG = (*SCENES, "and the dark cat")
SETTINGS = {"express": (0.02, 1.2), "suppress": (0.03, 0.3), "strength": 2, "decorrelate": 0.7}
SETTINGS |= {"any_model": True}


def told(name, story, *processors, prompt=SUBJECT, **arguments):
    """The story's outcome, with the arguments that the case gives to its pipeline."""
    given = {}
    tiny.CASES[name].run(lambda **each: [given.update(each)], prompt, **QUICK, **arguments)
    return story.run(tiny.shared_pipe(name), *processors, **given)


def reference_text(text, scenes, end, own):
    """One encoder's embeddings. QR stands in for Gram-Schmidt, and XᵀX for the SVD."""
    means = np.stack([text[rows].mean(0) for rows in scenes])
    q, r = np.linalg.qr(means.T)
    for rows, mean, direction in zip(scenes, means, (q * np.sign(r.diagonal())).T, strict=True):
        text[rows] += 0.7 * (np.linalg.norm(mean) * direction - mean)
    turns = [(rows, -0.03, 0.3) for rows in scenes if rows is not scenes[own]]
    for rows, a, b in [*turns, (scenes[own], 0.02, 1.2)]:
        x = text[rows + end]
        squares, v = np.linalg.eigh(x.T @ x)
        text[rows + end] = x @ v * b * np.exp(a * np.sqrt(squares.clip(0))) @ v.T


@contextlib.contextmanager
def with_reference_text(name, scenes, own):
    case, pipe, prompt = tiny.CASES[name], tiny.shared_pipe(name), " ".join([SUBJECT, *scenes])
    parts = itertools.cycle(case.evaluations)

    def changed(given):
        text = given.double().numpy().copy()
        for stream in case.streams:
            reader = SimpleNamespace(case=SimpleNamespace(streams=[stream]), pipe=pipe)
            rows = [naive.Naive.tokens(reader, scene, prompt, len(text)) for scene in scenes]
            has_two_clips = name in ("sdxl", "sd3") and stream[0] == "tokenizer"
            durations = 2 * (name == "stable audio")
            end = [
                *range(
                    rows[-1][-1] + 1, tiny.CLIP_LENGTH if has_two_clips else len(text) - durations
                )
            ]
            for channels in (slice(8), slice(8, 16)) if has_two_clips else [slice(None)]:
                reference_text(text[:, channels], rows, end, own)
        return torch.from_numpy(text).float()

    def hook(model, args, kwargs):
        inputs = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
        given, signs = inputs[case.text_input], next(parts)
        texts = [changed(x) if sign == "+" else x for x, sign in zip(given, signs, strict=True)]
        inputs[case.text_input] = texts if isinstance(given, list) else torch.stack(texts)
        values = [*inputs.values()]
        return tuple(values[: len(args)]), dict([*inputs.items()][len(args) :])

    with tiny.denoiser(pipe).register_forward_pre_hook(hook, with_kwargs=True):
        yield prompt


class SubjectKeys(naive.Hooks):
    """Keeps the keys of the subject's own prompt, and offers them to every other."""

    def __init__(self):
        self.kept = {}

    def extra(self, at, q):
        if at.part != "+" or at.kind == "self":
            return None
        if at.prompt == SUBJECT:
            start_token = [int(at.text[0])] * (at.case.streams[0][1] == 1)
            keys = start_token + at.keys_of(SUBJECT)
            self.kept[at.layer, at.step] = [x[:, keys] for x in at.qkv[1:]]
            return None
        k, v = self.kept[at.layer, at.step]
        logits = torch.full((*q.shape[:2], k.shape[1]), -math.inf, dtype=torch.float64)
        logits[:, at.picture] = at.scale * q[:, at.picture] @ k.mT + math.log(2)
        return logits, v


def expected(name, scenes, own, **stack):
    case, pipe, hooks = tiny.CASES[name], tiny.shared_pipe(name), (SubjectKeys(),)
    naive.run(case, pipe, naive.Stack(hooks=hooks), SUBJECT, **QUICK)
    with with_reference_text(name, scenes, own) as prompt:
        return naive.run(case, pipe, naive.Stack(hooks=hooks, **stack), prompt, **QUICK)


@pytest.mark.parametrize("name", [*tiny.FIRST_OF_EACH_FAMILY[:-1], "sdxl"])
def test_a_story_equals_the_reference(name):
    before = snapshot(tiny.shared_pipe(name))
    first, second = told(name, Story(SCENES, **SETTINGS)).pictures
    (want,), _ = expected(name, SCENES, 1)
    assert distance(second, want) < min(5e-5, distance(first, want) / 20)
    assert snapshot(tiny.shared_pipe(name)) == before


def test_a_story_stacks_and_its_maps_are_those_of_every_scene():
    maps, scenes = Maps("apples"), ("beside (green apples:4)", SCENES[1])
    outcome = told("flux", Story(scenes, **SETTINGS), Emphasis(), sparse(), maps)
    stack = {"weights": {"green apples": 4}, "density": 0.25, "mapped": ("apples",)}
    for own, picture in enumerate(outcome.pictures):
        (want,), heat = expected("flux", SCENES, own, **stack)
        assert distance(picture, want) < 5e-5
        assert distance(maps["apples"][own], heat["apples"][0, 0]) < 1e-4
    assert [entry.processor for entry in outcome.report.entries] == [
        "Emphasis", "Piecewise", "Maps", "Story",
    ]  # fmt: skip


@pytest.mark.parametrize(("name", "window"), [("flux", 10), ("sd", 2)])
def test_the_window_slides_where_it_is_asked_to_or_the_encoder_is_full(name, window):
    maps = Maps("horse")
    outcome = told(
        name, Story(LONG, scenes_at_once=window, **SETTINGS), Reweight({"horse": 3}), maps
    )
    for own, scenes in enumerate([LONG[:2], LONG[1:], LONG[::-2]]):
        (want,), _ = expected(name, scenes, 0, weights={"horse": 3})
        assert distance(outcome.pictures[own], want) < 5e-5
    assert maps["horse"].flatten(1).any(1).tolist() == [True, True, False]
    assert "2 of 3 scenes" in str(outcome.report)


def test_the_baseline_is_the_stock_pipeline_with_one_seed():
    pictures = told("sd", Story(SCENES).baseline(), num_images_per_prompt=2).pictures
    case, pipe = tiny.CASES["sd"], tiny.shared_pipe("sd")
    stock = [case.run(pipe, f"{SUBJECT} {x}", **QUICK, num_images_per_prompt=2) for x in SCENES]
    assert torch.equal(torch.stack(pictures), torch.cat(stock))


def test_scenes_share_their_noise_without_a_seed_too():
    story = Story(SCENES[:1] * 2).baseline()
    one, other = (told("sd", story, generator=None).pictures for _ in range(2))
    assert torch.equal(*one)
    assert not torch.equal(one[0], other[0])


def test_a_repeated_scene_is_left_as_it_is_by_decorrelation():
    text = torch.randn(2, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    after = decorrelated(text[[0, 0, 1]], [[0], [1], [2]], 1)
    torch.testing.assert_close(after[:2], text[[0, 0]])
    assert after[2] @ after[0] == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Story([]), "scenes"),
        (lambda: Story(["a", " "]), "scenes"),
        (lambda: Story(SCENES, suppress=(-1, 1)), "suppress"),
        (lambda: Story(SCENES).run(tiny.shared_pipe("ddpm")), "reads no text"),
        (lambda: told("sd3", Story(SCENES)), "such as SDXL.*any_model"),
        (lambda: told("flux", Story(SCENES)), "such as SDXL.*any_model"),
        (lambda: told("audioldm2", Story(SCENES)), "such as SDXL.*any_model"),
        (lambda: told("sd", Story(SCENES), prompt=" "), "describes its subject"),
        (lambda: told("sd", Story(SCENES), prompt=["a", "a"]), "one `prompt`"),
        (lambda: told("sdxl", Story(SCENES), prompt_2="a"), "Leave out `prompt_2`"),
        (lambda: told("sd", Story(SCENES), image=tiny.picture(8, 8)), "takes no `image`"),
        (lambda: told("sd", Story(["cat", "the cat " * 6])), "no room for .*'the cat"),
        (lambda: told("sd", Story(SCENES), Maps("hors")), "not in the story.*'horse'"),
        (
            lambda: told("sd", Story(SCENES, scenes_at_once=1), DeLeak(["cow", "horse"])),
            "not 'horse'",
        ),
        (
            lambda: told("sd", Story(["(green", "cat)"]), Emphasis(grammar="compel")),
            "beyond their scene",
        ),
        (lambda: reweighted(1000 * torch.eye(2), [0], 0.01, 1), "`express` to about 0.0005"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(DiffAttnError, match=message):
        mistake()


def test_a_story_survives_json():
    story = Story(SCENES, **SETTINGS)
    assert Story.from_settings(story.model_dump(mode="json")) == story
