"""calibrate, distil and tune."""

import functools
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator

from diffattn import SLA, BlockThreshold, DiffAttnError, ReHyAt, TopTheta, attach
from diffattn.extend.settings import changed
from diffattn.fitting import psnr, survey, tune
from diffattn.fitting.calibrate import calibrate
from diffattn.fitting.distil import distil
from diffattn.processors.sparse.learned import LayerTensors
from diffattn.recipe.model import Recipe
from tests import tiny
from tests.command import command  # noqa: F401
from tests.conformance import FORCED


def samples(name, seeds, pipe=None, **arguments):
    case, pipe = tiny.CASES[name], pipe or tiny.shared_pipe(name)

    def sample(seed, processors):
        with attach(pipe, *processors) as run:
            latents = case.run(pipe, generator=torch.Generator().manual_seed(seed), **arguments)
        sample.report = run.report()
        return latents

    return [functools.partial(sample, seed) for seed in seeds]


@pytest.mark.parametrize("cls", [BlockThreshold, TopTheta])
@pytest.mark.parametrize("density", [0.25, 0.5])
def test_calibration_gives_its_density_on_other_seeds_and_step_counts(cls, density, tmp_path):
    method = cls(**FORCED)
    stored = calibrate(samples("wan 2.2", [1]), method, density)
    assert stored.layers["transformer_2.blocks.0.attn1"]["thresholds"].shape == (4, 2)
    stored.write(tmp_path / "file")
    (other,) = samples("wan 2.2", [2], num_inference_steps=3)
    other([changed(method, calibration=tmp_path / "file")])
    assert other.func.report.entries[0].density == pytest.approx(density, abs=0.08)


@pytest.mark.parametrize(
    ("name", "method", "learning_rate"),
    [("wan 2.2", SLA(**FORCED), 0.05), ("cogvideox", ReHyAt(chunk=1, overlap=0, **FORCED), 0.01)],
)
def test_distilling_brings_other_seeds_closer_to_dense(name, method, learning_rate, tmp_path):
    pipe, found = tiny.CASES[name].pipe(), []
    tiny.denoiser(pipe).requires_grad_()
    fitting, (other,) = samples(name, [1, 2], pipe), samples(name, [3], pipe)
    for updates, rate in [(1, 0), (30, learning_rate)]:
        weights, errors = distil(pipe, fitting, method, Accelerator(cpu=True), updates, rate)
        weights.write(tmp_path / "file")
        found.append(psnr([other([changed(method, checkpoint=tmp_path / "file")])], [other([])]))
    assert errors[1] < errors[0]
    assert found[1] > found[0] + 0.3
    assert all(
        each.requires_grad and each.grad is None for each in tiny.denoiser(pipe).parameters()
    )


@pytest.fixture(scope="module")
def tuner():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tune, "candidates", lambda every=tune.candidates(): every[:8])  # noqa: B008
        return tune.Tuner(samples("ddpm", [1], num_inference_steps=5))


CHECKS = functools.partial(samples, "ddpm", [2], num_inference_steps=5)


def test_tuning_to_a_density_does_that_much_work(tuner):
    (check,) = CHECKS()
    tuned = tuner.meet("density", 0.3, [check])
    entries = check.func.report.entries
    calls = [sum(entry.backends.values()) for entry in entries]
    dense_calls = 3 * 5 - sum(calls)  # three layers are long enough
    work = dense_calls + sum(n * entry.density for n, entry in zip(calls, entries, strict=True))
    # Each head rounds its share of a budget to whole pairs, of which it has 32 × 32 or more.
    assert 0.25 < work / 15 == pytest.approx(tuned.density, abs=0.5 / 32**2)
    assert tuned.density <= 0.3
    assert tuned.mean_psnr > psnr([check([tuner.candidates[5]])], [check([])])
    with pytest.raises(DiffAttnError, match="out of reach"):
        tuner.meet("density", 0.001, [check])


def test_where_sparse_is_slower_it_stays_dense(tuner, monkeypatch):
    total = survey.Findings.total
    monkeypatch.setattr(
        survey.Findings,
        "total",
        lambda self, n: total(self, n)._replace(seconds=1 + (n is not None)),
    )
    assert tuner.meet("psnr", 10, CHECKS()).processors == []
    with pytest.raises(DiffAttnError, match=r"most that sparse attention gave is 1\.00×"):
        tuner.meet("speedup", 1.5, CHECKS())


def test_where_time_follows_work_it_meets_a_psnr_or_a_speedup(tuner, monkeypatch):
    total, run = survey.Findings.total, tune._run
    monkeypatch.setattr(
        survey.Findings, "total", lambda *args: total(*args)._replace(seconds=total(*args).work)
    )

    def on_a_clock_of_work(checks, processors):
        outputs, entries = run(checks, processors)[0], checks[0].func.report.entries
        return outputs, 15 - sum(
            sum(each.backends.values()) * (1 - each.density) for each in entries
        )

    monkeypatch.setattr(tune, "_run", on_a_clock_of_work)
    fast = tuner.meet("speedup", 3, CHECKS())
    assert 3 <= fast.speedup < 4
    faithful = tuner.meet("psnr", fast.worst_psnr + 5, CHECKS())
    assert faithful.worst_psnr >= fast.worst_psnr + 5
    assert 1 < faithful.speedup < fast.speedup


def test_a_psnr_is_a_floor_for_the_worst_output_and_not_a_mean(tuner, monkeypatch):
    total = survey.Findings.total
    monkeypatch.setattr(
        survey.Findings, "total", lambda *args: total(*args)._replace(seconds=total(*args).work)
    )
    (usual,) = CHECKS()
    dense = usual([])

    def fragile(processors):  # 20 dB worse
        return dense + 10 * (usual(processors) - dense)

    floor = tuner.meet("density", 0.3, [usual]).mean_psnr - 10
    tuned = tuner.meet("psnr", floor, [usual, fragile])
    assert tuned.processors
    assert floor <= tuned.worst_psnr == pytest.approx(psnr([fragile(tuned.processors)], [dense]))


DEMO = ["--steps", "2", "--size", "32x32"]


def test_the_commands_write_what_generate_takes(diffattn):
    for name, use, more in [
        ("calibrate", "top-theta", []),
        ("distil", "sla", ["--updates", "2"]),
    ]:
        status, said = diffattn(
            name,
            "a red circle",
            "--use",
            f"{use}:min_tokens=0",
            "--out",
            f"{use}.safetensors",
            *DEMO,
            *more,
        )
        assert status == 0
        assert (
            diffattn(
                "generate",
                "a cross",
                *DEMO,
                *shlex.split(said.split("Generate with:")[1].splitlines()[0]),
            )[0]
            == 0
        )
    status, said = diffattn("tune", "a red circle", "--density", "0.5", "--out", "fast.yaml", *DEMO)
    tuned = Recipe.read(Path("fast.yaml"))
    assert (status, tuned.tuned.goal, tuned.tuned.target, tuned.tuned.outputs) == (
        0,
        "density",
        0.5,
        4,
    )
    assert tuned.processors
    assert tuned.tuned.worst_psnr < tuned.tuned.mean_psnr
    assert float(said.split("against dense was ")[1].split()[0]) == pytest.approx(
        tuned.tuned.worst_psnr, abs=0.06
    )
    assert diffattn("generate", "a cross", "--recipe", "fast.yaml")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tune", "--out", "a.yaml"], "one goal"),
        (["tune", "--out", "a.yaml", "--psnr", "30", "--use", "piecewise"], "chooses the kernels"),
        (["calibrate", "--out", "a.safetensors", "--use", "sla"], "block-threshold or top-theta"),
        (["calibrate", "--out", "a.pt", "--use", "top-theta"], ".safetensors"),
        (["calibrate", "--out", "a.safetensors", "--use", "top-theta"], "min_tokens"),
        (["distil", "--out", "a.safetensors", "--use", "rehyat"], "video model"),
        (["distil", "--out", "a.safetensors", "--use", "sla"], "nothing to learn"),
    ],
)
def test_mistakes(diffattn, arguments, message):
    status, said = diffattn(*arguments, "a red circle", *DEMO)
    assert (status, message in said) == (1, True)
    assert not list(Path().iterdir())


def test_two_processes_distil_one_file(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = [
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes",
        "2",
        "--main_process_port",
        port,
    ]
    own = [
        "distil",
        "a red circle",
        "a cross",
        "--use",
        "sla:min_tokens=0",
        "--updates",
        "3",
        "--device",
        "cpu",
    ]
    run = subprocess.run(
        [
            sys.executable,
            "-m",
            *launch,
            "-m",
            "diffattn.cli",
            *own,
            *DEMO,
            "--out",
            tmp_path / "a.safetensors",
        ],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.stdout.count("Saved.") == 1, run.stderr
    layers = LayerTensors.read(tmp_path / "a.safetensors", "SLA").layers
    assert all(each["weight"].any() for each in layers.values())
