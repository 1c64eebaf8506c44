"""A job is checked once, and its errors name the recipe key that they are about."""

from pathlib import Path

import numpy as np
import pytest

from diffattn import DiffAttnError, Recipe
from diffattn.jobs import preparing
from tests import replicas as r
from tests.command import command  # noqa: F401
from tests.replicas import hub_fixture  # noqa: F401

QUICK = Recipe(prompt="a red circle", seed=1, steps=2)
PICTURE = np.zeros((48, 48, 3))


@pytest.mark.parametrize(
    "arguments", [("generate", "a", "--out", "a.png"), ("batch", "a.txt", "--out", "out")]
)
def test_a_job_is_checked_once(diffattn, monkeypatch, arguments):
    checked, check = [], preparing.check
    monkeypatch.setattr(preparing, "check", lambda x: checked.append(x) or check(x))
    Path("a.txt").write_text("a circle\na cross")
    assert (diffattn(*arguments, "--steps", 1)[0], len(checked)) == (0, 1)


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"model": "absent"}, "model"),
        ({"base": r.FLUX}, "base"),
        ({"model": r.GGUF, "base": "absent"}, "base"),
        ({"parts": "vae=./nowhere"}, "parts"),
        ({"quantize": "nf4@tokenizer"}, "quantize"),
        ({"model": r.SDXL, "loras": "absent.safetensors"}, "loras"),
        ({"embeddings": "absent.safetensors"}, "embeddings"),
        ({"ip_adapter": r.IP_ADAPTER}, "ip_adapter"),
        ({"model": r.SDXL, "ip_adapter": r.IP_ADAPTER, "reference": "no.png"}, "reference"),
        ({"control": PICTURE}, "control"),
        ({"image": "no.png"}, "image"),
        ({"workflow": "inpaint", "image": PICTURE, "mask": "no.png"}, "mask"),
        ({"workflow": "secondpass:refiner=absent"}, "SecondPass.refiner"),
        ({"strength": 0.5}, "strength"),
        ({"size": "50x50"}, "size"),  # which the pipeline itself refuses
        ({"frames": 5}, "frames"),
        ({"fps": 8}, "fps"),
        ({"true_cfg": 2}, "true_cfg"),
        ({"guider": "apg"}, "guider"),
        ({"scheduler": "Euler a"}, "scheduler"),
        ({"args": "nothing=1"}, "args"),
        ({"model": r.SDXL, "cache": "first-block"}, "cache"),
        ({"model": r.FLUX, "attention": "sage"}, "attention"),
        ({"negative": "blue", "guidance": 1}, "negative"),
    ],
)
def test_an_error_names_its_recipe_key(hub, settings, field):
    recipe = QUICK.changed(**settings)
    with pytest.raises(DiffAttnError) as caught:
        recipe.run("cpu")
    assert caught.value.field == field, caught.value
