// The form and the cards, which show the composition. A control is built once and then stays, so
// that what is being typed in it stays too.
/* global make, button, once, hint, isSame, newId, Control, Drawer, tokenView */
/* exported Composer */
class Composer {
  controls = new Map(); // by address
  cards = new Map(); // by id: {element, messages, drawer, up, down}

  constructor(plan, page) {
    Object.assign(this, { plan, page });
    this.element = make("div", { id: "composer", className: "stack" });
    this.facts = hint("");
    this.catalogue = this.methodList();
  }

  // What decides the shape of the output, for a sketch.
  get output() {
    const { size, fit, mask } = this.state.fields;
    const typed = size.match(/([1-9]\d*)\D+([1-9]\d*)/)?.slice(1);
    return { size: typed?.map(Number), fit, hasMask: Boolean(mask), model: this.shape };
  }

  // With the defaults of whatever a stored composition lacks.
  completed({ fields, cards }) {
    const filled = (plans, values) =>
      Object.fromEntries(plans.map(x => [x.name, values[x.name] ?? structuredClone(x.default)]));
    return {
      fields: filled(
        this.plan.drawers.flatMap(each => each.controls),
        fields,
      ),
      cards: cards.map(card => {
        const plans = this.plan.kinds[card.kind]?.controls;
        return { ...card, values: plans ? filled(plans, card.values) : card.values };
      }),
    };
  }

  load(composition) {
    const wereOpen = this.drawers?.map(each => each.element.open) ?? [];
    const openCards = [...this.cards].filter(([, card]) => card.drawer.element.open);
    this.state = this.completed(structuredClone(composition));
    this.controls.clear();
    this.cards.clear();
    const [main, ...others] = this.plan.drawers.map(({ title, controls }) => {
      return [title, controls.map(each => this.control(each, each.name, this.state.fields))];
    });
    this.drawers = others.map(([title, controls]) => new Drawer(title, controls));
    this.drawers.forEach((drawer, n) => {
      const hasPicture = x => ["pictures", "sketch"].includes(x.plan.kind) && x.summary;
      drawer.element.open = wereOpen[n] || drawer.controls.some(hasPicture);
    });
    this.tokens = {};
    for (const name of ["prompt", "negative"]) {
      this.controls
        .get(name)
        .element.append((this.tokens[name] = make("div", { className: "tokens" })));
    }
    this.controls.get("prompt").input.onkeydown = event => {
      if (event.key !== "Enter" || !event.shiftKey) return;
      event.preventDefault();
      this.page.generate();
    };
    const reuse = button("Use the latest result", () => this.page.reuse());
    this.controls.get("image").buttons.append(reuse);
    [this.ofWorkflow, this.ofProcessors] = [0, 1].map(() => make("div", { className: "stack" }));
    this.element.replaceChildren(
      make(
        "div",
        { className: "panel controls" },
        main[1].map(each => each.element),
        this.facts,
      ),
      ...this.drawers.map(each => each.element),
      make("h2", {}, "Methods"),
      this.ofWorkflow,
      this.ofProcessors,
      this.catalogue,
    );
    this.arrange();
    for (const [id] of openCards) this.cards.get(id)?.drawer.element.setAttribute("open", "");
  }

  control(plan, address, values) {
    this.controls.set(address, new Control(plan, address, values, this.page));
    return this.controls.get(address);
  }

  // Buttons, since a closed list would add a card for each arrow key. The last group is folded.
  methodList() {
    const entry = name => {
      const { summary, verdict } = this.plan.kinds[name];
      const pick = once(() => {
        this.catalogue.open = false;
        const { element } = this.cards.get(this.add(name).id);
        element.scrollIntoView({ block: "nearest" });
        (element.querySelector("input[type=text], textarea") ?? element).focus();
      });
      const text = [make("strong", {}, name), ` ${summary}`, make("small", {}, verdict)];
      return button(text, pick, { className: "method", ariaLabel: `Add ${name}` });
    };
    const folded = (title, ...body) =>
      make("details", { className: "drawer" }, make("summary", {}, title), ...body);
    const groups = Object.entries(this.plan.groups);
    const [lastHeading, rest] = groups.pop();
    const shown = groups.flatMap(([heading, names]) => [
      make("h3", {}, heading),
      ...names.map(entry),
    ]);
    const list = folded("Add a method", shown, folded(lastHeading, rest.map(entry)));
    return Object.assign(list, { id: "catalogue" });
  }

  isWorkflow(card) {
    return Boolean(this.plan.kinds[card.kind]?.is_workflow);
  }

  // A job has one workflow, so a new one replaces the last.
  add(kind) {
    const fresh = { id: newId(), kind, values: {} };
    const [card] = this.completed({ fields: {}, cards: [fresh] }).cards;
    const { cards } = this.state;
    const isWorkflow = this.isWorkflow(card);
    this.setCards(
      isWorkflow ? [card, ...cards.filter(each => !this.isWorkflow(each))] : [...cards, card],
    );
    for (const name of this.plan.kinds[kind].needs) this.open(name);
    return card;
  }

  remove(id) {
    this.setCards(this.state.cards.filter(each => each.id !== id));
    this.catalogue.firstChild.focus({ preventScroll: true });
  }

  move(card, by) {
    const { cards } = this.state;
    const place = cards.indexOf(card);
    this.setCards(cards.with(place, cards[place + by]).with(place + by, card));
    const { up, down } = this.cards.get(card.id);
    (by < 0 ? [up, down] : [down, up]).find(each => !each.disabled).focus();
  }

  setCards(cards) {
    this.state.cards = cards;
    this.arrange();
    this.page.changed();
  }

  // The changes of a message's button.
  apply(changes) {
    for (const [address, value] of Object.entries(changes)) {
      if (address === "workflow") this.add(value);
      else if (address === "grammar") {
        const card = this.state.cards.find(x => x.kind === "Emphasis") ?? this.add("Emphasis");
        this.controls.get(`${card.id}.grammar`).set(value);
      } else if (this.cards.has(address)) this.remove(address);
      else this.controls.get(address)?.set(structuredClone(value));
    }
  }

  arrange() {
    const { cards } = this.state;
    for (const [id, view] of this.cards) {
      if (cards.some(card => card.id === id)) continue;
      view.element.remove();
      this.cards.delete(id);
      for (const key of this.controls.keys())
        if (key.startsWith(`${id}.`)) this.controls.delete(key);
    }
    for (const [list, isWorkflow] of [
      [this.ofWorkflow, true],
      [this.ofProcessors, false],
    ]) {
      const some = cards.filter(card => this.isWorkflow(card) === isWorkflow);
      some.forEach((card, n) => {
        if (!this.cards.has(card.id)) this.cards.set(card.id, this.card(card));
        const { element, up, down } = this.cards.get(card.id);
        if (list.children[n] !== element) list.insertBefore(element, list.children[n] ?? null);
        [up.disabled, down.disabled] = [n === 0, n === some.length - 1];
      });
    }
  }

  card(card) {
    const kind = this.plan.kinds[card.kind] ?? { controls: [], summary: "", verdict: "" };
    const controls = kind.controls.map(x => this.control(x, `${card.id}.${x.name}`, card.values));
    const about = kind.about && hint(kind.about);
    const drawer = new Drawer("More settings", controls.slice(kind.main), about);
    drawer.element.hidden = !drawer.controls.length && !about;
    const mover = (label, by, title) =>
      button(
        label,
        once(() => this.move(card, by)),
        { title },
      );
    const [up, down] = [mover("↑", -1, "Move up"), mover("↓", 1, "Move down")];
    const remove = once(() => this.remove(card.id));
    const messages = make("div", { className: "messages" });
    const element = make(
      "section",
      { className: "card stack", "data-at": card.id, tabIndex: -1 },
      make(
        "div",
        { className: "card-head row" },
        make("strong", {}, card.kind),
        !kind.is_workflow && [up, down],
        button("Remove", remove),
      ),
      hint(`${kind.summary} ${kind.verdict}`),
      messages,
      make(
        "div",
        { className: "controls" },
        controls.slice(0, kind.main).map(x => x.element),
      ),
      drawer.element,
    );
    return { element, messages, drawer, up, down };
  }

  placeOf(address) {
    return this.controls.get(address) ?? this.cards.get(address);
  }

  // The names of a message's place that its text does not give.
  titleOf({ at, text }) {
    const card = this.state.cards.find(each => each.id === at.split(".")[0]);
    const names = [card?.kind, this.controls.get(at)?.plan.label];
    return names.filter(name => name && !text.includes(name)).join(", ");
  }

  open(address) {
    const drawer = this.placeOf(address)?.element.closest("details");
    if (drawer) drawer.open = true;
  }

  reveal(address) {
    this.open(address);
    this.placeOf(address)?.messages.scrollIntoView({ block: "center" });
  }

  summarise() {
    for (const drawer of [...this.drawers, ...[...this.cards.values()].map(x => x.drawer)]) {
      drawer.refresh();
    }
  }

  showMessages(messages) {
    for (const [address, place] of [...this.controls, ...this.cards]) {
      const own = messages.filter(each => each.at === address);
      const unique = [...new Map(own.map(each => [each.text, each])).values()];
      if (isSame(unique, place.shown ?? [])) continue;
      place.shown = unique;
      place.messages.replaceChildren(...unique.map(each => this.message(each)));
      if (place.input) place.input.ariaInvalid = own.some(each => each.kind === "problem");
    }
    for (const drawer of this.element.querySelectorAll("details.drawer")) {
      drawer.classList.toggle("has-problem", Boolean(drawer.querySelector(".problem")));
    }
  }

  message({ kind, text, offers = {} }) {
    const buttons = Object.entries(offers).map(([label, offer]) =>
      button(label, once(typeof offer === "function" ? offer : () => this.apply(offer))),
    );
    return make("div", { className: kind }, make("span", {}, text), buttons);
  }

  showModel({ tokens = {}, shape }) {
    this.shape = shape;
    const frames = shape?.frames ? `, with ${shape.frames} frames` : "";
    this.facts.textContent = shape
      ? `This model was trained at ${shape.size.join("×")}${frames}.`
      : "";
    for (const [name, place] of Object.entries(this.tokens)) {
      place.replaceChildren(...(tokens[name] ?? []).map(tokenView));
    }
  }
}
