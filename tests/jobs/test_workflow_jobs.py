"""Workflows, observers and plugins in recipes and commands, on a workflow of a user's own."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

from diffattn import DiffAttnError, Maps
from diffattn.jobs import preparing
from diffattn.recipe import plugins, registry
from diffattn.recipe.model import Recipe
from tests.command import command, largest_difference, pixels  # noqa: F401

PLUGIN = '''
import diffattn
from diffattn.extend import Processor, Scale, Workflow, WorkflowOutput


class Flatten(Processor):
    """Even attention out."""

    factor: float = 0.1

    def edits(self, call):
        yield Scale(self.factor)


class Takes(Workflow):
    """One picture for each ending."""

    takes = ("image", "mask")
    endings: tuple[str, ...]
    scale: float | None = 2.0

    def baseline(self):
        return Takes(endings=self.endings, scale=None)

    def run(self, pipe, *processors, prompt, image=None, mask=None, **arguments):
        arguments["guidance_scale"] *= self.scale or 1
        with diffattn.attach(pipe, *processors) as run:
            pictures = pipe([f"{prompt} {each}" for each in self.endings], **arguments).images
        return WorkflowOutput(pictures, run.report(), {"mask": mask} if mask else {})
'''
QUICK = ("--steps", 2, "--seed", 1)
TAKES = ("a red", "--workflow", "takes:circle,square", *QUICK)


@pytest.fixture(scope="module", autouse=True)
def plugin(tmp_path_factory):
    (path := tmp_path_factory.mktemp("plugin") / "my_methods.py").write_text(PLUGIN)
    return path


@pytest.fixture
def mine(diffattn, plugin):
    return lambda *arguments: diffattn(*arguments, "--plugin", plugin)


def test_a_plugin_is_listed(mine):
    own = " ".join(mine("list")[1].split("Your methods")[1].split("Research methods")[0].split())
    assert "Flatten Even attention out." in own
    assert "Takes* One picture for each ending." in own
    assert "endings (required)" in mine("list", "takes")[1]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("absent.py", None, "a .py file that exists"),
        ("json.py", "", "name of another module"),
        ("idle.py", "x = 1", "adds nothing"),
    ],
)
def test_a_bad_plugin_is_refused(diffattn, name, text, message):
    if text is not None:
        Path(name).write_text(text)
    assert message in diffattn("list", "--plugin", name)[1]


def test_a_recipe_cannot_load_a_plugin(diffattn):
    Path("loud.py").write_text("open('ran', 'w')")
    Path("a.yaml").write_text("prompt: a\nplugin: loud.py")
    assert "no setting 'plugin'" in diffattn("generate", "--recipe", "a.yaml")[1]
    assert not Path("ran").exists()


def test_all_outputs_are_saved_with_their_own_maps_and_replay(mine):
    Image.fromarray(np.eye(48, dtype=bool)).save("hole.png")
    stack = ("--use", "flatten", "--use", "maps:red,per=step", "--mask", "hole.png")
    status, printed = mine("generate", *TAKES, *stack, "--out", "out/a.png")
    assert (status, "Flatten" in printed) == (0, True)
    each = ("png", "red.png", "red.steps.gif", "maps.safetensors")
    expected = {f"{stem}.{end}" for stem in ("a", "a.2") for end in each}
    expected |= {"a.mask.png", "a.marked.png"}
    assert {path.name for path in Path("out").iterdir()} == expected
    assert Image.open("out/a.red.steps.gif").n_frames == 2

    result = Recipe.read("out/a.2.png").run("cpu")
    maps = result.recipe.processors[1]
    for number, (stem, output) in enumerate(zip(("a", "a.2"), result.outputs, strict=True)):
        assert np.array_equal(pixels(f"out/{stem}.png"), output.frames[0])
        overlay = maps.overlay("red", output.frames[0], number)
        assert np.array_equal(pixels(f"out/{stem}.red.png"), overlay)
        assert load_file(f"out/{stem}.maps.safetensors")["mean/red"][0].equal(maps["red"][number])


def test_a_weight_in_an_edit_acts_and_the_original_of_a_video_is_a_video(diffattn):
    given = ("--model", "demo:video", "--steps", "2", "--seed", "0", "--out", "a.gif")
    status, printed = diffattn("edit", "a red circle", "a (green:2) circle", *given)
    assert (status, "Emphasis" in printed, "gives no weights" in printed) == (0, True, False)
    assert Image.open("a.original.gif").n_frames > 1


def test_a_batch_sweeps_a_workflow_and_resumes(mine):
    Path("a.csv").write_text('prompt,workflow\na red,"takes:circle,square"\na blue cross,')
    assert (
        "without that workflow"
        in mine("batch", "a.csv", "--dry-run", "--sweep", "takes:scale=1")[1]
    )
    Path("a.csv").write_text("prompt,takes.scale\na red,2\na red,0.5")
    arguments = ("batch", "a.csv", *TAKES[1:], "--out", "out")
    assert "Made 2." in mine(*arguments)[1]
    first, second = map(json.loads, Path("out/manifest.jsonl").read_text().splitlines())
    mine("generate", *TAKES, "--out", "a.png")
    assert largest_difference("a.2.png", Path("out", first["later"][0])) == 0
    assert largest_difference("a.png", Path("out", second["file"])) > 5
    assert Path("out/contact-sheet.html").read_text().count("<img") == 4
    assert "Made 0, found 2" in mine(*arguments)[1]


def test_compare_sets_a_workflow_against_its_baseline(mine):
    printed = mine("compare", *TAKES, "--sweep", "takes:scale=1,3", "--out", "a.png")[1]
    rows = {line.split("  ")[0]: line for line in printed.splitlines()}
    assert "identical" in rows["takes.scale=1"]
    assert " dB" in rows["takes.scale=3"]


@pytest.mark.parametrize("suffix", [".yaml", ".toml", ".json"])
def test_a_setting_that_is_switched_off_stays_off(plugin, tmp_path, suffix):
    plugins.load(plugin)
    recipe = Recipe(workflow="takes:a,b,scale=none", mask=np.eye(3))
    recipe.save(tmp_path / f"a{suffix}")
    assert Recipe.read(tmp_path / f"a{suffix}") == recipe
    assert registry.build(registry.to_use(recipe.workflow), registry.workflow_class).scale is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mask": np.eye(4)}, "needs a workflow"),
        ({"workflow": "takes:a", "mask": np.zeros((4, 4))}, "is empty"),
        ({"workflow": "takes:a", "mask": np.eye(4), "image": np.ones((8, 40))}, "does not fit"),
        ({"workflow": "tales"}, "Did you mean 'takes'.*--plugin"),
    ],
)
def test_mistakes_show_before_a_model_is_loaded(plugin, settings, message):
    plugins.load(plugin)
    with pytest.raises(DiffAttnError, match=message):
        preparing.load_for(Recipe(model="absent", processors=[Maps(["a"])], **settings))
