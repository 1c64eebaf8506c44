// One control, as composing/controls.py and form.py describe it. It reads and writes the state's
// own value, and holds no other.
/* global make, button, once, hint, isSame, urlOf, filePicker, takeDrops */
/* exported Control, Drawer, tokenView */
class Control {
  constructor(plan, address, values, page) {
    Object.assign(this, { plan, address, values, page });
    this.id = `control-${address}`;
    const [label, body] = [make("label", { htmlFor: this.id }, plan.label), this[plan.kind]()];
    this.element = make(
      "div",
      { className: `control ${plan.kind}${plan.is_short ? " short" : ""}`, "data-at": address },
      plan.kind === "switch" ? [body, label] : label,
      plan.help && hint(plan.help),
      plan.kind !== "switch" && body,
      // Below it, so that a message does not move what is being typed in or drawn on.
      (this.messages = make("div", { className: "messages", id: `messages-${address}` })),
    );
    this.input?.setAttribute("aria-describedby", this.messages.id);
    this.refresh();
  }

  get value() {
    return this.values[this.plan.name];
  }

  // What a closed drawer says of it.
  get summary() {
    const { label, kind, default: usual } = this.plan;
    if (isSame(this.value, usual)) return "";
    if (kind === "switch") return `${label} ${this.value ? "on" : "off"}`;
    if (typeof this.value !== "string" || kind === "sketch") return label;
    return `${label} ${this.value.length > 30 ? `${this.value.slice(0, 29)}…` : this.value || "empty"}`;
  }

  write(value, isTyped = false) {
    this.values[this.plan.name] = value;
    this.page.changed(this.address, isTyped);
  }

  set(value) {
    this.write(value);
    this.refresh();
  }

  refresh() {
    this.element.hidden = this.plan.is_offered === false && !this.value;
    this.show();
  }

  typed(tag, properties) {
    const { placeholder = "" } = this.plan;
    this.input = make(tag, { id: this.id, placeholder, spellcheck: false, ...properties });
    Object.assign(this.input, { autocapitalize: "off", autocomplete: "off" });
    this.input.oninput = () => this.write(this.input.value, true);
    this.show = () => (this.input.value = this.value);
    return this.input;
  }

  text() {
    return this.typed("input", { type: "text" });
  }

  lines() {
    return this.typed("textarea", { rows: 2 });
  }

  // The slider only writes to the field, which takes any text, so nothing is clamped.
  share() {
    const field = this.text();
    const slider = make("input", { type: "range", min: 0, max: 1, step: 0.005, tabIndex: -1 });
    slider.ariaHidden = true;
    slider.oninput = () => this.write((field.value = slider.value), true);
    const follow = () => (slider.value = this.value || this.plan.default);
    field.addEventListener("input", follow);
    this.show = () => [(field.value = this.value), follow()];
    return make("div", { className: "row" }, slider, field);
  }

  switch() {
    const box = (this.input = make("input", { type: "checkbox", id: this.id }));
    box.onchange = () => this.write(box.checked);
    this.show = () => (box.checked = this.value);
    return box;
  }

  choice() {
    const list = (this.input = make("select", { id: this.id }));
    list.onchange = () => this.write(list.value);
    this.show = () => this.offer(this.value, this.plan.placeholder);
    return list;
  }

  // A value that is not on offer is listed too, since it is what would run.
  offer(value, blank = "") {
    const all = [...new Set([...this.plan.choices, value])];
    this.input.replaceChildren(...all.map(x => new Option(x || blank, x)));
    this.input.value = value;
  }

  // A name from a list, and a field for its settings.
  named() {
    const { label, placeholder, separator } = this.plan;
    const list = this.choice();
    const field = make("input", { type: "text", placeholder, ariaLabel: `Settings of ${label}` });
    const joined = () => list.value + (field.value.trim() && separator + field.value);
    list.onchange = () => this.write(joined());
    field.oninput = () => this.write(joined(), true);
    this.show = () => {
      const [name, ...settings] = this.value.split(separator);
      this.offer(name, "default");
      field.value = settings.join(separator);
    };
    return make("div", { className: "row" }, list, field);
  }

  sketch() {
    const sketch = make("diffattn-sketch");
    const write = (text, isTyped) => this.write(text, isTyped);
    sketch.connect(this.plan.shape, write, () => this.page.composer.output);
    this.show = () => sketch.load(this.value);
    const take = ([file]) => this.page.take(this, file, text => sketch.addMask(text));
    const body = make("div", { className: "stack" }, sketch, filePicker("Upload a mask", take));
    takeDrops(body, take);
    return body;
  }

  pictures() {
    const list = make("div", { className: "row" });
    const take = files => {
      for (const file of files.slice(0, this.plan.are_several ? undefined : 1)) {
        this.page.take(this, file, upload => this.set(this.withUpload(upload)));
      }
    };
    this.show = () => list.replaceChildren(...this.value.map(each => this.uploaded(each)));
    const picker = filePicker("Upload", take, Boolean(this.plan.are_several));
    this.buttons = make("div", { className: "row" }, picker);
    const body = make("div", { className: "stack" }, list, this.buttons);
    takeDrops(body, take);
    return body;
  }

  file() {
    return this.pictures();
  }

  // Of several, it takes the place of one that a recipe only named.
  withUpload(upload) {
    if (!this.plan.are_several) return [upload];
    const named = this.value.findIndex(each => !each.path && each.name === upload.name);
    return named < 0 ? [...this.value, upload] : this.value.with(named, upload);
  }

  uploaded(upload) {
    const remove = once(() => {
      this.set(this.value.filter(each => each !== upload));
      this.buttons.querySelector("button").focus();
    });
    return make(
      "figure",
      { className: "upload" },
      upload.preview && make("img", { src: urlOf(upload.preview), alt: "" }),
      make(
        "figcaption",
        {},
        upload.name,
        button("×", remove, { ariaLabel: `Drop ${upload.name}` }),
      ),
    );
  }
}

// It shows in its title whatever it holds that is not the default.
class Drawer {
  constructor(title, controls, ...more) {
    this.controls = controls;
    this.held = make("span", { className: "held" });
    const body = make(
      "div",
      { className: "controls" },
      controls.map(each => each.element),
      more,
    );
    const summary = make("summary", {}, title, this.held);
    this.element = make("details", { className: "drawer" }, summary, body);
    this.refresh();
  }

  refresh() {
    this.held.textContent = this.controls
      .map(each => each.summary)
      .filter(Boolean)
      .join(" · ");
  }
}

// A prompt's tokens, from tokens.py.
function tokenView({ encoder, chunks, cut, is_scheduled }) {
  const count = words => words.reduce((sum, word) => sum + word.tokens.length, 0);
  const word = ({ tokens, weight }) =>
    make(
      "span",
      { className: `word${weight > 1 ? " more" : weight < 1 ? " less" : ""}` },
      tokens.map(text => make("span", { className: "token" }, text || "·")),
      weight !== 1 && make("b", {}, `×${weight}`),
    );
  const group = (className, title, words) =>
    make("div", { className }, title && make("i", {}, title), words.map(word));
  const total = count(chunks.flat());
  const facts = [
    `${encoder}: ${total} token${total === 1 ? "" : "s"}`,
    chunks.length > 1 && ` in ${chunks.length} chunks`,
    cut.length > 0 && `, and ${count(cut)} cut off`,
    is_scheduled && ", at the first step",
  ];
  return make(
    "div",
    { className: "encoder" },
    hint(facts.filter(Boolean).join("")),
    chunks.map((x, n) => group("chunk", chunks.length > 1 && `Chunk ${n + 1}: ${count(x)}`, x)),
    cut.length > 0 && group("chunk cut", "Cut off", cut),
  );
}
