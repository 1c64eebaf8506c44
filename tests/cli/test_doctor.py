import shutil

import pytest
import typer
from typer.testing import CliRunner

from diffattn.cli.doctor import doctor
from diffattn.kernels.backends import torch_backend
from tests import conformance, tiny


def run(*arguments):
    app = typer.Typer()
    app.command()(doctor)
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    rows = (line.strip().partition("  ") for line in result.output.splitlines())
    return result.exit_code, {name: text.strip() for name, _, text in rows}


@pytest.mark.parametrize("name", ["sana", "wan 2.2", "ddpm"])
def test_it_says_what_fits_without_any_weights(name, tmp_path):
    tiny.shared_pipe(name).save_pretrained(tmp_path)
    for weights in tmp_path.rglob("*.safetensors"):
        weights.unlink()
    shutil.rmtree(tmp_path / "tokenizer", ignore_errors=True)
    status, found = run(tmp_path)
    assert status == 0
    assert [each for each in conformance.TRIALS if found[each] == "fits"] == conformance.fitting(
        name
    )
    assert found["torch"].startswith("passed")


def test_a_wrong_kernel_fails_its_self_check(monkeypatch):
    attend = torch_backend.attend
    monkeypatch.setattr(torch_backend, "attend", lambda q, k, v, *rest: attend(q, k, 2 * v, *rest))
    status, found = run()
    assert status == 1
    assert found["torch"].startswith("FAILED")
