"""Chunks, schedules and weights on embeddings, against the same written by hand."""

import pytest
import torch

import diffattn
from diffattn import (
    NAG,
    DeLeak,
    DiffAttnError,
    Emphasis,
    Maps,
    Recipe,
    RegionalPrompts,
    Regions,
    Reweight,
)
from diffattn.families import family_in
from diffattn.prompts.chunking import chunked
from diffattn.prompts.encoding import Prompts
from diffattn.prompts.words import Marked
from tests import tiny
from tests.checks import distance
from tests.tiny.modular import CLASSIC_CHANGES, TWINS
from tests.tiny.text import clip_tokenizer
from tests.trials import sparse

FIRST = "a dark cat and green apples beside a dark cat and apples"  # a whole chunk
SECOND = "a spotted cow and a brown horse"
LONG = f"{FIRST} {SECOND}"
QUICK = {"num_inference_steps": 2}


def by_hand(name, *chunks):
    """The embeddings of each chunk as the pipeline encodes it alone, joined."""
    pipe, options = tiny.shared_pipe(name), {"do_classifier_free_guidance": False}
    options |= {"device": "cpu", "num_images_per_prompt": 1}
    encoded = [pipe.encode_prompt(each, **options) for each in chunks]
    pooled = {"pooled_prompt_embeds": encoded[0][2]} if name == "sdxl" else {}
    return {"prompt_embeds": torch.cat([each[0] for each in encoded], 1), **pooled}


def of_embeddings(name, positive, negative, **changes):
    given = positive | {f"negative_{key}": value for key, value in negative.items()}
    return tiny.CASES[name].run(
        tiny.shared_pipe(name), None, negative_prompt=None, **given | changes
    )


def attached(name, prompt, *processors, **changes):
    with diffattn.attach(pipe := tiny.shared_pipe(name), *processors):
        return tiny.CASES[name].run(pipe, prompt, **changes)


@pytest.mark.parametrize("name", ["sd", "sdxl"])
@pytest.mark.parametrize(
    ("prompt", "negative", "chunks", "negative_chunks"),
    [
        (LONG, "blurry", [FIRST, SECOND], ["blurry", ""]),
        ("a cow", LONG, ["a cow", ""], [FIRST, SECOND]),
        ("a cow BREAK a cat BREAK", "dark", ["a cow", "a cat"], ["dark", ""]),
    ],
)
def test_chunks_are_encoded_apart_and_joined(name, prompt, negative, chunks, negative_chunks):
    expected = of_embeddings(name, by_hand(name, *chunks), by_hand(name, *negative_chunks), **QUICK)
    torch.testing.assert_close(attached(name, prompt, negative_prompt=negative, **QUICK), expected)
    assert type(tiny.shared_pipe(name).tokenizer) is type(clip_tokenizer())


def test_a_full_chunk_ends_at_its_last_comma():
    text = "a cat, a dark cow, and green apples beside a brown horse"
    cut = [text[each[0].start : each[-1].stop] for each in chunked(clip_tokenizer(), text)]
    assert cut == ["a cat, a dark cow,", "and green apples beside a brown horse"]


def test_the_embeddings_are_compels():
    compel = pytest.importorskip(
        "compel", reason="compel is not installed; `make test` installs it"
    )
    pipe, seen = tiny.shared_pipe("sd"), []
    theirs = compel.Compel(pipe.tokenizer, pipe.text_encoder, truncate_long_prompts=False)
    prompt = f"{FIRST} a spotted++ cow and (a brown horse)1.5"
    hook = lambda _, args, kwargs, out: seen.append(kwargs["encoder_hidden_states"])  # noqa: E731
    with pipe.unet.register_forward_hook(hook, with_kwargs=True):
        attached("sd", prompt, Emphasis(grammar="compel", weighting="compel"), **QUICK)
    torch.testing.assert_close(seen[0][1:], theirs(prompt), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["sd", "sdxl", "sd3"])
def test_words_are_found_in_any_chunk(name):
    cow = tiny.CLIP_LENGTH + 3  # after the second chunk's start token, "a" and "spotted"
    window = {"max_sequence_length": 4} if name == "sd3" else {}  # so that T5 has no cow
    expected = attached(name, LONG, Reweight({cow: 4}), **QUICK, **window)
    assert distance(expected, attached(name, LONG, **QUICK, **window)) > 1e-4
    assert torch.equal(attached(name, LONG, Reweight({"cow": 4}), **QUICK, **window), expected)
    marked_up, attention = LONG.replace("cow", "(cow:4)"), Emphasis(weighting="attention")
    assert torch.equal(attached(name, marked_up, attention, **QUICK, **window), expected)
    stack = (
        Regions({"horse": (0, 0, 0.5, 1)}),
        DeLeak(["cat", "cow"], preset="compact"),
        NAG(LONG),
        Maps("horse"),
    )
    attached(name, f"a cat BREAK {SECOND}", *stack, **QUICK, **window)
    assert stack[-1]["horse"][..., -1].max() == 0 < stack[-1]["horse"][..., 0].min()


def test_a_modular_pipeline_reads_chunks_too():
    with diffattn.attach(pipe := TWINS["sd3"].pipe(), Reweight({"cow": 4})):
        result = TWINS["sd3"].run(pipe, LONG)
    expected = attached("sd3", LONG, Reweight({"cow": 4}), **QUICK, **CLASSIC_CHANGES["sd3"])
    torch.testing.assert_close(result, expected)


def test_break_without_chunks_is_taken_out_or_refused():
    assert torch.equal(attached("flux", "a cow BREAK a cat"), attached("flux", "a cow a cat"))
    with pytest.raises(DiffAttnError, match="this model has none"):
        attached("wan", "a cow BREAK", **QUICK)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt": "a cow BREAK a cat"}, "BREAK"),
        ({"prompt": "a cow " * 6}, "13 tokens.*only 12"),
        ({"negative": "dark " * 12}, "13 tokens.*only 12"),
    ],
)
def test_what_t5_would_misread_is_refused_unless_it_was_stored(settings, message):
    pipe, small = tiny.shared_pipe("wan"), {"size": (32, 32), "frames": 1, "steps": 1, "seed": 0}
    fitting = Recipe(prompt="a (cow:2) " * 5 + "cat", args={"max_sequence_length": 12}, **small)
    stored = fitting.run(pipe=pipe).recipe.model_dump(mode="json") | settings
    with pytest.raises(DiffAttnError, match=message):
        fitting.changed(**settings).run(pipe=pipe)
    del stored["strict"]
    old = Recipe.from_settings(stored | {"version": 1})
    with pytest.warns(UserWarning, match=message):
        assert old.run(pipe=pipe).frames == old.changed(chunks=False).run(pipe=pipe).frames


@pytest.mark.parametrize("prompt", ["a cow " * 1000, "cow" * 10**6, "a BREAK " * 100])
def test_a_prompt_past_the_limit_is_refused(prompt):
    with pytest.raises(DiffAttnError, match="the limit is"):
        attached("sd", prompt)


def test_a_new_recipe_reads_it_all_and_a_stored_one_is_cut():
    recipe = Recipe(prompt="a red circle " * 6 + "and a blue square", steps=2, seed=0)
    whole = recipe.run("cpu")
    stored = whole.recipe.model_dump(mode="json")
    del stored["chunks"]
    cut = Recipe.from_settings(stored | {"version": 1}).run("cpu")
    other_end = cut.recipe.changed(prompt=recipe.prompt.replace("blue", "green"))
    assert other_end.run("cpu").frames == cut.frames != whole.frames


@pytest.mark.parametrize("name", ["sd", "sdxl"])
@pytest.mark.parametrize("weighting", ["a1111", "comfyui"])
def test_weights_on_embeddings(name, weighting, monkeypatch):
    encoder = tiny.shared_pipe("sd").text_encoder
    norm = next(x for path, x in encoder.named_modules() if path.endswith("final_layer_norm"))
    monkeypatch.setattr(norm.bias, "data", norm.bias - 0.1)  # a mean, as the trained one gives
    positive, empty = by_hand(name, "a cat", "a cow"), by_hand(name, "", "")["prompt_embeds"]
    z, cow = positive["prompt_embeds"], tiny.CLIP_LENGTH + 2
    if weighting == "comfyui":
        z[:, cow] = empty[:, cow] + 1.5 * (z[:, cow] - empty[:, cow])
    else:
        for part in z[:, tiny.CLIP_LENGTH :].chunk(1 + (name == "sdxl"), 2):  # each encoder's own
            mean = part.mean()
            part[:, 2] *= 1.5
            part *= mean / part.mean()
    expected = of_embeddings(name, positive, by_hand(name, tiny.NEGATIVE, ""), **QUICK)
    result = attached(name, "a cat BREAK a (cow:1.5)", Emphasis(weighting=weighting), **QUICK)
    assert distance(result, expected) < 0.02 * distance(
        attached(name, "a cat BREAK a cow", **QUICK), expected
    )


@pytest.mark.parametrize(
    ("name", "settings", "weighting"),
    [
        ("sd", {}, "comfyui"),
        ("sdxl", {"grammar": "a1111"}, "a1111"),
        ("sd3", {}, "comfyui"),
        ("sd", {"during": (0, 0.5)}, "attention"),
        ("flux", {}, "attention"),
        ("wan", {"grammar": "a1111"}, "attention"),
    ],
)
def test_weights_act_on_embeddings_where_attention_reads_clip(name, settings, weighting):
    def drawn(**more):
        return attached(name, "a (cow:1.4)", Emphasis(**settings, **more), **QUICK)

    assert torch.equal(drawn(), drawn(weighting=weighting))
    assert not torch.equal(drawn(), attached(name, "a cow", **QUICK))


@pytest.mark.parametrize("name", tiny.FIRST_OF_EACH_FAMILY[:-1])
def test_automatic1111s_weights_act_or_are_refused(name, monkeypatch):
    if name == "flux2":  # a weight counts against the blocks' updates, which here are far smaller
        weight = tiny.shared_pipe(name).transformer.context_embedder.weight
        monkeypatch.setattr(weight, "data", weight / 20)

    def drawn(prompt):
        return attached(name, prompt, Emphasis(weighting="a1111"), num_inference_steps=2)

    plain = drawn("a cow")
    if name in ("qwen-image", "z-image"):
        with pytest.raises(DiffAttnError, match="normalises again"):
            drawn("a (cow:3)")
    else:
        assert distance(drawn("a (cow:3)"), plain) > 1e-5


@pytest.mark.parametrize("name", ["sd", "sdxl", "flux", "wan", "qwen-image", "z-image"])
def test_a_schedule_gives_each_step_its_own_prompts(name):
    a1111, later = Emphasis(grammar="a1111"), {"negative_prompt": "dark"}
    expected = attached(name, "a spotted (cow:2)", a1111, **later)
    at_once = {"negative_prompt": "[blurry:dark:0.1]"}  # which is before the first of four steps
    assert (
        distance(attached(name, "a [cat:spotted (cow:2):0.1]", a1111, **at_once), expected) < 1e-5
    )
    halfway = attached(name, "a [cat:spotted (cow:2):2]", a1111, **later)
    assert min(distance(halfway, x) for x in (expected, attached(name, "a cat", **later))) > 1e-4


def test_alternation_equals_changing_the_embeddings_by_hand():
    texts = [by_hand("sd", each)["prompt_embeds"] for each in (tiny.NEGATIVE, "a cow", "a cat")]

    def swap(pipe, step, timestep, tensors):
        return {"prompt_embeds": torch.cat([texts[0], texts[1 + (step + 1) % 2]])}

    expected = attached("sd", "a cow", callback_on_step_end=swap)
    torch.testing.assert_close(attached("sd", "a [cow|cat]", Emphasis(grammar="a1111")), expected)


def test_a_methods_own_text_goes_through_the_same_parser():
    expected = attached("sd", "a cow", NAG("a cat"), **QUICK)
    assert torch.equal(attached("sd", "a cow", Emphasis(), NAG("a (cat:1.0)"), **QUICK), expected)
    weighted = attached("sd", "a cow", Emphasis(weighting="a1111"), NAG("a (cat:2)"), **QUICK)
    assert distance(weighted, expected) > 1e-4


@pytest.mark.parametrize("name", ["sd", "sd3", "flux", "wan"])
@pytest.mark.parametrize("weight", [0, 4])
def test_weights_in_nags_text_act_as_they_do_in_the_prompt(name, weight):
    prompt = f"a (cow:{weight}) and a cat"
    alone = attached(name, prompt, Emphasis(), **QUICK)
    same, other = (
        attached(name, prompt, Emphasis(), NAG(text), **QUICK)
        for text in (prompt, "a cow and a cat")
    )
    assert distance(same, alone) < 0.02 * distance(other, alone)


def test_weights_in_nags_text_act_under_sparse_attention():
    plain, nearly, weighted = (
        attached("flux", "a cow", Emphasis(), sparse(), NAG(f"a (cat:{weight})"), **QUICK)
        for weight in (1, 1.001, 4)
    )
    assert distance(nearly, plain) < 0.02 * distance(weighted, plain)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("a cat surfing", "14 tokens.*does not know 'cat', 'surfing', so .* Use other words"),
        ("a red circle " * 4 + "cat", r"only 12\. Shorten it"),  # too long with any last word
    ],
)
def test_unknown_words_are_blamed_only_if_they_make_a_prompt_too_long(prompt, message):
    with pytest.raises(DiffAttnError, match=message):
        Recipe(prompt=prompt, model="demo:video", steps=1).run()


def test_a_regions_prompt_is_read_to_its_end_or_refused():
    def drawn(name, text, settings, **arguments):
        regions = RegionalPrompts({text: (0, 0, 0.5, 1)}, **settings)
        return attached(name, "a cat", regions, **QUICK, **arguments)

    other_end = LONG.replace("cow", "cat")
    assert distance(drawn("sd", LONG, {}), drawn("sd", other_end, {})) > 1e-4
    with pytest.raises(DiffAttnError, match="would lose its end"):
        drawn("wan", LONG, {}, max_sequence_length=4)
    cut = (drawn("wan", x, {"truncate": True}, max_sequence_length=4) for x in (LONG, other_end))
    assert torch.equal(*cut)


def test_the_sdxl_refiner_finds_words_in_its_first_prompt():
    pipe = tiny.CASES["sdxl"].pipe()
    pipe.register_modules(tokenizer=None, text_encoder=None)
    arguments = {"prompt": "a brown cat", "prompt_2": "horse"}
    prompts = Prompts(pipe, family_in(pipe), arguments, Marked)
    with prompts.recording():
        pipe.encode_prompt(**arguments, do_classifier_free_guidance=False)
    assert prompts.positions("cat", "positive", 0) == {3}
    with pytest.raises(DiffAttnError, match=r"only in `prompt_2`.*attends to `prompt`"):
        prompts.require("horse", ["positive"])


def test_compels_weights_below_one_are_refused():
    with pytest.raises(DiffAttnError, match='weighting="comfyui"'):
        Emphasis(weighting="compel").rewrite("a (cat:0.5)")


def test_a_weight_that_attention_never_sees_is_refused():
    with pytest.raises(DiffAttnError, match="attends to `prompt_2`"):
        attached("flux", "a (cow:2)", Emphasis(), prompt_2="a horse")


def test_a_recipe_names_another_grammars_markup():
    with pytest.raises(DiffAttnError, match="grammar=compel"):
        Recipe(prompt="a red circle++", steps=1).run("cpu")


def test_embeddings_whose_mean_is_zero_are_not_scaled_by_its_rounding():
    pipe, seen = diffattn.load("demo:unet", "cpu"), []
    hook = lambda _, args, kwargs, out: seen.append(kwargs["encoder_hidden_states"][-1])  # noqa: E731
    with pipe.unet.register_forward_hook(hook, with_kwargs=True):
        for weight in (1, 1.5):
            with diffattn.attach(pipe, Emphasis(weighting="a1111")):
                pipe(f"a (red:{weight}) circle BREAK a blue square", num_inference_steps=1)
    plain, weighted = seen
    plain[2] *= 1.5
    torch.testing.assert_close(weighted, plain)


def test_a_processor_of_ones_own_may_have_a_setting_named_prompts():
    class _Own(Reweight):
        prompts: tuple[str, ...] = ()

    own = _Own({"red": 2}, prompts=["a cat"])
    assert (
        Recipe(prompt="a red circle", steps=1, processors=[own]).run("cpu").report.entries[0].steps
    )
