import contextlib
import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

import diffattn
from diffattn import DiffAttnError
from diffattn.call_defaults import CALL_DEFAULTS
from diffattn.loading import devices, offloading, sources
from tests import tiny


@pytest.mark.parametrize(("is_ampere", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
def test_bfloat16_is_not_emulated(is_ampere, dtype, monkeypatch):
    def is_supported(including_emulation=True):
        return is_ampere or including_emulation

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", is_supported)
    assert devices.native_dtype(torch.bfloat16, torch.device("cuda")) == dtype


@pytest.mark.parametrize(
    ("name", "dtype", "vae_dtype"),
    [
        ("sdxl", torch.float16, torch.float16),
        ("flux", torch.bfloat16, torch.bfloat16),
        ("wan", torch.bfloat16, torch.float32),
        ("cogvideox", torch.float16, torch.float16),
    ],
)
def test_each_family_gets_its_dtype_on_a_gpu(name, dtype, vae_dtype, tmp_path, monkeypatch):
    tiny.shared_pipe(name).save_pretrained(tmp_path)
    monkeypatch.setattr(devices, "choose_device", lambda *_: torch.device("cuda"))
    monkeypatch.setattr(offloading, "place", lambda *_: None)
    pipe = diffattn.load(tmp_path)
    assert (tiny.denoiser(pipe).dtype, pipe.vae.dtype) == (dtype, vae_dtype)


def test_files_that_are_no_checkpoint(tmp_path):
    save_file({"lora.down": torch.ones(1)}, tmp_path / "lora.safetensors")
    (tmp_path / "cut.safetensors").write_bytes(b"123")
    (tmp_path / "old.ckpt").write_bytes(b"123")
    for name, message in [
        ("lora.safetensors", "no checkpoint"),
        ("cut.safetensors", "Cannot load"),
        ("old.ckpt", "Pickled"),
    ]:
        with pytest.raises(DiffAttnError, match=message):
            diffattn.load(tmp_path / name)


def test_pickled_weights_are_not_read(tmp_path):
    tiny.shared_pipe("sd").save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(DiffAttnError, match="safetensors"):
        diffattn.load(tmp_path)


def test_code_in_a_model_folder_is_not_run(tmp_path):
    tiny.shared_pipe("sd").save_pretrained(tmp_path)
    index = json.loads((tmp_path / "model_index.json").read_text())
    (tmp_path / "model_index.json").write_text(json.dumps({**index, "unet": ["own", "Own"]}))
    (tmp_path / "unet" / "own.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(DiffAttnError, match="code"):
        diffattn.load(tmp_path)


def test_the_demo_keeps_its_defaults_when_saved(tmp_path):
    diffattn.load("demo:dit").save_pretrained(tmp_path)
    original = json.loads((sources.DEMOS / "dit" / CALL_DEFAULTS).read_text())
    assert diffattn.load(tmp_path).call_defaults == original


def test_several_threads_load_at_once():
    with ThreadPoolExecutor(4) as pool:
        pipes = [*pool.map(diffattn.load, ["demo:dit", "demo:unet"] * 2, ["cpu"] * 4)]
    parts = [x for pipe in pipes for x in pipe.components.values() if hasattr(x, "parameters")]
    assert {weight.device.type for part in parts for weight in part.parameters()} == {"cpu"}


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_bundled_model_keeps_its_defaults(copied):
    pipe = diffattn.load("demo:dit", "cpu")
    first, second = (
        each("a red circle", num_inference_steps=2, generator=torch.manual_seed(0)).images
        for each in (pipe, copied(pipe))
    )
    assert first == second
