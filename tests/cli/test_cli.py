import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import imageio.v3 as iio
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from diffattn import DeLeak, DiffAttnError, EntropyScale, Maps, Piecewise, Reweight
from diffattn.call_defaults import set_call_defaults
from diffattn.jobs import doctor
from diffattn.kernels import backends
from diffattn.loading import adapters
from diffattn.recipe.model import OPTIONS, Recipe
from diffattn.recipe.options import options_of
from diffattn.recipe.registry import parse_use
from tests import tiny
from tests.command import command, pixels  # noqa: F401

FAST = ("--steps", "3", "--seed", "5", "--device", "cpu")


def test_without_a_model_the_demo_runs_and_says_so(diffattn):
    for _ in range(2):
        status, printed = diffattn("generate", "../a red circle?", *FAST)
        assert status == 0
    assert "demo model" in printed
    assert "3/3" in printed
    assert sorted(path.name for path in Path().iterdir()) == [
        "a-red-circle-5-2.png",
        "a-red-circle-5.png",
    ]


def test_an_output_makes_itself_again(diffattn):
    uses = [
        "--use",
        "deleak:circle,square",
        "--use",
        "piecewise:density=0.25,min_tokens=0",
        "--use",
        "maps:red",
    ]
    status, printed = diffattn(
        "generate", "a (red:2) circle and a blue square", *uses, "--steps", 3, "--out", "new/a.png"
    )
    assert status == 0
    assert "Emphasis" in printed
    assert Path("new/a.red.png").exists()
    recipe = Recipe.read(Path("new/a.png"))
    assert None not in (recipe.seed, recipe.size, recipe.guidance, recipe.dtype)
    diffattn("generate", "--recipe", "new/a.png", "--out", "b.png")
    assert np.array_equal(pixels("b.png"), pixels("new/a.png"))
    diffattn("generate", "--recipe", "new/a.png", "--use", "piecewise:density=1", "--out", "c.png")
    assert not np.array_equal(pixels("c.png"), pixels("new/a.png"))


def test_emphasis_is_on_unless_turned_off(diffattn):
    fast = (*FAST, "--model", "demo:flux")  # on which a weight acts as Reweight does
    diffattn("generate", "a red circle", *fast, "--use", "reweight:red=3", "--out", "weighted.png")
    diffattn("generate", "a (red:3) circle", *fast, "--out", "on.png")
    diffattn("generate", "a (red:3) circle", *fast, "--no-emphasis", "--out", "off.png")
    assert np.array_equal(pixels("on.png"), pixels("weighted.png"))
    assert not np.array_equal(pixels("on.png"), pixels("off.png"))


def test_starting_from_a_picture(diffattn):
    Image.new("RGBA", (30, 20), "yellow").save("start.png")
    arguments = ("--image", "start.png", "--size", "64x48", "--use", "maps:red", "--out", "a.png")
    assert diffattn("generate", "a red circle", *FAST, *arguments)[0] == 0
    assert pixels("a.png").shape == (48, 64, 3)


def test_a_starting_picture_is_asked_for_only_where_it_is_needed(diffattn):
    case = tiny.CASES["flux2 klein"]
    set_call_defaults(pipe := case.pipe(), {**case.arguments, "image": None})
    pipe.save_pretrained("optional")
    tiny.shared_pipe("sd img2img").save_pretrained("needed")
    assert diffattn("generate", "a cow", *FAST, "--size", 16, "--model", "optional")[0] == 0
    assert "starts from a picture" in diffattn("generate", "a cow", "--model", "needed")[1]


@pytest.mark.parametrize("name", ["clip.mp4", "clip.gif"])
def test_video(diffattn, name):
    tiny.shared_pipe("wan").save_pretrained("wan")
    arguments = (
        "--model",
        "wan",
        "--size",
        "48x32",
        "--frames",
        5,
        "--fps",
        4,
        "--negative",
        "blurry",
    )
    assert (
        diffattn("generate", "a (cow:2)", *FAST, *arguments, "--use", "maps:cow", "--out", name)[0]
        == 0
    )
    assert iio.imread(name, index=None, plugin="FFMPEG" if "mp4" in name else None).shape[:3] == (
        5,
        32,
        48,
    )
    assert Path(name.replace(".", ".cow.")).exists()
    assert Recipe.read(Path(name)).fps == 4
    assert ".mp4 or .gif" in diffattn("generate", "a cow", *arguments, "--out", "a.png")[1]


def test_a_negative_prompt_takes_effect_on_flux(diffattn):
    tiny.shared_pipe("flux").save_pretrained("flux")
    for name, negative in [("a.png", ()), ("b.png", ("--negative", "dark"))]:
        diffattn(
            "generate", "a cow", *FAST, "--model", "flux", "--size", 16, *negative, "--out", name
        )
    assert not np.array_equal(pixels("a.png"), pixels("b.png"))


def test_an_embedding_is_a_word_in_both_text_encoders(diffattn):
    pipe = tiny.CASES["sdxl"].pipe()
    encoders = {"clip_l": pipe.text_encoder, "clip_g": pipe.text_encoder_2}
    vectors = {key: torch.randn(2, each.config.hidden_size) for key, each in encoders.items()}
    save_file(vectors, "my-toy.safetensors")
    pipe.save_pretrained("sdxl")
    given = ("--model", "sdxl", "--embedding", "my-toy.safetensors", "--use", "reweight:my-toy=2")
    assert diffattn("generate", "a my-toy", *FAST, *given, "--out", "a.png")[0] == 0

    adapters.load(pipe, Recipe.read(Path("a.png")))
    for tokenizer, (key, encoder) in zip(
        (pipe.tokenizer, pipe.tokenizer_2), encoders.items(), strict=True
    ):
        ids = tokenizer(pipe.maybe_convert_prompt("my-toy", tokenizer)).input_ids[1:-1]
        assert torch.equal(encoder.get_input_embeddings().weight[ids], vectors[key])
    Path("b.safetensors").write_text("damaged")
    for name, message in [("b.safetensors", "Cannot load"), ("b.pt", "should be a .safetensors")]:
        with pytest.raises(DiffAttnError, match=message):
            Recipe(prompt="a", model="sdxl", embeddings=name).run("cpu")


def test_lora_and_its_scale(diffattn):
    import peft

    pipe = tiny.CASES["sd"].pipe()
    pipe.save_pretrained("sd")
    pipe.unet.add_adapter(peft.LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
    pipe.save_lora_weights(
        ".", peft.get_peft_model_state_dict(pipe.unet), weight_name="style.safetensors"
    )
    for name, lora in [
        ("plain", ()),
        ("zero", ("--lora", "style.safetensors:0")),
        ("full", ("--lora", "style.safetensors")),
    ]:
        assert (
            diffattn(
                "generate", "a (cow:2)", *FAST, "--model", "sd", *lora, "--out", f"{name}.png"
            )[0]
            == 0
        )
    assert np.array_equal(pixels("plain.png"), pixels("zero.png"))
    assert not np.array_equal(pixels("plain.png"), pixels("full.png"))
    assert (
        "LoRA"
        in diffattn("generate", "a red circle", "--lora", "style.safetensors")[1].splitlines()[-1]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--use", "rewieght:red=2"], "Did you mean 'reweight'"),
        (["--use", "reweight"], "needs the setting 'weights'"),
        (["--use", "reweight:rde=2"], "Did you mean 'red'"),
        (["--use", "piecewise:density=nan"], "finite"),
        (["--use", "piecewise:0.5"], "key=value"),
        (["--use", "maps:red,layers=[0"], "Cannot read"),
        (["--model", "demo:dti"], "Did you mean 'demo:dit'"),
        (["--model", "."], "Cannot load"),
        (["--steps", "0"], "steps"),
        (["--size", "50x50"], "divisible"),
        (["--frames", "9"], "makes pictures"),
        (["--negative", "blue", "--guidance", "1"], "no effect"),
        (["--negative", "a [b|c]"], "alternation"),
        (["--out", "a.bmp"], ".png"),
        (["--image", "absent.png"], "absent.png"),
        (["--recipe", "absent.yaml"], "absent.yaml"),
        (["--lora", "absent.safetensors"], "absent.safetensors"),
        (["--device", "gpu"], "not available"),
        (["--dtype", "flaot16"], "Did you mean 'float16'"),
        (["--device", "cpu", "--offload", "model"], "the device is the CPU"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(diffattn, arguments, message):
    status, printed = diffattn("generate", "a red circle", *arguments)
    last = printed.splitlines()[-1]
    assert status == 1
    assert last.startswith("error: ")
    assert message in last
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "reweight:red=2,green apples=0.5,during=[0,0.5]",
            Reweight({"red": 2, "green apples": 0.5}, during=(0, 0.5)),
        ),
        (
            "Reweight:weights={no:2,heads=3},heads={0:[1,2]}",
            Reweight({"no": 2, "heads": 3}, heads={0: (1, 2)}),
        ),
        ("deleak:cow, horse#2,image-image=true", DeLeak(["cow", "horse#2"], image_image=True)),
        ("deleak:subjects=[cow,horse#2]", DeLeak(["cow", "horse#2"])),
        ("entropy_scale:trained_size=512x768", EntropyScale(trained_size=(512, 768))),
        (
            "piecewise:layers=[3,single*],block_size=(128,64)",
            Piecewise(layers=[3, "single*"], block_size=(128, 64)),
        ),
        ("maps:words=1990", Maps(["1990"])),
    ],
)
def test_use(text, expected):
    assert parse_use(text).model_dump() == expected.model_dump()


def test_every_field_of_a_recipe_has_a_flag_with_help(diffattn):
    words = diffattn("generate", "--help")[1].split()
    assert Recipe.model_fields.keys() - OPTIONS.keys() == {"version", "tuned"}
    assert all(x.help and f"--{x.flag}" in words for x in OPTIONS.values() if x.name != "prompt")


def test_a_new_field_needs_only_a_type_and_a_docstring():
    class Later(Recipe):
        clip_skip: int | None = None
        """The number of layers to skip."""

    option = options_of(Later, without=set())["clip_skip"]
    assert (option.flag, option.label, option.type) == ("clip-skip", "Clip skip", int)
    assert option.help == "The number of layers to skip."


def test_list_shows_every_setting_of_a_method(diffattn):
    for cls in (DeLeak, EntropyScale, Maps, Piecewise, Reweight):
        _, printed = diffattn("list", cls.__name__)
        assert f"{cls.__name__}: " in printed
        assert all(
            f"  {name}" in printed and field.description for name, field in cls.model_fields.items()
        )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.yaml",
            "prompt: a red circle\nsize: 64x48\nprocessors:\n- {name: reweight, weights: {red: 2}}",
        ),
        (
            "a.toml",
            '\ufeffprompt = "a red circle"\nsize = [64, 48]\nprocessors = ["reweight:red=2"]',
        ),
    ],
)
def test_recipes_by_hand(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8")
    recipe = Recipe.read(tmp_path / name)
    assert (recipe.size, recipe.processors) == ((64, 48), (Reweight({"red": 2}),))


def test_a_recipe_from_a_later_version_is_refused(diffattn):
    Path("a.json").write_text('{"version": 3, "novelty": 1}')
    assert "Upgrade diffattn" in diffattn("generate", "--recipe", "a.json")[1]


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (
            "from diffattn.cli import app; app(['generate', '--help'], standalone_mode=False)",
            {"torch", "diffusers"},
        ),
        ("import diffattn.kernels", {"diffusers", "pydantic", "transformers", "typer"}),
    ],
)
def test_light_imports(code, absent):
    script = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert not absent & set(loaded.stdout.splitlines()[-1].split())


def test_doctor_and_compare_are_commands(diffattn, monkeypatch):
    monkeypatch.setattr(doctor, "CPU_SHAPE", (1, (2, 16, 16)))
    assert "PSNR" in diffattn("compare", "a (red:2) circle", *FAST)[1]
    assert "self-check" in diffattn("doctor")[1]


def test_the_advice_on_windows(monkeypatch):
    monkeypatch.setattr(backends, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(backends, "_HAS_TRITON", False)
    monkeypatch.setattr(backends.cpu, "library", lambda: None)
    assert "not available on Windows" in backends.why_unavailable("cpu", torch.device("cpu"))
    assert "pip install triton-windows" in backends.why_unavailable("cuda", torch.device("cuda"))


@pytest.mark.parametrize("mslk", ["0.0.0", "1.0.0"])
def test_doctor_knows_an_xformers_without_attention(mslk, monkeypatch):
    monkeypatch.setattr(doctor, "_version", lambda name: mslk if name == "mslk" else "1")
    assert ("`mslk`" in str([*doctor.versions()])) == (mslk == "0.0.0")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--model", "demo:dti"], "Did you mean 'demo:dit'"), (["--password", ""], "is empty")],
)
def test_the_page_refuses_to_start_on_a_mistake(diffattn, arguments, message):
    pytest.importorskip("gradio")
    assert message in diffattn("ui", *arguments)[1]


def test_the_page_says_how_to_get_gradio(diffattn, monkeypatch):
    monkeypatch.setitem(sys.modules, "gradio", None)
    assert "pip install '.[ui]'" in diffattn("ui")[1]
