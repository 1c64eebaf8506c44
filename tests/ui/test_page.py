"""The page, in a real browser."""

import contextlib
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from diffattn import Piecewise, Reweight
from diffattn.jobs import generate
from diffattn.jobs.models.loading import set_call_defaults
from diffattn.jobs.recipe import Recipe
from diffattn.jobs.recipes import plugins
from tests import tiny

pytest.importorskip("gradio", reason="the page needs the ui extra")
playwright = pytest.importorskip("playwright.sync_api", reason="it drives the browser")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")

from diffattn.ui.serve import serving  # noqa: E402
from diffattn.ui.studio import Studio  # noqa: E402

expect = playwright.expect
PATIENCE = 120_000  # milliseconds, for a busy machine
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
def studio(tmp_path_factory):
    case, folder = tiny.CASES["wan"], tmp_path_factory.mktemp("wan")
    set_call_defaults(pipe := case.pipe(), case.arguments)
    pipe.save_pretrained(folder)
    return Studio(["demo:dit", str(folder)], device="cpu")


@pytest.fixture(scope="module")
def server(studio, tmp_path_factory):
    (path := tmp_path_factory.mktemp("plugin") / "softening.py").write_text(PLUGIN)
    plugins.load(path)
    with serving(studio) as blocks:
        yield blocks


class Visitor:
    def __init__(self, page):
        self.page, self.status = page, page.locator("#status p[role=status]")

    def click(self, name, within=None):
        (within or self.page).get_by_role("button", name=name, exact=True).click()

    def field(self, label):
        return self.page.get_by_label(re.compile(rf"^\s*{label}")).locator("visible=true").first

    def card(self, name):
        return self.page.locator(".card").filter(has=self.page.get_by_text(name, exact=True))

    def choose(self, label, name):
        self.field(label).click()
        self.page.get_by_role("option", name=re.compile(f"^{name}:")).click()

    def add(self, name):
        self.choose("Add a processor", name)
        expect(self.card(name)).to_be_visible()

    def drag(self, sketch, tool, *points):
        sketch.get_by_role("button", name=tool, exact=True).click()
        (canvas := sketch.locator("canvas")).hover()
        box, mouse = canvas.bounding_box(), self.page.mouse
        for n, (x, y) in enumerate(points):
            mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
            if not n:
                mouse.down()
        mouse.up()

    def stored(self, folder):
        """The recipe in the processed picture."""
        (path := folder / "output.png").write_bytes(self.fetch("#result-processed img"))
        return Recipe.read(path)

    def has_cards(self, *names):
        expect(self.page.locator(".card-head strong")).to_have_text(list(names))

    def tab(self, name):
        self.page.get_by_role("tab", name=name).click()

    def more(self, name="Size, steps and more"):
        """Gradio sets the fields back one frame after it first shows them, so wait that out."""
        self.page.get_by_role("button", name=name).click()
        for _ in range(3):
            self.page.evaluate("new Promise(requestAnimationFrame)")

    def generate(self, seed, until=None):
        self.field("Seed").fill(str(seed))
        self.click("Generate")
        expect(self.status).to_contain_text(until or f"Seed {seed}.")

    def fetch(self, selector):
        return self.page.request.get(self.page.locator(selector).get_attribute("src")).body()

    def picture(self, selector):
        return np.asarray(Image.open(io.BytesIO(self.fetch(f"{selector} img"))), int)

    def drop(self, path, until):
        self.tab("Recipe")
        self.page.locator("#drop input[type=file]").set_input_files(path)
        expect(self.status).to_contain_text(until)


@pytest.fixture
def visit(browser, server):
    """Opens the page as a new visitor, who must meet no script error and no other host."""
    mishaps = []

    def check(request):
        if request.url.startswith("http") and not request.url.startswith(server.local_url):
            mishaps.append(request.url)

    def visit():
        context = contexts.enter_context(browser.new_context(permissions=["clipboard-read"]))
        context.set_default_timeout(PATIENCE)
        page = context.new_page()
        page.on("pageerror", mishaps.append)
        page.on("request", check)
        page.goto(server.local_url)
        visitor = Visitor(page)
        visitor.has_cards("Reweight", "Piecewise")
        return visitor

    with contextlib.ExitStack() as contexts:
        yield visit
    assert not mishaps


def test_compose_generate_inspect_save_and_reload(visit, studio, tmp_path):
    me = visit()
    me.click("Remove", me.card("Reweight"))
    me.has_cards("Piecewise")
    me.card("Piecewise").get_by_role("spinbutton").first.fill("0.5")
    me.add("Reweight")
    me.field("weights").fill("blue=3")
    me.click("↑", me.card("Reweight"))
    me.has_cards("Reweight", "Piecewise")
    me.more()
    me.field("Steps").fill("4")
    me.generate(7)

    stack = [Reweight({"blue": 3}), Piecewise(0.5, min_tokens=0)]
    recipe = Recipe(prompt="a red circle and a blue square", seed=7, steps=4, processors=stack)
    assert me.stored(tmp_path).processors == recipe.processors
    for side, wanted in (("processed", recipe), ("plain", recipe.changed(processors=()))):
        (frame,) = generate.generate(studio.pipeline(wanted), wanted).frames
        assert np.abs(me.picture(f"#result-{side}") - frame).mean() < 0.1
    picture = me.page.locator("#result-processed img")
    expect(picture).to_have_css("image-rendering", "pixelated")
    assert picture.bounding_box()["height"] > 300

    heat = me.page.locator("#map-processed img")
    of_red, source = me.picture("#map-processed"), heat.get_attribute("src")
    me.page.locator("#words").get_by_text("blue").click()
    expect(heat).not_to_have_attribute("src", source)
    assert np.abs(me.picture("#map-processed") - of_red).max() > 20
    me.tab("Sparse pattern")
    assert len(np.unique(me.picture("#pattern").reshape(-1, 4), axis=0)) >= 4
    me.tab("Report")
    expect(me.page.locator("#report")).to_contain_text("0.500")

    me.tab("Recipe")
    me.click("Copy as command")
    expect(me.page.locator("#code")).to_contain_text("--use reweight:blue=3.0")
    me.page.wait_for_function("async () => (await navigator.clipboard.readText()).includes('blue')")
    with me.page.expect_download() as download:
        me.click("Save recipe")
    download.value.save_as(tmp_path / "saved.yaml")
    assert Recipe.read(tmp_path / "saved.yaml").model_dump() == recipe.model_dump()

    for name in ("saved.yaml", "output.png"):
        me.field("weights").fill("red=9")
        me.field("Seed").fill("1")
        me.drop(tmp_path / name, f"Loaded {name}")
        expect(me.field("weights")).to_have_value("blue=3.0")
        expect(me.field("Seed")).to_have_value("7")


def test_a_video_with_the_processor_of_a_plugin(visit, studio):
    me = visit()
    me.field("Model").click()
    me.page.get_by_role("option", name=studio.models[1]).click()
    me.field("Prompt").fill("a cow")
    me.click("Remove", me.card("Reweight"))
    me.has_cards("Piecewise")
    me.add("Soften")
    expect(me.card("Soften")).to_contain_text("The factor on every logit.")
    me.more()
    me.field("Steps").fill("2")
    me.generate(3)
    for name in ("result-plain", "result-processed", "map-processed"):
        me.page.wait_for_function(f"document.querySelector('#{name} video')?.currentTime > 0")
    assert me.fetch("#result-plain video") != me.fetch("#result-processed video")
    me.tab("Report")
    expect(me.page.locator("#report")).to_contain_text("Soften")
    me.tab("Files")
    expect(me.page.locator("#files a[download='a-cow-3.mp4.json']")).to_be_visible()
    me.tab("Recipe")
    me.click("Copy as command")
    expect(me.page.locator("#code")).to_contain_text("softening.py")


def test_drawing_regions_and_a_mask_on_an_uploaded_picture(visit, tmp_path):
    me = visit()
    (tmp_path / "a.yaml").write_text("{prompt: a red circle and a blue square, steps: 2}")
    me.drop(tmp_path / "a.yaml", "Loaded")
    me.has_cards()
    me.add("Regions")
    regions = me.card("Regions").locator("diffattn-sketch")
    regions.get_by_label("Phrase", exact=True).fill("red circle")
    me.drag(regions, "Box", (0.5, 0.75), (0.25, -0.1))
    me.drag(regions, "Move to", (0.5, 0.5), (0.9, 0.9))
    me.generate(1, until="needs a video model")
    me.click("Undo", regions)
    me.click("Another phrase", regions)
    me.page.keyboard.type("blue square")
    me.drag(regions, "Brush", (0.8, 0.1), (0.8, 0.9))
    me.drag(regions, "Eraser", (0.6, 0.5), (0.99, 0.5))

    me.choose("Workflow", "Inpaint")
    me.has_cards("Inpaint", "Regions")
    photo = np.random.default_rng(0).integers(0, 256, (30, 60, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(photo)).save(tmp_path / "photo.png", exif=exif)
    me.page.locator("#start input[type=file]").set_input_files(tmp_path / "photo.png")
    mask = me.page.locator("#mask diffattn-sketch")
    expect(mask.locator("canvas")).to_have_attribute("height", "256")
    me.generate(2, until="Inpaint needs `mask`")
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
    me.drop(tmp_path / "output.png", "It needs start.png uploaded.")
    me.has_cards("Inpaint", "Regions")
    me.generate(4)
    assert me.stored(tmp_path).changed(seed=3) == stored


def test_a_second_visitor_waits_and_is_served_when_the_first_cancels(visit):
    first, second = visit(), visit()
    first.more()
    first.field("Steps").fill("1000")
    first.field("weights").fill("blue=0")
    first.click("Generate")
    expect(first.page.locator("#status")).to_contain_text("of 1000")
    second.click("Cancel")
    second.more()
    second.field("Steps").fill("2")
    second.click("Generate")
    expect(second.page.locator("#status")).to_contain_text("queue")
    first.click("Cancel")
    expect(first.status).to_have_text("Cancelled.")
    expect(second.status).to_contain_text("Plain took")
    expect(second.field("weights")).not_to_have_value("blue=0")
    expect(first.page.locator("#result-processed img")).to_have_count(0)
    first.field("Steps").fill("2")
    first.generate(5)


def test_errors_appear_as_text_and_leave_the_page_usable(visit, server, tmp_path):
    me, odd = visit(), "<b>${1+1}{{x}}</b>"
    me.generate("x", until="for seed")
    me.field("weights").fill(f"{odd}=2")
    me.generate(1, until=f"'{odd}' is not in the prompt")
    (tmp_path / "a.yaml").write_text("model: someone/else")
    me.drop(tmp_path / "a.yaml", "does not offer the model 'someone/else'")
    (tmp_path / "b.png").write_text("no picture")
    me.drop(tmp_path / "b.png", "Cannot read the recipe b.png")
    for private in (tmp_path / "a.yaml", Path(__file__)):
        assert me.page.request.get(f"{server.local_url}gradio_api/file={private}").status == 403
    me.click("Remove a word")
    expect(me.status).to_contain_text("Plain took")
    me.has_cards()

    Image.new("RGB", (64, 32), "blue").save(tmp_path / "start.png")
    me.more()
    me.more("Picture and mask")
    me.page.locator("#start input[type=file]").set_input_files(tmp_path / "start.png")
    expect(me.page.locator("#start img")).to_be_visible()
    me.field("Record word maps").uncheck()
    me.field("Steps").fill("3")
    me.add("Piecewise")
    me.has_cards("Piecewise")
    me.generate(9, until="Piecewise did nothing")
    expect(me.page.locator("#words label")).to_have_count(0)
    me.tab("Recipe")
    me.click("Copy as Python")
    expect(me.page.locator("#code")).to_contain_text("image='start.png'")


def test_it_is_private_unless_asked(server):
    assert (server.server_name, server.share, server.analytics_enabled) == (
        "127.0.0.1",
        False,
        False,
    )


def test_a_password_keeps_others_out(browser, studio):
    with serving(studio, password="sésame") as blocks, browser.new_context() as context:
        client, address = context.request, blocks.local_url
        for password, status in (("wrong", 401), ("sésame", 200)):
            client.post(f"{address}login", form={"username": "me", "password": password})
            assert client.get(f"{address}config").status == status
