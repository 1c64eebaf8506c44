"""Someone at the page, in a real browser."""

import io
import json
import re

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from diffattn.images.pictures import read_mask
from diffattn.recipe.model import Recipe


class Visitor:
    def __init__(self, page):
        self.page, self.status, self.alert = page, page.locator("#status"), page.locator("#alert")

    def click(self, name, within=None):
        (within or self.page).get_by_role("button", name=name, exact=True).click()

    def field(self, label):
        return self.page.get_by_label(label, exact=True).locator("visible=true").first

    def control(self, label):
        """Return the control with this label, with its messages."""
        own = self.page.locator("label", has_text=re.compile(f"^{label}$"))
        return self.page.locator(".control").filter(has=own).first

    def card(self, name):
        return self.page.locator(".card").filter(has=self.page.get_by_text(name, exact=True))

    def add(self, name):
        entry = self.page.get_by_label(f"Add {name}", exact=True)
        for title in ("Add a method", "Research methods"):
            if not entry.is_visible():
                self.drawer(title).click()
        entry.click()

    def drag(self, sketch, tool, *points, button="left"):
        self.click(tool, sketch)
        (canvas := sketch.locator("canvas")).evaluate("x => x.scrollIntoView({block: 'center'})")
        box, mouse = canvas.bounding_box(), self.page.mouse
        for n, (x, y) in enumerate(points):
            mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
            if not n:
                mouse.down(button=button)
        mouse.up(button=button)

    def stored(self, folder):
        """The recipe in the processed picture."""
        (path := folder / "output.png").write_bytes(self.fetch("#result-processed img"))
        return Recipe.read(path)

    def has_cards(self, *names):
        expect(self.page.locator(".card-head strong")).to_have_text(list(names))

    def tab(self, name):
        self.page.get_by_role("tab", name=name).click()

    def drawer(self, name="Size, steps and more"):
        return self.page.locator("summary", has_text=name)

    def steps(self, count):
        if not self.field("Steps").count():
            self.drawer().click()
        self.field("Steps").fill(str(count))

    def generate(self, seed):
        self.field("Seed").fill(str(seed))
        self.click("Generate")
        expect(self.status).to_contain_text(f"Seed {seed}.")

    def is_refused(self, place, text):
        """Generate shows this in the bar and at that control or card, with both on the screen."""
        self.click("Generate")
        for where in (self.alert, place.locator(".problem").first):
            expect(where).to_contain_text(text)
            expect(where).to_be_in_viewport(ratio=0.95)

    def fetch(self, selector):
        return self.page.request.get(self.page.locator(selector).get_attribute("src")).body()

    def picture(self, selector):
        return np.asarray(Image.open(io.BytesIO(self.fetch(f"{selector} img"))), int)

    def upload(self, label, path):
        self.control(label).locator("input[type=file]").set_input_files(path)

    def open(self, *paths):
        self.page.locator("#open input[type=file]").set_input_files(paths)

    def load(self, path, *inputs):
        self.open(*inputs, path)
        expect(self.status).to_have_text(f"Loaded {path.name}.")

    def history(self, name):
        self.click(name, self.page.locator("#history"))

    def entered(self):
        """Return all that the page would send for a run."""
        return self.page.evaluate("JSON.parse(sessionStorage['diffattn composition'])")

    def drawn_mask(self):
        return read_mask(json.loads(self.entered()["fields"]["mask"]), is_drawn=True)

    def copied(self, form):
        self.tab("Recipe")
        self.click(f"Copy as {form}")
        expect(self.page.locator("#code")).to_contain_text("recipe =" if form == "Python" else "--")
        return self.page.evaluate("navigator.clipboard.readText()")

    def saved(self, path):
        self.tab("Recipe")
        with self.page.expect_download() as download:
            self.click("Save recipe")
        download.value.save_as(path)
        return Recipe.read(path)
