"""The hooks around the denoiser and the scheduler, and side passes."""

import accelerate
import diffusers as d
import pytest
import torch

import diffattn
from diffattn import DiffAttnError, Maps, Reweight
from diffattn.extend import Processor
from diffattn.families import family_of
from diffattn.processors.guidance.jedi import JEDI
from tests import tiny
from tests.checks import distance, snapshot
from tests.conformance import QUICK
from tests.core.test_features import bitsandbytes_weights, lora

OTHER = "horse beside cow"
CASES = [*tiny.FIRST_OF_EACH_FAMILY, "sdxl", "flux fill", "flux kontext", "wan from a picture"]


def steering(**hooks):
    """A processor of these hooks, which take no `self`."""
    methods = {name: (lambda _, *args, hook=hook: hook(*args)) for name, hook in hooks.items()}
    return type("Steer", (Processor,), methods)()


def generate(name, *processors, pipe=None, **arguments):
    pipe = pipe or tiny.shared_pipe(name)
    with diffattn.attach(pipe, *processors):
        return tiny.CASES[name].run(pipe, **QUICK | arguments)


def four_bits_in_groups(model):
    model.enable_group_offload("cpu", num_blocks_per_group=1)
    model.is_loaded_in_4bit = True


def ramp(latents):
    """Different in every cell and channel."""
    return torch.linspace(-1, 1, latents.numel()).view_as(latents)


@pytest.mark.parametrize("name", CASES)
def test_side_passes_repeat_what_the_pipeline_does(name):
    """With other text, latents and time, a side pass is the evaluation of another generation."""
    pipe, has_text = tiny.shared_pipe(name), bool(tiny.CASES[name].streams)
    unguided, steps, found = family_of(type(tiny.denoiser(pipe))).unguided(pipe), [], []

    def repeat(now):
        if now.step == 0:
            inputs = now.inputs.only("positive").take([0, 0]).at(1).with_latents(steps[1].before)
            found.append(now.run(inputs.with_text(now.encode(OTHER)) if has_text else inputs))

    generate(
        name, steering(after_step=lambda _, each: steps.append(each)), prompt=OTHER, **unguided
    )
    before = snapshot(pipe)
    assert torch.equal(generate(name, steering(before_step=repeat)), generate(name))
    assert snapshot(pipe) == before
    assert distance(found[0][1:], steps[1].prediction) < 1e-4


@pytest.mark.parametrize("name", CASES)
def test_a_shift_before_a_step_equals_one_after_the_step_before(name):
    early = steering(after_step=lambda now, s: None if now.step else s.latents + ramp(s.latents))
    late = steering(before_step=lambda now: now.latents + ramp(now.latents) if now.step else None)
    shifted = generate(name, late)
    assert distance(shifted, generate(name, early)) < 1e-4 < distance(shifted, generate(name)) / 50


def with_scheduler(name, cls, **config):
    pipe = tiny.shared_pipe(name)
    return type(pipe)(**pipe.components | {"scheduler": cls(**config)})


SCHEDULERS = [
    ("pixart", d.DDIMScheduler, {"clip_sample": False}),
    ("pixart", d.DDIMScheduler, {"clip_sample": False, "prediction_type": "v_prediction"}),
    ("pixart", d.EulerDiscreteScheduler, {}),
    ("pixart", d.EulerDiscreteScheduler, {"prediction_type": "v_prediction"}),
    ("pixart", d.DPMSolverMultistepScheduler, {"solver_order": 1}),
    ("pixart", d.UniPCMultistepScheduler, {"solver_order": 1, "disable_corrector": [0, 1, 2]}),
    ("pixart", d.EDMEulerScheduler, {}),
    ("sd3", d.FlowMatchEulerDiscreteScheduler, {"shift": 3}),
    ("mochi", d.FlowMatchEulerDiscreteScheduler, {"invert_sigmas": True}),
]


@pytest.mark.parametrize(("name", "cls", "config"), SCHEDULERS)
def test_a_first_order_step_keeps_the_clean_picture_and_the_noise(name, cls, config):
    errors = []

    def compare(now, stepped):
        schedule, index = now.schedule, now.schedule.index
        clean = schedule.clean(stepped.before, stepped.prediction, index)
        alpha, sigma = schedule.level(index)
        expected = schedule.noised(clean, (stepped.before - alpha * clean) / sigma, index + 1)
        errors.append(distance(stepped.latents, expected))
        errors.append(distance(now.latents, stepped.before))

    generate(name, steering(after_step=compare), pipe=with_scheduler(name, cls, **config))
    assert len(errors) == 4
    assert max(errors) < 1e-4


@pytest.mark.parametrize("hook", ["before_step", "after_step"])
@pytest.mark.parametrize(
    "cls",
    [d.UniPCMultistepScheduler, d.SASolverScheduler, d.HeunDiscreteScheduler, d.PNDMScheduler],
)
def test_no_solver_undoes_a_shift(cls, hook):
    """With a denoiser that predicts no noise, a step only rescales: the shift must come through."""
    extra = {"skip_prk_steps": True} if cls is d.PNDMScheduler else {}
    extra |= {"tau_func": lambda t: 0} if cls is d.SASolverScheduler else {}
    pipe, seen = with_scheduler("pixart", cls, beta_end=0.002, **extra), {}

    def shift(now, stepped=None):
        seen.setdefault(now.step, now.latents.mean() / now.schedule.level(now.schedule.index).alpha)
        is_last = hook == "before_step" or cls is not d.HeunDiscreteScheduler
        if now.step == 1 and (is_last or now.schedule.index % 2):
            alpha, _ = now.schedule.level(now.schedule.index + (stepped is not None))
            return (stepped.latents if stepped else now.latents) + alpha
        return None

    with pipe.transformer.register_forward_hook(lambda _, __, out: (0 * out[0],)):
        generate("pixart", steering(**{hook: shift}), pipe=pipe, num_inference_steps=5)
    assert seen[4] - seen[0] > 0.9


@pytest.mark.parametrize("name", ["sd", "flux", "z-image"])
def test_changed_text_reaches_the_denoiser_and_the_words(name):
    unguided = family_of(type(tiny.denoiser(tiny.shared_pipe(name)))).unguided(
        tiny.shared_pipe(name)
    )
    swap = steering(change_inputs=lambda now: now.inputs.with_text(now.encode(OTHER)))
    weight = Reweight({"cow": 3})
    expected = generate(name, weight, prompt=OTHER, **unguided)
    assert torch.equal(generate(name, swap, weight, **unguided), expected)
    same = steering(change_inputs=lambda now: now.inputs.with_embeddings(now.inputs.embeddings))
    assert torch.equal(generate(name, same), generate(name))


def test_other_processors_sit_out_of_side_passes_unless_invited():
    found, maps, alone = [], Maps(["cow"]), Maps(["cow"])

    def run_twice(now):
        found.append([now.run(now.inputs, joined_by=kinds) for kinds in ((), Reweight)])

    generate("sd3", steering(before_step=run_twice))
    plain, weight = found[0][0], Reweight({"cow": 3})
    generate("sd3", steering(before_step=run_twice), weight, maps)
    generate("sd3", weight, alone)
    assert torch.equal(found[2][0], plain)
    assert distance(found[2][1], plain) > 0.01
    assert torch.equal(maps["cow"], alone["cow"])


def test_watching_stops_at_the_last_chosen_layer():
    pipe, ran = tiny.shared_pipe("sd3"), []
    watcher = steering(before_step=lambda now: now.watch(now.inputs, lambda call: None))
    with pipe.transformer.transformer_blocks[1].register_forward_pre_hook(lambda *_: ran.append(1)):
        generate("sd3", type(watcher)(layers=0))
    assert len(ran) == 2


@pytest.mark.parametrize(
    ("switch_on", "reason"),
    [
        (lambda m: m.enable_cache(d.FirstBlockCacheConfig()), "block cache"),
        (lambda m: m.enable_cache(d.TaylorSeerCacheConfig()), "block cache"),
        (
            lambda m: setattr(m.transformer_blocks[0].attn.processor, "_attention_backend", "sage"),
            "'sage' attention backend",
        ),
        (torch.inference_mode()(lambda m: m.double().float()), "made in inference mode"),
        (lambda m: m.enable_gradient_checkpointing(), "checkpointing"),
        (four_bits_in_groups, "group offloading takes 4-bit weights"),
        (
            lambda m: setattr(m.transformer_blocks[0].attn.processor, "_parallel_config", True),
            "context parallelism",
        ),
    ],
)
def test_gradients_are_refused_where_they_would_be_wrong(switch_on, reason):
    pipe = tiny.CASES["flux"].pipe()
    switch_on(pipe.transformer)
    with pytest.raises(DiffAttnError, match=f"JEDI runs passes of its own, and .*{reason}"):
        generate("flux", JEDI(["cow", "horse"]), pipe=pipe)


def test_gradients_work_in_inference_mode_and_leave_the_weights_alone():
    pipe, jedi = tiny.CASES["sd"].pipe(), JEDI(["cow", "horse"], rate=0.1)
    pipe.unet.requires_grad_(True)
    expected = generate("sd", jedi)
    with torch.inference_mode():
        assert torch.equal(generate("sd", jedi, pipe=pipe), expected)
    assert all(each.requires_grad and each.grad is None for each in pipe.unet.parameters())


@pytest.mark.parametrize("feature", [lora, bitsandbytes_weights])
def test_passes_that_stop_early_leave_adapters_and_quantised_weights_as_they_were(feature):
    pipe = tiny.CASES["flux"].pipe()
    arguments = {"pipe": pipe, **(feature(pipe) or {})}
    plain = generate("flux", **arguments)
    assert distance(generate("flux", JEDI(["cow", "horse"], rate=0.1), **arguments), plain) > 0.01
    assert torch.equal(generate("flux", **arguments), plain)


def test_gradients_work_on_weights_that_are_offloaded_one_by_one():
    pipe, jedi = tiny.CASES["flux"].pipe(), JEDI(["cow", "horse"], rate=0.1)
    accelerate.cpu_offload(pipe.transformer.requires_grad_(True), torch.device("cpu"))
    assert torch.equal(generate("flux", jedi, pipe=pipe), generate("flux", jedi))
    assert all(each.requires_grad for each in pipe.transformer.parameters())


def test_gradients_work_on_weights_that_are_stored_in_eight_bits():
    cast, rounded = tiny.CASES["sd"].pipe(), tiny.CASES["sd"].pipe()
    cast.unet.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    rounded.unet.load_state_dict({name: x.float() for name, x in cast.unet.state_dict().items()})
    jedi = JEDI(["cow", "horse"], rate=0.1)
    assert torch.equal(generate("sd", jedi, pipe=cast), generate("sd", jedi, pipe=rounded))


def test_a_loss_without_a_gradient_is_explained():
    detached = steering(before_step=lambda now: now.gradient(now.latents.sum(), now.latents))
    with pytest.raises(DiffAttnError, match="loss of Steer has no gradient"):
        generate("sd", detached)


def test_hooks_are_refused_without_a_pipeline():
    with pytest.raises(DiffAttnError, match="Attach to the pipeline"):
        diffattn.attach(tiny.shared_pipe("sd").unet, JEDI([1, 2]))


def test_latents_that_the_scheduler_does_not_step_are_refused():
    pipe = tiny.shared_pipe("sd")
    halved = pipe.unet.register_forward_pre_hook(lambda _, args: (args[0] / 2, *args[1:]))
    with halved, pytest.raises(DiffAttnError, match="does not see those that the scheduler steps"):
        generate("sd", steering(before_step=lambda now: now.latents + 1))
