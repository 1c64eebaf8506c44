"""What changes a newer family's text, latents or positions, against stock runs of its pipeline."""

import functools
import math
from dataclasses import replace

import pytest
import torch

import diffattn
from diffattn import NAG, DiffAttnError, Emphasis, HighResolution, Piecewise, RegionalPrompts
from diffattn.extend import Output, Processor
from tests import tiny
from tests.checks import distance
from tests.oracle import NEGATIVE, PROMPTS
from tests.tiny import newer
from tests.tiny.newer import NEWER

FIRST, SECOND = PROMPTS[0], '"cat" and apples'
EVERYWHERE, LEFT = (0, 0, 1, 1), (0, 0, 0.5, 1)
# A region leaves their sound or their reference frames to the base prompt.
WITH_MORE = ("ltx-2", "minimax h3", "wan vace with a reference", "wan animate")
CACHING = ("klein-kv", "qwen-image 2.1 with a reference")


def ltx23():
    pipe = newer.ltx2()
    config = {**pipe.transformer.config, "cross_attn_mod": True, "audio_cross_attn_mod": True}
    del config["_use_default_values"]
    pipe.transformer = type(pipe.transformer).from_config(config)
    return pipe


JOBS = NEWER | {"ltx-2.3": replace(NEWER["ltx-2"], build=ltx23)}
# Scaling their references to 1024² pixels takes seconds, so one test has them.
QUICK = [name for name in NEWER if "edit" not in name and name != "wan vace"]


@functools.cache
def pipe_of(name):
    return JOBS[name].pipe()


def run(name, prompt, *processors, negative=NEGATIVE, steps=2, **changes):
    job, pipe = JOBS[name], pipe_of(name)
    changes["num_inference_steps"] = steps + (name == "minimax h3")
    call = functools.partial(job.run, pipe, prompt, negative if job.takes_negative else None)
    if not processors:
        return call(**changes).float()
    with diffattn.attach(pipe, *processors):
        return call(**changes).float()


plain = functools.cache(run)


def watching(kinds):
    """A processor, and what it saw in the positive branch: (call, edited inputs, output)."""
    seen = {}

    class Watch(Processor):
        def layer_kinds(self):
            return kinds

        def edits(self, call):
            def keep(out, again):
                if call.batch.rows[-1].part == "positive":
                    seen.setdefault((call.step, call.layer.name), (call, again.attention, out))

            yield Output(keep)

    return Watch(), seen


def switched(pipe, before, after):
    """The stock run `after`, whose first step has the predictions of the run `before`."""
    outputs = []

    def swap(module, args, output):
        if not outputs:
            return None
        own = outputs.pop(0)  # klein-kv's cache stays
        return tuple(a if torch.is_tensor(a) else b for a, b in zip(own, output, strict=True))

    with pipe.transformer.register_forward_hook(lambda _, __, output: outputs.append(output)):
        first = before()
    del outputs[len(outputs) // 2 :]
    with pipe.transformer.register_forward_hook(swap):
        return first, after()


@pytest.mark.parametrize("name", [*QUICK, "qwen-image-edit plus"])
def test_a_schedule_gives_each_step_the_stock_inputs_of_its_prompts(name):
    def prompts(text):
        return [text, "a cat"] if JOBS[name].takes_list else text

    unchanged, expected = switched(
        pipe_of(name),
        lambda: run(name, prompts(FIRST)),
        lambda: run(name, prompts(SECOND), negative="blurry"),
    )
    scheduled = prompts(f"[{FIRST}:{SECOND}:1]")
    result = run(name, scheduled, Emphasis(grammar="a1111"), negative=f"[{NEGATIVE}:blurry:1]")
    assert distance(result, expected) < 0.01 * distance(unchanged, expected)


def test_a_schedule_leaves_the_instruction_out_of_sanas_negative_prompt():
    case, pipe = tiny.CASES["sana"], tiny.shared_pipe("sana")
    call = functools.partial(case.run, pipe, num_inference_steps=2)
    unchanged, expected = switched(pipe, lambda: call("a cow"), lambda: call("a cat"))
    with diffattn.attach(pipe, Emphasis(grammar="a1111")):
        assert distance(call("a [cow:cat:1]"), expected) < 0.01 * distance(unchanged, expected)


@pytest.mark.parametrize("name", QUICK)
def test_a_region_that_covers_everything_is_the_stock_run_of_its_prompt(name):
    steps, own = (1, slice(-3, None)) if name in WITH_MORE else (2, slice(None))
    result = run(name, FIRST, RegionalPrompts({SECOND: EVERYWHERE}), steps=steps)
    result, base, expected = (
        x[:, :, own] if x.ndim == 5 else x
        for x in (result, plain(name, FIRST, steps=steps), plain(name, SECOND, steps=steps))
    )
    assert distance(result, expected) < 0.01 * distance(base, expected)


@pytest.mark.parametrize("name", QUICK)
def test_a_region_changes_its_own_side_alone(name):
    # These rescale the guided prediction as a whole.
    local = {"guidance_scale": 1.0} if name == "lumina 2" else {}
    local |= {"guidance_rescale": 0.0} if name == "ltx-2" else {}
    result = run(name, FIRST, RegionalPrompts({SECOND: LEFT}), steps=1, **local)
    change = (result - plain(name, FIRST, steps=1, **local)).abs()
    if change.ndim < 4:  # tokens
        change = change.amax(-1).reshape(-1, JOBS[name].grid[2])
    columns = change.flatten(0, -2).amax(0)
    third = len(columns) // 3
    assert columns[-third:].max() < 0.01 * columns[:third].min()


@pytest.mark.parametrize("name", [x for x in QUICK if x not in WITH_MORE[2:]])
def test_step_hooks_read_latents_predictions_and_time_as_the_scheduler_does(name):
    errors = []

    class Steer(Processor):
        def change_prediction(self, now, prediction):
            again = now.inputs.with_latents(now.latents)
            again = again if now.family.has_sound else again.at(now.inputs.index)
            errors.append(distance(now.run(again), prediction))
            return now.inputs.latents.cos()

        def after_step(self, now, stepped):
            if now.step == now.steps - 1:
                clean = now.schedule.clean(stepped.before, stepped.before.cos(), now.inputs.index)
                errors.append(distance(stepped.latents, clean))

    run(name, FIRST, Steer())
    assert len(errors) > 2
    assert max(errors) < 1e-4


@pytest.mark.parametrize("name", QUICK)
def test_nag_away_from_the_prompt_itself_changes_nothing(name):
    moved = distance(run(name, FIRST, NAG(SECOND)), plain(name, FIRST))
    assert distance(run(name, FIRST, NAG(FIRST)), plain(name, FIRST)) < 0.01 * moved


def test_nag_follows_chromas_soft_mask_under_a_sparse_kernel():
    dense = run("chroma", FIRST, NAG("cat"))
    sparse = run("chroma", FIRST, NAG("cat"), Piecewise(0.5, min_tokens=0, block_size=256))
    assert distance(sparse, dense) < 0.01 * distance(dense, plain("chroma", FIRST))


def keys_of(call, a):
    """Keys, values, and the mask as the picture's queries see it, with tokens along axis 2."""
    bias = torch.zeros(1, 1, 1, a.k.shape[2]) if a.bias is None else a.bias
    row = bias[-1:, :1, min(call.picture.start, bias.shape[2] - 1), :, None]
    return a.k[-1:].double(), a.v[-1:].double(), row.double()


@pytest.mark.parametrize("name", [*(x for x in QUICK if x not in CACHING), "ltx-2.3"])
def test_nag_matches_its_formula_with_the_keys_of_a_stock_run_of_the_negative(name):
    (watch, stock), (watch_too, guided) = (watching(("cross", "joint")) for _ in range(2))
    run(name, FIRST, watch)
    run(name, "a dark cat", NAG(FIRST, strength=4, limit=1.2, blend=0.5), watch_too)
    assert guided
    for (step, layer), (call, a, out) in guided.items():
        if step and call.layer.kind == "joint":  # the two runs have parted
            continue
        other, q = stock[step, layer], a.q[-1:, :, call.picture].double()
        own = keys_of(call, a)
        swapped = [
            torch.cat(
                [x[:, :, : call.text.start], y[:, :, other[0].text], x[:, :, call.text.stop :]], 2
            )
            for x, y in zip(own, keys_of(*other[:2]), strict=True)
        ]
        z, away = ((a.scale * q @ k.mT + bias.mT).softmax(-1) @ v for k, v, bias in (own, swapped))
        far = 4 * z - 3 * away
        growth = far.abs().sum((1, 3), keepdim=True) / z.abs().sum((1, 3), keepdim=True)
        expected = (z + far * growth.clamp(max=1.2) / growth) / 2
        assert distance(out[-1:, :, call.picture], expected) < 0.01 * distance(z, expected)


def token_pixels(name):
    return JOBS[name].arguments["height"] // JOBS[name].grid[1]


@pytest.mark.parametrize("name", QUICK)
def test_high_resolution_acts_above_the_training_size_alone(name):
    size, token = (
        (JOBS[name].arguments["width"], JOBS[name].arguments["height"]),
        token_pixels(name),
    )
    assert torch.equal(run(name, FIRST, HighResolution(trained_size=size)), plain(name, FIRST))
    small = functools.partial(HighResolution, trained_size=(2 * token, token))
    if name in (*CACHING, "flux3 with a reference"):
        with pytest.raises(DiffAttnError, match="reference pictures, which share"):
            run(name, FIRST, small())
        small = functools.partial(small, method="none")
    assert distance(run(name, FIRST, small()), plain(name, FIRST)) > 1e-5


class Flat(Processor):
    """Makes all cells alike, so that the first layer's keys differ by their positions alone."""

    def change_inputs(self, now):
        return now.inputs.with_latents(torch.ones_like(now.latents))


def stretching(name, tokens):
    trained = (tokens * token_pixels(name),) * 2
    return HighResolution(method="interpolate", trained_size=trained, shift=False, entropy=False)


@pytest.mark.parametrize(
    "name", ["chroma", "hidream", "lumina 2", "hunyuan video 1.5", "qwen-image 2.1", "flux3"]
)
def test_positions_that_are_halved_give_the_keys_of_the_stock_model_at_half_the_distance(name):
    (watch, seen), side = watching(("self", "joint")), 6 * token_pixels(name)
    run(name, FIRST, Flat(), stretching(name, 3), watch, steps=1, height=side, width=side)
    call, edited, _ = next(iter(seen.values()))
    origin = 3 if name == "qwen-image 2.1" else 0
    stock, halved = (
        a.k[-1, :, call.picture].unflatten(1, (-1, 6, 6))[:, :, origin:, origin:]
        for a in (call.attention, edited)
    )
    assert distance(halved[:, :, :3:2, :3:2], stock[:, :, :2, :2]) < 1e-5 < distance(halved, stock)


@pytest.mark.parametrize("name", WITH_MORE[2:])
def test_reference_frames_are_stretched_with_the_clip(name):
    watch, seen = watching(("self",))
    run(name, FIRST, stretching(name, 2), watch, steps=1)
    call, edited, _ = next(iter(seen.values()))
    stock, new = (
        torch.view_as_complex(a.k.unflatten(3, (-1, 2))) for a in (call.attention, edited)
    )
    turns = (new / stock).unflatten(2, (-1, math.prod(JOBS[name].grid[1:])))
    assert distance(turns[:, :, 0], turns[:, :, -1]) < 1e-4 < distance(new, stock)


@pytest.mark.parametrize("name", ["qwen-image 2.1", "flux3"])
def test_a_picture_is_encoded_as_the_pipeline_encodes_a_reference(name):
    picture, seen = tiny.picture(64, 64), []

    class Encode(Processor):
        def before_evaluation(self, now):
            given = now.inputs.arguments
            own = now.family.from_grid(now.encode_picture(picture), given["latents"])
            reference = given.get("image_cond_hidden_states", given["latents"])
            seen.append(distance(own[:, -16:], reference[:, :16]))

    size = {"output_resolution": 64} if "qwen" in name else {}
    run(name, FIRST, Encode(), steps=1, image=picture, height=64, width=64, **size)
    assert max(seen) < 1e-4


@pytest.mark.parametrize(
    ("name", "processor", "reason"),
    [
        ("hidream", Emphasis(weighting="a1111"), "another layer of Llama"),
        ("minimax h3", Emphasis(weighting="comfyui"), "an empty one has no tokens"),
        ("lumina 2", Emphasis(weighting="a1111"), "normalises again"),
        ("ltx-2", HighResolution(trained_size=(32, 32), shift=True), "sound keeps a schedule"),
    ],
)
def test_what_a_model_cannot_do_is_refused_with_its_reason(name, processor, reason):
    with pytest.raises(DiffAttnError, match=reason):
        run(name, "a (cow:2)", processor)
