// The half of the page that shows a comparison, as results.py describes it.
/* global make, button, hint, urlOf, fileLink */
/* exported Results */
const NO_PATTERN =
  "Add a sparse processor such as Piecewise. If it stays dense, its card says why.";
const PATTERN =
  "The last sparse call, one square per head: blocks of queries down, blocks of keys across. " +
  "Indigo pairs were exact and grey ones approximated. Amber is text, which is always exact.";
const EXPORTS = { recipe: "Save recipe", python: "Copy as Python", command: "Copy as command" };
const MOST_CODE_SHOWN = 20_000; // characters

function figure(id, title, view) {
  const src = view && urlOf(view.path);
  const playing = {
    src,
    autoplay: true,
    loop: true,
    muted: true,
    controls: true,
    playsInline: true,
  };
  const media = view && (view.is_video ? make("video", playing) : make("img", { src, alt: title }));
  const classes = ["side", view?.is_small && "crisp", view?.is_strip && "strip"];
  const enlarge = () =>
    document.fullscreenElement ? document.exitFullscreen() : media.requestFullscreen?.();
  if (view && !view.is_video) Object.assign(media, { onclick: enlarge, title: "Click to enlarge" });
  return make(
    "figure",
    { id, className: classes.filter(Boolean).join(" ") },
    make(
      "figcaption",
      {},
      make("b", {}, title),
      view && [hint(view.size), fileLink(view.path, "Save")],
    ),
    make("div", { className: "frame" }, media),
  );
}

const pair = (name, views = []) =>
  ["Plain", "Processed"].map((title, n) =>
    figure(`${name}-${title.toLowerCase()}`, title, views[n]),
  );

class Results {
  constructor(page) {
    this.page = page;
    const part = (tag, id, className = "") => (this[id] = make(tag, { id, className }));
    const source = (this.source = make("select", { ariaLabel: "What to save or copy" }));
    source.append(
      new Option("The picture shown", "shown"),
      new Option("The settings as they are now", "now"),
    );
    source.onchange = () => this.prepare();
    const exporters = Object.entries(EXPORTS).map(([x, label]) =>
      button(label, () => this.export(x)),
    );
    const panels = {
      "Word maps": [
        hint("Click a word to see where it is attended to."),
        part("div", "words", "row"),
        part("div", "maps", "sides"),
      ],
      "Sparse pattern": [part("div", "pattern", "stack")],
      Report: [part("pre", "report")],
      Files: [hint("The processed output, with its recipe."), part("div", "files", "stack")],
      Recipe: [
        make("div", { className: "row" }, source, exporters),
        part("div", "needs", "row"),
        part("pre", "code"),
      ],
    };
    const tabs = Object.entries(panels).map(([name, children]) => ({
      tab: button(name, () => choose(name), { role: "tab" }),
      panel: make("div", { role: "tabpanel", className: "stack" }, children),
    }));
    const choose = name => {
      for (const { tab, panel } of tabs)
        tab.ariaSelected = !(panel.hidden = tab.textContent !== name);
    };
    choose("Word maps");
    this.element = make(
      "div",
      { id: "results", className: "stack" },
      part("div", "stale", "messages"),
      part("div", "warnings", "messages"),
      part("div", "extras", "sides"),
      part("div", "pictures", "sides"),
      make(
        "div",
        { role: "tablist" },
        tabs.map(each => each.tab),
      ),
      tabs.map(each => each.panel),
    );
    this.show(null);
    setInterval(() => this.keepInStep(), 100);
  }

  show(result, jobId) {
    [this.result, this.jobId] = [result, jobId];
    const { extras = {}, words = [], warnings = [], files = [] } = result ?? {};
    this.pictures.replaceChildren(...pair("result", result?.sides));
    this.extras.replaceChildren(
      ...Object.entries(extras).map(([name, view], n) => figure(`extra-${n}`, name, view)),
    );
    this.warnings.replaceChildren(...warnings.map(x => make("div", { className: "note" }, x)));
    this.words.replaceChildren(...words.map(word => button(word, () => this.showMaps(word))));
    const pattern = result?.pattern && make("img", { src: urlOf(result.pattern), alt: "" });
    this.pattern.replaceChildren(hint(pattern ? PATTERN : NO_PATTERN), pattern || "");
    this.report.textContent = result?.report ?? "";
    this.files.replaceChildren(...files.map(path => fileLink(path)));
    this.source.options[0].disabled = !result;
    this.source.value = result ? "shown" : "now";
    this.prepare();
    const usual = words.find(each => !/^(..?|and|the|with)$/.test(each)) ?? words[0];
    this.showMaps(words.includes(this.word) ? this.word : usual);
  }

  // Until the latest word's maps are here there are none, so no map stands under another's name.
  async showMaps(word) {
    const turn = (this.turn = {});
    this.word = word;
    for (const each of this.words.children) each.ariaPressed = each.textContent === word;
    this.maps.replaceChildren(...(word ? pair("map") : []));
    if (!word) return;
    const request = { job_id: this.jobId, word };
    const answer = await this.page.server.ask("maps", request, () => this.turn === turn);
    if (answer?.sides) this.maps.replaceChildren(...pair("map", answer.sides));
    else if (answer) this.maps.replaceChildren(hint(answer.problems[0].text));
  }

  showStale(isStale) {
    if (isStale === this.isStale) return;
    this.isStale = isStale;
    const back = button("Go back to its settings", () => this.page.goBack());
    const text = make("span", {}, "The settings have changed since this picture.");
    this.stale.replaceChildren(isStale ? make("div", { className: "note" }, text, back) : "");
  }

  // Text that was shown for other settings must not stay.
  prepare() {
    this.code.textContent = "";
    this.showNeeds(this.source.value === "shown" ? this.result.exports.files : []);
  }

  showNeeds(files) {
    const lead = files.length ? [hint("Put these in the folder where you run it:")] : [];
    this.needs.replaceChildren(...lead, ...files.map(path => fileLink(path)));
  }

  async export(form) {
    const exports = this.source.value === "shown" ? this.result.exports : await this.page.exports();
    if (!exports) return;
    const text = exports[form];
    this.code.textContent =
      text.length > MOST_CODE_SHOWN ? `${text.slice(0, MOST_CODE_SHOWN)}…` : text;
    this.showNeeds(exports.files);
    if (form === "recipe") {
      make("a", { href: URL.createObjectURL(new Blob([text])), download: "recipe.yaml" }).click();
    } else {
      // Where the browser forbids this, all of the text is shown for copying by hand.
      const copying = navigator.clipboard?.writeText(text) ?? Promise.reject();
      copying.catch(() => (this.code.textContent = text));
    }
  }

  // Videos that start a frame apart would look different where they are the same.
  keepInStep() {
    const playing = [...this.element.querySelectorAll("video")].filter(each => !each.paused);
    for (const video of playing) {
      let behind = playing[0].currentTime - video.currentTime;
      behind -= video.duration * Math.round(behind / video.duration); // they loop
      if (Number.isFinite(behind)) video.playbackRate = Math.min(4, Math.max(0.25, 1 + 4 * behind));
    }
  }
}
