import re
import shutil

import pytest
import torch
import typer
from typer.testing import CliRunner

import diffattn
from diffattn.cli.doctor import doctor
from diffattn.jobs import doctor as job
from diffattn.kernels import backends
from diffattn.kernels.backends import torch_backend
from diffattn.loading import devices, offloading
from tests import conformance, tiny


@pytest.fixture(autouse=True)
def small_clip(monkeypatch):
    monkeypatch.setattr(job, "CPU_SHAPE", (1, (2, 16, 16)))


def run(*arguments):
    app = typer.Typer()
    app.command()(doctor)
    arguments = [*map(str, arguments), "--device", "cpu"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    rows = (line.strip().partition("  ") for line in result.stdout.splitlines())
    return result.exit_code, {name: text.strip() for name, _, text in rows}


@pytest.mark.parametrize("name", ["sana", "wan 2.2", "ddpm"])
def test_it_says_what_fits_without_any_weights(name, tmp_path):
    tiny.shared_pipe(name).save_pretrained(tmp_path)
    for weights in tmp_path.rglob("*.safetensors"):
        weights.unlink()
    shutil.rmtree(tmp_path / "tokenizer", ignore_errors=True)
    status, found = run(tmp_path)
    assert status == 0
    assert [each for each in conformance.TRIALS if each not in found] == conformance.fitting(name)
    assert found["offloading"].startswith("none")


def test_it_shows_the_machine_and_a_timing_on_one_screen():
    status, found = run()
    assert (status, found["dtype"], len(found) < 12) == (0, "float32", True)
    assert found["self-check"].startswith("passed")
    assert re.match(r"[\d.]+× dense: .* ms .* SDPA .* ms, .*\(1, 1, 512, 128\)", found["speed"])


def test_its_offloading_is_the_one_that_loading_chooses(monkeypatch):
    weights = [*diffattn.load("demo:dit", "cpu").components.values()]
    sizes = [sum(x.nbytes for x in m.parameters()) for m in weights if hasattr(m, "parameters")]
    for free, mode in [(0, "none"), (-1, "model"), (-offloading.PICTURE_HEADROOM, "group")]:
        free += sum(sizes) + offloading.PICTURE_HEADROOM
        monkeypatch.setattr(offloading, "free_bytes", lambda *_, free=free: free)
        assert run("demo:dit")[1]["offloading"].startswith(mode)


def test_a_wrong_kernel_fails_its_self_check(monkeypatch):
    attend = torch_backend.attend
    monkeypatch.setattr(backends.cpu, "library", lambda: None)
    monkeypatch.setattr(torch_backend, "attend", lambda q, k, v, *rest: attend(q, k, 2 * v, *rest))
    status, found = run()
    assert status == 1
    assert found["backend"].startswith("torch, since the C++ kernel is not")
    assert found["self-check"].startswith("FAILED")
    assert "speed" not in found


@pytest.mark.parametrize(
    ("kind", "obstacle", "fault", "reason"),
    [
        ("mps", None, None, "there is no kernel for mps"),
        ("cuda", "Triton is not installed", None, "Triton is not installed"),
        ("cuda", None, "it is off", "the Triton kernel fails its self-check"),
    ],
)
def test_it_says_why_sparse_methods_stay_dense(kind, obstacle, fault, reason, monkeypatch):
    monkeypatch.setattr(job, "_description", lambda _: "a GPU")
    monkeypatch.setattr(job, "_fault", lambda *_: fault)
    monkeypatch.setattr(devices, "native_dtype", lambda dtype, _: dtype)
    monkeypatch.setattr(backends, "why_unavailable", lambda *_: obstacle)
    found = {name: text for name, text, _ in job.machine(torch.device(kind))}
    assert found["backend"].endswith(f"sparse methods stay dense, since {reason}")
    assert "speed" not in found
