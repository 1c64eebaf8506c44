"""Every processor and workflow on a GPU, against float64, and with a run that lacks it as control.

Without a GPU a few of them run on the CPU, which keeps these tests working. With
DIFFATTN_SIMULATE=1 all of them run, on the simulated GPU.
"""

import contextlib
import dataclasses
import functools

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import diffattn
from diffattn.core.generation.generation import Generation
from diffattn.extend import Sparse
from diffattn.extend.settings import changed
from diffattn.kernels.planning.selection import GROUPED
from diffattn.processors.analysis.observer import Observer
from diffattn.recipe.registry import processor_classes
from tests import conformance, naive, simulated, tiny
from tests.checks import distance, orders_formed
from tests.conformance import EVERY_TRIAL, QUICK
from tests.kernels.conftest import NEEDS_GPU, settings_of
from tests.trials import guidance, inpainting, subjects

DEVICE = "simulated" if simulated.IS_ON else "cuda" if torch.cuda.is_available() else "cpu"
ALWAYS_REHEARSED = ("Reweight", "Piecewise", "Maps", "NAG", "Insert")
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.03}  # of the attention layers' outputs
both_dtypes = pytest.mark.parametrize("dtype", TOLERANCE, ids=["float32", "bfloat16"])


def each_of(names):
    runs_anyway = names if simulated.IS_ON else ALWAYS_REHEARSED
    cases = [pytest.param(x, marks=() if x in runs_anyway else NEEDS_GPU) for x in sorted(names)]
    return pytest.mark.parametrize("method", cases)


@pytest.fixture(autouse=True)
def same_numbers_in_every_dtype(monkeypatch):
    def randn(*args, dtype=None, stock=torch.randn, **kwargs):
        return stock(*args, **kwargs).to(dtype)

    monkeypatch.setattr(torch, "randn", randn)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@functools.cache
def placed(name, device, dtype):
    """Its weights are those of bfloat16 in every dtype."""
    return tiny.CASES[name].pipe().to(dtype=torch.bfloat16).to(device, dtype)


@contextlib.contextmanager
def layer_outputs(pipe, instead=None):
    """Those of each attention layer, which hands on the next of `instead` if that is given.

    That keeps two runs on the same inputs, so rounding in the rest of the model plays no part.
    """
    seen, instead = [], instead and iter(instead)

    def note(module, args, output):
        seen.append(tree_map_only(torch.Tensor, torch.clone, output))
        return instead and tree_map_only(torch.Tensor, torch.clone, next(instead))

    with contextlib.ExitStack() as hooks:
        for _, module in naive.attention_modules(tiny.denoiser(pipe)):
            hooks.enter_context(module.register_forward_hook(note))
        yield seen


def joined(outputs):
    return torch.cat([x.flatten().cpu().double() for x in tree_leaves(outputs) if x is not None])


def hold_to_formula(name, dtype, processors, stack, prompt=tiny.PROMPT, tolerance=0, **arguments):
    case, pipe, arguments = tiny.CASES[name], placed(name, DEVICE, dtype), QUICK | arguments
    if simulated.IS_ON:  # which cannot run Triton's programs
        processors = [
            changed(x, backend="torch") if isinstance(x, Sparse) else x for x in processors
        ]
    with layer_outputs(pipe) as on, orders_formed() as orders:
        with diffattn.attach(pipe, *processors) as run:
            case.run(pipe, prompt, **arguments)
        assert "Triton kernel" not in str(run.report())
    with layer_outputs(pipe, on) as expected:
        naive.run(
            case, pipe, dataclasses.replace(stack, orders=orders and iter(orders)), **arguments
        )
    with layer_outputs(pipe, on) as off:
        case.run(pipe, **arguments)
    error, error_without = (distance(joined(each), joined(expected)) for each in (on, off))
    assert error < max(tolerance, TOLERANCE[dtype]), name
    assert error < 0.8 * error_without, name


WITH_FORMULA = {
    name
    for name, trial in EVERY_TRIAL.items()
    if trial.reference.keys() - {"mapped"} and name.split()[0] in processor_classes()
}


@both_dtypes
@each_of(WITH_FORMULA)
def test_each_attention_call_equals_the_formula(method, dtype):
    trial = EVERY_TRIAL[method]
    names = [
        x for x in trial.cases[:2] or ("sd", "flux", "wan") if not conformance.refusal(x, trial)
    ]
    assert names
    for name in names:
        active, stack, marked_up = conformance.stack_of(tiny.CASES[name], [method])
        hold_to_formula(name, dtype, active, stack, marked_up(tiny.PROMPT), **trial.arguments)


@both_dtypes
@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize("variant", GROUPED)
def test_blocks_formed_by_content_equal_the_formula(variant, precision, dtype):
    settings = {"regroup_every": 1, "precision": precision, **settings_of(variant)}
    processors = [conformance.sparse("grouped", **settings), diffattn.Reweight({"cow": 3})]
    stack = naive.Stack({"cow": 3}, density=0.25, variant=variant)
    hold_to_formula("flux", dtype, processors, stack, tolerance=0.01 * (precision == "int8"))


@NEEDS_GPU
def test_the_host_never_waits_in_a_later_step(monkeypatch):
    attend = Generation.attend

    def strictly(generation, *arguments):
        torch.cuda.set_sync_debug_mode("error" if generation.step > 1 else "default")
        try:
            return attend(generation, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    case, pipe = tiny.CASES["flux"], placed("flux", DEVICE, torch.bfloat16)
    words, _, _ = conformance.stack_of(case, ["Reweight", "DeLeak", "Regions", "Maps"])
    with diffattn.attach(pipe, *words, conformance.sparse("grouped"), diffattn.Delta()) as run:
        case.run(pipe)  # in which each new layout is compared with torch
        monkeypatch.setattr(Generation, "attend", strictly)
        case.run(pipe)
    assert all(3 in entry.steps for entry in run.report().entries)


# These steer the latents, run the denoiser again or only watch. Their effects are made large enough
# to show in bfloat16.
OTHERS = {
    "AnomalyDiffusion": guidance.anomaly,
    "Entropy": lambda _: diffattn.Entropy(),
    "IRDiffusion": subjects.subjects,
    "JEDI": lambda _: diffattn.JEDI(guidance.SUBJECTS, rate=0.2, during=(0, 0.5)),
    "Maps": lambda _: diffattn.Maps("cow"),
    "NAG": lambda _: diffattn.NAG(guidance.UNWANTED),
    "OptiPrune": lambda _: diffattn.OptiPrune(
        guidance.SUBJECTS,
        tries=1,
        iterations=3,
        final_iterations=0,
        neglect=0,
        rate=0.5,
        divergence=1,
    ),
    "PAIntA": lambda _: diffattn.PAIntA(inpainting.HOLE, layers="*"),
    "RASG": lambda _: diffattn.RASG(inpainting.HOLE, strength=0.6, variance="paper"),
    "Rollout": lambda _: diffattn.Rollout("cow"),
}
for _name in EVERY_TRIAL.keys() & processor_classes().keys() - WITH_FORMULA:
    OTHERS.setdefault(_name, EVERY_TRIAL[_name].active)


def effect(method, device, dtype):
    """What it adds to the latents, or how its map varies. Switched off, it is wrong by 100%."""
    name = "flux" if method == "OptiPrune" else "sd3"  # where its gradient is lost in rounding
    case, pipe = tiny.CASES[name], placed(name, device, dtype)
    processor = OTHERS[method](case)
    with diffattn.attach(pipe, processor):
        changed = case.run(pipe)
    if isinstance(processor, Observer):
        values = joined(processor[processor.labels[0]])
        return values - values.mean()
    return joined(changed) - joined(case.run(pipe))


@pytest.fixture
def same_noise_kept(monkeypatch):
    """Gives OptiPrune's second run the scores of its first, once they are seen to be close.

    It keeps the best of the noises that it tried. One score is read at a map's peak, and jumps when
    rounding swaps two nearly equal peaks. Another noise then wins, and the outputs are unrelated.
    """
    score, first = diffattn.OptiPrune._scores, {}

    def same_scores(processor, *arguments):
        scores, queue = torch.stack(score(processor, *arguments)), first.setdefault("scores", [])
        if first.setdefault("processor", processor) is processor:
            queue.append(scores.detach())
            return scores
        expected = queue.pop(0).to(scores)
        assert distance(scores, expected) < 0.1
        return scores + (expected - scores.detach())  # its gradient stays its own

    monkeypatch.setattr(diffattn.OptiPrune, "_scores", same_scores)


@both_dtypes
@each_of(OTHERS)
def test_the_effect_equals_that_in_float64(method, dtype, same_noise_kept):
    expected = effect(method, "cpu", torch.float64)
    error = distance(effect(method, DEVICE, dtype), expected)
    assert error < {torch.float32: 0.05, torch.bfloat16: 0.5}[dtype]


TARGET, SHEET = "a green circle and a blue square", tiny.picture(48, 48)
HOLE = {"image": SHEET, "mask": tiny.left_half(48, 48)}
WORKFLOWS = {
    "PromptToPrompt": (diffattn.PromptToPrompt(TARGET, words="circle"), {}),
    "DPL": (
        diffattn.DPL(TARGET, subjects=["circle", "square"], iterations=3, rate=0.5, null_text=1),
        {"image": SHEET},
    ),
    "Inpaint": (diffattn.Inpaint(strength=0.8), HOLE),
    "Insert": (diffattn.Insert(SHEET, any_model=True), HOLE),
    "Story": (diffattn.Story(["and a red cross", "and a blue cross"], any_model=True), {}),
    "Cast": (diffattn.Cast(["circle"]), {}),
    "Multiview": (diffattn.Multiview([SHEET, SHEET]), {}),
}


def drawn(workflow, device, dtype, **pictures):
    pipe = diffattn.load("demo:dit", "cpu").to(dtype=torch.bfloat16).to(device, dtype)
    call = {"prompt": "a red circle and a blue square", "num_inference_steps": 4, **pictures}
    outcome = workflow.run(pipe, generator=torch.Generator().manual_seed(0), **call)
    return joined(
        [torch.frombuffer(bytearray(x.tobytes()), dtype=torch.uint8) for x in outcome.pictures]
    )


@both_dtypes
@each_of(WORKFLOWS)
def test_a_workflow_draws_what_it_does_in_float64(method, dtype):
    workflow, pictures = WORKFLOWS[method]
    expected = drawn(workflow, "cpu", torch.float64, **pictures)
    on, off = (drawn(each, DEVICE, dtype, **pictures) for each in (workflow, workflow.baseline()))
    assert distance(on, expected) < distance(off, expected) / 2
