"""What the conformance suite does not cover of the sparse methods."""

import math

import pytest
import torch
from safetensors.torch import save_file

import diffattn
from diffattn import SLA, BlockSparse, Delta, DiffAttnError, Piecewise, Rettention, TopTheta
from diffattn.kernels.planning.blocks import hilbert_order
from diffattn.processors.sparse.learned import LayerTensors
from tests import FROZEN, conformance, naive, naive_sparse, tiny
from tests.checks import check, distance
from tests.conformance import FORCED, METHODS, QUICK
from tests.kernels.conftest import backend  # noqa: F401


def family(name):
    return tiny.CASES[name], tiny.shared_pipe(name)


@pytest.mark.parametrize("backend", ["cuda", "torch"], indirect=True)
@pytest.mark.parametrize("name", [each for each in METHODS if each not in ("TokenPrune", "Delta")])
def test_on_the_other_backends(name, backend):  # noqa: F811
    case, trial = tiny.CASES["cogvideox"], METHODS[name]
    pipe, once = case.pipe().to(backend.device), {"layers": 1, "during": (0.5, 1)}
    results = []
    for each in (backend.name, "torch" if backend.name == "cuda" else None):
        with diffattn.attach(pipe, trial.active(case, backend=each, block_size=16, **once)) as run:
            results.append(case.run(pipe, guidance_scale=1, **QUICK))
        assert run.report().entries[0].layers
    assert distance(*results) < 1e-5


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({"select": "top-p", "mass": 0.6}, naive_sparse.top_p),
        ({"select": "pattern", "window": (0, 1, 2)}, naive_sparse.window),
    ],
)
@pytest.mark.parametrize("name", ["hunyuan video", "flux kontext"])
def test_other_selections(name, settings, reference):
    check(family(name), [BlockSparse(**FORCED, **settings)], naive.Stack(method=reference), **QUICK)


def test_a_pattern_of_ones_own_survives_blocks_that_straddle_frames():
    class _SameFrame(BlockSparse):
        def allows(self, query, key):
            return query.frame == key.frame

    kept = []

    def reference(row):
        kept.append(row.any_pair(row.places[:, None, 0] == row.places[:, 0]))
        row.keep_blocks(kept[-1])

    own = _SameFrame(select="pattern", **FORCED)
    check(family("wan"), [own], naive.Stack(method=reference), **QUICK)
    with diffattn.attach(tiny.shared_pipe("wan"), own) as run:
        tiny.CASES["wan"].run(tiny.shared_pipe("wan"), **QUICK)
    assert 1 / 3 < run.report().entries[0].density == pytest.approx(kept[0].float().mean().item())


@pytest.mark.parametrize("name", ["Rettention", "Rectified", "SLA"])
def test_delta_on_top_of_another_correction_with_all_word_controls(name):
    case, pipe = family("hunyuan video")
    processors, reference, _ = conformance.stack_of(
        case, [name, "Reweight", "DeLeak", "EntropyScale", "Maps"]
    )
    reference.method = naive_sparse.with_delta(reference.method, every=3)
    check(
        (case, pipe), [Delta(stride=3), *processors], reference, [tiny.PROMPT, "horse beside cow"]
    )


@pytest.mark.parametrize("method", [Piecewise(0.1, **FORCED), diffattn.TokenPrune(**FORCED)])
def test_delta_at_every_query_gives_dense_attention(method):
    case, pipe = family("flux")
    plain = case.run(pipe, **QUICK)
    with diffattn.attach(pipe, method):
        assert distance(case.run(pipe, **QUICK), plain) > 1e-4
    with diffattn.attach(pipe, method, Delta(stride=1)):
        assert distance(case.run(pipe, **QUICK), plain) < 1e-6


@pytest.mark.parametrize("name", [each for each in METHODS if each != "ReHyAt"])
@pytest.mark.parametrize(("height", "width"), [(4, 4), (4, 44)])
def test_one_token_and_one_row(name, height, width):
    case = tiny.CASES["flux"].but(tiny.CASES["flux"].build, grid=(1, height // 4, width // 4))
    processors, reference, _ = conformance.stack_of(case, [name, "Reweight"])
    check(
        (case, tiny.shared_pipe("flux")), processors, reference, height=height, width=width, **QUICK
    )


@pytest.mark.parametrize("name", METHODS)
def test_half_precision_and_gradients(name):
    case = tiny.CASES["cogvideox"]
    model, processors = tiny.denoiser(case.pipe()), conformance.listed(METHODS[name].active(case))
    latents, text, time = torch.randn(1, 3, 4, 6, 10), torch.randn(1, 12, 16), torch.tensor([9])
    plain = model(latents, text, time).sample
    with diffattn.attach(model, *processors, diffattn.Reweight({3: 5})) as run:
        run.set_step(0, 1)
        exact = model(latents.requires_grad_(), text, time).sample
        (gradient,) = torch.autograd.grad(exact.square().sum(), latents)
        half = model.half()(latents.detach().half(), text.half(), time).sample
    assert 0 < gradient.norm() < math.inf
    assert distance(half, exact) < distance(plain, exact) / 2


def test_delta_alone_is_refused():
    with pytest.raises(DiffAttnError, match="corrects a sparse method"):
        diffattn.attach(tiny.shared_pipe("wan"), Delta(layers=0), Piecewise(layers=1))


@pytest.mark.parametrize("cache_on", ["device", "host"])
def test_rettention_ramps_and_refreshes_in_each_branch(cache_on):
    case, pipe = family("wan")
    processor = METHODS["Rettention"].active(case, cache_on=cache_on)
    check(
        (case, pipe),
        [processor],
        naive.Stack(method=naive_sparse.rettention),
        num_inference_steps=8,
    )


def test_rettention_leaves_dense_what_its_budget_has_no_room_for():
    case, pipe = family("wan")
    per_layer = 2 * 2 * 45 * (12 + 1) * 4  # branches, heads, tokens, channels and ρ, bytes
    with (
        diffattn.attach(pipe, Rettention(cache_gib=per_layer / 2**30, **FORCED)) as run,
        pytest.warns(match="no room"),
    ):
        case.run(pipe)
    assert sum(run.report().entries[0].backends.values()) == 2 * 3


@pytest.mark.parametrize("grid", [(1, 8, 8), (4, 4, 4), (1, 1, 5), (1, 1, 1)])
def test_the_curve_moves_one_cell_at_a_time(grid):
    order = hilbert_order(grid)
    assert sorted(order.tolist()) == list(range(math.prod(grid)))
    assert (torch.stack(torch.unravel_index(order, grid)).diff().abs().sum(0) == 1).all()


def test_the_checked_error_is_the_true_one():
    case, pipe = family("cogvideox")
    true = []

    def reference(row):
        naive_sparse.top_k(row)
        true.append(distance(row.attention()[0], row.dense))

    once = {"num_inference_steps": 1, "guidance_scale": 1}
    naive.run(case.but(case.build, evaluations=("+",)), pipe, naive.Stack(method=reference), **once)
    for rows, tolerance in [(45, 1e-4), (16, 0.3)]:
        with diffattn.attach(pipe, BlockSparse(density=0.25, check_rows=rows, **FORCED)) as run:
            case.run(pipe, **once)
        assert run.report().entries[0].error == pytest.approx(sum(true) / len(true), rel=tolerance)
    assert "off dense attention by" in str(run.report())


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("SLA", "distil"),
        ("ReHyAt", "distil"),
        ("TopTheta", "calibrate"),
        ("BlockThreshold", "calibrate"),
    ],
)
def test_without_its_file_a_method_says_how_to_make_it(name, command):
    case, pipe = family("wan")
    with (
        diffattn.attach(pipe, getattr(diffattn, name)()),
        pytest.raises(DiffAttnError, match=f"diffattn {command}"),
    ):
        case.run(pipe)


def test_files_that_do_not_fit_are_refused(tmp_path):
    case, pipe = family("wan")
    save_file({}, tmp_path / "later", {"diffattn": '{"method": "SLA", "version": 2}'})
    (tmp_path / "junk").write_text("junk")
    for path, message in [
        (tmp_path / "absent", "Cannot read"),
        (tmp_path / "junk", "Cannot read"),
        (tmp_path / "later", "Upgrade diffattn"),
        (conformance.stored_file("TopTheta", "wan"), "did not make it for SLA"),
        (conformance.stored_file("SLA", "flux"), "another model"),
    ]:
        with (
            diffattn.attach(pipe, SLA(checkpoint=path, **FORCED)),
            pytest.raises(DiffAttnError, match=message),
        ):
            case.run(pipe)


def test_stored_files_of_version_1_open_whole():
    thresholds = FROZEN / "thresholds-1.safetensors"
    check(
        family("wan"),
        [TopTheta(calibration=thresholds, **FORCED)],
        naive.Stack(method=naive_sparse.top_theta),
        **QUICK,
    )
    weights = LayerTensors.read(FROZEN / "weights-1.safetensors", "SLA").layers
    torch.testing.assert_close(weights["blocks.1.attn1"], naive_sparse.sla_weights(12))


@pytest.mark.parametrize("method", ["BlockSparse", "Rectified", "BlockThreshold", "SLA"])
def test_int8_reaches_the_kernel_and_changes_little(method):
    case, pipe, results = tiny.CASES["flux"], tiny.shared_pipe("flux"), []
    for precision in ("full", "int8"):
        with diffattn.attach(pipe, METHODS[method].active(case, precision=precision)):
            results.append(case.run(pipe))
    assert 1e-6 < distance(*results) < distance(results[0], case.run(pipe)) / 2
