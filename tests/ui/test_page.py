"""The page, in a real browser."""

import contextlib
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin
from safetensors.torch import save_file

from diffattn import Piecewise, Regions, Reweight
from diffattn.call_defaults import set_call_defaults
from diffattn.jobs import generate
from diffattn.loading import pipelines
from diffattn.recipe import plugins, verdicts
from diffattn.recipe.model import Recipe
from tests import tiny
from tests.command import command  # noqa: F401

pytest.importorskip("gradio", reason="the page needs the ui extra")
playwright = pytest.importorskip("playwright.sync_api", reason="it drives the browser")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")

from diffattn.ui.composing.composition import Composition  # noqa: E402
from diffattn.ui.composing.form import Form  # noqa: E402
from diffattn.ui.page import serving  # noqa: E402
from diffattn.ui.runner import Runner  # noqa: E402
from tests.ui.hosting import hosting  # noqa: E402
from tests.ui.visitor import Visitor  # noqa: E402

expect = playwright.expect
PATIENCE = 120_000  # milliseconds, for a busy machine
LAPTOP, PHONE = {"width": 1366, "height": 650}, {"width": 375, "height": 667}
STACK = Recipe(
    prompt="a red circle and a blue square",
    seed=2,
    processors=[Reweight({"red": 2}), Piecewise(0.25, min_tokens=0)],
)
QUICK = STACK.changed(steps=2, processors=())
PLUGIN = '''
from diffattn.extend import Processor, Scale

class Soften(Processor):
    """A processor that the page's code has never heard of."""

    factor: float = 0.5
    """The factor on every logit."""

    def edits(self, call):
        yield Scale(self.factor)
'''


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE)
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=quiet)


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    layer, rng = "transformer.transformer_blocks.0.ff.net.2", torch.Generator().manual_seed(0)
    model = pipelines.read_spec("demo:dit").empty_models(["transformer"])["transformer"]
    outputs, inputs = model.transformer_blocks[0].ff.net[2].weight.shape
    shapes = {"A": (2, inputs), "B": (outputs, 2)}
    weights = {f"{layer}.lora_{k}.weight": torch.randn(x, generator=rng) for k, x in shapes.items()}
    save_file(weights, path := tmp_path_factory.mktemp("lora") / "style.safetensors")
    return path


@pytest.fixture(scope="module")
def runner(tmp_path_factory, lora):
    case, folder = tiny.CASES["wan"], tmp_path_factory.mktemp("wan")
    set_call_defaults(pipe := case.pipe(), case.arguments)
    pipe.save_pretrained(folder)
    return Runner(["demo:dit", str(folder)], [str(lora)], device="cpu")


@pytest.fixture(scope="module")
def server(runner, tmp_path_factory):
    (path := tmp_path_factory.mktemp("plugin") / "softening.py").write_text(PLUGIN)
    plugins.load(path)
    with serving(runner) as blocks:
        yield blocks


@pytest.fixture(scope="module")
def context(browser):
    """One for all tests, since Gradio's scripts are slow to load without a cache."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(PATIENCE)
        yield context


@pytest.fixture
def visit(context, server, runner):
    """Opens the page as a new visitor, who must meet no script error and no other host."""
    mishaps = []

    def check(request):
        if request.url.startswith("http") and not request.url.startswith(server.local_url):
            mishaps.append(request.url)

    def visit(screen=LAPTOP, start=STACK, storage=None):
        page = pages.enter_context(context.new_page())
        page.set_viewport_size(screen)
        forgotten = {"origin": server.local_url.rstrip("/"), "storageTypes": "local_storage"}
        if not storage:  # this also clears what the open tabs have stored
            context.new_cdp_session(page).send("Storage.clearDataForOrigin", forgotten)
        page.on("pageerror", mishaps.append)
        page.on("request", check)
        if start and not storage:
            storage = {
                "diffattn composition": Composition.of(start, Form(runner)).model_dump_json()
            }
        given = json.dumps(storage or {})
        page.add_init_script(f"sessionStorage.length || Object.assign(sessionStorage, {given})")
        page.goto(server.local_url)
        visitor = Visitor(page)
        visitor.field("Prompt").wait_for()
        return visitor

    with contextlib.ExitStack() as pages:
        pages.callback(context.set_offline, False)
        yield visit
    assert not mishaps


def test_compose_generate_inspect_save_and_load(visit, runner, tmp_path):
    me = visit()
    me.click("Remove", me.card("Reweight"))
    me.field("density").fill("0.5")
    me.add("Reweight")
    me.field("weights").fill("blue=3")
    me.click("↑", me.card("Reweight"))
    me.has_cards("Reweight", "Piecewise")
    me.steps(4)
    me.generate(7)

    stack = [Reweight({"blue": 3}), Piecewise(0.5, min_tokens=0)]
    recipe = Recipe(prompt="a red circle and a blue square", seed=7, steps=4, processors=stack)
    assert me.stored(tmp_path).processors == recipe.processors
    for side, wanted in (("processed", recipe), ("plain", recipe.changed(processors=()))):
        (frame,) = generate.generate(runner.pipeline(wanted), wanted).frames
        assert np.abs(me.picture(f"#result-{side}") - frame).mean() < 0.1
    picture = me.page.locator("#result-processed img")
    expect(picture).to_have_css("image-rendering", "pixelated")
    assert picture.bounding_box()["height"] > 300
    me.tab("Sparse pattern")
    assert len(np.unique(me.picture("#pattern").reshape(-1, 4), axis=0)) >= 4
    me.tab("Report")
    expect(me.page.locator("#report")).to_contain_text("0.500")

    assert "--use reweight:blue=3.0" in me.copied("command")
    assert me.saved(tmp_path / "saved.yaml") == me.stored(tmp_path)
    for name in ("saved.yaml", "output.png"):
        me.field("weights").fill("red=9")
        me.field("Seed").fill("1")
        me.load(tmp_path / name)
        expect(me.field("weights")).to_have_value("blue=3.0")
        expect(me.field("Seed")).to_have_value("7")
    me.history("Undo")
    expect(me.field("weights")).to_have_value("red=9")


def test_what_it_offers_makes_the_picture_shown_and_not_what_was_typed_since(visit, diffattn):
    me, photo = visit(), Path("photo.heic")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8)).save(photo)
    me.steps(4)
    me.field("Seed").fill("")
    me.field("Record word maps").uncheck()
    me.upload("Starting picture", photo)
    me.click("Generate")  # while it uploads
    expect(me.status).to_contain_text("Keep this seed")
    me.field("weights").fill("blue=9")
    expect(me.page.locator("#stale")).to_contain_text("have changed")

    shown, recipe = me.picture("#result-processed"), me.saved(Path("saved.yaml"))
    with me.page.expect_download() as download:
        me.page.locator("#needs").get_by_text("start.png").click()
    download.value.save_as("start.png")
    exec(me.copied("Python"), names := {})
    assert diffattn(*shlex.split(me.copied("command"))[1:], "--out", "again.png")[0] == 0
    for again in (recipe.run().frames[0], names["result"].frames[0], Image.open("again.png")):
        assert np.array_equal(shown, again)

    me.field("What to save or copy").select_option("now")
    assert "reweight:blue=9" in me.copied("command")
    me.click("Go back to its settings")
    expect(me.field("weights")).to_have_value("red=2.0")
    expect(me.page.locator("#stale")).to_have_text("")


def test_the_latest_word_that_was_clicked_wins(visit):
    me, held = visit(), []
    me.steps(2)
    me.generate(1)
    words, of_red = me.page.locator("#words"), me.picture("#map-processed")

    def hold_blue(route):
        is_blue = route.request.post_data_json["data"].get("word") == "blue"
        held.append(route) if is_blue else route.continue_()

    me.page.route("**/component_server/", hold_blue)
    me.click("blue", words)
    expect(me.page.locator("#maps img")).to_have_count(0)
    me.click("red", words)
    assert np.array_equal(me.picture("#map-processed"), of_red)
    with me.page.expect_response(lambda x: "blue" in (x.request.post_data or "")[:80]):
        held.pop().continue_()
    me.page.wait_for_timeout(200)
    assert np.array_equal(me.picture("#map-processed"), of_red)
    me.page.unroute_all()
    me.click("blue", words)
    assert np.abs(me.picture("#map-processed") - of_red).max() > 20


def test_nothing_is_lost_without_the_network_or_on_reloading(visit, tmp_path):
    me = visit()
    me.page.context.set_offline(True)
    me.add("Regions")
    me.field("Phrase").fill("red circle")
    me.drag(me.card("Regions"), "Box", (0.1, 0.1), (0.6, 0.6))
    me.click("Remove", me.card("Piecewise"))
    me.field("weights").fill("blue=4")
    me.steps(2)
    me.field("Seed").fill("11")
    me.click("Generate")
    expect(me.page.locator("#offline")).to_be_in_viewport()
    me.page.context.set_offline(False)
    expect(me.status).to_contain_text("Seed 11.")
    first = me.stored(tmp_path)
    assert first.processors[0] == Reweight({"blue": 4})

    me.field("weights").fill("blue=")
    me.page.reload()
    me.has_cards("Reweight", "Regions")
    expect(me.field("weights")).to_have_value("blue=")
    assert me.stored(tmp_path) == first
    me.field("weights").fill("blue=4")
    me.generate(12)
    assert me.stored(tmp_path) == first.changed(seed=12)


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_a_mistake_is_in_view_beside_its_cause_in_the_controls_words(visit, screen):
    me, odd = visit(screen), "<b>${1+1}{{x}}</b>"
    me.field("density").fill("5")
    me.is_refused(me.control("density"), "“density” cannot take '5': it should be less than")
    expect(me.field("density")).to_have_value("5")
    me.field("density").fill("0.5")
    expect(me.alert).to_have_text("")

    (more := me.card("Piecewise").locator("summary")).click()
    me.field("min tokens").fill("many")
    more.click()
    me.is_refused(me.control("min tokens"), "“min tokens” cannot take 'many'")
    me.click("Remove", me.card("Piecewise"))

    me.field("weights").fill(f"{odd}=2")
    me.is_refused(me.control("weights"), f"'{odd}' is not in the prompt")
    me.add("Regions")
    me.click("Remove", me.card("Reweight"))
    me.field("Phrase").fill("red circle")
    me.drag(me.card("Regions"), "Box", (0.1, 0.1), (0.6, 0.6))
    me.card("Regions").get_by_text("As JSON").click()
    me.field("As JSON").fill('{"red circle": [0, 0, 1')
    me.is_refused(me.control("regions"), "Its JSON cannot be read")
    assert me.page.evaluate("document.documentElement.scrollWidth") <= screen["width"]


def test_whatever_acts_is_visible_and_whatever_would_not_says_so(visit, tmp_path):
    me = visit()
    (tmp_path / "a.yaml").write_text("{prompt: a red circle, frames: 8, size: 32x32, steps: 2}")
    me.load(tmp_path / "a.yaml")
    expect(me.drawer()).to_contain_text("Steps 2 · Size 32x32 · Frames 8")
    me.is_refused(me.control("Frames"), "makes pictures")
    me.click("Clear it")
    expect(me.drawer()).not_to_contain_text("Frames")

    me.add("Piecewise")
    expect(me.card("Piecewise")).to_contain_text("more than 64 tokens")
    me.click("Set min tokens to 0")
    expect(me.card("Piecewise").locator(".note")).to_have_count(0)

    me.drawer("Picture and mask").click()
    me.drag(me.control("Mask"), "Brush", (0.2, 0.5), (0.4, 0.5))
    me.is_refused(me.control("Mask"), "No workflow uses this “Mask”")
    me.click("Inpaint with it")
    me.has_cards("Inpaint", "Piecewise")
    me.is_refused(me.control("Starting picture"), "Inpaint needs a “Starting picture”")


def test_tokens_chunks_and_weights_show_as_one_types(visit):
    me = visit()
    tokens = me.control("Prompt").locator(".tokens")
    me.field("Prompt").fill("a (blue:1.5) square BREAK a red circle")
    expect(tokens.locator(".chunk")).to_have_text(
        ["Chunk 1: 3ablue×1.5square", "Chunk 2: 3ared×2circle"]
    )
    me.field("Prompt").fill("a red circle " * 30)
    me.drawer().click()
    me.field("Read in chunks").uncheck()
    expect(tokens).to_contain_text("cut off")
    me.field("Prompt").fill("a red circle++")
    me.click("Read it as compel does")
    expect(tokens).to_contain_text("circle×1.21")


def test_another_tools_picture_opens_and_says_what_was_left_out(visit, tmp_path):
    me, text = visit(), PngImagePlugin.PngInfo()
    settings = "Steps: 2, Sampler: Euler, CFG scale: 3, Seed: 5, Size: 48x48, Hires upscale: 2"
    text.add_text("parameters", f"a (red) circle <lora:ink:0.5>\nNegative prompt: blue\n{settings}")
    Image.new("RGB", (8, 8)).save(tmp_path / "theirs.png", pnginfo=text)
    me.field("Model").select_option("demo:unet")
    me.load(tmp_path / "theirs.png")
    me.has_cards("Emphasis")
    expect(me.control("Prompt")).to_contain_text("Not carried over: Hires upscale: 2")
    expect(me.field("Model")).to_have_value("demo:unet")
    me.is_refused(me.control("LoRAs"), "does not offer the LoRA 'ink.safetensors'")
    me.field("LoRAs").fill("")
    me.field("Prompt").fill("a red circle++")
    me.is_refused(me.control("Prompt"), "weight in the compel grammar")
    me.field("Prompt").fill("a red circle")
    me.generate(5)


def test_a_prompt_and_a_lora_for_each_region_of_which_only_those_on_offer_are_read(visit, lora):
    me = visit()
    shutil.copy(lora, private := lora.with_name("private.safetensors"))
    for name in ("Reweight", "Piecewise"):
        me.click("Remove", me.card(name))
    me.add("RegionalPrompts")
    me.field("Phrase").fill(f"a green cross <lora:{private}>")
    me.drag(me.card("RegionalPrompts"), "Box", (0.02, 0.02), (0.5, 0.5))
    me.steps(1)
    me.is_refused(me.control("regions"), "which is not loaded")
    me.field("LoRAs").fill(str(private))
    me.is_refused(me.control("LoRAs"), "does not offer the LoRA")
    me.field("LoRAs").fill(str(lora))
    pictures = []
    for scale in (0, 1):
        me.field("Phrase").fill(f"a green cross <lora:style:{scale}>")
        me.generate(1)
        expect(me.page.locator("#stale")).to_have_text("")
        pictures.append(me.picture("#result-processed"))
    changed = (pictures[0] != pictures[1]).any(-1)
    assert changed[:24, :24].any()
    assert not changed[24:].any()


def test_a_video_with_the_processor_of_a_plugin(visit, runner):
    me = visit()
    me.field("Model").select_option(runner.offers["model"][1])
    me.field("Prompt").fill("a cow")
    me.click("Remove the card")
    me.add("Soften")
    expect(me.card("Soften")).to_contain_text("The factor on every logit.")
    me.steps(2)
    me.generate(3)
    for name in ("result-plain", "result-processed", "map-processed"):
        me.page.wait_for_function(f"document.querySelector('#{name} video')?.currentTime > 0")
    assert me.fetch("#result-plain video") != me.fetch("#result-processed video")
    me.tab("Report")
    expect(me.page.locator("#report")).to_contain_text("Soften")
    me.tab("Files")
    expect(me.page.locator("#files a[download='a-cow-3.mp4.json']")).to_be_visible()
    assert "softening.py" in me.copied("command")


def test_drawing_regions_and_a_mask_on_an_uploaded_picture(visit, tmp_path):
    me = visit()
    (tmp_path / "a.yaml").write_text("{prompt: a red circle and a blue square, steps: 2}")
    me.load(tmp_path / "a.yaml")
    me.has_cards()
    me.add("Regions")
    regions = me.card("Regions").locator("diffattn-sketch")
    regions.get_by_label("Phrase", exact=True).fill("red circle")
    me.drag(regions, "Box", (0.5, 0.75), (0.25, -0.1))
    me.drag(regions, "Move to", (0.5, 0.5), (0.9, 0.9))
    me.is_refused(me.card("Regions"), "needs a video model")
    me.click("Undo", regions)
    me.click("Another phrase", regions)
    me.page.keyboard.type("blue square")
    me.drag(regions, "Brush", (0.8, 0.1), (0.8, 0.9))
    me.drag(regions, "Eraser", (0.6, 0.5), (0.99, 0.5))

    me.add("Inpaint")
    me.has_cards("Inpaint", "Regions")
    photo = np.random.default_rng(0).integers(0, 256, (30, 60, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(photo)).save(tmp_path / "photo.png", exif=exif)
    me.upload("Starting picture", tmp_path / "photo.png")
    mask = me.control("Mask")
    expect(mask.locator("canvas")).to_have_attribute("height", "256")
    me.is_refused(mask, "Inpaint needs a “Mask”")
    me.drag(mask, "Brush", (0.2, 0.5), (0.4, 0.5))
    me.generate(3)

    changed = (me.picture("#result-processed") != photo).any(-1)
    assert changed[13:17, 12:24].mean() > 0.9
    assert not changed[:, 31:].any()
    stored = me.stored(tmp_path)
    box, strokes = stored.processors[0].regions.values()
    assert box.stored() == pytest.approx([0.25, 0, 0.5, 0.75], abs=0.01)
    assert strokes.tokens((1, 9, 9))[0, 1:8, 7].tolist() == [1, 1, 1, 0, 1, 1, 1]
    assert not strokes.tokens((1, 9, 9))[..., :6].any()

    me.click("Clear", mask)
    me.click("Remove", me.card("Regions"))
    me.has_cards("Inpaint")
    me.load(tmp_path / "output.png")
    expect(me.control("Starting picture")).to_contain_text("the one here is kept")
    me.has_cards("Inpaint", "Regions")
    me.generate(4)
    assert me.stored(tmp_path).changed(seed=3) == stored


def test_a_run_outlives_mistakes_and_reloads_and_a_second_visitor_waits_for_it(visit):
    first, second = visit(), visit()
    first.steps(1000)
    first.click("Generate")
    expect(first.status).to_contain_text("of 1000")
    first.page.reload()
    first.field("weights").fill("blue")
    first.is_refused(first.control("weights"), "Cannot read the weights")
    expect(first.status).to_contain_text("of 1000")
    expect(first.status).not_to_have_text(first.status.text_content())
    expect(first.alert).to_contain_text("Cannot read the weights")
    second.click("Cancel")
    second.steps(2)
    second.click("Generate")
    expect(second.status).to_contain_text("queue")
    first.click("Cancel")
    expect(first.status).to_have_text("Cancelled.")
    expect(second.status).to_contain_text("Plain took")
    expect(second.field("weights")).to_have_value("red=2.0")
    expect(first.page.locator("#result-processed img")).to_have_count(0)


def test_files_that_cannot_be_used_say_so_and_leave_the_page_usable(visit, server, tmp_path):
    me = visit()
    (tmp_path / "a.yaml").write_text("{model: someone/else, prompt: a cow}")
    me.load(tmp_path / "a.yaml")
    me.is_refused(me.control("Model"), "does not offer the model 'someone/else'")
    (tmp_path / "b.png").write_text("no picture")
    me.open(tmp_path / "b.png")
    expect(me.alert).to_contain_text("Cannot read the recipe b.png")
    for private in (tmp_path / "a.yaml", Path(__file__)):
        assert me.page.request.get(f"{server.local_url}gradio_api/file={private}").status == 403
    me.click("Inpaint")
    expect(me.status).to_contain_text("Plain took")
    me.upload("Starting picture", tmp_path / "b.png")
    expect(me.control("Starting picture")).to_contain_text("Cannot read the picture b.png")

    sheet = Image.new("RGBA", (48, 48), "white")
    sheet.paste((0, 0, 0, 0), (8, 8, 20, 20))
    sheet.save(tmp_path / "sheet.png")
    me.upload("Mask", tmp_path / "sheet.png")
    me.click("Take its erased part")
    expect(me.page.locator("#stale")).to_contain_text("have changed")


def test_a_newcomers_own_prompt_runs_and_a_word_that_the_model_lacks_is_named(visit):
    me = visit(start=None)
    expect(me.page.locator("#composer")).to_contain_text("trained at 48×48.")
    me.field("Prompt").fill("a green cat")
    expect(me.control("Prompt")).to_contain_text("does not know 'cat'")
    me.field("Prompt").fill("a blue square")
    me.steps(2)
    me.field("Size").fill("64x32")
    me.generate(5)
    expect(me.page.locator("#result-processed")).to_contain_text("64×32")
    expect(me.page.locator(".problem:visible, .note:visible")).to_have_count(0)
    me.field("Model").select_option("demo:video")
    expect(me.page.locator("#composer")).to_contain_text("trained at 32×32, with 8 frames.")


def test_undo_takes_back_one_action_at_a_time_and_redo_loses_nothing(visit):
    me = visit()
    start = me.entered()
    me.card("Reweight").get_by_role("button", name="Remove").dblclick()
    me.has_cards("Piecewise")
    me.field("Prompt").press_sequentially("one ")
    me.field("Seed").fill("77")
    typed = me.entered()
    me.history("Undo")
    assert me.entered()["fields"] == typed["fields"] | {"seed": "2"}
    me.history("Undo")
    me.has_cards("Piecewise")
    me.history("Undo")
    assert me.entered() == start
    for _ in range(3):
        me.history("Redo")
    assert me.entered() == typed
    expect(me.page.get_by_role("button", name="Redo")).to_be_disabled()


def test_a_removed_phrase_comes_back_with_its_drawing_and_a_right_click_draws_nothing(visit):
    regions = Regions({"red circle": (0, 0, 0.5, 1), "blue square": (0.5, 0, 1, 1)})
    me = visit(start=QUICK.changed(processors=[regions]))
    sketch = me.card("Regions")

    def drawn():
        return json.loads(me.entered()["cards"][0]["values"]["regions"])

    before = drawn()
    for tool in ("Brush", "Box"):
        me.drag(sketch, tool, (0.1, 0.1), (0.6, 0.6), button="right")
    sketch.get_by_role("button", name="Remove phrase").first.dblclick()
    assert [*drawn()] == ["blue square"]
    me.click("Undo", sketch)
    assert drawn() == before


def test_a_stroke_keeps_a_masks_resolution_and_another_shape_shows_at_once(visit, tmp_path):
    me = visit(start=QUICK.changed(workflow="inpaint", image=Image.new("RGB", (96, 48), "navy")))
    lines = np.zeros((750, 1500), bool)
    lines[:, :600:3] = True
    Image.fromarray(lines).save(tmp_path / "fine.png")
    Image.fromarray(lines[:, :750]).save(tmp_path / "square.png")
    mask = me.control("Mask")
    expect(mask.locator("canvas")).to_have_attribute("height", "256")

    me.upload("Mask", tmp_path / "square.png")
    me.click("Use it as shown")
    expect(mask.locator("#misfit")).to_be_hidden()
    assert np.array_equal(np.asarray(me.drawn_mask()) > 0, np.roll(lines, 375, 1))

    Image.fromarray(lines[:10, :10]).save(tmp_path / "small.png")
    me.upload("Mask", tmp_path / "small.png")
    expect(mask.locator("#misfit")).to_be_visible()
    me.upload("Mask", tmp_path / "fine.png")
    expect(mask.locator("#misfit")).to_be_hidden()
    me.page.wait_for_function(
        "x => x.masks.get(x.layer.parts[0])?.width",
        arg=mask.locator("diffattn-sketch").element_handle(),
    )
    me.drag(mask, "Brush", (0.7, 0.5), (0.9, 0.5))
    painted = np.asarray(me.drawn_mask()) > 0
    assert np.array_equal(painted[:, :750], lines[:, :750])
    assert painted[375, 1050:1350].all()


def test_boxes_are_drawn_over_the_picture_as_the_run_crops_it(visit):
    photo = Image.new("RGB", (144, 48), "red")
    photo.paste("blue", (48, 0, 96, 48))
    regions = Regions({"red circle": (0, 0, 0.5, 0.2)})
    me = visit(start=QUICK.changed(image=photo, size="48x48", processors=[regions]))

    def shows_at_its_left(sketch, colour):
        pixel = "x.getContext('2d').getImageData(20, x.height - 20, 1, 1).data.slice(0, 3).join()"
        canvas = sketch.locator("canvas").element_handle()
        me.page.wait_for_function(f"x => {pixel} === '{colour}'", arg=canvas)

    shows_at_its_left(me.card("Regions"), "0,0,255")
    shows_at_its_left(me.control("Mask"), "68,0,0")  # darkened, since it is cut off
    me.field("Fit").select_option("stretch")
    for sketch in (me.card("Regions"), me.control("Mask")):
        shows_at_its_left(sketch, "255,0,0")


def test_a_duplicated_tab_leaves_the_first_tabs_result(visit):
    first = visit(start=QUICK)
    first.generate(1)
    second = visit(storage=first.page.evaluate("({...sessionStorage})"))
    expect(second.status).to_contain_text("Seed 1.")
    with second.page.expect_response(lambda x: '"drop"' in (x.request.post_data or "")):
        second.generate(2)
    first.page.reload()
    expect(first.status).to_contain_text("Seed 1.")


def test_a_message_goes_when_its_cause_is_mended_anywhere(visit):
    me = visit(start=QUICK.changed(negative="green", guidance=1, processors=["reweight:red=2"]))
    me.field("Prompt").fill("a blue square")
    expect(me.control("weights")).to_contain_text("'red' is not in the prompt")
    me.field("Prompt").fill("a red square")
    expect(me.page.locator(".problem")).to_have_count(0)
    me.is_refused(me.control("Negative prompt"), "no effect")
    me.field("Guidance").fill("3")
    expect(me.page.locator(".problem")).to_have_count(0)


def test_a_saved_recipe_opens_with_its_starting_picture(visit, tmp_path):
    photo = np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8)
    me = visit(start=QUICK.changed(image=photo, strength=0.5))
    me.generate(1)
    shown = me.picture("#result-processed")
    me.saved(recipe := tmp_path / "recipe.yaml")
    with me.page.expect_download() as download:
        me.page.locator("#needs").get_by_text("start.png").click()
    download.value.save_as(tmp_path / "start.png")
    me.click("Start again")
    me.load(recipe, tmp_path / "start.png")
    me.generate(1)
    assert np.array_equal(me.picture("#result-processed"), shown)


def test_methods_come_in_two_tiers_and_the_keyboard_keeps_its_place(visit):
    me, (*recommended, research) = visit(), verdicts.groups().values()
    keys = me.page.keyboard
    me.drawer("Add a method").press("Enter")
    names = me.page.locator(".method strong")
    expect(names.locator("visible=true")).to_have_text([x for some in recommended for x in some])
    expect(names.locator("visible=false")).to_have_text(research)
    for key in ("Tab", "ArrowDown", "ArrowDown", "Enter"):
        keys.press(key)
    me.has_cards("Reweight", "Piecewise", recommended[0][0])
    expect(me.page.locator(".card").last.locator("input").first).to_be_focused()
    expect(me.card("Piecewise")).not_to_contain_text(re.compile(r"\[[-+]\d"))

    me.card("Piecewise").get_by_title("Move down").press("Enter")
    for _ in range(2):  # the focus has gone to "up", since it cannot move further down
        keys.press("Enter")
    me.has_cards("Piecewise", "Reweight", recommended[0][0])

    me.drawer().click()
    me.field("Scheduler").select_option("UniPC")
    me.field("Settings of Scheduler").fill("shift=2")
    me.page.reload()
    expect(me.drawer()).to_contain_text("Scheduler UniPC:shift=2")


def test_the_page_works_under_a_path_of_a_fastapi_app(context, runner, server):
    from fastapi import FastAPI

    from diffattn.ui.page import mount

    with hosting(mount(FastAPI(), "/a/page", runner)) as address, context.new_page() as page:
        page.goto(f"{address}/a/page")
        me = Visitor(page)
        me.click("Inpaint")
        expect(me.status).to_contain_text("Plain took")
        assert me.picture("#result-processed").shape == (48, 48, 3)


def test_it_is_private_unless_asked(server):
    assert (server.server_name, server.share, server.analytics_enabled) == (
        "127.0.0.1",
        False,
        False,
    )


def test_a_password_keeps_others_out(browser, runner):
    with serving(runner, password="sésame") as blocks, browser.new_context() as context:
        client, address = context.request, blocks.local_url
        for password, status in (("wrong", 401), ("sésame", 200)):
            client.post(f"{address}login", form={"username": "me", "password": password})
            assert client.get(f"{address}config").status == status
            asked = {
                "session_hash": "a",
                "component_id": next(iter(blocks.blocks)),
                "fn_name": "answer",
            }
            asked["data"] = {"ask": "poll", "job_id": "a"}
            answer = client.post(f"{address}gradio_api/component_server/", data=asked)
            assert answer.status == status
